"""Convolution on a processor: an implicit GEMM, whose right panels are gathered from the image, or direct sums."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from parigrad.core.dtypes import int64, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_sized
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.fused import LANES, PROGRAM_ELEMENTS
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import joined, transposed
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.convolution.common import FEW_ROWS, Patches, last_run, piece_length, split_patches
from parigrad.library.convolution.cpu_shifted import shifted_kernel
from parigrad.library.impl import define_impl
from parigrad.library.matmul.common import Product
from parigrad.library.matmul.cpu import GemmProgram, Panels, Side
from parigrad.library.matmul.cpu_bfloat16 import PairedGemm, suits_pairs
from parigrad.library.windows.common import offset_of
from parigrad.library.windows.cpu import along, fill_with, once_along, read_spaced


def _is_ragged(layout: Layout, lanes: int) -> bool:
    """Whether its runs suit vectors, but end at places that are known only at run time."""
    extent, stride = last_run(layout)
    return is_sized(extent) and stride in (1, 2) and piece_length(layout, lanes) < lanes


class _Segments:
    """Cuts up to `span` elements of a layout into vectors, which end where a run or a line of `width` elements does."""

    def __init__(self, builder: Builder, layout: Layout, span: int, width: int, lanes: int) -> None:
        self.builder, self.layout, self.width, self.lanes = builder, layout, width, lanes
        self.run, self.stride = last_run(layout)
        self.most = span // lanes + span // width + span // self.run + 2
        self.table, self.count = builder.shared_memory(int64, 3 * self.most), builder.variable(builder.lift(0))

    def cut(self, first: Value, count: Value, place_of: Callable[[Value, Value], Value]) -> None:
        """`place_of` gives the target of the element at a place within a line."""
        builder, done = self.builder, self.builder.variable(self.builder.lift(0))
        with builder.loop(0, self.most) as number, builder.when((start := done.get()) < count):
            line, within = divide(start, self.width)
            length = (self.run - divide(first + start, self.run)[1]).minimum(self.width - within)
            length = length.minimum(count - start).minimum(self.lanes)
            for field, value in enumerate([offset_of(first + start, self.layout), place_of(line, within), length]):
                builder.store(self.table, 3 * number + field, value)
            done.set(start + length)
            self.count.set(number + 1)

    def copy(self, memory: Memory, into: Memory, origins: list[tuple[Value, Value]]) -> None:
        """Once for each pair of a source's origin and a target's."""
        builder, lanes = self.builder, self.lanes
        with builder.loop(0, self.count.get()) as number:
            offset, place, length = (builder.load(self.table, 3 * number + field) for field in range(3))
            with builder.when(length.equals(lanes)):
                for source, target in origins:
                    builder.store(into, target + place, read_spaced(memory, source + offset, lanes, self.stride))
            with builder.masked(length & (lanes - 1), lanes):
                for source, target in origins:
                    builder.store(into, target + place, read(memory, source + offset, lanes, self.stride))


class _PatchPanels(Panels):
    """Past the last column or the end of the depth, the last piece is read again. No result uses it."""

    def __init__(self, patches: Patches, side: Side, first: Value, span: int, width: int, depth: int, lanes: int):
        super().__init__(side, first, span, width, round_up(depth, lanes), lanes)
        self.patches = patches
        down, across = (lanes if _is_ragged(layout, lanes) else piece_length(layout, lanes) for layout in patches)
        self.along_depth, self.depth = down > 2 * across, round_up(depth, lanes)
        self.piece = 1 if self.along_depth else across
        self.panels = (self.count + (width - 1)) // width
        self.segments: _Segments | None = None
        if self.along_depth and _is_ragged(patches.depth, lanes):
            self.segments = _Segments(self.builder, patches.depth, self.depth, self.depth, lanes)
        elif not self.along_depth and _is_ragged(patches.columns, lanes):
            self.segments = _Segments(self.builder, patches.columns, span, width, lanes)
            self.segments.cut(first, self.count, lambda panel, within: panel * self.spacing + within)
            # What lies past the last column could be subnormal, and so slow.
            fill_with(self.memory, (self.panels - 1) * self.spacing, self.depth * width, 0, lanes)
            return
        self.offsets = self.builder.shared_memory(int64, span // self.piece)
        with self.builder.loop(0, span // self.piece) as number:
            column = (first + number * self.piece).minimum(side.extent - self.piece)
            self.builder.store(self.offsets, number, offset_of(column, patches.columns))

    def pack(self, k0: Value, depth: Value) -> None:
        if self.along_depth:
            self._pack_squares(k0, depth)
        elif self.segments is None:
            self._pack_rows(k0, depth)
        else:
            with self.builder.loop(0, depth) as k:
                row = self.side.origin + offset_of(k0 + k, self.patches.depth)
                self.segments.copy(self.side.memory, self.memory, [(row, k * self.width)])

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
        if self.segments is not None:  # Each column's runs are first laid end to end.
            self.segments.cut(k0, depth, lambda line, within: within)
            pitch = self.depth + lanes
            lines = builder.shared_memory(self.dtype, lanes * pitch)

        def from_image(columns: list[Value], k: Value) -> list[Value]:
            starts = [(k0 + k + skip).minimum(layout.size - piece) for skip in range(0, lanes, piece)]
            places = [self.side.origin + offset_of(at, layout) for at in starts]
            return [
                joined([read_spaced(self.side.memory, place + column, piece, stride) for place in places])
                for column in columns
            ]

        with builder.loop(0, self.panels) as panel, builder.loop(0, self.width, lanes) as start:
            columns = [builder.load(self.offsets, panel * self.width + start + lane) for lane in range(lanes)]
            if self.segments is not None:
                origins = [(self.side.origin + at, builder.lift(lane * pitch)) for lane, at in enumerate(columns)]
                self.segments.copy(self.side.memory, lines, origins)
            with builder.loop(0, depth, lanes) as k:
                if self.segments is None:
                    square = from_image(columns, k)
                else:
                    square = [builder.load(lines, k + lane * pitch, lanes) for lane in range(lanes)]
                for step, value in enumerate(transposed(square)):
                    builder.store(self.memory, self.place(panel, k) + start + step * self.width, value)


def _sums_along_depth(patches: Patches) -> bool:
    """It orders the arithmetic, so run-time sizes must choose as fixed ones would, and sum the same runs."""
    down, across = (layout.last_run() for layout in patches)
    if down <= across:
        return False
    bool(down <= last_run(patches.depth)[0])
    return True


@contextmanager
def _over_runs(builder: Builder, depth: Layout) -> Iterator[tuple[Value, Value]]:
    """The step and the offset at which each innermost run starts."""
    run = last_run(depth)[0]
    if not is_sized(*depth.shape[1:], run):
        with builder.loop(0, depth.size, run) as step:
            yield step, offset_of(step, depth)
        return
    with ExitStack() as loops:  # Nested, since dividing by a run-time size would cost more than a run does.
        number, offset = builder.lift(0), builder.lift(0)
        for extent, stride in depth.runs()[:-1]:
            at = loops.enter_context(builder.loop(0, extent))
            number, offset = number * extent + at, offset + at * stride
        yield number * run, offset


def direct_kernel(call: Call, processor: Processor) -> Kernel:
    """Reads the patches where they lie, in vectors along the columns or along the depth, whichever runs on longer."""
    builder, (call, patches) = Builder(int64), split_patches(call)
    product, (row_stride, k_stride) = Product(builder, call), call.operands[0].layout.strides[-2:]
    (left, right), dtype = product.memories, widened(product.dtype)
    (down, down_stride), (across, across_stride) = map(last_run, patches)
    along_depth = _sums_along_depth(patches)
    run = 1 if along_depth else across
    grid = (product.batch, product.m, product.n // run)
    share = ceil_div(4 * PROGRAM_ELEMENTS, run * product.k)

    def finish(at: Value | int, total: Value) -> None:
        column = Index.of(number * run + at, product.n) + Index.lane(total.lanes)
        product.finish(matrix, row, column, total)

    def across_columns(at: Value, lanes: int) -> None:
        total = builder.variable(builder.const(0, dtype, lanes))
        with _over_runs(builder, patches.depth) as (k, offset), builder.loop(0, down) as step:
            place = corner + at * across_stride + offset + step * down_stride
            factor = read(left, weights + (k + step) * k_stride)
            total.set(builder.fma(factor, read_spaced(right, place, lanes, across_stride), total.get()))
        finish(at, total.get())

    def add_along_depth(at: Value, lanes: int) -> None:
        factor = read_spaced(left, weights + (k + at) * k_stride, lanes, k_stride)
        value = read_spaced(right, corner + offset + at * down_stride, lanes, down_stride)
        totals[lanes].set(builder.fma(factor, value, totals[lanes].get()))

    first = builder.program_id() * share
    with builder.loop(first, (first + share).minimum(math.prod(grid))) as item:
        position, row, number = coordinates(item, grid)
        matrix = Index.of(position, product.batch)
        weights = product.origin(0, matrix) + row * row_stride
        corner = product.origin(1, matrix) + offset_of(number * run, patches.columns)
        if along_depth:
            sizes = [1 << bit for bit in range(LANES.bit_length())]
            totals = {size: builder.variable(builder.const(0, dtype, size)) for size in sizes}
            with _over_runs(builder, patches.depth) as (k, offset):
                once_along(builder, down, LANES, add_along_depth)
            sums = [fold_lanes("sum", total.get()) for total in totals.values()]
            finish(0, sum(sums[1:], sums[0]))
        else:
            along(builder, run, 2 * LANES, across_columns)
    return builder.finish("direct_convolution", ceil_div(math.prod(grid), share))


def patch_matmul_kernel(call: Call, processor: Processor) -> Kernel:
    plain, patches = split_patches(call)
    gemm = PairedGemm if suits_pairs(plain, processor) else GemmProgram
    program = gemm(plain, processor, lambda *arguments: _PatchPanels(patches, *arguments))
    program.emit()
    return program.builder.finish("convolution", math.prod(program.grid))


define_impl(  # It makes some results twice, so it takes no epilogue, which might write over its own input.
    "patch_matmul", "cpu", direct_kernel, name="direct", supports=lambda node, target: node.shape[-2] <= FEW_ROWS
)
define_impl(
    "patch_matmul",
    "cpu",
    patch_matmul_kernel,
    supports=lambda node, target: node.shape[-2] > FEW_ROWS,
    takes_epilogue=True,
)
define_impl("shifted_matmul", "cpu", shifted_kernel, takes_epilogue=True)
