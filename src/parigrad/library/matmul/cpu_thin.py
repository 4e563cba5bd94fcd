"""Matmul with few rows or columns (GEMV) on a processor. The large matrix streams by once, from where it lies.

Packing it would cost more than the arithmetic. The order of each sum depends on shapes and layouts alone.
"""

import math
from collections.abc import Callable

from parigrad.core.dtypes import int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides, is_at_least, is_same, is_sized, minimum
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.fused import LANES, over_block
from parigrad.ir.cpu.processor import Processor, Template
from parigrad.ir.cpu.tiles import even_size, multiply_accumulate, read_padded, tile_variables
from parigrad.ir.indices import Index, coordinates
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.matmul.common import Product, all_within

FEW = 16  # Rows or columns.
SHORTEST = 32  # The other two extents are this or more.
NARROW = 12  # Columns. More fill enough of a vector for the packed GEMM to be faster.
_MANY_ELEMENTS = 1 << 16
_ACCUMULATORS = 12  # With the operands they fill sixteen registers.
_STREAMS = 8  # Rows of the large matrix that are read side by side, which a processor's prefetcher can follow.
_DOT_BYTES = 32  # The same on every processor, so that sums keep one order.
_PROGRAM_ELEMENTS = 1 << 15
_TOTALS = 1 << 14


def _suits_dots(m: int, k: int, n: int) -> bool:
    """Whether a product whose operands both run along K has its lanes run that way too, which reorders its sums."""
    deep = (k, SHORTEST, None)
    if m == 1 or all_within((n, 1, NARROW), deep):
        return k >= SHORTEST
    return all_within((m, 1, FEW), (n, SHORTEST, None), deep)


def _suits_rows(m: int, k: int, n: int) -> bool:
    """The packed GEMM gives the same bits, so a run-time size gets a second kernel only where that gains much."""
    if is_at_least(SHORTEST - 1, n) or (m != 1 and is_at_least(SHORTEST - 1, k)):
        return False
    return all_within((m, 1, FEW), (k * n, _MANY_ELEMENTS if is_sized(m) else 1, None))


def thin_template(a: Layout, b: Layout, in_k_order: bool = False) -> Template | None:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.strides[-1] == b.strides[-2] == 1 and not in_k_order and _suits_dots(m, k, n):
        return _dots_kernel
    return _rows_kernel if b.strides[-1] == 1 and _suits_rows(m, k, n) else None


def finish_row(
    product: Product, matrix: Index, row: Value, block: Value, span: int, totals: Memory, first: Value
) -> None:
    """The epilogue of block number `block` of a row, whose totals start at `first`."""
    builder = product.builder

    def finish(column: Index) -> None:
        split = column.split_lane()
        assert split is not None
        place = first - block * span + split[0].emit(builder)
        product.finish(matrix, row, column, builder.load(totals, place, column.lanes))

    over_block(builder, product.n, block, span, finish)


