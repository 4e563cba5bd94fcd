"""An int8 GEMM: many rows, rounded to bytes, times a quantized matrix, with AVX2 or AVX-512.

A program rounds a row tile once, then decodes the matrix a panel at a time, with a word of one column in each lane.
A word holds four codes of 4 bits as bytes, whose products add up in int16, or two longer codes as int16. Floats are
touched once for each group of values.
"""

from parigrad.core.blocks import FORMATS, RUN, BlockFormat
from parigrad.core.dtypes import DType, float32, int8, int16, int32, int64, uint8
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import minimum
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import shares_along, tile_variables, transposed
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.quantized.cpu_block import LANES, PackedBlock, dot_bytes, rounded_to_bytes, viewed_as

ROWS, _VECTORS = 4, 2  # Of a tile.
MIN_COLUMNS = _VECTORS * LANES
_UNROLL = 2  # Words. Given a whole group at once, LLVM reorders the sums and runs out of registers.
_PROGRAMS_PER_THREAD = 2
_ROUNDING_COST = 4  # Of a row, where decoding a column costs 1.
_LINE = 64


def _code_dtype(form: BlockFormat) -> DType:
    return int8 if form.codes.bits == 4 and not form.high else int16


def _words(form: BlockFormat, values: int) -> int:
    return values * _code_dtype(form).itemsize // 4


