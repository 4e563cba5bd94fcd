"""Max pooling and its derivative on a processor, a few planes to a program and a row at a time."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from parigrad.core.dtypes import int32, int64, widened
from parigrad.core.shapes import contiguous_strides
from parigrad.core.sizes import is_sized
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Builder, Kernel, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.max_pool.common import pool_tiles_kernel, unpool_tiles_kernel
from parigrad.library.windows.common import offset_of
from parigrad.library.windows.cpu import Planes, along, copy_inside, fill_with, read_spaced
from parigrad.library.windows.op import Slides, borders, taps_of, windows_of


def pool_kernel(call: Call, processor: Processor) -> Kernel:
    """Each plane is padded with minus infinity in scratch, where no tap needs a test and padding never wins."""
    builder, lanes = Builder(int64), processor.lanes
    slides: Slides = call.attr("slides")
    (x,), (values, winners) = declare_tensors(builder, call)
    rank, widths, windows, last = len(slides), borders(x.shape, slides), windows_of(slides), slides[-1]
    planes, extents = Planes(builder, x.shape, rank), x.shape[-rank:]
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, widths, strict=True))
    steps, flat_steps = contiguous_strides(padded), contiguous_strides(extents)
    scratch = builder.shared_memory(widened(x.memory.dtype), math.prod(padded))

    def pool(at: Value, size: int) -> None:
        window = [*coordinates(row, windows[:-1]), at]
        corner, flat, first = builder.lift(0), builder.const(0, int32), builder.const(0, int32)
        for axis, (slide, step, flat_step, number) in enumerate(zip(slides, steps, flat_steps, window, strict=True)):
            corner += number * (slide.stride * step)
            place = (number * slide.stride - slide.before).convert(int32)
            if axis == rank - 1:
                place += builder.lane_numbers(size, int32) * slide.stride
            skipped = ((-place).maximum(0) + (slide.dilation - 1)) // slide.dilation * slide.dilation
            flat, first = flat + place * flat_step, first + skipped * flat_step
        largest, winner = builder.const(-math.inf, scratch.dtype, size), first

        def after(taps: Sequence[Any]) -> tuple[Value, Value]:
            reach = [tap * slide.dilation for tap, slide in zip(taps, slides, strict=True)]
            offset, flat_offset = (sum(map(operator.mul, reach, units)) for units in (steps, flat_steps))
            value = read_spaced(scratch, corner + offset, size, last.stride)
            wins = (value > largest) | value.differs(value)
            own = flat_offset.convert(int32) if type(flat_offset) is Value else flat_offset
            return wins.select(value, largest), wins.select(own, winner)

        if is_sized(*taps_of(slides)):  # As when a window is the whole plane.
            largest, winner = builder.variable(largest), builder.variable(winner.splat(size))
            with builder.loop(0, math.prod(taps_of(slides))) as tap:
                for kept, new in zip((winner, largest), after(coordinates(tap, taps_of(slides)))[::-1], strict=True):
                    kept.set(new)
        else:
            for taps in itertools.product(*map(range, taps_of(slides))):
                largest, winner = after(taps)
        place = plane * math.prod(windows) + row * last.windows + at
        write(values.memory, place, largest)
        write(winners.memory, place, (flat + winner).maximum(0).minimum(math.prod(extents) - 1))

    fill_with(scratch, builder.lift(0), math.prod(padded), -math.inf, lanes)
    with planes.each() as plane:
        before = tuple(pair[0] for pair in widths)
        copy_inside(x, planes.origin(x, plane), scratch, builder.lift(0), before, padded, lanes)
        with builder.loop(0, math.prod(windows[:-1])) as row:
            along(builder, last.windows, lanes, pool)
    return planes.finish("max_pool")


def unpool_kernel(call: Call, processor: Processor) -> Kernel:
    """Planes are independent, and each is added up in scratch in the order of its windows."""
    builder, rank, lanes = Builder(int64), len(call.attr("slides")), processor.lanes
    (x, winners), (out,) = declare_tensors(builder, call)
    planes, size = Planes(builder, out.shape, rank), math.prod(out.shape[-rank:])
    totals = builder.shared_memory(widened(x.memory.dtype), size)
    with planes.each() as plane:
        fill_with(totals, builder.lift(0), size, 0, lanes)
        with builder.loop(0, math.prod(x.shape[-rank:])) as window:
            value, winner = (
                read(t.memory, planes.origin(t, plane) + offset_of(window, Layout(t.shape[-rank:], t.strides[-rank:])))
                for t in (x, winners)
            )
            place = winner.convert(int64)
            builder.store(totals, place, builder.load(totals, place) + value)
        along(builder, size, lanes, lambda at, count: write(out.memory, plane * size + at, read(totals, at, count)))
    return planes.finish("unpool")


define_impl("pool_planes", "cpu", pool_kernel)
define_impl("unpool_planes", "cpu", unpool_kernel)
define_impl("pool_tiles", "cpu", lambda call, processor: pool_tiles_kernel(call, Builder(int64), processor.lanes))
define_impl("unpool_tiles", "cpu", lambda call, processor: unpool_tiles_kernel(call, Builder(int64), processor.lanes))
