"""A few rows times a quantized matrix (GEMV) on a GPU. A warp walks along its rows, four bytes of codes a thread."""

import math
import operator

from parigrad.core.blocks import FORMATS, BlockFormat, paired_factors
from parigrad.core.dtypes import float16, float32, int32, uint16
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_sized
from parigrad.ir.gpu.hardware import WARP, Gpu, across_threads
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Kernel, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, widen, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.impl import define_impl
from parigrad.library.quantized.common import first_value

_PIECE = 4
_WARPS = 4
_MAX_ROWS, _MAX_COLUMNS = 4, 4
_ENOUGH_WARPS = 2048  # Only beyond these does one take several columns, which then share its reads of the input.
_LOADS_IN_FLIGHT = 8


class _QuantizedBlock:
    """Blocks start at even bytes and no better, so they are read in pairs of bytes, and decoded in int32."""

    def __init__(self, pairs: Memory, start: Value, form: BlockFormat) -> None:
        self.builder, self.pairs, self.start, self.form = start.builder, pairs, start, form

    def _pair(self, offset: Value | int) -> Value:
        return self.builder.load(self.pairs, self.start + offset // 2, fixed=True)

    def _byte(self, offset: Value) -> Value:
        return (self._pair(offset).convert(int32) >> (offset % 2 * 8).convert(int32)) & 255

    def _piece(self, offset: Value) -> list[Value]:
        held = self.builder.load(self.pairs, self.start + offset // 2, _PIECE // 2, fixed=True)
        return [(held.shuffle([at // 2]).convert(int32) >> at % 2 * 8) & 255 for at in range(_PIECE)]

    def steps(self, byte: Value, plane: int, first: Value) -> list[Value]:
        """Of the values from `first` on, whose low bits are in this plane from this byte of the codes on."""
        form, high = self.form, self.form.high
        codes = [form.codes.plane(packed, plane) for packed in self._piece(byte + form.codes.offset)]
        if high:
            place, number = high.byte_of(first), high.plane_of(first).convert(int32)
            if high.span == 1:
                tops = [high.plane(self._byte(place), number + at) for at in range(_PIECE)]
            else:
                tops = [high.plane(packed, number) for packed in self._piece(place)]
            codes = [code | (top << form.codes.bits) for code, top in zip(codes, tops, strict=True)]
        return [(_signed(code) if form.zero is None else code - form.zero).convert(float32) for code in codes]

    def scales(self, first: Value) -> list[Value]:
        """The scale of the value at `first`, and its minimum if the format has one."""
        form, group = self.form, first // self.form.group
        halves = [widen(self._pair(at), float16) for at in (form.scale, form.minimum) if at is not None]
        if form.factors is None:
            return halves
        if form.minimum is None:
            return [halves[0] * _signed(self._byte(group + form.factors)).convert(float32)]
        a, b, c = (self._byte(group % 4 + (form.factors + at)) for at in (0, 4, 8))
        factors = paired_factors(a, b, c, (group // 4).convert(int32))
        return [half * factor.convert(float32) for half, factor in zip(halves, factors, strict=True)]


def _signed(byte: Value) -> Value:
    return (byte ^ 128) - 128


def packed_dots_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder, form = gpu.builder(call), FORMATS[call.attr("format")]
    x = Tensor(builder, call.operands[0].layout, builder.argument(call.operands[0].dtype))
    (m, k), ((n, _), (row_bytes, _), offset), field = x.shape, call.operands[1].layout, form.codes
    pairs = Tensor(builder, Layout((n,), (row_bytes // 2,), offset // 2), builder.argument(uint16))
    out = builder.argument(call.results[0].dtype)
    rows = _MAX_ROWS if is_sized(m) else ceil_div(m, ceil_div(m, _MAX_ROWS))
    columns = int(max(1, min(_MAX_COLUMNS, n // _ENOUGH_WARPS)))
    grid = (ceil_div(n, columns * _WARPS), ceil_div(m, rows))
    (column_block, row_block), (warp, lane) = coordinates(builder.program_id(), grid), divide(builder.thread(), WARP)
    top, left = row_block * rows, (column_block * _WARPS + warp) * columns
    totals = [[builder.variable(builder.const(0, float32)) for _ in range(rows)] for _ in range(columns)]
    pieces, align = form.code_bytes // _PIECE, x.vector_lanes(_PIECE)
    count = k // form.length * pieces

    with builder.loop(0, count, WARP, unroll=_LOADS_IN_FLIGHT // columns) as first:
        # Threads past the end read the last piece again. A branch would keep the loads of several trips apart.
        number, piece = divide((first + lane).minimum(count - 1) if count % WARP else first + lane, pieces)
        firsts = [builder.lift(first_value(form, piece * _PIECE, plane)) for plane in range(field.planes)]
        starts = [number * form.length + at for at in firsts]
        inputs = [
            [read(x.memory, x.place((top + row).minimum(m - 1), at), _PIECE, x.strides[1], align) for at in starts]
            for row in range(rows)
        ]
        for column, variables in enumerate(totals):
            block = _QuantizedBlock(
                pairs.memory, pairs.place((left + column).minimum(n - 1)) + number * (form.nbytes // 2), form
            )
            planes = [(block.steps(piece * _PIECE, plane, at), block.scales(at)) for plane, at in enumerate(firsts)]
            for total, values in zip(variables, inputs, strict=True):
                added = total.get()
                for (steps, (scale, *minimum)), value in zip(planes, values, strict=True):
                    products = builder.const(0, float32)
                    for at, step in enumerate(steps):
                        weight = builder.fma(step, scale, *minimum) if minimum else step
                        products = builder.fma(weight, value.shuffle([at]), products)
                    added = added + products if minimum else builder.fma(products, scale, added)
                total.set((first + lane < count).select(added, total.get()) if count % WARP else added)

    for column, variables in enumerate(totals):
        for row, total in enumerate(variables):
            result = across_threads(total.get(), operator.add, 1, WARP)
            with builder.when(lane.equals(0) & (top + row < m) & (left + column < n)):
                write(out, (top + row) * n + left + column, result)
    return builder.finish("packed_dots", math.prod(grid), _WARPS * WARP)


define_impl("packed_dots", "gpu", packed_dots_kernel)
