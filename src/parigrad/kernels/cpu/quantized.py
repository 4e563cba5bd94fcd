"""A few rows times a packed matrix on a processor. The blocks stream by once, and are decoded in registers.

Each result is eight running sums, a block at a time, so it depends on neither the tiling nor the threads.
"""

import itertools

from parigrad.core.blocks import FORMATS, BlockFormat
from parigrad.core.dtypes import float16, float32, int8, int32, int64, uint8, uint16
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.blocks import centred, first_value
from parigrad.kernels.combine import fold_lanes
from parigrad.kernels.cpu.processor import Processor, Template
from parigrad.kernels.cpu.tiles import zero_tile
from parigrad.kernels.ir import Builder, Kernel, Value
from parigrad.kernels.narrow import read, widen, write
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import Tensor, declare_tensors

_LANES = 8
_LINE = 64  # Bytes of a cache line.
_AHEAD = 2048  # Bytes. Rows are read side by side in short runs, which a processor's prefetcher does not follow.
_LEAST_TASK_BYTES, _TASKS_PER_THREAD = 1 << 15, 2
_LEAST_MAGNITUDE = 1e-36  # Below this, 127 over a block's largest would overflow.


def _codes(data: Tensor, form: BlockFormat, block: Value, lanes: int) -> list[tuple[Value, int]]:
    """For each run of at most `lanes` values of the block that starts at this byte, its bytes and its plane."""
    field, lanes = form.codes, min(lanes, form.codes.span)
    runs = {
        at: data.builder.load(data.memory, block + (field.offset + at), lanes)
        for at in range(0, form.code_bytes, lanes)
    }
    found = {first_value(form, at, plane): (runs[at], plane) for at in runs for plane in range(field.planes)}
    return [found[first] for first in range(0, form.length, lanes)]


def _scale(data: Tensor, form: BlockFormat, block: Value) -> Value:
    low, high = (data.builder.load(data.memory, block + (form.scale + byte)).convert(uint16) for byte in (0, 1))
    bits = low | (high << 8)  # LLVM makes one load of the two.
    return widen(bits.splat(_LANES) if data.builder.native_widening else bits, float16).splat(_LANES)


class _FloatRows:
    """The input as it is, widened into scratch."""

    def __init__(self, x: Tensor, form: BlockFormat) -> None:
        self.builder, self.form, self.width = x.builder, form, x.shape[1]
        self.values = self.builder.scratch(float32, x.layout.size)
        with self.builder.loop(0, x.shape[0]) as row, self.builder.loop(0, self.width, _LANES) as k:
            self.builder.store(self.values, row * self.width + k, read(x.memory, x.place(row, k), _LANES, x.strides[1]))

    def decode(self, data: Tensor, block: Value) -> list[Value]:
        return [centred(packed, self.form, plane) for packed, plane in _codes(data, self.form, block, _LANES)]

    def add(self, total: Value, row: Value, number: Value, weights: list[Value], scale: Value) -> Value:
        builder, first = self.builder, row * self.width + number * self.form.length
        inputs = [builder.load(self.values, first + at, _LANES) for at in range(0, self.form.length, _LANES)]
        products = weights[0] * inputs[0]
        for weight, value in zip(weights[1:], inputs[1:], strict=True):
            products = builder.fma(weight, value, products)
        return builder.fma(products, scale, total)


