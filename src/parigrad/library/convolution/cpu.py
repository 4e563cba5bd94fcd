"""Convolution on a processor: an implicit GEMM, whose right panels are gathered from the image, or direct sums."""

import math

from parigrad.core.dtypes import int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.fused import LANES, PROGRAM_ELEMENTS
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import joined, transposed
from parigrad.ir.indices import Index, coordinates
from parigrad.ir.kernel import Builder, Kernel, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.convolution.common import FEW_ROWS, Patches, last_run, piece_length, split_patches
from parigrad.library.impl import define_impl
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.cpu import GemmProgram, Panels, Side
from parigrad.library.windows.common import offset_of
from parigrad.library.windows.cpu import along, once_along, read_spaced


class _PatchPanels(Panels):
    """Past the last column or the end of the depth, the last piece is read again. No result uses it."""

    def __init__(self, patches: Patches, side: Side, first: Value, span: int, width: int, depth: int, lanes: int):
        super().__init__(side, first, span, width, round_up(depth, lanes), lanes)
        self.patches = patches
        self.along_depth = piece_length(patches.depth, lanes) > 2 * piece_length(patches.columns, lanes)
        self.piece = 1 if self.along_depth else piece_length(patches.columns, lanes)
        self.panels = (self.count + (width - 1)) // width
        self.offsets = self.builder.shared_memory(int64, span // self.piece)
        with self.builder.loop(0, span // self.piece) as number:
            column = (first + number * self.piece).minimum(side.extent - self.piece)
            self.builder.store(self.offsets, number, offset_of(column, patches.columns))

    def pack(self, k0: Value, depth: Value) -> None:
        (self._pack_squares if self.along_depth else self._pack_rows)(k0, depth)

    def _pack_rows(self, k0: Value, depth: Value) -> None:
        builder, piece, stride = self.builder, self.piece, last_run(self.patches.columns)[1]
        with builder.loop(0, depth) as k, builder.loop(0, self.panels) as panel:
            row = self.side.origin + offset_of(k0 + k, self.patches.depth)
            for number in range(self.width // piece):
                place = row + builder.load(self.offsets, panel * (self.width // piece) + number)
                value = read_spaced(self.side.memory, place, piece, stride)
                builder.store(self.memory, self.place(panel, k) + number * piece, value)

    def _pack_squares(self, k0: Value, depth: Value) -> None:
        builder, lanes, layout = self.builder, self.lanes, self.patches.depth
        piece, stride = piece_length(layout, lanes), last_run(layout)[1]
        with builder.loop(0, self.panels) as panel, builder.loop(0, self.width, lanes) as start:
            columns = [builder.load(self.offsets, panel * self.width + start + lane) for lane in range(lanes)]
            with builder.loop(0, depth, lanes) as k:
                starts = [(k0 + k + skip).minimum(layout.size - piece) for skip in range(0, lanes, piece)]
                places = [self.side.origin + offset_of(at, layout) for at in starts]
                square = [
                    joined([read_spaced(self.side.memory, place + column, piece, stride) for place in places])
                    for column in columns
                ]
                for step, value in enumerate(transposed(square)):
                    builder.store(self.memory, self.place(panel, k) + start + step * self.width, value)


def _direct(call: Call, patches: Patches) -> Kernel:
    """Reads the patches where they lie, in vectors along the columns or along the depth, whichever runs on longer."""
    builder = Builder(int64)
    product, (row_stride, k_stride) = Product(builder, call), call.operands[0].layout.strides[-2:]
    (left, right), dtype = product.memories, widened(product.dtype)
    (down, down_stride), (across, across_stride) = map(last_run, patches)
    run = 1 if down > across else across
    grid = (product.batch, product.m, product.n // run)
    share = ceil_div(4 * PROGRAM_ELEMENTS, run * product.k)

    def finish(at: Value | int, total: Value) -> None:
        column = Index.of(number * run + at, product.n) + Index.lane(total.lanes)
        product.finish(matrix, row, column, total)

    def across_columns(at: Value, lanes: int) -> None:
        total = builder.variable(builder.const(0, dtype, lanes))
        with builder.loop(0, product.k, down) as k, builder.loop(0, down) as step:
            place = corner + at * across_stride + offset_of(k, patches.depth) + step * down_stride
            factor = read(left, weights + (k + step) * k_stride)
            total.set(builder.fma(factor, read_spaced(right, place, lanes, across_stride), total.get()))
        finish(at, total.get())

    def add_along_depth(at: Value, lanes: int) -> None:
        factor = read_spaced(left, weights + (k + at) * k_stride, lanes, k_stride)
        value = read_spaced(right, corner + offset_of(k, patches.depth) + at * down_stride, lanes, down_stride)
        totals[lanes].set(builder.fma(factor, value, totals[lanes].get()))

    first = builder.program_id() * share
    with builder.loop(first, (first + share).minimum(math.prod(grid))) as item:
        position, row, number = coordinates(item, grid)
        matrix = Index.of(position, product.batch)
        weights = product.origin(0, matrix) + row * row_stride
        corner = product.origin(1, matrix) + offset_of(number * run, patches.columns)
        if down > across:
            sizes = [size for size in (1 << bit for bit in range(LANES.bit_length())) if size <= down]
            totals = {size: builder.variable(builder.const(0, dtype, size)) for size in sizes}
            with builder.loop(0, product.k, down) as k:
                once_along(builder, down, LANES, add_along_depth)
            sums = [fold_lanes("sum", total.get()) for total in totals.values()]
            finish(0, sum(sums[1:], sums[0]))
        else:
            along(builder, run, 2 * LANES, across_columns)
    return builder.finish("direct_convolution", ceil_div(math.prod(grid), share))


def patch_matmul_kernel(call: Call, processor: Processor) -> Kernel:
    plain, patches = split_patches(call)
    if call.operands[0].shape[-2] <= FEW_ROWS:
        return _direct(plain, patches)
    program = GemmProgram(plain, processor, lambda *arguments: _PatchPanels(patches, *arguments))
    program.emit()
    return program.builder.finish("convolution", math.prod(program.grid))


define_impl("patch_matmul", "cpu", patch_matmul_kernel)
