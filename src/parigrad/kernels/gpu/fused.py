"""Thread layouts for fused kernels on a GPU: maps, transposing maps, row reductions and column reductions."""

import itertools
import math
from collections.abc import Callable
from functools import partial

from parigrad.core.shapes import ceil_div
from parigrad.kernels.combine import combine, fold_lanes
from parigrad.kernels.gpu.hardware import SUBGROUP, VECTOR_BYTES, Gpu, across_threads, barrier, power_of_two_above
from parigrad.kernels.indices import Index, coordinates, divide
from parigrad.kernels.ir import Builder, Kernel, Value
from parigrad.kernels.specs import Fused, Space
from parigrad.kernels.terms import Terms
from parigrad.kernels.transposes import Grain, transposed_views

_BLOCK = 256
_UNROLLED_TRIPS = 4  # A thread keeps this many vectors of a row in registers from pass to pass.
_COLUMN_THREADS = 8  # With 16 bytes each they read whole cache lines.

Visit = Callable[[Index, Value | bool], None]


def fused_kernel(spec: Fused, gpu: Gpu) -> Kernel:
    terms = Terms(gpu.builder(spec), spec)
    if spec.space is None:
        return _map(terms) if (found := transposed_views(spec)) is None else _tiles(terms, *found)
    return _rows(terms, spec.space, gpu) if spec.space.inner == 1 else _columns(terms, spec.space)


