"""Scatter on a GPU, without atomics. Each subgroup owns a piece of the result and walks all the indices in order."""

import math

from parigrad.core.dtypes import int32, uint32
from parigrad.core.shapes import ceil_div
from parigrad.kernels.arithmetic import add
from parigrad.kernels.gpu.hardware import SUBGROUP, Gpu
from parigrad.kernels.indices import coordinates, divide
from parigrad.kernels.ir import Kernel
from parigrad.kernels.narrow import read, write
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import declare_tensors

_BLOCK = 128
_OWNERS = 4096  # Enough to fill a GPU. Each more reads every index once more.
_LOOKAHEAD = 4


def scatter_kernel(call: Call, gpu: Gpu) -> Kernel:
    """The operands are [outer, extent, inner], indices [count] and updates [outer, count, inner]."""
    builder = gpu.builder(call)
    (base, indices, updates), (out,) = declare_tensors(builder, call)
    (outer, extent, inner), (count,) = base.shape, indices.shape
    lanes = math.gcd(4, inner)
    strips = ceil_div(inner, SUBGROUP * lanes)
    rows = ceil_div(extent, ceil_div(_OWNERS, outer * strips))
    grid = (outer, ceil_div(extent, rows), strips)
    subgroup, thread = divide(builder.thread(), SUBGROUP)
    owner = builder.task() * (_BLOCK // SUBGROUP) + subgroup
    slab, part, strip = coordinates(owner, grid)
    first, end = part * rows, (part * rows + rows).minimum(extent)
    column = (strip * SUBGROUP + thread) * lanes
    has_work = (owner < math.prod(grid)) & (column < inner)  # Idle threads still vote, which may take a barrier.

    with builder.when(has_work), builder.loop(first, end, unroll=4) as row:
        value = read(base.memory, base.place(slab, row, column), lanes, base.strides[2], base.vector_lanes(lanes))
        write(out.memory, out.place(slab, row, column), value, lanes)
    with builder.loop(0, count, SUBGROUP * _LOOKAHEAD) as start:
        votes = []
        for ahead in range(min(_LOOKAHEAD, ceil_div(count, SUBGROUP))):
            number = start + ahead * SUBGROUP + thread
            row = read(indices.memory, indices.place(number.minimum(count - 1))).convert(builder.index_dtype)
            votes.append((number < count) & (row >= first) & (row < end))
        for ahead, vote in enumerate(votes):
            pending = builder.variable(builder.emit("ballot", (vote,), uint32, 1))
            hits = builder.pure("count_bits", (pending.get(),), int32, 1).convert(builder.index_dtype)
            with builder.when(has_work), builder.loop(0, hits):
                bits = pending.get()
                pending.set(bits & (bits - 1))
                lowest = builder.pure("count_bits", ((bits ^ (bits - 1)) >> 1,), int32, 1)
                number = start + ahead * SUBGROUP + lowest.convert(builder.index_dtype)
                place = updates.place(slab, number, column)
                value = read(updates.memory, place, lanes, updates.strides[2], updates.vector_lanes(lanes))
                row = read(indices.memory, indices.place(number)).convert(builder.index_dtype)
                place = out.place(slab, row, column)
                if call.op == "scatter_add":
                    value = add(read(out.memory, place, lanes, align=lanes), value)
                write(out.memory, place, value, lanes)
    return builder.finish(call.op, ceil_div(math.prod(grid), _BLOCK // SUBGROUP), _BLOCK)


TEMPLATES = {"scatter": scatter_kernel, "scatter_add": scatter_kernel}
