"""A few rows times a quantized matrix (GEMV) on a processor. The blocks stream by once, decoded in registers.

Each result is eight running sums, a block at a time, so it depends on neither the tiling nor the threads.
With AVX-512, unsigned codes are multiplied two columns abreast, each in half of a vector.
"""

from typing import NamedTuple

from parigrad.core.blocks import FORMATS, RUN, BlockFormat
from parigrad.core.dtypes import float32, int8, int32, int64, uint8
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides, minimum
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import even_size, joined, zero_tile
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.quantized.common import centred
from parigrad.library.quantized.cpu_block import LANES, PackedBlock, dot_bytes, rounded_to_bytes
from parigrad.library.quantized.cpu_int8 import MIN_COLUMNS, panel_kernel

_LINE = 64  # Bytes of a cache line.
_AHEAD = 4096  # Bytes. Rows are read side by side in short runs, which a processor's prefetcher does not follow.
_MIN_PROGRAM_BYTES, _PROGRAMS_PER_THREAD = 1 << 15, 2
_ROWS_FOR_PANELS = 12  # With fewer, decoding a panel into memory does not pay.


class _WeightRun(NamedTuple):
    """Some weights in registers, and the scale and the minimum that they still lack."""

    vectors: list[Value]
    scale: Value | None = None
    minimum: Value | None = None


class _FloatRows:
    """The input as it is, widened into scratch."""

    abreast = 1

    def __init__(self, x: Tensor, form: BlockFormat) -> None:
        self.builder, self.form, self.width, self.run = x.builder, form, x.shape[1], form.group
        self.values = self.builder.shared_memory(float32, x.layout.size)
        with self.builder.loop(0, x.shape[0]) as row, self.builder.loop(0, self.width, LANES) as k:
            self.builder.store(self.values, row * self.width + k, read(x.memory, x.place(row, k), LANES, x.strides[1]))

    def decode(self, blocks: list[PackedBlock], first: int) -> _WeightRun:
        (block,) = blocks
        steps = [centred(block.codes(at, LANES, int32), self.form) for at in range(first, first + self.run, LANES)]
        scale, *lowest = block.scales(first, self.run)
        # Summed apart from the steps, a minimum would cancel most of their digits.
        return (
            _WeightRun([self.builder.fma(step, scale, *lowest) for step in steps])
            if lowest
            else _WeightRun(steps, scale)
        )

    def add(self, total: Value, row: Value, number: Value, first: int, weights: _WeightRun) -> Value:
        builder, start = self.builder, row * self.width + number * self.form.length
        inputs = [builder.load(self.values, start + at, LANES) for at in range(first, first + self.run, LANES)]
        products = weights.vectors[0] * inputs[0]
        for weight, value in zip(weights.vectors[1:], inputs[1:], strict=True):
            products = builder.fma(weight, value, products)
        return products + total if weights.scale is None else builder.fma(products, weights.scale, total)


