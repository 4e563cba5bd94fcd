"""Loops for fused kernels on a processor: maps, transposing maps, row reductions and column reductions."""

import math
from collections.abc import Callable

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides, if_at_least, is_at_least, is_same, is_sized, maximum, minimum
from parigrad.ir.arithmetic import ELEMENTARY
from parigrad.ir.columns import Column
from parigrad.ir.combine import ROW_TOTALS, combine, fold_lanes
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import transposed
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import AnySpace, Fused, RaggedSpace, Space
from parigrad.ir.terms import Terms
from parigrad.ir.transposes import Grain, transposed_views

# The same on every processor, so that sums keep one order. LLVM splits it over narrower registers.
LANES = ROW_TOTALS
PROGRAM_ELEMENTS = 16384  # Some microseconds of work, against a fraction of one to start a program.
_UNROLLED_TERMS = 400  # Short rows are unrolled, which keeps them in registers from pass to pass.
_COLUMN_BLOCK = 2048
_ROWS_AT_ONCE = 8
_UNCACHED_ELEMENTS = 1 << 22  # Smaller arrays are likely to be in a cache, where prefetching only costs.
_LONGEST_KEPT_ROW = 1 << 16
_SHORTEST_RUN = 4  # Gathers are quicker than vectors of fewer lanes.
_TILE = 128  # Runs of 512 bytes both ways. Tiles of 64 and of 512 measured slower.


