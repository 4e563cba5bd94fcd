"""Sums of outer products over runs of rows, on a processor. Each sum is one chain in the rows' order."""

import math

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import multiply_accumulate, tile_variables
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Builder, Kernel
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl

_ACCUMULATORS = 8
_PROGRAM_PANELS = 4  # Of the left factor. They stay in the cache while the right one's go by.


def outer_runs_kernel(call: Call, processor: Processor) -> Kernel:
    builder = Builder(int64)
    (x, y, bounds), (out,) = declare_tensors(builder, call)
    (count, height, _), width, dtype = out.shape, x.shape[2], out.memory.dtype
    lanes = processor.lanes * 4 // dtype.itemsize
    rows, grid = _ACCUMULATORS * lanes // width, (count, ceil_div(x.shape[0], _PROGRAM_PANELS))
    expert, block = coordinates(builder.program_id(), grid)
    start, stop = (builder.load(bounds.memory, bounds.place(expert + end)).convert(int64) for end in (0, 1))
    first = block * (_PROGRAM_PANELS * width)
    with (
        builder.loop(0, y.shape[0]) as panel,
        builder.loop(first, (first + _PROGRAM_PANELS * width).minimum(height), rows) as top,
    ):
        tile = tile_variables(builder, rows, width // lanes, lambda *_: builder.const(0, dtype, lanes))
        left, right = x.place(top // width, start, top % width), y.place(panel, start)
        multiply_accumulate(
            tile,
            stop - start,
            lambda row, step: builder.load(x.memory, left + step * width + row),
            lambda step, vector: builder.load(y.memory, right + step * width + vector * lanes, lanes),
        )
        for row, totals in enumerate(tile):
            for vector, total in enumerate(totals):
                builder.store(out.memory, out.place(expert, top + row, panel * width + vector * lanes), total.get())
    return builder.finish("outer_runs", math.prod(grid))


define_impl("outer_runs", "cpu", outer_runs_kernel)
