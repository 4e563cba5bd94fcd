"""Writes one step's result of a loop on a GPU."""

from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import VECTOR_BYTES, Gpu
from parigrad.ir.kernel import Kernel
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import declare_tensors
from parigrad.library.impl import define_impl

_BLOCK = 128


def store_row_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    (value, row), (out,) = declare_tensors(builder, call)
    lanes = value.vector_lanes(min(4, VECTOR_BYTES // value.memory.dtype.itemsize))
    column = (builder.program_id() * _BLOCK + builder.thread()) * lanes
    number = read(row.memory, row.place()).convert(builder.index_dtype)
    with builder.when(column < value.shape[0]):
        write(out.memory, out.place(number, column), read(value.memory, value.place(column), lanes, align=lanes), lanes)
    return builder.finish(call.op, ceil_div(value.shape[0], _BLOCK * lanes), _BLOCK)


define_impl("store_row", "gpu", store_row_kernel)
