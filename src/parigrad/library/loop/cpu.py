"""Writes one step's result of a loop on a processor."""

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.ir.cpu.fused import over_block
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, Kernel
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl

_PROGRAM_ELEMENTS = 1 << 15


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

    over_block(builder, value.shape[0], builder.program_id(), _PROGRAM_ELEMENTS, copy)
    return builder.finish(call.op, ceil_div(value.shape[0], _PROGRAM_ELEMENTS))


define_impl("store_row", "cpu", store_row_kernel)