def _in_pieces(
    builder: Builder, extent: int, block: Value, span: int, size: int, visit: Callable[[Value, int], None]
) -> None:
    """Gives `visit` the start and the size of each piece of a block. `size` divides `span`, if there are several.

    The size of the last piece may be known only at run time.
    """
    whole = extent - extent % size
    if not is_same(whole, 0):
        with builder.loop(block * span, (block * span + span).minimum(whole), size) as first:
            visit(first, size)
    if not divides(size, extent):
        is_last = is_at_least(span, extent) or block.equals(whole // span)
        with builder.when(is_last), builder.when(not is_sized(extent - whole) or builder.lift(whole) < extent):
            visit(builder.lift(whole), extent - whole)


def _in_tiles(
    builder: Builder, extent: int, block: Value, span: int, size: int, visit: Callable[[Value, int], None]
) -> None:
    """As `_in_pieces`, but the last piece of a run-time extent is whole too, and sticks out."""
    if not is_sized(extent):
        _in_pieces(builder, extent, block, span, size, visit)
        return
    with builder.loop(block * span, (block * span + span).minimum(extent), size) as first:
        visit(first, size)


def _within(position: Value, extent: int) -> Value:
    return position.minimum(extent - 1) if is_sized(extent) else position


def _rows_kernel(call: Call, processor: Processor) -> Kernel:
    """Adds multiples of the right operand's rows to totals in the cache, in K order."""
    builder, (a, b) = Builder(int64), (operand.layout for operand in call.operands[:2])
    product, dtype = Product(builder, call), widened(call.operands[0].dtype)
    m, n, k, lanes = product.m, product.n, product.k, processor.lanes * 4 // dtype.itemsize
    rows = even_size(m, 4 if is_sized(m) else _ACCUMULATORS // 2)
    width = lanes * (4 if rows * 4 < _ACCUMULATORS else 2)
    height = round_up(m, rows) if is_sized(m) else m
    programs = minimum(ceil_div(processor.threads, product.batch), ceil_div(n * product.depth, _PROGRAM_ELEMENTS))
    span = round_up(ceil_div(n, round_up(ceil_div(m * n, _TOTALS), programs)), math.lcm(width, LANES))
    number, block = coordinates(builder.program_id(), (product.batch, ceil_div(n, span)))
    matrix, spacing = Index.of(number, product.batch), span + LANES
    left, right = product.origin(0, matrix), product.origin(1, matrix)
    totals, factors = builder.shared_memory(dtype, height * spacing), builder.shared_memory(dtype, height * _STREAMS)
    sums = builder.shared_memory(dtype, height * spacing) if product.chunk else totals  # Of chunks.
    with builder.loop(0, height * spacing, lanes) as place:
        for memory in dict.fromkeys([totals, sums]):
            builder.store(memory, place, builder.const(0, dtype, lanes))

    def add_rows(k0: Value, depth: int) -> None:
        if is_sized(depth):
            with builder.loop(k0, k) as step:
                add_rows(step, 1)
            return
        with builder.loop(0, height) as row:
            place = left + _within(row, m) * a.strides[-2] + k0 * a.strides[-1]
            builder.store(factors, row * _STREAMS, read(product.memories[0], place, depth, a.strides[-1]))

        def add_tile(column: Value, count: int, top: Value, height: int) -> None:
            corner, first = right + k0 * b.strides[-2] + column, top * spacing + (column - block * span)
            tile = tile_variables(
                builder,
                height,
                width // lanes if is_sized(count) else ceil_div(count, lanes),
                lambda row, vector: builder.load(totals, first + (row * spacing + vector * lanes), lanes),
            )

            def right_at(step: Value, vector: int) -> Value:
                place = corner + (step * b.strides[-2] + vector * lanes)
                return read_padded(product.memories[1], place, count - vector * lanes, lanes)

            def left_at(row: int, step: Value) -> Value:
                return builder.load(factors, top * _STREAMS + (step + row * _STREAMS))

            multiply_accumulate(tile, depth, left_at, right_at, unroll=1 if is_sized(count) else depth)
            for row, variables in enumerate(tile):
                for vector, total in enumerate(variables):
                    builder.store(totals, first + (row * spacing + vector * lanes), total.get())

        def add_columns(column: Value, count: int) -> None:
            _in_tiles(builder, m, builder.lift(0), m, rows, lambda *down: add_tile(column, count, *down))

        _in_pieces(builder, n, block, span, width, add_columns)

    if product.chunk:
        with builder.loop(0, ceil_div(k, product.chunk)) as chunk:
            _in_pieces(builder, k, chunk, product.chunk, _STREAMS, add_rows)
            with builder.loop(0, height * spacing, lanes) as place:
                builder.store(sums, place, builder.load(sums, place, lanes) + builder.load(totals, place, lanes))
                builder.store(totals, place, builder.const(0, dtype, lanes))
    else:
        _in_pieces(builder, k, product.part(matrix), product.depth, _STREAMS, add_rows)
    with builder.loop(0, m) as row:
        finish_row(product, matrix, row, block, span, sums, row * spacing)
    return builder.finish("matmul", product.batch * ceil_div(n, span))


def _dots_kernel(call: Call, processor: Processor) -> Kernel:
    """Both operands run along K, and so do the lanes, which are summed at the end."""
    builder, (a, b) = Builder(int64), (operand.layout for operand in call.operands[:2])
    product, dtype = Product(builder, call), widened(call.operands[0].dtype)
    m, n, k, lanes = product.m, product.n, product.k, _DOT_BYTES // dtype.itemsize
    is_wide = n > NARROW if is_sized(m) else m <= (FEW if is_sized(n) else n)
    short = even_size(m if is_wide else n, 4)
    long = min(_STREAMS, _ACCUMULATORS // short)
    cut = round_up(ceil_div(_PROGRAM_ELEMENTS, product.depth), math.lcm(long, LANES))
    (rows, columns), (height, span) = ((short, long), (m, cut)) if is_wide else ((long, short), (cut, LANES))
    height = FEW if is_wide and is_sized(m) else height
    grid = (product.batch, ceil_div(m, height), ceil_div(n, span))
    number, row_block, block = coordinates(builder.program_id(), grid)
    matrix, totals = Index.of(number, product.batch), builder.shared_memory(dtype, height * span)
    left, right = product.origin(0, matrix), product.origin(1, matrix)

    def multiply(top: Value, row_count: int, column: Value, column_count: int) -> None:
        tile = tile_variables(builder, row_count, column_count, lambda *_: builder.const(0, dtype, lanes))

        def starts(origin: Value, first: Value, lines: int, extent: int, stride: int, k0: Value) -> list[Value]:
            if is_sized(extent):
                return [origin + _within(first + line, extent) * stride + k0 for line in range(lines)]
            return [origin + first * stride + k0 + line * stride for line in range(lines)]

        def accumulate(k0: Value, count: int) -> None:
            places = (
                starts(left, top, row_count, m, a.strides[-2], k0),
                starts(right, column, column_count, n, b.strides[-1], k0),
            )
            lefts, rights = (
                [read_padded(memory, place, count, lanes) for place in lines]
                for memory, lines in zip(product.memories, places, strict=False)
            )
            for variables, x in zip(tile, lefts, strict=True):
                for total, y in zip(variables, rights, strict=True):
                    total.set(builder.fma(x, y, total.get()))

        _in_pieces(builder, k, product.part(matrix), product.depth, lanes, accumulate)
        first = (top - row_block * height) * span + (column - block * span)
        for row, variables in enumerate(tile):
            for step, total in enumerate(variables):
                builder.store(totals, first + (row * span + step), fold_lanes("sum", total.get()))

    # The long side's loop is the outer one, so that its lines are still in the cache when they are read again.
    down, across = (m, row_block, height, rows), (n, block, span, columns)
    if is_wide:
        _in_tiles(builder, *across, lambda *at: _in_tiles(builder, *down, lambda *top: multiply(*top, *at)))
    else:
        _in_tiles(builder, *down, lambda *top: _in_tiles(builder, *across, lambda *at: multiply(*top, *at)))
    with builder.loop(row_block * height, (row_block * height + height).minimum(m)) as row:
        finish_row(product, matrix, row, block, span, totals, (row - row_block * height) * span)
    return builder.finish("matmul", math.prod(grid))
