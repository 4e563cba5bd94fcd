"""Thread layouts for fused reductions on a GPU: of rows, of rows with sums down their columns, and of columns."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce

from parigrad.core.dtypes import DType
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_at_least, is_same, is_sized, maximum
from parigrad.ir.columns import Column
from parigrad.ir.combine import ROW_TOTALS, combine, fold_pairs
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, across_threads, barrier, power_of_two_above
from parigrad.ir.gpu.thread_counts import (
    BLOCK,
    FEW_ROWS,
    UNROLLED_TRIPS,
    RowThreads,
    threads_across_columns,
    threads_for_row_tiles,
    threads_for_rows,
    widest_lanes,
)
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.specs import REDUCTIONS, AnySpace, RaggedSpace
from parigrad.ir.terms import Terms

_ENOUGH_COLUMNS = 1 << 18  # With fewer, a thread for each vector would leave much of a GPU idle.
_MIN_PREFETCHED = 1 << 17  # Elements. Smaller arrays are likely to be in a cache.
_MAX_PREFETCHED = 1 << 20  # Bytes. One instruction can ask for no more.
_EARLY_ELEMENTS = 1 << 21  # Twice as many slowed decoding, by delaying the reads of the kernels before.

Visit = Callable[[Index, Value | bool], None]


def reduction_kernel(terms: Terms, space: AnySpace, gpu: Gpu) -> Kernel:
    spec = terms.spec
    if space.inner > 1:
        return _ordered_columns(terms, space) if spec.is_ordered else _columns(terms, space)
    if spec.is_ordered:
        threads = ROW_TOTALS if is_sized(space.length) else min(ROW_TOTALS, power_of_two_above(space.length))
        return _OrderedRows(terms, space, gpu, RowThreads(1, threads, threads)).side_by_side()
    if spec.partial_column_sums:
        return _RowLayout(terms, space, gpu, threads_for_row_tiles(spec, space.length, gpu)).in_row_tiles()
    return _RowLayout(terms, space, gpu, threads_for_rows(spec, space, gpu)).side_by_side()


def _share_out(
    builder: Builder, count: int, thread: Value, threads: int, visit: Visit, unrolled: int = UNROLLED_TRIPS
) -> None:
    """Visits the numbers below `count`, each on one thread. A thread past the end gets the last, marked not valid."""
    trips, left = divmod(count, threads)
    if trips <= unrolled:
        for trip in range(trips):
            visit(Index.of(thread, threads) + trip * threads, True)
    else:
        with builder.loop(0, trips, unroll=UNROLLED_TRIPS) as counter:
            visit(Index.of(counter, trips) * threads + Index.of(thread, threads), True)
    if left:
        visit(Index.of(thread.minimum(left - 1), left) + trips * threads, thread < left)


@contextmanager
def _own_numbers(count: IntLike, thread: Value, threads: IntLike, unroll: int) -> Iterator[Value]:
    """A loop over the numbers that `_share_out` gives this thread, for counts that are known only at run time."""
    builder = thread.builder
    with builder.loop(0, (threads - 1 - thread + count) // threads, unroll=unroll) as trip:
        yield trip * threads + thread


def clamped(number: Value, count: int, group: int) -> tuple[Index, Value | bool]:
    """A number that overshoots `count` by less than `group`, kept in range because barriers need every thread."""
    if divides(group, count):
        return Index.of(number, count), True
    return Index.of(number.minimum(count - 1), count), number < count


def both(a: Value | bool, b: Value | bool) -> Value | bool:
    return b if a is True else a if b is True else a & b  # type: ignore[operator]


def _accumulate(
    terms: Terms, phase: list[int], lanes: int, over: Callable[[Visit], None], loads: int = 1
) -> dict[int, list[Value]]:
    """Each thread's own totals for the reductions of a phase. The visits go to `loads` of them in turn."""
    totals = {number: [terms.builder.variable(terms.start(number, lanes)) for _ in range(loads)] for number in phase}
    turns = itertools.cycle(range(loads))

    def visit(index: Index, valid: Value | bool) -> None:
        turn = next(turns)
        for number, own in totals.items():
            value = terms.reduced_at(number, index)
            if isinstance(valid, Value):
                value = valid.select(value, terms.start(number, 1))
            own[turn].set(combine(terms.spec.terms[number].op, own[turn].get(), value))

    over(visit)
    return {number: [total.get() for total in own] for number, own in totals.items()}


