"""Padding and folding on a processor, a few planes to a program and a row at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parigrad.core.dtypes import int64, widened
from parigrad.core.shapes import Shape, ceil_div, contiguous_strides
from parigrad.core.sizes import is_at_least, is_same, is_sized, minimum
from parigrad.ir.cpu.fused import PROGRAM_ELEMENTS
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.windows.common import offset_of, window_layout
from parigrad.library.windows.op import Slides, borders

_SHORT_VECTORS = (16, 8, 4, 1)  # For rows whose length is known only at run time.


def read_spaced(memory: Memory, place: Value, lanes: int, stride: int) -> Value:
    """Every other element comes from two vectors, which overlap so as not to read past the last."""
    if stride == 1:
        return read(memory, place, lanes)
    if stride != 2 or lanes < 4:
        return place.builder.pack([read(memory, place + lane * stride) for lane in range(lanes)])
    picks = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
    return read(memory, place, lanes).shuffle(picks, read(memory, place + (lanes - 1), lanes))


def along(builder: Builder, length: int, lanes: int, visit: Callable[[Value, int], None]) -> None:
    """Visits a row in vectors. The last one moves back to fit, so some elements are visited twice."""
    if is_sized(length):
        count, longer = builder.lift(length), None
        for size in dict.fromkeys(min(lanes, most) for most in (lanes, *_SHORT_VECTORS)):
            fits = count >= size if longer is None else (count >= size) & (count < longer)
            with builder.when(fits), builder.loop(0, count, size) as start:
                visit(start.minimum(count - size), size)
            if is_at_least(length, longer := size):
                break
    elif length:
        lanes = min(lanes, 1 << (length.bit_length() - 1))
        with builder.loop(0, length - lanes + 1, lanes) as start:
            visit(start, lanes)
        if length % lanes:
            visit(builder.lift(length - lanes), lanes)


def once_along(builder: Builder, length: int, lanes: int, visit: Callable[[Value, int], None]) -> None:
    """Visits each element of a row once: in vectors of `lanes`, a power of two, and then in shorter ones."""
    if is_sized(length) or length >= lanes:
        with builder.loop(0, length - lanes + 1, lanes) as start:
            visit(start, lanes)
    while lanes := lanes // 2:
        if is_sized(length):
            with builder.when((builder.lift(length) & lanes).differs(0)):
                visit(builder.lift(length) & -2 * lanes, lanes)
        elif length & lanes:
            visit(builder.lift(length & -2 * lanes), lanes)


class Planes:
    """Shares the leading axes of an array among programs."""

    def __init__(self, builder: Builder, shape: Shape, rank: int) -> None:
        self.builder, self.leading, self.count = builder, len(shape) - rank, math.prod(shape[:-rank])
        self.share = minimum(self.count, ceil_div(PROGRAM_ELEMENTS, math.prod(shape[-rank:])))

    @contextmanager
    def each(self) -> Iterator[Value]:
        first = self.builder.program_id() * self.share
        with self.builder.loop(first, (first + self.share).minimum(self.count)) as plane:
            yield plane

    def origin(self, tensor: Tensor, plane: Value) -> Value:
        shape, strides, offset = tensor.layout
        return offset_of(plane, Layout(shape[: self.leading], strides[: self.leading], offset))

    def finish(self, name: str) -> Kernel:
        return self.builder.finish(name, ceil_div(self.count, self.share))


def fill_with(memory: Memory, start: Value, length: int, number: float, lanes: int) -> None:
    builder, dtype = start.builder, widened(memory.dtype)
    along(builder, length, lanes, lambda at, size: write(memory, start + at, builder.const(number, dtype, size)))


def copy_inside(x: Tensor, origin: Value, into: Memory, start: Value, widths: Shape, padded: Shape, lanes: int) -> None:
    """Copies a plane into a padded one, leaving `widths` before it along each axis."""
    builder, rank, steps = x.builder, len(padded), contiguous_strides(padded)
    rows = x.shape[-rank:-1]
    start += sum(width * step for width, step in zip(widths, steps, strict=True))
    with builder.loop(0, math.prod(rows)) as row:
        source = origin + offset_of(row, Layout(rows, x.strides[-rank:-1]))
        target, stride = start + offset_of(row, Layout(rows, steps[:-1])), x.strides[-1]
        along(
            builder,
            x.shape[-1],
            lanes,
            lambda at, size: write(into, target + at, read_spaced(x.memory, source + at * stride, size, stride)),
        )


def bordered_kernel(call: Call, processor: Processor) -> Kernel:
    builder, widths = Builder(int64), call.attr("widths")
    (x,), (out,) = declare_tensors(builder, call)
    planes, padded = Planes(builder, out.shape, len(widths)), out.shape[-len(widths) :]
    with planes.each() as plane:
        start, before = plane * math.prod(padded), tuple(pair[0] for pair in widths)
        if not all(is_same(width, 0) for pair in widths for width in pair):
            fill_with(out.memory, start, math.prod(padded), call.attr("fill"), processor.lanes)
        copy_inside(x, planes.origin(x, plane), out.memory, start, before, padded, processor.lanes)
    return planes.finish("bordered")


def fold_kernel(call: Call, processor: Processor) -> Kernel:
    """Each plane is added up in scratch, with its padding, a tap at a time."""
    builder, lanes = Builder(int64), processor.lanes
    slides: Slides = call.attr("slides")
    (x,), (out,) = declare_tensors(builder, call)
    rank, widths, last = len(slides), borders(out.shape, slides), slides[-1]
    planes, extents = Planes(builder, out.shape, rank), out.shape[-rank:]
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, widths, strict=True))
    steps, totals = contiguous_strides(padded), builder.shared_memory(widened(x.memory.dtype), math.prod(padded))
    rows = Layout(x.shape[-2 * rank : -1], x.strides[-2 * rank : -1])
    targets = window_layout(Layout.contiguous(padded), slides)

    def add(at: Value, size: int) -> None:
        place = offset_of(row, Layout(rows.shape, targets.strides[:-1], targets.offset)) + at * last.stride
        source = planes.origin(x, plane) + offset_of(row, rows) + at * x.strides[-1]
        builder.store(totals, place, read(totals, place, size) + read_spaced(x.memory, source, size, x.strides[-1]))

    def copy_out(at: Value, size: int) -> None:
        corner = sum(before * step for (before, _), step in zip(widths, steps, strict=True))
        value = read(totals, offset_of(row, Layout(extents[:-1], steps[:-1], corner)) + at, size)
        write(out.memory, plane * math.prod(extents) + row * extents[-1] + at, value)

    with planes.each() as plane:
        fill_with(totals, builder.lift(0), math.prod(padded), 0, lanes)
        with builder.loop(0, rows.size) as row:
            once_along(builder, last.windows, lanes if last.stride == 1 else 1, add)
        with builder.loop(0, math.prod(extents[:-1])) as row:
            along(builder, extents[-1], lanes, copy_out)
    return planes.finish("fold")


define_impl("fold_planes", "cpu", fold_kernel)
define_impl("bordered", "cpu", bordered_kernel)
