"""A packed, cache-blocked GEMM on a processor, with a fused epilogue.

Every result is one chain of fused multiply-adds in K order, so it depends on neither the tiling nor the threads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from parigrad.core.dtypes import DType, int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.ir.cpu.fused import LANES
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import multiply_accumulate, tile_variables, transposed
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.impl import define_impl
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.cpu_thin import finish_row, thin_template

_MAX_DEPTH = 512  # A strip of the left operand this deep stays in the level-1 cache.
_MIN_PROGRAM_PRODUCTS = 1 << 18
_MAX_PACKED_DEPTH = 128  # With both operands packed, this leaves room in the cache for the next blocks too.
_LINE = 16  # Floats in a cache line.


class Blocking(NamedTuple):
    tile_rows: int
    tile_columns: int
    rows: int
    columns: int
    depth: int


def choose_blocking(product: Product, dtype: DType, packs_left: bool, processor: Processor) -> Blocking:
    """The cheapest way to cut the product into programs whose packed blocks fit the level-2 cache."""
    batch, m, n, k = product.batch, product.m, product.n, product.k
    lanes = processor.lanes * 4 // dtype.itemsize
    vectors = min(4 if processor.registers == 32 else 2, ceil_div(n, lanes))
    tile_columns = vectors * lanes
    max_rows = min(12, (processor.registers - vectors - 2) // vectors)
    tile_rows = ceil_div(m, ceil_div(m, max_rows))
    depth = min(k, round_up(ceil_div(k, ceil_div(k, _MAX_PACKED_DEPTH if packs_left else _MAX_DEPTH)), LANES))
    budget = processor.cache_bytes // (2 * dtype.itemsize)  # Floats in half of the cache.
    threads = max(1, min(processor.threads, batch * m * n * k // _MIN_PROGRAM_PRODUCTS))

    def cuts(extent: int, unit: int) -> list[int]:
        parts = [*range(1, 17), *(threads << power for power in range(20))]
        return sorted({round_up(ceil_div(extent, count), unit) for count in parts}, reverse=True)

    def cost(rows: int, columns: int) -> float:
        # In multiply-adds: packing an element costs about as much as a vector of them, and a plain read half that.
        work = rows * columns + lanes * (columns + rows * (1 if packs_left else 0.5))
        # Equal shares only; a last, smaller program would otherwise look free.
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
class Side:
    """One operand as a matrix [extent, depth], where extent is M or N."""

    memory: Memory
    origin: Value
    extent: int
    stride: int
    depth: int
    depth_stride: int

    def place(self, position: Value, k: Value | int) -> Value:
        return self.origin + position * self.stride + k * self.depth_stride


class Panels:
    """A block of one operand in scratch: panels [depth, width], widened and padded with zeros."""

    def __init__(self, side: Side, first: Value, span: int, width: int, depth: int, lanes: int) -> None:
        self.side, self.first, self.span, self.width, self.lanes = side, first, span, width, lanes
        self.builder, self.dtype = first.builder, widened(side.memory.dtype)
        self.count = (side.extent - first).minimum(span)
        # An odd number of cache lines apart, or the panels would all fall into one set of the cache.
        self.spacing = round_up(depth * width, 2 * _LINE) + _LINE
        self.memory = self.builder.shared_memory(self.dtype, span // width * self.spacing)
        self.pieces = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]

    def place(self, panel: Value, k: Value) -> Value:
        return panel * self.spacing + k * self.width

    def pack(self, k0: Value, depth: Value) -> None:
        if self.side.depth_stride == 1 and self.side.stride != 1:
            self._over_panels(lambda panel, valid: self._transpose(panel, valid, k0, depth))
        else:
            with self.builder.loop(0, depth) as k:
                self._over_panels(lambda panel, valid: self._copy_row(panel, valid, k0, k))

    def _over_panels(self, visit: Callable[[Value, int], None]) -> None:
        whole, tail = self.count // self.width, self.side.extent % self.width
        if self.side.extent >= self.width:
            with self.builder.loop(0, whole) as panel:
                visit(panel, self.width)
        if tail:
            with self.builder.when((self.first + self.count).equals(self.side.extent)):
                visit(whole, tail)

    def _copy_row(self, panel: Value, valid: int, k0: Value, k: Value) -> None:
        side = self.side
        for start, size in self.pieces:
            value = self.builder.const(0, self.dtype, size)
            if start < valid:
                place = side.place(self.first + panel * self.width + start, k0 + k)
                value = read(side.memory, place, min(size, valid - start), side.stride).padded(size)
            self.builder.store(self.memory, self.place(panel, k) + start, value)

    def _transpose(self, panel: Value, valid: int, k0: Value, depth: Value) -> None:
        builder, side, lanes = self.builder, self.side, self.lanes
        for start, size in self.pieces:
            with builder.loop(0, depth - (lanes - 1), lanes) as k:
                corner = side.place(self.first + panel * self.width, k0 + k)
                rows = [
                    read(side.memory, corner + (start + row) * side.stride, lanes)
                    if start + row < valid and row < size
                    else builder.const(0, self.dtype, lanes)
                    for row in range(lanes)
                ]
                for step, value in enumerate(transposed(rows)):
                    place = self.place(panel, k) + (step * self.width + start)
                    builder.store(self.memory, place, value.shuffle(range(size)))
        if side.depth % lanes:
            with builder.loop(depth & -lanes, depth) as k:
                self._copy_row(panel, valid, k0, k)

    def prefetch_next(self, next_k0: Value, depth: int, tile: Value, tiles: int, trip: Value) -> None:
        """Each register tile of this block asks for its share of the next, a cache line at each trip."""
        side, line = self.side, _LINE * 4 // self.side.memory.dtype.itemsize
        if 1 not in (side.stride, side.depth_stride):
            return
        runs, length, stride = (
            (depth, self.span, side.depth_stride) if side.stride == 1 else (self.span, depth, side.stride)
        )
        share, lines = ceil_div(runs, tiles), 1 << (ceil_div(length, line) - 1).bit_length()
        run, within = divide(trip.minimum(share * lines - 1), lines)
        corner = side.place(self.first, next_k0) + (tile * share).minimum(runs - 1) * stride
        self.builder.prefetch(side.memory, corner + run * stride + within * line)


class GemmProgram:
    """One block of the result, made strip by strip. A strip's epilogue runs while its totals are in the cache."""

    def __init__(self, call: Call, processor: Processor, right_panels: Callable[..., Panels] = Panels) -> None:
        self.builder = builder = Builder(int64)
        self.product = product = Product(builder, call)
        a, self.dtype = call.operands[0], widened(call.operands[0].dtype)
        self.m, self.n, self.k = m, n, k = product.m, product.n, product.k
        self.lanes = processor.lanes * 4 // self.dtype.itemsize
        # A wide left operand with contiguous rows is read where it lies, one broadcast element at a time.
        packs_left = a.dtype is not self.dtype or a.layout.strides[-1] != 1
        self.blocking = blocking = choose_blocking(product, self.dtype, packs_left, processor)
        tile_rows, tile_columns, rows, columns, depth = blocking
        self.grid = (product.batch, ceil_div(m, rows), ceil_div(n, columns))
        matrix, row_block, self.column_block = coordinates(builder.program_id(), self.grid)
        self.matrix, self.row0 = Index.of(matrix, self.grid[0]), row_block * rows
        self.left, right = self._side(0, -2, -1), self._side(1, -1, -2)
        self.right = right_panels(right, self.column_block * columns, columns, tile_columns, depth, self.lanes)
        self.packed_left = Panels(self.left, self.row0, rows, tile_rows, depth, self.lanes) if packs_left else None
        self.totals = builder.shared_memory(self.dtype, (rows if depth < k else tile_rows) * columns)

    def _side(self, operand: int, axis: int, depth_axis: int) -> Side:
        shape, strides, _ = self.product.call.operands[operand].layout
        memory, origin = self.product.memories[operand], self.product.origin(operand, self.matrix)
        return Side(memory, origin, shape[axis], strides[axis], shape[depth_axis], strides[depth_axis])

    def emit(self) -> None:
        builder, m, k = self.builder, self.m, self.k
        tile_rows, tile_columns, rows, columns, depth = self.blocking
        with builder.loop(0, k, depth) as k0:
            k_count = (k - k0).minimum(depth) if k % depth else builder.lift(depth)
            for panels in filter(None, (self.right, self.packed_left)):
                panels.pack(k0, k_count)
            with builder.loop(0, ((m - self.row0).minimum(rows) + (tile_rows - 1)) // tile_rows) as strip:
                # Read in place, a last strip that would stick out moves back, and its first rows are not used.
                start = self.row0 + strip * tile_rows
                top = start if self.packed_left else start.minimum(m - tile_rows)
                totals = strip * (tile_rows * columns if depth < k else 0)
                with builder.loop(0, (self.right.count + (tile_columns - 1)) // tile_columns) as panel:
                    self._multiply(strip, panel, top, totals, k0, k_count)
                with (
                    builder.when(depth == k or k0 + depth >= k),
                    builder.loop(start, (top + tile_rows).minimum(m)) as row,
                ):
                    first = totals + (row - top) * columns
                    finish_row(self.product, self.matrix, row, self.column_block, columns, self.totals, first)

    def _multiply(self, strip: Value, panel: Value, top: Value, totals: Value, k0: Value, k_count: Value) -> None:
        builder, lanes, right, packed_left = self.builder, self.lanes, self.right, self.packed_left
        tile_rows, tile_columns, rows, columns, depth = self.blocking
        tile = tile_variables(builder, tile_rows, tile_columns // lanes, lambda *_: builder.const(0, self.dtype, lanes))
        places = [
            (total, totals + panel * tile_columns + (row * columns + vector * lanes))
            for row, variables in enumerate(tile)
            for vector, total in enumerate(variables)
        ]
        if depth < self.k:
            with builder.when(k0 > 0):
                for total, place in places:
                    total.set(builder.load(self.totals, place, lanes))

        def left_at(row: int, step: Value) -> Value:
            if packed_left:
                return builder.load(packed_left.memory, packed_left.place(strip, step) + row)
            return builder.load(self.left.memory, self.left.place(top, k0) + step + row * self.left.stride)

        def right_at(step: Value, vector: int) -> Value:
            return builder.load(right.memory, right.place(panel, step) + vector * lanes, lanes)

        def prefetch(first: Value) -> None:
            trip = first >> (unroll.bit_length() - 1)
            if depth < self.k and packed_left:
                number, count = strip * (columns // tile_columns) + panel, rows // tile_rows * (columns // tile_columns)
                for panels in (right, packed_left):
                    panels.prefetch_next(k0 + depth, depth, number, count, trip)
            elif depth == self.k:
                self._prefetch_epilogue(top, right.first + panel * tile_columns, trip)

        unroll = math.gcd(4, self.k)
        multiply_accumulate(tile, k_count, left_at, right_at, unroll, prefetch)
        for total, place in places:
            builder.store(self.totals, place, total.get())

    def _prefetch_epilogue(self, top: Value, column: Value, trip: Value) -> None:
        """Asks for this tile of each whole array that the epilogue touches, to arrive while the core works."""
        terms = self.product.terms
        spec, lines = terms.spec, ceil_div(self.blocking.tile_columns, _LINE)
        arrays = [terms.inputs[term.attr] for term in spec.terms if term.op == "load" and term.size == spec.size]
        row, line = divide(trip.minimum(self.blocking.tile_rows * lines - 1), lines)
        corner = (self.matrix.emit(self.builder) * self.m + top) * self.n + column
        for memory in [*arrays, *terms.outputs.values()]:
            self.builder.prefetch(memory, corner + row * self.n + line * _LINE)


def matmul_kernel(call: Call, processor: Processor) -> Kernel:
    if thin := thin_template(call.operands[0].layout, call.operands[1].layout, call.attr("ordered", False)):
        return thin(call, processor)
    program = GemmProgram(call, processor)
    program.emit()
    return program.builder.finish("matmul", math.prod(program.grid))


define_impl("matmul", "cpu", matmul_kernel, is_reproducible=True, takes_epilogue=True)