class _RowLayout:
    """A power of two of threads take each row, and keep what they can of it in registers from pass to pass."""

    def __init__(self, terms: Terms, space: AnySpace, gpu: Gpu, threads: RowThreads) -> None:
        self.terms, self.builder, self.spec, self.gpu, self.space = terms, terms.builder, terms.spec, gpu, space
        self.rows, self.length, _ = space[:3]
        self.lanes, self.per_row, self.most_per_row, self.loads = threads
        self.vectors = self.length // self.lanes
        self.row_in_block, self.thread = divide(self.builder.thread(), self.per_row)
        self.is_plain = self.loads == 1 and not is_sized(self.vectors, self.per_row)
        # Totals of columns are variables, which a loop could not index.
        self.unrolled = self.vectors if self.spec.partial_column_sums else UNROLLED_TRIPS

    def _over_vectors(self, visit: Visit) -> None:
        if self.is_plain:
            _share_out(self.builder, self.vectors, self.thread, self.per_row, visit, self.unrolled)
        elif self.spec.partial_column_sums:
            for first in itertools.takewhile(lambda first: first < self.vectors, itertools.count(0, self.per_row)):
                visit(*clamped(self.thread + first, self.vectors, self.per_row))
        else:
            groups, unroll = ceil_div(self.vectors, self.loads), max(1, UNROLLED_TRIPS // self.loads)
            with _own_numbers(groups, self.thread, self.per_row, unroll) as group:
                for load in range(self.loads):
                    visit(*clamped(group * self.loads + load, self.vectors, self.loads if load else 1))

    def _over_columns(self, visit: Visit) -> None:
        self._over_vectors(lambda vector, valid: visit(vector * self.lanes + Index.lane(self.lanes), valid))

    def _over_row(self, row: Index, visit: Visit) -> None:
        if not isinstance(space := self.space, RaggedSpace):
            self._over_columns(lambda columns, valid: visit(row * self.length + columns, valid))
            return
        axis, chunk = row.divmod(space.chunks)

        def in_chunk(vector: Index, valid: Value | bool) -> None:
            place = (chunk * self.vectors + vector).emit(self.builder)
            vector, exists = clamped(place, space.extent // self.lanes, self.vectors)
            visit(axis * space.extent + vector * self.lanes + Index.lane(self.lanes), both(valid, exists))

        self._over_vectors(in_chunk)

    def _compute(self, row: Index, numbers: list[int]) -> None:
        """Puts loads in flight before a store or a barrier, which the compiler cannot move them past."""

        def compute(index: Index, valid: Value | bool) -> None:
            for number in numbers:
                self.terms.at(number, index)

        if self.spec.partial_column_sums or (self.is_plain and self.vectors <= self.unrolled * self.per_row):
            self._over_row(row, compute)

    def _own_totals(self, row: Index, phase: list[int]) -> dict[int, Value]:
        """One for each reduction, from this thread's elements."""
        found = _accumulate(self.terms, phase, self.lanes, partial(self._over_row, row), self.loads)
        return {
            number: fold_pairs(how, self.builder.pack([fold_pairs(how, total) for total in totals]))
            for number, totals in found.items()
            for how in [self.spec.terms[number].op]
        }

    def _reduce(self, row: Index, threads: int, trip: Value | None = None) -> None:
        """Odd and even trips of a loop use different shared memory, so that none writes what the last still reads."""
        terms, builder = self.terms, self.builder
        for phase in self.spec.phases():
            joins = {number: partial(combine, self.spec.terms[number].op) for number in phase}
            totals = {
                number: across_threads(total, joins[number], 1, self.per_row)
                for number, total in self._own_totals(row, phase).items()
            }
            if self.most_per_row > WARP:
                slots, warps = threads // WARP, ceil_div(self.per_row, WARP)
                first, count = (0, slots) if trip is None else ((trip & 1) * slots, 2 * slots)
                shared = {number: builder.shared_memory(total.dtype, count) for number, total in totals.items()}
                warp, place = divide(builder.thread(), WARP)
                with builder.when(place.equals(0)):
                    for number, total in totals.items():
                        builder.store(shared[number], warp + first, total)
                barrier(builder)
                own = warp & -warps if is_sized(warps) else self.row_in_block * warps
                for number, memory in shared.items():
                    part = builder.load(memory, own + (place & (warps - 1)) + first)
                    total = across_threads(part, joins[number], 1, warps)
                    if is_sized(warps):  # A warp may hold several rows, whose totals are whole already.
                        total = (builder.lift(warps) > 1).select(total, totals[number])
                    totals[number] = total
            terms.given |= totals

    def _store(self, row: Index, exists: Value | bool) -> None:
        terms, full = self.terms, self.terms.outputs_of_size(self.spec.size)
        if per_row_outputs := terms.outputs_of_size(self.rows):
            terms.store(per_row_outputs, row, both(exists, self.thread.equals(0)))
        if full:
            self._compute(row, full)
            self._over_row(row, lambda index, valid: terms.store(full, index, both(exists, valid)))

    def _full_loads(self) -> list[int]:
        return [n for n, term in enumerate(self.spec.terms) if term.op == "load" and is_same(term.size, self.spec.size)]

    def _large_inputs(self) -> list[Memory]:
        """Those for which hints to the cache pay."""
        if not self.gpu.has_dependent_launch or is_sized(self.length) or isinstance(self.space, RaggedSpace):
            return []
        if is_at_least(_MIN_PREFETCHED - 1, self.spec.size):
            return []
        loaded = [self.terms.inputs[self.spec.terms[number].attr] for number in self._full_loads()]
        rows = {x: self.length * x.dtype.itemsize for x in loaded}
        return [x for x, nbytes in rows.items() if 1024 <= nbytes < _MAX_PREFETCHED and nbytes % VECTOR_BYTES == 0]

    def _prefetch(self, row: Index, wanted: Value) -> None:
        """Brings a row of each large input to the level-2 cache."""
        for memory in self._large_inputs():
            operands = (row * self.length).emit(self.builder), wanted & self.thread.equals(0)
            self.builder.emit("prefetch", operands, attr=(memory, self.length))

    def _needing_no_reduction(self) -> list[int]:
        """The last such terms on each way to the outputs, element for element."""
        terms = self.spec.terms
        is_late: list[bool] = []
        for term in terms:
            is_late.append(term.op in REDUCTIONS or any(is_late[arg] for arg in term.args))
        wanted = set(self.terms.outputs_of_size(self.spec.size))
        for number in reversed(range(len(terms))):
            if number in wanted and is_late[number] and terms[number].op not in (*REDUCTIONS, "view", "take", "concat"):
                wanted.update(terms[number].args)
        return sorted(number for number in wanted if not is_late[number])

    def side_by_side(self) -> Kernel:
        needed = BLOCK if is_sized(self.rows) else power_of_two_above(self.rows) * self.most_per_row
        threads = max(self.most_per_row, WARP, min(BLOCK // 2, needed))
        at_once = threads // self.per_row
        row, exists = clamped(self.builder.program_id() * at_once + self.row_in_block, self.rows, at_once)
        if (only_reduces := not self.terms.outputs_of_size(self.spec.size)) and self._large_inputs():
            # The first blocks start while earlier kernels still run, and can fetch meanwhile, as weights in decoding.
            self._prefetch(row, self.builder.program_id() < _EARLY_ELEMENTS // at_once // self.length)
        if is_at_least(FEW_ROWS, self.rows):  # Nothing else hides the wait for a norm's weights.
            self._compute(row, self._needing_no_reduction())
        self._reduce(row, threads)
        self._store(row, exists)
        # Or else weights would push the code and the small arrays of other kernels out of the cache.
        streamed = self._large_inputs() if only_reduces and len(self.spec.phases()) == 1 else []
        return self.builder.finish("rows", ceil_div(self.rows * self.per_row, threads), threads, streamed=streamed)

    def in_row_tiles(self) -> Kernel:
        """A block walks down a tile of rows, and each thread keeps the totals of its own columns."""
        terms, builder, spec = self.terms, self.builder, self.spec
        row_tile, room = spec.terms[spec.partial_column_sums[0]].attr, max(1, BLOCK // self.per_row)
        at_once: IntLike
        trips: IntLike
        has_row: Value | bool
        if is_sized(row_tile):  # Threads past the rows that a fixed kernel would take at once add zeros.
            at_once = (builder.lift(row_tile) & -builder.lift(row_tile)).minimum(room)
            trips, has_row = builder.lift(row_tile) // at_once, self.row_in_block < at_once
        else:
            at_once = room = math.gcd(row_tile, room)
            trips, has_row = row_tile // room, True
        threads = room * self.per_row
        assert threads >= WARP
        owned: list[tuple[Index, Value | bool]] = []
        self._over_columns(lambda columns, valid: owned.append((columns, valid)))
        totals = [
            (number, columns, valid, builder.variable(builder.const(0, spec.terms[number].dtype, self.lanes)))
            for number in spec.partial_column_sums
            for columns, valid in owned
        ]
        with builder.loop(0, trips) as trip:
            row, exists = clamped(
                builder.program_id() * row_tile + trip * at_once + self.row_in_block, self.rows, row_tile
            )
            exists = both(exists, has_row)
            self._compute(row, self._full_loads())
            following = (builder.program_id() * row_tile + (trip + 1) * at_once + self.row_in_block).minimum(
                self.rows - 1
            )
            self._prefetch(Index.of(following, self.rows), trip + 1 < trips)
            self._reduce(row, threads, trip)
            for number, columns, _, total in totals:
                value = terms.reduced_at(number, row * self.length + columns)
                total.set(combine("sum", total.get(), exists.select(value, 0) if isinstance(exists, Value) else value))
            self._store(row, exists)
        reducer = BlockReducer(builder, threads, self.per_row, self.lanes)
        for number, columns, valid, total in totals:
            summed = reducer.fold("sum", total.get())
            with builder.when(both(valid, self.row_in_block.equals(0))):
                place = builder.program_id() * self.length + columns.first_lane().emit(builder)
                builder.store(terms.outputs[number], place, summed, align=self.lanes)
        return builder.finish("row_tiles", ceil_div(self.rows, row_tile), threads)


class _OrderedRows(_RowLayout):
    """Each of a row's totals has a thread. A short row leaves out those that would stay at the identity."""

    def _reduce(self, row: Index, threads: int, trip: Value | None = None) -> None:
        for phase in self.spec.phases():
            for number, total in self._own_totals(row, phase).items():
                half = self.per_row
                while half := half // 2:
                    other = self.builder.emit("warp_shuffle", (total,), total.dtype, 1, half)
                    is_low = (self.thread & half).equals(0)  # Between two zeros, an extreme takes the second.
                    total = combine(
                        self.spec.terms[number].op, is_low.select(total, other), is_low.select(other, total)
                    )
                self.terms.given[number] = total


def _ordered_columns(terms: Terms, space: AnySpace) -> Kernel:
    """Each thread walks down the whole of its own columns."""
    builder, (outer, _, inner), (phase,) = terms.builder, space[:3], terms.spec.phases()
    lanes = constant_factor(widest_lanes(terms.spec), inner) if outer * inner >= _ENOUGH_COLUMNS else 1
    vectors, threads = outer * inner // lanes, BLOCK // 2
    vector, exists = clamped(builder.program_id() * threads + builder.thread(), vectors, threads)
    outer_index, column = (vector * lanes + Index.lane(lanes)).divmod(inner)

    def over_column(visit: Visit) -> None:
        rows = Column(builder, space, outer_index)
        with builder.loop(0, rows.length, unroll=2 * UNROLLED_TRIPS) as row:
            visit(rows.row(row) * inner + column, True)

    terms.given |= {number: total for number, (total,) in _accumulate(terms, phase, lanes, over_column).items()}
    terms.store(terms.outputs, vector * lanes + Index.lane(lanes), exists)
    return builder.finish("columns", ceil_div(vectors, threads), threads)


class BlockReducer:
    """Combines a vector from each thread of a block with those of the threads a multiple of `across` away."""

    def __init__(self, builder: Builder, threads: int, across: int, lanes: int) -> None:
        self.builder, self.across, self.lanes = builder, across, lanes
        self.width = maximum(across, WARP)  # Of the threads that make one part of each total.
        self.parts = threads // self.width
        self.count = (threads if is_sized(across) else self.parts * across) * lanes
        self.shared: dict[DType, Memory] = {}

    def fold(self, how: str, value: Value) -> Value:
        """The result is right in the first `across` threads."""
        builder, across, lanes = self.builder, self.across, self.lanes
        value = across_threads(value, partial(combine, how), across, WARP)
        if is_same(self.parts, 1):
            return value
        if value.dtype in self.shared:
            barrier(builder)
        else:
            self.shared[value.dtype] = builder.shared_memory(value.dtype, self.count)
        memory, result = self.shared[value.dtype], builder.variable(value)
        part, place = divide(builder.thread(), self.width)
        with builder.when(place < across):
            builder.store(memory, (part * across + place) * lanes, value, align=lanes)
        barrier(builder)

        def joined(total: Value, other: IntLike) -> Value:
            return combine(how, total, builder.load(memory, (other * across + place) * lanes, lanes, align=lanes))

        with builder.when(builder.thread() < across):
            if is_sized(across):
                with builder.loop(1, self.parts) as other:
                    result.set(joined(result.get(), other))
            else:
                result.set(reduce(joined, range(1, self.parts), value))
        return result.get()


def _columns(terms: Terms, space: AnySpace) -> Kernel:
    builder, spec = terms.builder, terms.spec
    outer, length, inner = space[:3]
    (phase,) = spec.phases()
    lanes = constant_factor(widest_lanes(spec), inner)
    vectors = outer * inner // lanes
    across = threads_across_columns(length)
    down = BLOCK // across
    thread_down, thread_across = divide(builder.thread(), across)
    vector, exists = clamped(builder.program_id() * across + thread_across, vectors, across)
    outer_index, column = (vector * lanes + Index.lane(lanes)).divmod(inner)

    def over_column(visit: Visit) -> None:
        def at_row(row: Index, valid: Value | bool) -> None:
            visit((outer_index * length + row) * inner + column, valid)

        if isinstance((rows := Column(builder, space, outer_index)).length, Value):
            with _own_numbers(rows.length, thread_down, down, UNROLLED_TRIPS) as row:
                visit(rows.row(row) * inner + column, True)
        else:
            _share_out(builder, length, thread_down, down, at_row)

    reducer = BlockReducer(builder, BLOCK, across, lanes)
    for number, (total,) in _accumulate(terms, phase, lanes, over_column).items():
        terms.given[number] = reducer.fold(spec.terms[number].op, total)
    with builder.when(both(exists, thread_down.equals(0))):
        terms.store(terms.outputs, vector * lanes + Index.lane(lanes))
    return builder.finish("columns", ceil_div(vectors, across), BLOCK)
