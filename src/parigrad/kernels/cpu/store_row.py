"""Writes one step's result of a loop on a processor."""

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.kernels.cpu.fused import over_block
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.indices import Index
from parigrad.kernels.ir import Builder, Kernel
from parigrad.kernels.narrow import read, write
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import declare_tensors

_TASK_ELEMENTS = 1 << 15


def store_row_kernel(call: Call, processor: Processor) -> Kernel:
    builder = Builder(int64)
    (value, row), (out,) = declare_tensors(builder, call)
    number = read(row.memory, row.place())

    def copy(index: Index) -> None:
        split = index.split_lane()
        assert split is not None
        column = split[0].emit(builder)
        write(
            out.memory, out.place(number, column), read(value.memory, value.place(column), index.lanes, *value.strides)
        )

    over_block(builder, value.shape[0], builder.task(), _TASK_ELEMENTS, copy)
    return builder.finish(call.op, ceil_div(value.shape[0], _TASK_ELEMENTS))
