"""Scatter on a GPU, without atomics: by walking the indices if they are few, and else from their sorted order."""

import math
from collections.abc import Callable

from parigrad.core.dtypes import int32, uint32
from parigrad.core.shapes import ceil_div
from parigrad.kernels.arithmetic import add
from parigrad.kernels.gpu.hardware import SUBGROUP, Gpu
from parigrad.kernels.indices import coordinates, divide
from parigrad.kernels.ir import Kernel, Value
from parigrad.kernels.narrow import read, write
from parigrad.kernels.ordering import bisect
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import Tensor, declare_tensors

_BLOCK = 128
_OWNERS = 4096  # Enough to fill a GPU. Each more reads every index once more.
_LOOKAHEAD = 4
_FEW_UPDATES = 4  # One owner makes them sooner than many owners start.
_RUNS_BLOCK = 256
GROUP = 256  # Sorted updates that are summed beforehand, so that no thread has a long run to add.


def scatter_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Each subgroup owns a piece of the result and walks all the indices in order.

    The operands are [outer, extent, inner], indices [count] and updates [outer, count, inner].
    """
    builder = gpu.builder(call)
    (base, indices, updates), (out,) = declare_tensors(builder, call)
    (outer, extent, inner), (count,) = base.shape, indices.shape
    lanes = math.gcd(4, inner)
    strips = ceil_div(inner, SUBGROUP * lanes)
    in_place = call.attr("in_place", False)
    rows = extent if in_place and count <= _FEW_UPDATES else ceil_div(extent, ceil_div(_OWNERS, outer * strips))
    grid = (outer, ceil_div(extent, rows), strips)
    subgroup, thread = divide(builder.thread(), SUBGROUP)
    owner = builder.task() * (_BLOCK // SUBGROUP) + subgroup
    slab, part, strip = coordinates(owner, grid)
    first, end = part * rows, (part * rows + rows).minimum(extent)
    column = (strip * SUBGROUP + thread) * lanes
    has_work = (owner < math.prod(grid)) & (column < inner)  # Idle threads still vote, which may take a barrier.

    if not in_place:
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


def _add_run(total: Value, levels: list[Callable[[Value], Value]], start: Value, end: Value) -> None:
    """Adds the elements from `start` to `end` of the first level, taking whole groups from the next one's sums."""
    builder, (element, *coarser) = total.builder, levels

    def add_each(first: Value, stop: Value) -> None:
        with builder.loop(first, stop) as place:
            total.set(add(total.get(), element(place)))

    if not coarser:
        add_each(start, end)
        return
    first_group, end_group = divide(start + (GROUP - 1), GROUP)[0], divide(end, GROUP)[0]
    has_groups = first_group < end_group
    add_each(start, has_groups.select(first_group * GROUP, end))
    with builder.when(has_groups):
        _add_run(total, coarser, first_group, end_group)
        add_each(end_group * GROUP, end)


def scatter_runs_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Each thread finds the run of sorted updates for one element. `compiler.stages.scatter` defines the op."""
    builder = gpu.builder(call)
    (base, keys, bounds, *levels), (out,) = declare_tensors(builder, call)
    span, size = call.attr("span"), math.prod(base.shape)
    place = builder.task() * _RUNS_BLOCK + builder.thread()
    with builder.when(place < size):
        slab, row, column = coordinates(place, base.shape)
        result = builder.variable(read(base.memory, base.place(slab, row, column)))
        start, end = (
            read(bounds.memory, bounds.place(divide(row, span)[0] + step)).convert(builder.index_dtype)
            for step in (0, 1)
        )
        if span > 1:

            def key_at(number: Value) -> Value:
                return read(keys.memory, keys.place(number)).convert(builder.index_dtype)

            steps = _bit_length(end - start)
            start, end = (
                bisect(start, end, steps, lambda number: key_at(number) < row),
                bisect(start, end, steps, lambda number: key_at(number) <= row),
            )

        def element_of(level: Tensor) -> Callable[[Value], Value]:
            return lambda number: read(level.memory, level.place(slab, number, column))

        if call.attr("adds"):
            _add_run(result, [*map(element_of, levels)], start, end)
        else:
            with builder.when(start < end):
                result.set(element_of(levels[0])(end - 1))
        write(out.memory, place, result.get())
    return builder.finish(call.op, ceil_div(size, _RUNS_BLOCK), _RUNS_BLOCK)


def _bit_length(count: Value) -> Value:
    """Of a count below 2**32."""
    bits = count.convert(uint32)
    for shift in (1, 2, 4, 8, 16):
        bits |= bits >> shift
    return count.builder.pure("count_bits", (bits,), int32, 1).convert(count.dtype)


TEMPLATES = {"scatter": scatter_kernel, "scatter_add": scatter_kernel, "scatter_runs": scatter_runs_kernel}