def fused_kernel(spec: Fused, processor: Processor) -> Kernel:
    terms = Terms(Builder(int64, multiplies_to_divide=lambda: spec.largest < 2**30), spec)
    if spec.space is not None:
        if spec.space.inner > 1:
            return _columns(terms, spec.space, processor.threads)
        return _rows(terms, spec.space) if isinstance(spec.space, Space) else _chunks(terms, spec.space)
    if (found := transposed_views(spec)) is not None:
        return _tiles(terms, *found)
    run = spec.run_length()
    if is_same(run, spec.size) or is_at_least(_SHORTEST_RUN - 1, run):
        return _map(terms)
    if not is_sized(run) and run % LANES:
        return _rows(terms, Space(spec.size // run, run, 1))
    return _runs(terms, run) if _divides_by_sizes(spec) else _map(terms)


def _divides_by_sizes(spec: Fused) -> bool:
    """Whether finding an element takes a division by a run-time size, which is many times slower than by a constant."""
    divisors = [extent for term in spec.terms if term.op == "view" for extent, _ in term.attr.runs()[1:]]
    return is_sized(*divisors) or any(term.op in ("take", "concat") and is_sized(term.size) for term in spec.terms)


def over_tail(builder: Builder, extent: int, visit: Callable[[Index], None]) -> None:
    """Visits the elements that are left after whole vectors, if any. A run-time number of them takes a mask."""
    tail = extent % LANES
    if is_sized(tail):
        with builder.masked(tail, LANES):
            visit(Index.lane(LANES, tail) + (extent - tail))
    elif tail:
        visit(Index.lane(tail) + (extent - tail))


def over_block(builder: Builder, extent: int, block: Value, span: int, visit: Callable[[Index], None]) -> None:
    """Visits block number `block` of `extent` elements in vectors, the last of which may be short."""
    whole, step = extent // LANES, span // LANES
    if not is_same(whole, 0):
        end = block * step + step
        with builder.loop(block * step, end if divides(span, extent) else end.minimum(whole)) as i:
            visit(Index.of(i, whole) * LANES + Index.lane(LANES))
    if not divides(LANES, extent):
        with builder.when(is_at_least(span, extent) or block.equals((extent - 1) // span)):
            over_tail(builder, extent, visit)


def _broken_run(spec: Fused, length: int) -> int | None:
    """The elements between the breaks within a row, if a vector would need divisions or a gather to find its place."""
    if divides(length, run := spec.run_length()):
        return None
    return run if is_sized(run) or (run % LANES and run >= 2 * LANES) else None


def _over_runs(
    terms: Terms, length: int, run: int, first: Value, vectors: IntLike, visit: Callable[[Index], None]
) -> None:
    """Visits whole vectors of a row from element `first` on, in order. Only one that crosses a break divides."""
    builder, size = terms.builder, terms.spec.size
    end, place = first + builder.lift(vectors) * LANES, builder.variable(first)
    with builder.loop(divide(first, run)[0], divide(end + (run - 1), run)[0]) as number:
        start, stop = place.get(), (number * run + run).minimum(end)
        inside = (stop - start).maximum(0) & -LANES
        with builder.loop(start - number * run, start - number * run + inside, LANES) as within:
            visit(Index.of(number, size // run) * run + Index.of(within, run - LANES + 1) + Index.lane(LANES))
        place.set(start + inside)
        if not (divides(LANES, run) and divides(LANES, length)):
            with builder.when(start + inside < stop):
                visit(Index.of(place.get(), size - LANES + 1) + Index.lane(LANES))
                place.set(start + inside + LANES)


def _prefetch(terms: Terms, read_at: Index, written_at: Index) -> None:
    """Keeps memory busy during a pass over a row that is in the cache already."""
    spec = terms.spec
    loaded = [terms.inputs[term.attr] for term in spec.terms if term.op == "load" and is_same(term.size, spec.size)]
    stored = [terms.outputs[number] for number in terms.outputs_of_size(spec.size)]
    for memories, index in ((loaded, read_at), (stored, written_at)):
        for memory in memories:
            terms.builder.prefetch(memory, index.first_lane().emit(terms.builder))


def _worth_keeping(spec: Fused, phase: list[int]) -> list[int]:
    """The elementary functions that these reductions take in and that are needed again, such as softmax's `exp`."""
    uses = [*spec.outputs, *(arg for term in spec.terms for arg in term.args)]
    operands = dict.fromkeys(spec.terms[number].args[0] for number in phase)
    return [number for number in operands if spec.terms[number].op in ELEMENTARY and uses.count(number) > 1]


def _map(terms: Terms) -> Kernel:
    builder, size = terms.builder, terms.spec.size
    over_block(builder, size, builder.program_id(), PROGRAM_ELEMENTS, lambda index: terms.store(terms.outputs, index))
    return builder.finish("map", ceil_div(size, PROGRAM_ELEMENTS))


def _runs(terms: Terms, length: int) -> Kernel:
    """A map in runs that no view breaks up, so that it divides by run-time sizes only once for each."""
    builder, rows = terms.builder, terms.spec.size // length
    rows_per_program, blocks = _per_program(rows, length), ceil_div(length, PROGRAM_ELEMENTS)
    group, block = divide(builder.program_id(), blocks)
    first = group * rows_per_program
    with builder.loop(first, (first + rows_per_program).minimum(rows)) as row:
        start = Index.of(row, rows) * length
        over_block(builder, length, block, PROGRAM_ELEMENTS, lambda at: terms.store(terms.outputs, start + at))
    return builder.finish("map", ceil_div(rows, rows_per_program) * blocks)


def _tiles(terms: Terms, grain: Grain, views: list[int]) -> Kernel:
    """Turns a tile of each view in scratch, a strip at a time, so that reads and writes both run along memory."""
    builder = terms.builder
    height, width = (_TILE if is_sized(n) else min(_TILE, round_up(n, LANES)) for n in (grain.rows, grain.columns))
    counts = grain.planes, ceil_div(grain.rows, height), ceil_div(grain.columns, width)
    plane, down, across = coordinates(builder.program_id(), counts)
    top, left = down * height, across * width
    bottom, right = (top + height).minimum(grain.rows), (left + width).minimum(grain.columns)
    pitch = width + LANES  # Rows a power of two apart would fight over the same cache sets.
    tiles = {view: builder.shared_memory(terms.spec.terms[view].dtype, height * pitch) for view in views}

    def fill_strip(rows: Index) -> None:
        value = terms.at(view, grain.element(plane, rows, Index.of(column, grain.columns))).splat(rows.lanes)
        write(strip, (column - first) * height - top + rows.first_lane().emit(builder), value)

    def store(columns: Index) -> None:
        index = grain.element(plane, Index.of(row, grain.rows), columns)
        place = (row - top) * pitch - left + columns.first_lane().emit(builder)
        for view, tile in tiles.items():
            terms.supply(view, index, read(tile, place, columns.lanes))
        terms.store(terms.outputs, index)

    for view in views:
        strip = builder.shared_memory(tiles[view].dtype, LANES * height)
        with builder.loop(left, right, LANES) as first:
            with builder.loop(first, (first + LANES).minimum(right)) as column:
                over_block(builder, grain.rows, down, height, fill_strip)
            with builder.loop(0, bottom - top, LANES) as row:
                square = [builder.load(strip, row + lane * height, LANES) for lane in range(LANES)]
                for lane, vector in enumerate(transposed(square)):
                    builder.store(tiles[view], row * pitch + (first - left) + lane * pitch, vector)
    with builder.loop(top, bottom) as row:
        over_block(builder, grain.columns, across, width, store)
    return builder.finish("tiles", math.prod(counts))


def _chunks(terms: Terms, space: RaggedSpace) -> Kernel:
    """Reduces each chunk of long rows as `_rows` would a row."""
    builder, spec = terms.builder, terms.spec
    (phase,), per_program = spec.phases(), _per_program(space.outer, space.length)
    first = builder.program_id() * per_program
    with builder.loop(first, (first + per_program).minimum(space.outer)) as counter:
        number = Index.of(counter, space.outer)
        row, chunk = number.divmod(space.chunks)
        totals = {n: builder.variable(terms.start(n, LANES)) for n in phase}

        def visit(columns: Index) -> None:
            _accumulate(terms, totals, row * space.extent + columns)
            terms.store(terms.outputs_of_size(spec.size), row * space.extent + columns)

        block, start = chunk.emit(builder), row * space.extent
        if (run := _broken_run(spec, space.extent)) is None:
            over_block(builder, space.extent, block, space.length, visit)
        else:
            vectors = (space.extent // LANES - block * (space.length // LANES)).minimum(space.length // LANES)
            _over_runs(
                terms,
                space.extent,
                run,
                start.emit(builder) + block * space.length,
                vectors,
                lambda at: visit(at + start * -1),
            )
            with builder.when(block.equals((space.extent - 1) // space.length)):
                over_tail(builder, space.extent, visit)
        _fold(terms, totals)
        terms.store(terms.outputs_of_size(space.outer), number)
    return builder.finish("rows", ceil_div(space.outer, per_program))


def _accumulate(terms: Terms, totals: dict[int, Value], index: Index) -> None:
    mask = terms.builder.mask
    for number, total in totals.items():
        value, fill = terms.reduced_at(number, index), terms.start(number, 1)
        value = value.padded(LANES, fill.attr) if mask is None else mask.select(value, fill)
        total.set(combine(terms.spec.terms[number].op, total.get(), value))


def _fold(terms: Terms, totals: dict[int, Value]) -> None:
    terms.given |= {number: fold_lanes(terms.spec.terms[number].op, total.get()) for number, total in totals.items()}


def _per_program(count: int, elements: int) -> int:
    """How many of `count` pieces of work one program takes, if each has so many elements."""
    most = maximum(1, PROGRAM_ELEMENTS // elements)
    return most if is_sized(count) else minimum(count, most)


def _rows(terms: Terms, space: Space) -> Kernel:
    builder, spec = terms.builder, terms.spec
    rows, length, _ = space
    sums, full = spec.partial_column_sums, terms.outputs_of_size(spec.size)
    rows_per_program = spec.terms[sums[0]].attr if sums else _per_program(rows, length)
    whole, phases = length // LANES, spec.phases()
    is_unrolled = not is_sized(length) and whole * len(spec.terms) <= _UNROLLED_TERMS
    kept: dict[int, Memory] = {}

    def over_row(start: Index, visit: Callable[[Index], None]) -> None:
        def at_columns(columns: Index) -> None:
            for number, memory in kept.items():
                terms.supply(number, start + columns, read(memory, columns.first_lane().emit(builder), columns.lanes))
            visit(columns)

        if is_unrolled:
            for vector in range(whole):
                at_columns(Index.lane(LANES) + vector * LANES)
        elif (run := _broken_run(spec, length)) is not None:
            _over_runs(terms, length, run, start.emit(builder), whole, lambda index: at_columns(index + start * -1))
        else:
            with builder.loop(0, whole) as counter:
                at_columns(Index.of(counter, whole) * LANES + Index.lane(LANES))
        over_tail(builder, length, at_columns)

    def reduce_row(start: Index, phase: list[int]) -> None:
        totals = {number: builder.variable(terms.start(number, LANES)) for number in phase}
        costly = [] if is_unrolled else [n for n in _worth_keeping(spec, phase) if length <= _LONGEST_KEPT_ROW]
        keeping = {number: builder.shared_memory(spec.terms[number].dtype, length) for number in costly}

        def accumulate(columns: Index) -> None:
            index = start + columns
            if len(phases) > 1 and phase is phases[-1] and spec.size >= _UNCACHED_ELEMENTS:
                _prefetch(terms, index + length, index)
            _accumulate(terms, totals, index)
            for number, memory in keeping.items():
                write(memory, columns.first_lane().emit(builder), terms.at(number, index).splat(columns.lanes))

        over_row(start, accumulate)
        kept.update(keeping)
        _fold(terms, totals)

    def in_row_tile(columns: Index) -> Value:
        return builder.program_id() * length + columns.first_lane().emit(builder)

    def clear_sums(columns: Index) -> None:
        for number in sums:
            write(
                terms.outputs[number], in_row_tile(columns), builder.const(0, spec.terms[number].dtype, columns.lanes)
            )

    def finish_row(columns: Index) -> None:
        index = row * length + columns
        for number in sums:
            total = read(terms.outputs[number], in_row_tile(columns), columns.lanes)
            write(terms.outputs[number], in_row_tile(columns), combine("sum", total, terms.reduced_at(number, index)))
        terms.store(full, index)

    if sums:
        over_row(Index(), clear_sums)
    first = builder.program_id() * rows_per_program
    with builder.loop(first, (first + rows_per_program).minimum(rows)) as counter:
        row = Index.of(counter, rows)
        for phase in phases:
            reduce_row(row * length, phase)
        terms.store(terms.outputs_of_size(rows), row)
        if full or sums:
            over_row(row * length, finish_row)
    return builder.finish("rows", ceil_div(rows, rows_per_program))


def column_span(space: AnySpace, threads: int) -> int:
    """How many columns one program walks down."""
    outer, length, inner = space[:3]
    blocks = ceil_div(inner, _COLUMN_BLOCK)
    if_few = if_at_least(threads * PROGRAM_ELEMENTS, length * inner, blocks, round_up(blocks, threads))
    blocks = if_at_least(outer, threads, blocks, if_few)
    return ceil_div(inner, blocks * LANES) * LANES


def _columns(terms: Terms, space: AnySpace, threads: int) -> Kernel:
    """Streams rows through running totals in scratch, which reads memory in order."""
    builder, spec = terms.builder, terms.spec
    outer, length, inner = space[:3]
    (phase,) = spec.phases()
    span = column_span(space, threads)
    blocks = ceil_div(inner, span)
    outer_per_program = _per_program(outer, length * inner)
    outer_block, block = divide(builder.program_id(), blocks)
    totals = {number: builder.shared_memory(spec.terms[number].dtype, span) for number in phase}

    def slot(column: Index) -> Value:
        return column.first_lane().emit(builder) - block * span

    def clear(column: Index) -> None:
        for number, memory in totals.items():
            builder.store(memory, slot(column), terms.start(number, column.lanes))

    def accumulate(first_row: Index, count: int) -> None:
        def visit(column: Index) -> None:
            for number, memory in totals.items():
                total = builder.load(memory, slot(column), column.lanes)
                for row in range(count):
                    value = terms.reduced_at(number, (first_row + row) * inner + column)
                    total = combine(spec.terms[number].op, total, value)
                builder.store(memory, slot(column), total)

        over_block(builder, inner, block, span, visit)

    def finish(column: Index) -> None:
        terms.given = {number: builder.load(memory, slot(column), column.lanes) for number, memory in totals.items()}
        terms.store(terms.outputs, outer_index * inner + column)

    with builder.loop(
        outer_block * outer_per_program, (outer_block * outer_per_program + outer_per_program).minimum(outer)
    ) as counter:
        outer_index = Index.of(counter, outer)
        over_block(builder, inner, block, span, clear)
        column = Column(builder, space, outer_index)
        if isinstance(column.length, Value):
            whole = column.length & -_ROWS_AT_ONCE
            for start, stop, count in ((0, whole, _ROWS_AT_ONCE), (whole, column.length, 1)):
                with builder.loop(start, stop, count) as row:
                    accumulate(column.row(row, count), count)
        else:
            groups, left = divmod(length, _ROWS_AT_ONCE)
            if groups:
                with builder.loop(0, groups) as group:
                    accumulate(outer_index * length + Index.of(group, groups) * _ROWS_AT_ONCE, _ROWS_AT_ONCE)
            if left:
                accumulate(outer_index * length + groups * _ROWS_AT_ONCE, left)
        over_block(builder, inner, block, span, finish)
    return builder.finish("columns", ceil_div(outer, outer_per_program) * blocks)
