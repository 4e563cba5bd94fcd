"""A few rows times a packed matrix on a GPU. A subgroup walks along some of its rows, four bytes of codes a thread."""

import math
import operator

from parigrad.core.blocks import FORMATS
from parigrad.core.dtypes import float16, float32, uint8, uint16
from parigrad.core.shapes import ceil_div
from parigrad.kernels.blocks import centred, first_value
from parigrad.kernels.gpu.hardware import SUBGROUP, Gpu, Template, across_threads
from parigrad.kernels.indices import coordinates, divide
from parigrad.kernels.ir import Kernel
from parigrad.kernels.layout import Layout
from parigrad.kernels.narrow import read, widen, write
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import Tensor

_PIECE = 4
_SUBGROUPS = 4
_MOST_ROWS, _MOST_COLUMNS = 4, 4
_ENOUGH_SUBGROUPS = 2048  # Only beyond these does one take several columns, which then share its reads of the input.
_LOADS_IN_FLIGHT = 8


def packed_dots_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder, form = gpu.builder(call), FORMATS[call.attr("format")]
    x = Tensor(builder, call.operands[0].layout, builder.argument(call.operands[0].dtype))
    (m, k), ((n, _), (row_bytes, _), offset), field = x.shape, call.operands[1].layout, form.codes
    # Blocks start at even bytes and no better, so they are read in pairs of bytes.
    pairs = Tensor(builder, Layout((n,), (row_bytes // 2,), offset // 2), builder.argument(uint16))
    out = builder.argument(call.results[0].dtype)
    rows, columns = ceil_div(m, ceil_div(m, _MOST_ROWS)), max(1, min(_MOST_COLUMNS, n // _ENOUGH_SUBGROUPS))
    grid = (ceil_div(n, columns * _SUBGROUPS), ceil_div(m, rows))
    (column_block, row_block), (subgroup, lane) = coordinates(builder.task(), grid), divide(builder.thread(), SUBGROUP)
    top, left = row_block * rows, (column_block * _SUBGROUPS + subgroup) * columns
    totals = [[builder.variable(builder.const(0, float32)) for _ in range(rows)] for _ in range(columns)]
    pieces, align = form.code_bytes // _PIECE, x.vector_lanes(_PIECE)
    count = k // form.length * pieces

    with builder.loop(0, count, SUBGROUP, unroll=_LOADS_IN_FLIGHT // columns) as first:
        # Threads past the end read the last piece again. A branch would keep the loads of several trips apart.
        number, piece = divide((first + lane).minimum(count - 1) if count % SUBGROUP else first + lane, pieces)
        starts = [number * form.length + first_value(form, piece * _PIECE, plane) for plane in range(field.planes)]
        inputs = [
            [read(x.memory, x.place((top + row).minimum(m - 1), at), _PIECE, x.strides[1], align) for at in starts]
            for row in range(rows)
        ]
        for column, variables in enumerate(totals):
            block = pairs.place((left + column).minimum(n - 1)) + number * (form.nbytes // 2)
            scale = widen(builder.load(pairs.memory, block + form.scale // 2), float16)
            held = builder.load(pairs.memory, block + piece * (_PIECE // 2) + field.offset // 2, _PIECE // 2)
            codes = builder.pack([(held.shuffle([at // 2]) >> at % 2 * 8).convert(uint8) for at in range(_PIECE)])
            weights = [centred(codes, form, plane) for plane in range(field.planes)]
            for total, values in zip(variables, inputs, strict=True):
                products = builder.const(0, float32)
                for weight, value in zip(weights, values, strict=True):
                    for at in range(_PIECE):
                        products = builder.fma(weight.shuffle([at]), value.shuffle([at]), products)
                added = builder.fma(products, scale, total.get())
                total.set((first + lane < count).select(added, total.get()) if count % SUBGROUP else added)

    for column, variables in enumerate(totals):
        for row, total in enumerate(variables):
            result = across_threads(total.get(), operator.add, 1, SUBGROUP)
            with builder.when(lane.equals(0) & (top + row < m) & (left + column < n)):
                write(out, (top + row) * n + left + column, result)
    return builder.finish("packed_dots", math.prod(grid), _SUBGROUPS * SUBGROUP)


TEMPLATES: dict[str, Template] = {"packed_dots": packed_dots_kernel}
