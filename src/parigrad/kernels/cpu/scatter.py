"""Scatter on a processor. Each task owns some rows of the result and walks all the indices, so their order holds."""

from collections.abc import Callable

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.kernels.arithmetic import add
from parigrad.kernels.cpu.fused import LANES
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.indices import coordinates
from parigrad.kernels.ir import Builder, Kernel, Place
from parigrad.kernels.narrow import read, write
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import declare_tensors

_TASK_ELEMENTS = 1 << 15


def scatter_kernel(call: Call, processor: Processor) -> Kernel:
    """The operands are [outer, extent, inner], indices [count] and updates [outer, count, inner]."""
    builder = Builder(int64)
    (base, indices, updates), (out,) = declare_tensors(builder, call)
    (outer, extent, inner), (count,) = base.shape, indices.shape
    wanted = min(ceil_div(2 * processor.threads, outer), ceil_div((extent + count) * inner, _TASK_ELEMENTS))
    rows = ceil_div(extent, wanted)
    slab, part = coordinates(builder.task(), (outer, ceil_div(extent, rows)))
    first, end = part * rows, (part * rows + rows).minimum(extent)

    def over_row(visit: Callable[[Place, int], None]) -> None:
        if inner >= LANES:
            with builder.loop(0, inner - LANES + 1, LANES) as column:
                visit(column, LANES)
        if inner % LANES:
            visit(inner - inner % LANES, inner % LANES)

    def copy(column: Place, lanes: int) -> None:
        value = read(base.memory, base.place(slab, row, column), lanes, base.strides[2])
        write(out.memory, out.place(slab, row, column), value)

    def update(column: Place, lanes: int) -> None:
        value = read(updates.memory, updates.place(slab, number, column), lanes, updates.strides[2])
        place = out.place(slab, row, column)
        write(out.memory, place, add(read(out.memory, place, lanes), value) if call.op == "scatter_add" else value)

    with builder.loop(first, end) as row:
        over_row(copy)
    with builder.loop(0, count) as number:
        row = read(indices.memory, indices.place(number))
        with builder.when((row >= first) & (row < end)):
            over_row(update)
    return builder.finish(call.op, outer * ceil_div(extent, rows))


TEMPLATES = {"scatter": scatter_kernel, "scatter_add": scatter_kernel}