class _ByteRows:
    """The input rounded to signed bytes, with a float32 scale for each run, and multiplied as integers."""

    run = RUN

    def __init__(self, x: Tensor, form: BlockFormat, processor: Processor) -> None:
        builder = self.builder = x.builder
        self.abreast = 1 if form.zero is None else processor.lanes // LANES  # AVX-512 has no way to move a byte's sign.
        self.form, self.runs = form, x.shape[1] // RUN
        count = x.shape[0] * self.runs
        self.codes, self.scales = builder.shared_memory(int8, count * RUN), builder.shared_memory(float32, count)
        # What the format's zero adds to each lane's products, or each lane's sum of inputs, for its minimum.
        self.sums = builder.shared_memory(int32 if form.minimum is None else float32, count * LANES)
        with builder.loop(0, x.shape[0]) as row, builder.loop(0, self.runs) as number:
            codes, scale = rounded_to_bytes(read(x.memory, x.place(row, number * RUN), RUN, x.strides[1]))
            place = row * self.runs + number
            builder.store(self.codes, place * RUN, codes)
            builder.store(self.scales, place, scale)
            if form.zero is not None:
                sums = dot_bytes(builder.const(form.zero or 1, uint8, RUN), codes)
                builder.store(self.sums, place * LANES, sums if form.zero else sums.convert(float32) * scale)

    def decode(self, blocks: list[PackedBlock], first: int) -> _WeightRun:
        parts = [(block.codes(first, RUN), *block.scales(first, RUN)) for block in blocks]
        codes, *scales = (joined(list(part)) for part in zip(*parts, strict=True))
        return _WeightRun([codes], *scales)

    def _for_each_column(self, memory: Memory, place: Value, lanes: int) -> Value:
        return self.builder.load(memory, place, lanes, fixed=True).shuffle([*range(lanes)] * self.abreast)

    def add(self, total: Value, row: Value, number: Value, first: int, weights: _WeightRun) -> Value:
        builder, start, run = self.builder, row * self.runs + number * (self.form.length // RUN), first // RUN
        dots = dot_bytes(weights.vectors[0], self._for_each_column(self.codes, start * RUN + first, RUN))
        if self.form.zero is not None:
            sums = self._for_each_column(self.sums, start * LANES + run * LANES, LANES)
            if weights.minimum is None:
                dots -= sums
            else:
                total = builder.fma(weights.minimum, sums, total)
        assert weights.scale is not None
        scale = weights.scale * builder.load(self.scales, start + run, fixed=True)
        return builder.fma(dots.convert(float32), scale, total)


def packed_dots_kernel(call: Call, processor: Processor) -> Kernel:
    m, n = call.results[0].shape
    if call.attr("int8") and processor.has_avx2 and m >= _ROWS_FOR_PANELS and n >= MIN_COLUMNS:
        return panel_kernel(call, processor)
    return _streaming_kernel(call, processor)


def _streaming_kernel(call: Call, processor: Processor) -> Kernel:
    builder, form = Builder(int64, native_widening=processor.has_avx2), FORMATS[call.attr("format")]
    (x, data), (out,) = declare_tensors(builder, call)
    (m, k), (n, row_bytes) = x.shape, data.shape
    rows = even_size(m, 4)
    columns = 4 if rows <= 2 and form.length == RUN else 2
    programs = minimum(ceil_div(m * n * row_bytes, _MIN_PROGRAM_BYTES), processor.threads * _PROGRAMS_PER_THREAD)
    span = round_up(ceil_div(n, programs), columns)
    start, lead = builder.program_id() * span, columns * row_bytes + _AHEAD
    with builder.loop(0, lead, _LINE) as early:  # The first weights arrive while the input is prepared.
        builder.prefetch(data.memory, data.place(start) + early)
    inputs = _ByteRows(x, form, processor) if call.attr("int8") and processor.has_avx2 else _FloatRows(x, form)
    abreast = inputs.abreast
    with builder.loop(start, (start + span).minimum(n), columns) as left, builder.loop(0, m, rows) as top:
        # A tile that sticks out repeats the last row or column.
        down = [top + row if divides(rows, m) else (top + row).minimum(m - 1) for row in range(rows)]
        across = [left + step if divides(columns, n) else (left + step).minimum(n - 1) for step in range(columns)]
        tile = zero_tile(builder, columns // abreast, rows, LANES * abreast)
        with builder.loop(0, k // form.length) as number:
            coming = data.place(left) + number * (columns * form.nbytes) + lead
            for line in range(0, columns * form.nbytes, _LINE):
                builder.prefetch(data.memory, coming + line)
            if not divides(columns, n):
                places = [data.place(column) + number * form.nbytes for column in across]
            else:  # One address serves all of the columns.
                places = [data.place(left) + number * form.nbytes + step * data.strides[0] for step in range(columns)]
            for step, totals in zip(range(0, columns, abreast), tile, strict=True):
                blocks = [PackedBlock(data.memory, place, form) for place in places[step : step + abreast]]
                for first in range(0, form.length, inputs.run):
                    weights = inputs.decode(blocks, first)
                    for row, total in zip(down, totals, strict=True):
                        total.set(inputs.add(total.get(), row, number, first, weights))
        for step, column in enumerate(across):
            own = [step % abreast * LANES + lane for lane in range(LANES)]
            for row, total in zip(down, tile[step // abreast], strict=True):
                write(out.memory, out.place(row, column), fold_lanes("sum", total.get().shuffle(own)))
    return builder.finish("packed_dots", ceil_div(n, span))


define_impl("packed_dots", "cpu", packed_dots_kernel)
