"""Sums of outer products over runs of rows, on a GPU. A thread keeps 8 x 8 sums, and the cache shares its reads."""

import math

from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl

_SIDE = 8
_THREADS = (8, 16)  # Down and across.


def outer_runs_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    (x, y, bounds), (out,) = declare_tensors(builder, call)
    (count, height, width), panel = out.shape, x.shape[2]
    grid = (count, ceil_div(height, _SIDE * _THREADS[0]), ceil_div(width, _SIDE * _THREADS[1]))
    expert, *blocks = coordinates(builder.program_id(), grid)
    top, left = (
        (block * threads + thread) * _SIDE
        for block, threads, thread in zip(blocks, _THREADS, coordinates(builder.thread(), _THREADS), strict=True)
    )
    start, stop = (builder.load(bounds.memory, bounds.place(expert + n)).convert(builder.index_dtype) for n in (0, 1))
    with builder.when((top < height) & (left < width)):
        totals = [builder.variable(builder.const(0, out.memory.dtype, _SIDE)) for _ in range(_SIDE)]
        with builder.loop(start, stop, unroll=2) as row:
            down, across = (
                builder.load(factor.memory, factor.place(number, row, within), _SIDE, align=_SIDE)
                for factor, (number, within) in ((x, divide(top, panel)), (y, divide(left, panel)))
            )
            for step, total in enumerate(totals):
                total.set(builder.fma(down.shuffle([step]), across, total.get()))
        for step, total in enumerate(totals):
            builder.store(out.memory, out.place(expert, top + step, left), total.get(), align=_SIDE)
    return builder.finish("outer_runs", math.prod(grid), math.prod(_THREADS))


define_impl("outer_runs", "gpu", outer_runs_kernel)
