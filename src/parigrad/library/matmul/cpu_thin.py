"""Matmul with few rows or columns (GEMV) on a processor. The large matrix streams by once, from where it lies.

Packing it would cost more than the arithmetic. The order of each sum depends on shapes and layouts alone.
"""

import math
from collections.abc import Callable

from parigrad.core.dtypes import int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.fused import LANES, over_block
from parigrad.ir.cpu.processor import Processor, Template
from parigrad.ir.cpu.tiles import multiply_accumulate, tile_variables
from parigrad.ir.indices import Index, coordinates
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.matmul.common import Product

FEW = 16  # Rows or columns.
_SHORTEST = 32  # The other two extents are this or more.
_ACCUMULATORS = 12  # With the operands they fill sixteen registers.
_STREAMS = 8  # Rows of the large matrix that are read side by side, which a processor's prefetcher can follow.
_DOT_BYTES = 32  # The same on every processor, so that sums keep one order.
_PROGRAM_ELEMENTS = 1 << 15
_TOTALS = 1 << 14


def is_thin(m: int, k: int, n: int) -> bool:
    return min(m, n) <= FEW and min(k, max(m, n)) >= _SHORTEST


def thin_template(a: Layout, b: Layout, in_k_order: bool = False) -> Template | None:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if not is_thin(m, k, n):
        return None
    if m <= FEW and b.strides[-1] == 1:
        return _rows_kernel
    return _dots_kernel if a.strides[-1] == b.strides[-2] == 1 and not in_k_order else None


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
    """Gives `visit` the start and the size of each piece of a block. `size` divides `span`, if there are several."""
    whole = extent - extent % size
    if whole:
        with builder.loop(block * span, (block * span + span).minimum(whole), size) as first:
            visit(first, size)
    if whole < extent:
        with builder.when(extent <= span or block.equals(whole // span)):
            visit(builder.lift(whole), extent - whole)


def _even_size(extent: int, most: int) -> int:
    return ceil_div(extent, ceil_div(extent, most))


def _rows_kernel(call: Call, processor: Processor) -> Kernel:
    """Adds multiples of the right operand's rows to totals in the cache, in K order."""
    builder, (a, b) = Builder(int64), (operand.layout for operand in call.operands[:2])
    product, dtype = Product(builder, call), widened(call.operands[0].dtype)
    m, n, k, lanes = product.m, product.n, product.k, processor.lanes * 4 // dtype.itemsize
    rows = _even_size(m, _ACCUMULATORS // 2)
    width = lanes * (4 if rows * 4 < _ACCUMULATORS else 2)
    programs = min(ceil_div(processor.threads, product.batch), ceil_div(n * k, _PROGRAM_ELEMENTS))
    span = round_up(ceil_div(n, round_up(ceil_div(m * n, _TOTALS), programs)), math.lcm(width, LANES))
    number, block = coordinates(builder.program_id(), (product.batch, ceil_div(n, span)))
    matrix, spacing = Index.of(number, product.batch), span + LANES
    left, right = product.origin(0, matrix), product.origin(1, matrix)
    totals, factors = builder.shared_memory(dtype, m * spacing), builder.shared_memory(dtype, m * _STREAMS)
    with builder.loop(0, m * spacing, lanes) as place:
        builder.store(totals, place, builder.const(0, dtype, lanes))

    def add_rows(k0: Value, depth: int) -> None:
        with builder.loop(0, m) as row:
            place = left + row * a.strides[-2] + k0 * a.strides[-1]
            builder.store(factors, row * _STREAMS, read(product.memories[0], place, depth, a.strides[-1]))

        def add_tile(column: Value, count: int, top: Value, height: int) -> None:
            corner, first = right + k0 * b.strides[-2] + column, top * spacing + (column - block * span)
            tile = tile_variables(
                builder,
                height,
                ceil_div(count, lanes),
                lambda row, vector: builder.load(totals, first + (row * spacing + vector * lanes), lanes),
            )

            def right_at(step: Value, vector: int) -> Value:
                place = corner + (step * b.strides[-2] + vector * lanes)
                return read(product.memories[1], place, min(lanes, count - vector * lanes)).padded(lanes)

            def left_at(row: int, step: Value) -> Value:
                return builder.load(factors, top * _STREAMS + (step + row * _STREAMS))

            multiply_accumulate(tile, depth, left_at, right_at, unroll=depth)
            for row, variables in enumerate(tile):
                for vector, total in enumerate(variables):
                    builder.store(totals, first + (row * spacing + vector * lanes), total.get())

        def add_columns(column: Value, count: int) -> None:
            _in_pieces(builder, m, builder.lift(0), m, rows, lambda top, height: add_tile(column, count, top, height))

        _in_pieces(builder, n, block, span, width, add_columns)

    _in_pieces(builder, k, builder.lift(0), k, _STREAMS, add_rows)
    with builder.loop(0, m) as row:
        finish_row(product, matrix, row, block, span, totals, row * spacing)
    return builder.finish("matmul", product.batch * ceil_div(n, span))


def _dots_kernel(call: Call, processor: Processor) -> Kernel:
    """Both operands run along K, and so do the lanes, which are summed at the end."""
    builder, (a, b) = Builder(int64), (operand.layout for operand in call.operands[:2])
    product, dtype = Product(builder, call), widened(call.operands[0].dtype)
    m, n, k, lanes = product.m, product.n, product.k, _DOT_BYTES // dtype.itemsize
    short = _even_size(min(m, n), 4)
    long = min(_STREAMS, _ACCUMULATORS // short)
    cut = round_up(ceil_div(_PROGRAM_ELEMENTS, k), math.lcm(long, LANES))
    (rows, columns), (height, span) = ((short, long), (m, cut)) if m <= n else ((long, short), (cut, LANES))
    grid = (product.batch, ceil_div(m, height), ceil_div(n, span))
    number, row_block, block = coordinates(builder.program_id(), grid)
    matrix, totals = Index.of(number, product.batch), builder.shared_memory(dtype, height * span)
    left, right = product.origin(0, matrix), product.origin(1, matrix)

    def multiply(top: Value, row_count: int, column: Value, column_count: int) -> None:
        tile = tile_variables(builder, row_count, column_count, lambda *_: builder.const(0, dtype, lanes))

        def accumulate(k0: IntLike, count: int) -> None:
            lefts, rights = (
                [
                    read(memory, origin + first * stride + k0 + line * stride, count).padded(lanes)
                    for line in range(lines)
                ]
                for memory, origin, first, stride, lines in (
                    (product.memories[0], left, top, a.strides[-2], row_count),
                    (product.memories[1], right, column, b.strides[-1], column_count),
                )
            )
            for variables, x in zip(tile, lefts, strict=True):
                for total, y in zip(variables, rights, strict=True):
                    total.set(builder.fma(x, y, total.get()))

        _in_pieces(builder, k, builder.lift(0), k, lanes, accumulate)
        first = (top - row_block * height) * span + (column - block * span)
        for row, variables in enumerate(tile):
            for step, total in enumerate(variables):
                builder.store(totals, first + (row * span + step), fold_lanes("sum", total.get()))

    # The long side's loop is the outer one, so that its lines are still in the cache when they are read again.
    down, across = (m, row_block, height, rows), (n, block, span, columns)
    if m <= n:
        _in_pieces(builder, *across, lambda *at: _in_pieces(builder, *down, lambda *top: multiply(*top, *at)))
    else:
        _in_pieces(builder, *down, lambda *top: _in_pieces(builder, *across, lambda *at: multiply(*top, *at)))
    with builder.loop(row_block * height, (row_block * height + height).minimum(m)) as row:
        finish_row(product, matrix, row, block, span, totals, (row - row_block * height) * span)
    return builder.finish("matmul", math.prod(grid))