class _RowTile:
    """Some rows of the input, rounded. Each run has a scale, and the sum that the zero or the minimum multiplies."""

    def __init__(self, x: Tensor, form: BlockFormat, top: Value, height: int) -> None:
        builder, runs = x.builder, x.shape[1] // RUN
        self.words = builder.shared_memory(int32, _words(form, height * x.shape[1]))
        self.scales = builder.shared_memory(float32, height * runs)
        self.sums = builder.shared_memory(int32 if form.minimum is None else float32, height * runs)
        with builder.loop(0, height) as row, builder.loop(0, runs) as run:
            codes, scale = rounded_to_bytes(read(x.memory, x.place(top + row, run * RUN), RUN, x.strides[1]))
            # The rows of a tile lie side by side, so that one address serves them all.
            place = (row // ROWS * runs + run) * ROWS + row % ROWS
            builder.store(self.words, place * _words(form, RUN), viewed_as(codes.convert(_code_dtype(form)), int32))
            builder.store(self.scales, place, scale)
            if form.minimum is not None or _code_dtype(form) is int8:
                total = fold_lanes("sum", dot_bytes(builder.const(form.zero or 1, uint8, RUN), codes))
                builder.store(self.sums, place, total if form.minimum is None else total.convert(float32) * scale)


class _Panel:
    """The matrix's rows for one tile's columns. Bytes must stay unsigned, so only longer codes lose their zero here."""

    def __init__(self, builder: Builder, form: BlockFormat, width: int, lanes: int) -> None:
        self.builder, self.form, self.width = builder, form, width
        self.lanes, self.columns = lanes, _VECTORS * lanes
        self.by_column = builder.shared_memory(int32, LANES * _words(form, width))
        self.words = builder.shared_memory(int32, self.columns * _words(form, width))
        count = self.columns * width // form.group
        self.scales = [builder.shared_memory(float32, count) for at in (form.scale, form.minimum) if at is not None]

    def fill(self, data: Tensor, left: Value) -> None:
        builder, depth = self.builder, _words(self.form, self.width)
        with builder.loop(0, self.columns, LANES) as first:
            with builder.loop(0, LANES) as lane:
                self._decode(data, left + first + lane, first + lane, lane * depth)
            with builder.loop(0, depth, LANES) as word:
                columns = [builder.load(self.by_column, word + lane * depth, LANES) for lane in range(LANES)]
                for step, codes in enumerate(transposed(columns)):
                    builder.store(self.words, word * self.columns + first + step * self.columns, codes)

    def _decode(self, data: Tensor, row: Value, column: Value, start: Value) -> None:
        builder, form = self.builder, self.form
        with builder.loop(0, self.width // form.length) as number:
            block = PackedBlock(data.memory, data.place(row) + number * form.nbytes, form)
            for line in range(0, form.nbytes, _LINE):
                builder.prefetch(data.memory, block.start + (self.columns * data.strides[0] + line))
            for first in range(0, form.length, RUN):
                codes = block.codes(first, RUN)
                if _code_dtype(form) is int16:
                    codes = codes.convert(int16) - (form.zero or 0)
                place = start + number * _words(form, form.length) + _words(form, first)
                builder.store(self.by_column, place, viewed_as(codes, int32))
            for group in range(form.groups):
                place = number * (form.groups * self.columns) + column + group * self.columns
                for memory, scale in zip(self.scales, block.scales(group * form.group, form.group), strict=True):
                    builder.store(memory, place, scale.shuffle([0]))


def _integer_tile(row_tile: _RowTile, panel: _Panel, inputs: Value, weights: Value) -> list[list[Value]]:
    """The int32 products of one group, whose words start at these places."""
    builder, form, dtype = panel.builder, panel.form, _code_dtype(panel.form)
    wide, lanes = (int16, 2 * panel.lanes) if dtype is int8 else (int32, panel.lanes)
    tile = tile_variables(builder, ROWS, _VECTORS, lambda row, vector: builder.const(0, wide, lanes))
    with builder.loop(0, _words(form, form.group), _UNROLL) as word:
        for step in range(_UNROLL):
            places = [
                weights + word * panel.columns + (step * panel.columns + at)
                for at in range(0, panel.columns, panel.lanes)
            ]
            columns = [viewed_as(builder.load(panel.words, place, panel.lanes), dtype) for place in places]
            for row, totals in enumerate(tile):
                x = viewed_as(
                    builder.load(row_tile.words, inputs + word + (row * _words(form, RUN) + step)).splat(panel.lanes),
                    dtype,
                )
                for total, column in zip(totals, columns, strict=True):
                    total.set(total.get() + builder.pure("dot_pairs", (column, x), wide, lanes))
    if wide is int32:
        return [[total.get() for total in totals] for totals in tile]
    ones = builder.const(1, int16, lanes)
    return [[builder.pure("dot_pairs", (total.get(), ones), int32, panel.lanes) for total in totals] for totals in tile]


def _multiply(row_tile: _RowTile, panel: _Panel, top: Value, totals: Memory) -> None:
    """A tile of results. The integer sums fill the registers, so the totals stay in scratch."""
    builder, form, per_run = panel.builder, panel.form, RUN // panel.form.group
    builder.store(totals, 0, builder.const(0, float32, ROWS * panel.columns))
    with builder.loop(0, panel.width // form.group) as group:
        run, words = top * (panel.width // RUN) + group // per_run * ROWS, _words(form, form.group)
        tile = _integer_tile(
            row_tile, panel, run * _words(form, RUN) + group % per_run * words, group * (words * panel.columns)
        )
        for row, products in enumerate(tile):
            scale, summed = builder.load(row_tile.scales, run + row), builder.load(row_tile.sums, run + row)
            for at, dots in zip(range(0, panel.columns, panel.lanes), products, strict=True):
                own, *lowest = (
                    builder.load(x, group * panel.columns + at, panel.lanes, fixed=True) for x in panel.scales
                )
                total = builder.load(totals, row * panel.columns + at, panel.lanes)
                if lowest:
                    total = builder.fma(lowest[0], summed, total)
                elif _code_dtype(form) is int8:
                    dots -= summed
                builder.store(totals, row * panel.columns + at, builder.fma(dots.convert(float32), own * scale, total))


def _shares(m: int, row_bytes: int, n: int, columns: int, processor: Processor) -> tuple[int, int]:
    """The rows and the columns of a program. Each program rounds its own rows, and decodes its own columns."""
    programs = processor.threads * _PROGRAMS_PER_THREAD if processor.threads > 1 else 1
    row_tiles = shares_along(m * _ROUNDING_COST, n, programs)
    row_tiles *= ceil_div(m * row_bytes, row_tiles * (processor.cache_bytes // 2))
    height = minimum(m // ROWS, ceil_div(ceil_div(m, ROWS), row_tiles)) * ROWS
    return height, round_up(ceil_div(n, ceil_div(programs, row_tiles)), columns)


def panel_kernel(call: Call, processor: Processor) -> Kernel:
    """Needs at least a tile of results. A row tile or a panel that would stick out moves back, and repeats some."""
    builder, form = Builder(int64, native_widening=True), FORMATS[call.attr("format")]
    (x, data), (out,) = declare_tensors(builder, call)
    (m, k), n = x.shape, data.shape[0]
    panel = _Panel(builder, form, k, processor.lanes if n >= _VECTORS * processor.lanes else LANES)
    columns = panel.columns
    height, span = _shares(m, 4 * _words(form, k), n, columns, processor)
    spans = ceil_div(n, span)
    first_row, start = (builder.program_id() // spans * height).minimum(m - height), builder.program_id() % spans * span
    row_tile = _RowTile(x, form, first_row, height)
    totals = builder.shared_memory(float32, ROWS * columns)
    with builder.loop(start, (start + span).minimum(n), columns) as column:
        left = column.minimum(n - columns)
        panel.fill(data, left)
        with builder.loop(0, height, ROWS) as top:
            _multiply(row_tile, panel, top, totals)
            for row in range(ROWS):
                write(out.memory, out.place(first_row + top + row, left), builder.load(totals, row * columns, columns))
    return builder.finish("packed_panels", ceil_div(m, height) * spans)
