"""Depthwise convolution and its gradients on a processor, where the lanes of a vector are channels.

Rows are often shorter than a vector, and are read at a stride. So each row is first copied to scratch with its channels
last, which transposes it if they came first. The few rows that a filter covers then stay in the level-1 cache. Only the
weights' gradient copies rows whose channels are last already.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parigrad.core.dtypes import float32, int64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_sized, maximum, minimum
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import transposed
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.depthwise.common import PROGRAM_PIXELS, Filtering, gradient_tensors
from parigrad.library.depthwise.tiled import tiled_kernel
from parigrad.library.impl import define_impl
from parigrad.library.windows.stencils import Stencil

_STRIP = 256  # The most columns of results that are made from one copy of a row.


class _ChannelVector:
    """A program's channels. The last block moves back to fit, and only those from `own` on are its to write."""

    def __init__(self, builder: Builder, channels: int, lanes: int, channels_last: bool) -> None:
        self.builder, self.channels, self.lanes, self.channels_last = builder, channels, lanes, channels_last
        self.count, self.blocks = min(channels, lanes), ceil_div(channels, lanes)
        self.part, block = divide(builder.program_id(), self.blocks)
        self.own = block * lanes
        self.first = self.own.minimum(channels - self.count)

    def zeros(self) -> Value:
        return self.builder.const(0, float32, self.lanes)

    def scratch(self, vectors: int) -> Memory:
        return self.builder.shared_memory(float32, vectors * self.lanes)

    def clear(self, memory: Memory, vectors: int) -> None:
        with self.builder.loop(0, vectors) as vector:
            self.builder.store(memory, vector * self.lanes, self.zeros())

    def copy_row(self, x: Tensor, row: Value, outs: int, span: tuple[Value, Value], into: Memory, at: Value) -> None:
        """Column `n` of the span, or just outside it, goes to vector `at + n`. `outs` lanes share a channel."""
        builder, lanes, width, step = self.builder, self.lanes, x.shape[-1], x.strides[-1]
        if self.channels_last:
            with builder.loop(*span) as column:
                value = read(x.memory, row + self.first * x.strides[1] + column * step, self.count, x.strides[1])
                builder.store(into, (at + column) * lanes, value.padded(lanes))
            return
        starts = [self.first * x.strides[1] + row + lane * x.strides[1] for lane in range(self.count)]
        if outs > 1:
            starts = [(self.first + lane) // outs * x.strides[1] + row for lane in range(self.count)]

        def copy(column: Value, vectors: list[Value], count: int) -> None:
            for number, value in enumerate(transposed(vectors + [self.zeros()] * (lanes - self.count))[:count]):
                builder.store(into, (at + column) * lanes + number * lanes, value)

        if width < lanes:
            vectors = [builder.variable(self.zeros()) for _ in starts]
            with builder.masked(width, lanes):
                assert builder.mask is not None
                for vector, start in zip(vectors, starts, strict=True):
                    vector.set(builder.mask.select(read(x.memory, start, lanes, step), 0))
            copy(builder.lift(0), [vector.get() for vector in vectors], lanes if is_sized(width) else width)
            return
        with builder.loop(*span, lanes) as column:
            column = column.minimum(width - lanes)
            copy(column, [read(x.memory, start + column * step, lanes, step) for start in starts], lanes)


class _RowRing:
    """Walks a program's share of the rows of results, in strips, and keeps the rows that they read in a ring."""

    def __init__(self, block: _ChannelVector, x: Tensor, rows: Stencil, columns: Stencil) -> None:
        self.block, self.builder, self.x, self.rows, self.columns = block, block.builder, x, rows, columns
        self.ins, self.outs = int(x.shape[2]), block.channels // int(x.shape[1])
        self.strip_tiles = minimum(columns.tiles, _STRIP // columns.size)
        self.strips = ceil_div(columns.tiles, _STRIP // columns.size)
        self.reach = (self.strip_tiles - 1) * columns.step + max(columns.uses) - min(columns.uses) + 1
        self.pitch = self.reach + 2 * block.lanes
        depth = int(rows.slide.span - 1) // (rows.slide.stride if rows.transposed else 1)
        self.depth = 1 << depth.bit_length()
        self.ring = block.scratch(self.ins * self.depth * self.pitch)
        self.units = self.strips * x.shape[0] * rows.results

    @contextmanager
    def sheets(self, parts: int) -> Iterator[tuple[Value, Value]]:
        """For each strip of an image in which the program has rows, the first and the end of those."""
        builder, height, share = self.builder, self.rows.results, ceil_div(self.units, parts)
        start = self.block.part * share
        end = (start + share).minimum(self.units)
        with builder.loop(start // height, (end + (height - 1)) // height) as sheet:
            strip, self.image = divide(sheet, self.x.shape[0])
            self.first_tile = strip * self.strip_tiles
            self.left = self.first_tile * self.columns.size
            self.width = (self.columns.results - self.left).minimum(self.strip_tiles * self.columns.size)
            with builder.when(self.image.equals(0) | (sheet * height <= start)):
                self.block.clear(self.ring, self.ins * self.depth * self.pitch)
            top = (start - sheet * height).maximum(0)
            self._copied = builder.variable(self._bounds(top)[0].maximum(0))
            yield top, (end - sheet * height).minimum(height)

    def _bounds(self, row: Value) -> tuple[Value, Value]:
        taps = (0, self.rows.taps - 1)[:: -1 if self.rows.transposed else 1]
        first, last = (self.rows.through(row, self.builder.lift(tap))[0] for tap in taps)
        return first, last + 1

    def _slot(self, member: IntLike, row: Value) -> Value:
        """Where the strip's first source lies."""
        return ((row & (self.depth - 1)) + member * self.depth) * self.pitch + self.block.lanes

    def reach_row(self, row: Value) -> None:
        """Copies the rows that it reads, unless they are in the ring."""
        builder, columns = self.builder, self.columns
        origin, end = (
            self.first_tile * columns.step + min(columns.uses),
            self._bounds(row)[1].minimum(self.rows.sources),
        )
        span = origin.maximum(0), (origin + self.reach).minimum(columns.sources)
        needed = builder.loop(self._copied.get(), end)
        with builder.when(span[0] < span[1]), needed as source, builder.loop(0, self.ins) as member:
            start, at = self.x.place(self.image, 0, member, source), self._slot(member, source) - origin
            self.block.copy_row(self.x, start, self.outs, span, self.ring, at)
        self._copied.set(self._copied.get().maximum(end))

    @contextmanager
    def filter_rows(self, row: Value) -> Iterator[tuple[Value, Callable[[Value, int], Value]]]:
        """For each row of taps that is not over padding: its number, and a reader of the sources of the strip."""
        builder, lanes, least = self.builder, self.block.lanes, min(self.columns.uses)
        with builder.loop(0, self.ins) as member, builder.loop(0, self.rows.taps) as tap:
            source, inside = self.rows.through(row, tap)
            with builder.when(inside):
                slot = self._slot(member, source)
                yield (
                    member * self.rows.taps + tap,
                    lambda at, offset: builder.load(self.ring, (slot + at) * lanes + (offset - least) * lanes, lanes),
                )


def depthwise_kernel(call: Call, processor: Processor) -> Kernel:
    builder, lanes, slides, extents = Builder(int64), processor.lanes, call.attr("slides"), call.attr("extents")
    if call.attr("channels_last"):
        return tiled_kernel(call, builder, math.gcd(call.operands[1].shape[3], lanes))
    filtering = Filtering(builder, call)
    weight, batch = filtering.weight, filtering.x.shape[0]
    block = _ChannelVector(builder, int(weight.shape[3]), lanes, channels_last=False)
    rows = Stencil(slides[0], extents[0], 1, call.attr("transposed"))
    columns = Stencil.even(slides[1], extents[1], lanes, call.attr("transposed"))
    sweep, width, channels = _RowRing(block, filtering.x, rows, columns), columns.results, block.channels
    pixels, pitch = rows.results * width, _STRIP + 3 * lanes
    filters, made = block.scratch(sweep.ins * rows.taps * columns.taps), block.scratch(pitch)
    with builder.loop(0, sweep.ins) as member, builder.loop(0, rows.taps) as down, builder.loop(0, columns.taps) as tap:
        value = read(weight.memory, weight.place(member, down, tap, block.first), block.count, weight.strides[3])
        builder.store(filters, ((member * rows.taps + down) * columns.taps + tap) * lanes, value.padded(lanes))

    def make(row: Value, tile: Value, at: Value) -> None:
        totals = [builder.variable(block.zeros()) for _ in range(columns.size)]
        with sweep.filter_rows(row) as (number, source):
            factors = [
                builder.load(filters, number * (columns.taps * lanes) + n * lanes, lanes) for n in range(columns.taps)
            ]
            for offset, uses in columns.uses.items():
                value = source(tile * columns.step, offset)
                for result, tap in uses:
                    totals[result].set(builder.fma(value, factors[tap], totals[result].get()))
        values = [total.get() for total in totals]
        # The results are stored in a burst later, which would wait for each cache line.
        start = (sweep.image * channels + block.first) * pixels + row * width + sweep.left + tile * columns.size
        for lane, value in enumerate(transposed(values + [block.zeros()] * (lanes - len(values)))[: block.count]):
            builder.prefetch(next(iter(filtering.terms.outputs.values())), start + lane * pixels)
            builder.store(made, at + lane * pitch, value)

    def finish_planes(first: Value, count: Value) -> None:
        with builder.loop(block.own, block.first + block.count) as channel:
            plane = (Index.of(sweep.image, batch) * channels + Index.of(channel, channels)) * pixels
            for size, start, end in ((lanes, 0, count & -lanes), (1, count & -lanes, count)):
                if is_sized(pixels) or size <= pixels:
                    with builder.loop(start, end, size) as at:
                        index = plane + Index.of(first + at, pixels - size + 1) + Index.lane(size)
                        filtering.finish(index, builder.load(made, (channel - block.first) * pitch + at, size))

    # Short rows are finished several at a time, since together they fill whole vectors.
    group = maximum(_STRIP // columns.size * columns.size // width, 1)
    group = group if is_sized(group) else 1 << (group.bit_length() - 1)
    parts = minimum(ceil_div(batch * pixels, PROGRAM_PIXELS), sweep.units)
    with sweep.sheets(parts) as (top, bottom), builder.loop(0, (bottom - top + (group - 1)) // group) as number:
        first = top + number * group
        end = (first + group).minimum(bottom)
        with builder.loop(first, end) as row:
            sweep.reach_row(row)
            with builder.loop(0, (sweep.width + (columns.size - 1)) // columns.size) as tile:
                make(row, tile, (row - first) * width + tile * columns.size)
        finish_planes(first * width + sweep.left, (end - first) * sweep.width)
    return builder.finish("depthwise", parts * block.blocks)


def weight_gradient_kernel(call: Call, processor: Processor) -> Kernel:
    builder, lanes, slides = Builder(int64), processor.lanes, call.attr("slides")
    x, grad, out = gradient_tensors(builder, call)
    block = _ChannelVector(builder, int(grad.shape[1]), lanes, call.attr("channels_last"))
    rows, columns, single = (Stencil(slides[axis], x.shape[3 + axis], size) for axis, size in ((0, 1), (1, 4), (1, 1)))
    sweep, count = _RowRing(block, x, rows, columns), math.prod(map(int, out.shape[2:]))
    totals, pulls = block.scratch(count), block.scratch(_STRIP + 2 * lanes)
    chains = 2 if columns.taps <= 5 else 1  # For each tap, so that no multiply-add waits for the last.
    block.clear(totals, count)
    with sweep.sheets(out.shape[0]) as (top, bottom), builder.loop(top, bottom) as row:
        sweep.reach_row(row)
        span = sweep.left, sweep.left + sweep.width
        block.copy_row(grad, grad.place(sweep.image, 0, row), 1, span, pulls, lanes - sweep.left)
        with sweep.filter_rows(row) as (number, source):
            sums = [[builder.variable(block.zeros()) for _ in range(chains)] for _ in range(columns.taps)]
            whole = sweep.width & -columns.size
            for stencil, start, end in ((columns, 0, whole), (single, whole, sweep.width)):
                with builder.loop(start, end, stencil.size) as at:
                    factors = [
                        builder.load(pulls, at * lanes + (n + lanes) * lanes, lanes) for n in range(stencil.size)
                    ]
                    for offset, uses in stencil.uses.items():
                        value = source(at * single.step, offset)
                        for result, tap in uses:
                            total = sums[tap][result % chains]
                            total.set(builder.fma(value, factors[result], total.get()))
            for tap, parts in enumerate(sums):
                place = number * (columns.taps * lanes) + tap * lanes
                builder.store(totals, place, sum((part.get() for part in parts), builder.load(totals, place, lanes)))
    with builder.loop(block.own, block.first + block.count) as channel, builder.loop(0, count) as at:
        value = builder.load(totals, at * lanes + (channel - block.first))
        builder.store(out.memory, out.place(block.part, channel, 0, 0, at), value)
    return builder.finish("depthwise_weights", out.shape[0] * block.blocks)


define_impl("depthwise", "cpu", depthwise_kernel, takes_epilogue=True)
define_impl("depthwise_weights", "cpu", weight_gradient_kernel)