def _widest_lanes(spec: Fused) -> int:
    """Enough that the narrowest array in memory moves in whole vectors."""
    moved = [term for number, term in enumerate(spec.terms) if term.op == "load" or number in spec.outputs]
    return min(8, VECTOR_BYTES // min(term.dtype.itemsize for term in moved))


def _map(terms: Terms) -> Kernel:
    builder, spec = terms.builder, terms.spec
    lanes = _widest_lanes(spec)
    if (run := spec.run_length()) < spec.size:
        lanes = math.gcd(lanes, run)
    whole, tail = divmod(spec.size, lanes)
    count = whole + (tail > 0)
    threads = min(_BLOCK, max(SUBGROUP, power_of_two_above(count)))
    vector = builder.task() * threads + builder.thread()
    if whole:
        with builder.when(whole % threads == tail == 0 or vector < whole):
            terms.store(terms.outputs, Index.of(vector, whole) * lanes + Index.lane(lanes))
    if tail:
        with builder.when(vector.equals(whole)):
            terms.store(terms.outputs, Index.lane(tail) + whole * lanes)
    return builder.finish("map", ceil_div(count, threads), threads)


def _tiles(terms: Terms, grain: Grain, views: list[int]) -> Kernel:
    """Each thread turns a small tile in its registers. A subgroup is 4 tiles down and 8 across, so that its reads
    and its writes both cover whole sectors of memory."""
    builder, spec = terms.builder, terms.spec
    height = math.gcd(_widest_lanes(spec), 4, grain.rows)
    width = math.gcd(_widest_lanes(spec), grain.columns, spec.run_length())
    rows, columns = grain.rows // height, grain.columns // width
    subgroups = min(4, power_of_two_above(ceil_div(rows, 4))), min(2, ceil_div(columns, 8))
    high, wide = 4 * subgroups[0], 8 * subgroups[1]
    counts = grain.planes, ceil_div(rows, high), ceil_div(columns, wide)
    plane, block_down, block_across = coordinates(builder.task(), counts)
    group_across, down, across = coordinates(builder.thread(), (subgroups[1], high, 8))
    row, column = block_down * high + down, block_across * wide + group_across * 8 + across
    with builder.when(_both(rows % high == 0 or row < rows, columns % wide == 0 or column < columns)):
        top, left = Index.of(row, rows) * height, Index.of(column, columns) * width
        indices = [grain.element(plane, top + n, left + Index.lane(width)) for n in range(height)]
        for view in views:
            strips = [terms.at(view, grain.element(plane, top + Index.lane(height), left + n)) for n in range(width)]
            for n, index in enumerate(indices):
                terms.supply(view, index, builder.pack([strip.splat(height).shuffle([n]) for strip in strips]))
        for index, number in itertools.product(indices, terms.outputs):  # All loads are in flight before a store.
            terms.at(number, index)
        for index in indices:
            terms.store(terms.outputs, index)
    return builder.finish("tiles", math.prod(counts), high * wide)


def _share_out(builder: Builder, count: int, thread: Value, threads: int, visit: Visit) -> None:
    """Visits the numbers below `count`, each on one thread. A thread past the end gets the last, marked not valid."""
    trips, left = divmod(count, threads)
    if trips <= _UNROLLED_TRIPS:
        for trip in range(trips):
            visit(Index.of(thread, threads) + trip * threads, True)
    else:
        with builder.loop(0, trips, unroll=_UNROLLED_TRIPS) as counter:
            visit(Index.of(counter, trips) * threads + Index.of(thread, threads), True)
    if left:
        visit(Index.of(thread.minimum(left - 1), left) + trips * threads, thread < left)


def _clamped(number: Value, count: int, group: int) -> tuple[Index, Value | bool]:
    """A number that overshoots `count` by less than `group`, kept in range because barriers need every thread."""
    if count % group == 0:
        return Index.of(number, count), True
    return Index.of(number.minimum(count - 1), count), number < count


def _both(a: Value | bool, b: Value | bool) -> Value | bool:
    return b if a is True else a if b is True else a & b  # type: ignore[operator]


def _accumulate(terms: Terms, phase: list[int], lanes: int, over: Callable[[Visit], None]) -> dict[int, Value]:
    """Each thread's own total for the reductions of a phase."""
    totals = {number: terms.builder.variable(terms.start(number, lanes)) for number in phase}

    def visit(index: Index, valid: Value | bool) -> None:
        for number, total in totals.items():
            value = terms.reduced_at(number, index)
            if isinstance(valid, Value):
                value = valid.select(value, terms.start(number, 1))
            total.set(combine(terms.spec.terms[number].op, total.get(), value))

    over(visit)
    return {number: total.get() for number, total in totals.items()}


def _rows(terms: Terms, space: Space, gpu: Gpu) -> Kernel:
    builder, spec = terms.builder, terms.spec
    rows, length, _ = space
    lanes = math.gcd(_widest_lanes(spec), length, spec.run_length())
    vectors = length // lanes
    per_row = power_of_two_above(max(min(vectors, SUBGROUP), ceil_div(vectors, _UNROLLED_TRIPS)))
    per_row = min(per_row, gpu.most_threads)
    threads = max(per_row, SUBGROUP, min(_BLOCK // 2, power_of_two_above(rows) * per_row))
    rows_per_block, subgroups = threads // per_row, per_row // SUBGROUP
    row_in_block, thread = divide(builder.thread(), per_row)
    row, row_exists = _clamped(builder.task() * rows_per_block + row_in_block, rows, rows_per_block)

    def over_row(visit: Visit) -> None:
        def at_vector(vector: Index, valid: Value | bool) -> None:
            visit(row * length + vector * lanes + Index.lane(lanes), valid)

        _share_out(builder, vectors, thread, per_row, at_vector)

    def compute(index: Index, valid: Value | bool) -> None:
        for number in full:
            terms.at(number, index)

    for phase in spec.phases():
        totals = {
            number: across_threads(fold_lanes(how, total), partial(combine, how), 1, min(per_row, SUBGROUP))
            for number, total in _accumulate(terms, phase, lanes, over_row).items()
            for how in [spec.terms[number].op]
        }
        if subgroups > 1:
            shared = {number: builder.scratch(total.dtype, threads // SUBGROUP) for number, total in totals.items()}
            subgroup, place = divide(builder.thread(), SUBGROUP)
            with builder.when(place.equals(0)):
                for number, total in totals.items():
                    builder.store(shared[number], subgroup, total)
            barrier(builder)
            for number, memory in shared.items():
                part = builder.load(memory, row_in_block * subgroups + (place & (subgroups - 1)))
                totals[number] = across_threads(part, partial(combine, spec.terms[number].op), 1, subgroups)
        terms.given |= totals
    if per_row_outputs := terms.outputs_of_size(rows):
        terms.store(per_row_outputs, row, _both(row_exists, thread.equals(0)))
    if full := terms.outputs_of_size(spec.size):
        # Loads first, so that they are all in flight before a store, which the compiler cannot move them past.
        if vectors <= _UNROLLED_TRIPS * per_row:
            over_row(compute)
        over_row(lambda index, valid: terms.store(full, index, _both(row_exists, valid)))
    return builder.finish("rows", ceil_div(rows, rows_per_block), threads)


def _columns(terms: Terms, space: Space) -> Kernel:
    builder, spec = terms.builder, terms.spec
    outer, length, inner = space
    (phase,) = spec.phases()
    lanes = math.gcd(_widest_lanes(spec), inner)
    vectors = outer * inner // lanes
    down = min(_BLOCK // _COLUMN_THREADS, power_of_two_above(ceil_div(length, _UNROLLED_TRIPS)))
    across = _BLOCK // down
    thread_down, thread_across = divide(builder.thread(), across)
    vector, exists = _clamped(builder.task() * across + thread_across, vectors, across)
    slab, column = (vector * lanes + Index.lane(lanes)).divmod(inner)

    def over_column(visit: Visit) -> None:
        _share_out(
            builder, length, thread_down, down, lambda row, ok: visit((slab * length + row) * inner + column, ok)
        )

    totals = {
        number: across_threads(total, partial(combine, spec.terms[number].op), across, SUBGROUP)
        for number, total in _accumulate(terms, phase, lanes, over_column).items()
    }
    parts = _BLOCK // max(across, SUBGROUP)
    shared = {
        number: builder.scratch(total.dtype, parts * across * lanes) for number, total in totals.items() if parts > 1
    }
    if shared:
        part, place = divide(builder.thread(), max(across, SUBGROUP))
        with builder.when(place < across):
            for number, memory in shared.items():
                builder.store(memory, (part * across + thread_across) * lanes, totals[number], align=lanes)
        barrier(builder)
    with builder.when(_both(exists, thread_down.equals(0))):
        for number, memory in shared.items():
            for other in range(1, parts):
                value = builder.load(memory, (other * across + thread_across) * lanes, lanes, align=lanes)
                totals[number] = combine(spec.terms[number].op, totals[number], value)
        terms.given |= totals
        terms.store(terms.outputs, vector * lanes + Index.lane(lanes))
    return builder.finish("columns", ceil_div(vectors, across), _BLOCK)