class _ByteRows:
    """The input rounded to signed bytes, with a float32 scale for each block, and multiplied as integers."""

    def __init__(self, x: Tensor, form: BlockFormat) -> None:
        builder = self.builder = x.builder
        self.form, self.blocks = form, x.shape[1] // form.length
        count = x.shape[0] * self.blocks
        self.codes, self.scales = builder.scratch(int8, count * form.length), builder.scratch(float32, count)
        self.excess = builder.scratch(int32, count * _LANES)  # What the format's zero adds to each lane's products.
        with builder.loop(0, x.shape[0]) as row, builder.loop(0, self.blocks) as number:
            values = read(x.memory, x.place(row, number * form.length), form.length, x.strides[1])
            largest = fold_lanes("max", builder.apply("abs", values)).maximum(_LEAST_MAGNITUDE)
            steps = builder.apply("rint", values * (127 / largest))
            codes, place = steps.equals(steps).select(steps, 0).convert(int8), row * self.blocks + number
            builder.store(self.codes, place * form.length, codes)
            builder.store(self.scales, place, largest / 127)  # Which carries an infinity or a NaN to the result.
            if form.zero:
                builder.store(self.excess, place * _LANES, self._dots(builder.const(form.zero, uint8, 32), codes))

    def _dots(self, weights: Value, inputs: Value) -> Value:
        return self.builder.pure("dot_bytes", (weights, inputs), int32, _LANES)

    def decode(self, data: Tensor, block: Value) -> list[Value]:
        codes, *rest = itertools.starmap(self.form.codes.plane, _codes(data, self.form, block, self.form.length))
        codes = codes.shuffle(range(self.form.length), *rest)
        return [codes.bitcast(int8) if self.form.zero is None else codes]

    def add(self, total: Value, row: Value, number: Value, weights: list[Value], scale: Value) -> Value:
        builder, place = self.builder, row * self.blocks + number
        dots = self._dots(weights[0], builder.load(self.codes, place * self.form.length, self.form.length, fixed=True))
        if self.form.zero:
            dots -= builder.load(self.excess, place * _LANES, _LANES, fixed=True)
        return builder.fma(dots.convert(float32), scale * builder.load(self.scales, place, fixed=True), total)


def packed_dots_kernel(call: Call, processor: Processor) -> Kernel:
    builder, form = Builder(int64, native_widening=processor.has_avx2), FORMATS[call.attr("format")]
    (x, data), (out,) = declare_tensors(builder, call)
    (m, k), (n, row_bytes) = x.shape, data.shape
    rows = ceil_div(m, ceil_div(m, 4))
    columns = 4 if rows <= 2 else 2
    tasks = min(ceil_div(m * n * row_bytes, _LEAST_TASK_BYTES), processor.threads * _TASKS_PER_THREAD)
    span = round_up(ceil_div(n, tasks), columns)
    inputs = (_ByteRows if call.attr("int8") and processor.has_avx2 else _FloatRows)(x, form)
    start = builder.task() * span
    with builder.loop(start, (start + span).minimum(n), columns) as left, builder.loop(0, m, rows) as top:
        # A tile that sticks out repeats the last row or column.
        down = [(top + row).minimum(m - 1) if m % rows else top + row for row in range(rows)]
        across = [(left + step).minimum(n - 1) if n % columns else left + step for step in range(columns)]
        tile = zero_tile(builder, columns, rows, _LANES)
        with builder.loop(0, k // form.length) as number:
            coming = data.place(left) + number * (columns * form.nbytes) + (columns * row_bytes + _AHEAD)
            for line in range(0, columns * form.nbytes, _LINE):
                builder.prefetch(data.memory, coming + line)
            for step, (column, totals) in enumerate(zip(across, tile, strict=True)):
                block = data.place(column) + number * form.nbytes
                if n % columns == 0:  # One address then serves all of the columns.
                    block = data.place(left) + number * form.nbytes + step * data.strides[0]
                weights, scale = inputs.decode(data, block), _scale(data, form, block)
                for row, total in zip(down, totals, strict=True):
                    total.set(inputs.add(total.get(), row, number, weights, scale))
        for column, totals in zip(across, tile, strict=True):
            for row, total in zip(down, totals, strict=True):
                write(out.memory, out.place(row, column), fold_lanes("sum", total.get()))
    return builder.finish("packed_dots", ceil_div(n, span))


TEMPLATES: dict[str, Template] = {"packed_dots": packed_dots_kernel}
