"""Packed, cache-blocked matmul on a processor, with a fused epilogue.

Every result is one chain of fused multiply-adds in K order, so it depends on neither the tiling nor the threads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from parigrad.core.dtypes import float32, int64
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.cpu.fused import LANES, over_block
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.cpu.tiles import multiply_accumulate, transposed, zero_tile
from parigrad.kernels.indices import Index, coordinates
from parigrad.kernels.ir import Builder, Kernel, Memory, Value
from parigrad.kernels.layout import Layout
from parigrad.kernels.narrow import read, rounded
from parigrad.kernels.specs import Call
from parigrad.kernels.terms import Terms

_MOST_DEPTH = 512  # A strip of the left operand this deep stays in the level-1 cache.
_LEAST_TASK_PRODUCTS = 1 << 18
_LINE = 16  # Floats in a cache line.


class Blocking(NamedTuple):
    tile_rows: int
    tile_columns: int
    rows: int
    columns: int
    depth: int


def choose_blocking(batch: int, m: int, n: int, k: int, packs_left: bool, processor: Processor) -> Blocking:
    """The cheapest way to cut the product into tasks whose packed blocks fit the level-2 cache."""
    lanes = processor.lanes
    vectors = min(4 if processor.registers == 32 else 2, ceil_div(n, lanes))
    tile_columns = vectors * lanes
    most_rows = min(12, (processor.registers - vectors - 2) // vectors)
    tile_rows = ceil_div(m, ceil_div(m, most_rows))
    depth = min(k, round_up(ceil_div(k, ceil_div(k, _MOST_DEPTH)), LANES))
    budget = processor.cache_bytes // 8  # Floats in half of the cache.
    threads = max(1, min(processor.threads, batch * m * n * k // _LEAST_TASK_PRODUCTS))

    def cuts(extent: int, unit: int) -> list[int]:
        parts = [*range(1, 17), *(threads << power for power in range(20))]
        return sorted({round_up(ceil_div(extent, count), unit) for count in parts}, reverse=True)

    def cost(rows: int, columns: int) -> float:
        # In multiply-adds: packing an element costs about as much as a vector of them, and a plain read half that.
        work = rows * columns + lanes * (columns + rows * (1 if packs_left else 0.5))
        # Equal shares only; a last, smaller task would otherwise look free.
        return ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), threads) * work

    fitting = [
        (rows, columns)
        for rows in cuts(m, tile_rows)
        for columns in cuts(n, math.lcm(tile_columns, LANES))
        if columns * depth <= budget
        and (not packs_left or rows * depth <= 2 * budget)
        and (depth == k or rows * columns <= 2 * budget)
    ]
    return Blocking(tile_rows, tile_columns, *min(fitting, key=lambda pair: cost(*pair)), depth)


@dataclass(frozen=True)
class _Side:
    """One operand as a matrix [extent, depth], where extent is M or N."""

    memory: Memory
    origin: Value
    extent: int
    stride: int
    depth_stride: int

    def place(self, position: Value, k: Value | int) -> Value:
        return self.origin + position * self.stride + k * self.depth_stride


def _pack(
    side: _Side,
    into: Memory,
    first: Value,
    count: Value,
    width: int,
    k0: Value,
    depth: Value,
    sizes: tuple[int, int, int],
) -> None:
    """Copies `count` positions from `first` as float32 panels [depth, width], padded with zeros."""
    builder = side.origin.builder
    lanes, most_depth, whole_depth = sizes
    pieces = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]

    def over_panels(visit: Callable[[Value, int], None]) -> None:
        tail = side.extent % width
        if side.extent >= width:
            with builder.loop(0, count - (width - 1), width) as panel:
                visit(panel, width)
        if tail:
            with builder.when((first + count).equals(side.extent)):
                visit(count - tail, tail)

    def copy_row(panel: Value, valid: int, k: Value) -> None:
        for start, size in pieces:
            value = builder.const(0, float32, size)
            if start < valid:
                place = side.place(first + panel + start, k0 + k)
                value = read(side.memory, place, min(size, valid - start), side.stride).padded(size)
            builder.store(into, panel * most_depth + k * width + start, value)

    def transpose_panel(panel: Value, valid: int) -> None:
        for start, size in pieces:
            with builder.loop(0, depth - (lanes - 1), lanes) as k:
                rows = [
                    read(side.memory, side.place(first + panel, k0 + k) + (start + row) * side.stride, lanes)
                    if start + row < valid and row < size
                    else builder.const(0, float32, lanes)
                    for row in range(lanes)
                ]
                for step, value in enumerate(transposed(rows)):
                    builder.store(
                        into, panel * most_depth + k * width + (step * width + start), value.shuffle(range(size))
                    )
        if whole_depth % lanes:
            with builder.loop(depth & -lanes, depth) as k:
                copy_row(panel, valid, k)

    if side.depth_stride == 1 and side.stride != 1:
        over_panels(transpose_panel)
    else:
        with builder.loop(0, depth) as k:
            over_panels(lambda panel, valid: copy_row(panel, valid, k))


def matmul_kernel(call: Call, processor: Processor) -> Kernel:
    assert call.epilogue is not None
    builder, lanes = Builder(int64), processor.lanes
    a, b = call.operands
    *batch_shape, m, k = a.shape
    batch, n = math.prod(batch_shape), b.shape[-1]
    # A float32 left operand with contiguous rows is read where it lies, one broadcast element at a time.
    packs_left = a.dtype is not float32 or a.layout.strides[-1] != 1
    tile_rows, tile_columns, rows, columns, depth = choose_blocking(batch, m, n, k, packs_left, processor)
    grid = (batch, ceil_div(m, rows), ceil_div(n, columns))
    matrix, row_block, column_block = coordinates(builder.task(), grid)

    def side(layout: Layout, memory: Memory, axis: int, depth_axis: int) -> _Side:
        origin = Index.of(matrix, batch).through(Layout(layout.shape[:-2], layout.strides[:-2], layout.offset))
        return _Side(memory, origin.emit(builder), layout.shape[axis], layout.strides[axis], layout.strides[depth_axis])

    left, right = side(a.layout, builder.argument(a.dtype), -2, -1), side(b.layout, builder.argument(b.dtype), -1, -2)
    terms = Terms(builder, call.epilogue)
    (product,) = (number for number, term in enumerate(call.epilogue.terms) if term.op == "product")
    packed_right = builder.scratch(float32, columns * depth)
    packed_left = builder.scratch(float32, rows * depth if packs_left else 0)
    totals = builder.scratch(float32, (rows if depth < k else tile_rows) * columns)
    row0, column0 = row_block * rows, column_block * columns
    row_count, column_count = (m - row0).minimum(rows), (n - column0).minimum(columns)
    unroll = 4 if k % 4 == 0 else 1

    with builder.loop(0, k, depth) as k0:
        k_count = (k - k0).minimum(depth) if k % depth else builder.lift(depth)
        _pack(right, packed_right, column0, column_count, tile_columns, k0, k_count, (lanes, depth, k))
        if packs_left:
            _pack(left, packed_left, row0, row_count, tile_rows, k0, k_count, (lanes, depth, k))
        with builder.loop(0, row_count, tile_rows) as strip:
            # Read in place, a last strip that would stick out moves back, and its first rows are not used.
            top = row0 + strip if packs_left else (row0 + strip).minimum(m - tile_rows)
            strip_totals = strip * columns if depth < k else builder.lift(0)

            def left_at(row: int, step: Value) -> Value:
                if packs_left:
                    return builder.load(packed_left, strip * depth + step * tile_rows + row)
                return builder.load(left.memory, left.place(top, k0) + step + row * left.stride)

            with builder.loop(0, column_count, tile_columns) as panel:
                tile = zero_tile(builder, tile_rows, tile_columns // lanes, lanes)
                places = [
                    (total, strip_totals + panel + (row * columns + vector * lanes))
                    for row, variables in enumerate(tile)
                    for vector, total in enumerate(variables)
                ]
                if depth < k:
                    with builder.when(k0 > 0):
                        for total, place in places:
                            total.set(builder.load(totals, place, lanes))
                multiply_accumulate(
                    tile,
                    k_count,
                    left_at,
                    lambda step, vector: builder.load(
                        packed_right, panel * depth + step * tile_columns + vector * lanes, lanes
                    ),
                    unroll,
                )
                for total, place in places:
                    builder.store(totals, place, total.get())

            with (
                builder.when(depth == k or k0 + depth >= k),
                builder.loop(row0 + strip, (top + tile_rows).minimum(m)) as row_number,
            ):

                def finish(column: Index) -> None:
                    split = column.split_lane()
                    assert split is not None
                    place = strip_totals + (row_number - top) * columns - column0 + split[0].emit(builder)
                    terms.given[product] = rounded(builder.load(totals, place, column.lanes), call.results[0].dtype)
                    terms.store(terms.outputs, (Index.of(matrix, batch) * m + Index.of(row_number, m)) * n + column)

                over_block(builder, n, column_block, columns, finish)
    return builder.finish("matmul", math.prod(grid))
