"""A convolution with a window for each element of a plane, on a processor, as a GEMM that packs nothing.

Through one tap, neighbouring windows see neighbouring elements of a flat plane. So a row of the right factor is a
shifted plane, in which masks put zeros for the padding. Each result is the same chain of multiply-adds as when packed.
"""

import itertools
import math

from parigrad.core.dtypes import float32, int32, int64
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_same
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import zero_tile
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.specs import Call
from parigrad.library.convolution.common import SHIFTED_LANES as LANES
from parigrad.library.convolution.common import SHIFTED_ROWS, phases_of, shifts_of
from parigrad.library.matmul.common import Product
from parigrad.library.windows.op import Slides, windows_of

_WIDTH = 3 * LANES  # Of a panel. A vector is also a cache line.
_PITCH = 4 * LANES  # Of a tile's totals.
_FOLDED = 4  # The most columns of a folded tail.
_FEW_PANELS, _FOLDED_ROWS = 8, 6  # After so few, it joins the last panel, and tiles give up rows to make room.
_UNROLLED_TAPS = 9
_PROGRAM_PRODUCTS = 1 << 20
_BLOCK_ELEMENTS = 1 << 15
_STEPS_AHEAD = 64


class _Taps:
    """Tables of where each tap looks, and of the windows for which that is padding.

    There is a bit for each tap along each axis. A tap has one of each axis, a window has those that fall outside the
    image, and a lane is loaded if they share none.
    """

    def __init__(self, builder: Builder, slides: Slides) -> None:
        self.builder, self.slides = builder, slides
        self.first_bits = list(itertools.accumulate((slide.taps for slide in slides), initial=0))
        self.offsets, bits, step, phase_stride = [0], [0], 1, math.prod(windows_of(slides))
        for slide, first in zip(slides[::-1], self.first_bits[-2::-1], strict=True):
            along = [phase * phase_stride + shift * step for phase, shift in shifts_of(slide)]
            self.offsets = [outer + inner for outer in along for inner in self.offsets]
            bits = [1 << (first + tap) | inner for tap in range(slide.taps) for inner in bits]
            step, phase_stride = step * slide.windows, phase_stride * len(phases_of(slide))
        self.count = len(bits)
        self.need_masks = self.count > 1 or any(shifts_of(slide)[0][1] for slide in slides)
        self.offset_table, self.bit_table = (builder.shared_memory(dtype, self.count) for dtype in (int64, int32))
        self.outside = builder.shared_memory(int32, _PITCH)
        for tap in range(self.count * self.need_masks):
            builder.store(self.offset_table, tap, builder.lift(self.offsets[tap]))
            builder.store(self.bit_table, tap, builder.lift(bits[tap], int32))

    def mark_padding(self, column: Value, count: int) -> None:
        """For `count` windows from this one on."""
        if not self.need_masks:
            return
        builder = self.builder
        with builder.loop(0, count, LANES) as start:
            place = builder.lane_numbers(LANES, int32) + (column + start).convert(int32)
            bits = builder.const(0, int32, LANES)
            for slide, first in zip(self.slides[::-1], self.first_bits[-2::-1], strict=True):
                place, at = divide(place, slide.windows)
                for bit, (_, shift) in enumerate(shifts_of(slide), first):
                    if shift:
                        bits = (at < -shift if shift < 0 else at >= slide.windows - shift).select(bits | 1 << bit, bits)
            builder.store(self.outside, start, bits)

    def mask(self, tap: IntLike, start: int, count: int) -> Value | None:
        """The lanes to load of the vector at `start` among `count` windows, unless they are all."""
        builder = self.builder
        exists = builder.lane_numbers(LANES, int32) < count - start
        if not self.need_masks:
            return exists if count - start < LANES else None
        # The `&` serves whole vectors too: LLVM would move a bare comparison into the loop that uses it.
        return (builder.load(self.outside, start, LANES) & builder.load(self.bit_table, tap)).equals(0) & exists


class _FoldedTile:
    """Totals in registers. If the last vector would be mostly empty, that tail is folded: half the rows share one."""

    def __init__(self, builder: Builder, rows: int, count: int) -> None:
        self.builder, self.half, self.is_folded = builder, rows // 2, 0 < count % LANES <= _FOLDED
        self.rows = zero_tile(builder, rows, ceil_div(count, LANES) - self.is_folded, LANES)
        (self.tails,) = zero_tile(builder, 1, 2 * self.is_folded, LANES)

    def add(self, factors: list[Value], vectors: list[Value]) -> None:
        builder = self.builder
        for factor, totals in zip(factors, self.rows, strict=True):
            for total, vector in zip(totals, vectors, strict=False):
                total.set(builder.fma(factor, vector, total.get()))
        for total, (mixed, *others) in zip(self.tails, (factors[: self.half], factors[self.half :]), strict=False):
            for number, factor in enumerate(others, 1):
                mixed = (builder.lane_numbers(LANES, int32) >= number * _FOLDED).select(factor, mixed)
            total.set(builder.fma(mixed, vectors[-1].shuffle([lane % _FOLDED for lane in range(LANES)]), total.get()))

    def values(self, row: int) -> list[Value]:
        values, first = [total.get() for total in self.rows[row]], row % self.half * _FOLDED
        return values + [x.get().shuffle(range(first, first + _FOLDED)) for x in self.tails[row // self.half :][:1]]


class _Program:
    """Some strips of rows by a block of panels, whose part of the planes stays in the cache for the next strips."""

    def __init__(self, call: Call, processor: Processor) -> None:
        self.builder = builder = Builder(int64)
        self.product = product = Product(builder, call)
        a, planes = (operand.layout for operand in call.operands)
        self.row_stride, self.channels, self.channel_stride = a.strides[1], planes.shape[2], planes.strides[2]
        self.area = n = math.prod(windows_of(call.attr("slides")))
        self.taps = _Taps(builder, call.attr("slides"))
        self.panels, self.rows = n // _WIDTH, SHIFTED_ROWS  # The last block also takes the columns that are left.
        if 0 < self.panels <= _FEW_PANELS and 0 < n % _WIDTH <= _FOLDED:  # Alone, a folded tail would wait on itself.
            self.panels, self.rows = self.panels - 1, _FOLDED_ROWS
        blocks = ceil_div(math.prod(planes.shape[2:]), _BLOCK_ELEMENTS)
        if blocks > 1 and is_same(planes.shape[0], 1):  # Each thread keeps to the part that it wrote a layer before.
            blocks = round_up(blocks, processor.threads)
        self.blocks = max(1, min(blocks, n // _WIDTH))
        self.height = self.rows * ceil_div(_PROGRAM_PRODUCTS * self.blocks, self.rows * n * product.k)
        self.grid = *planes.shape[:2], self.blocks, ceil_div(product.m, self.height)
        image, group, self.block, self.row_block = coordinates(builder.program_id(), self.grid)
        self.matrix, self.totals = Index.of(group, product.batch), builder.shared_memory(float32, self.rows * _PITCH)
        self.image_origin = image * planes.strides[0] + group * planes.strides[1] + planes.offset
        self.first_column = Index.of(image, planes.shape[0]) * n

    def emit(self) -> None:
        builder, product, row0 = self.builder, self.product, self.row_block * self.height
        first, last = (divide(at * (self.area // _WIDTH), self.blocks)[0] for at in (self.block, self.block + 1))
        with builder.loop(row0, (row0 + self.height).minimum(product.m), self.rows) as start:
            if self.panels:
                with builder.loop(first, last.minimum(self.panels)) as panel:
                    self._make_tile(start, Index.of(panel, self.panels) * _WIDTH, _WIDTH, panel - first)
            if rest := self.area - self.panels * _WIDTH:
                with builder.when(self.block.equals(self.blocks - 1)):
                    self._make_tile(start, Index() + self.panels * _WIDTH, rest, self.panels - first)

    def _make_tile(self, start: Value, column: Index, count: int, turn: Value) -> None:
        """Its epilogue follows at once, so that its stores drain while the next tile is multiplied."""
        builder, product, (whole, rest) = self.builder, self.product, divmod(count, LANES)
        top = start.minimum(product.m - self.rows)  # A last strip moves back, and its first rows are not used.
        self._prefetch_epilogue(top, (self.first_column + column).emit(builder) + _WIDTH)
        tile, column = self._multiply(top, column.emit(builder), count, turn), self.first_column + column
        for number in range(self.rows):
            for place, value in enumerate(tile.values(number)):
                builder.store(self.totals, number * _PITCH + place * LANES, value)
        with builder.loop(start, top + self.rows) as row:
            first = (row - top) * _PITCH
            if whole:
                with builder.loop(0, whole) as vector:
                    at = column + Index.of(vector, whole) * LANES + Index.lane(LANES)
                    product.finish(self.matrix, row, at, builder.load(self.totals, first + vector * LANES, LANES))
            if rest:
                at = column + whole * LANES + Index.lane(rest)
                product.finish(self.matrix, row, at, builder.load(self.totals, first + whole * LANES, rest))

    def _multiply(self, top: Value, column: Value, count: int, turn: Value) -> _FoldedTile:
        builder, product, taps, (left, right) = self.builder, self.product, self.taps, self.product.memories
        weights, image = product.origin(0, self.matrix) + top * self.row_stride, self.image_origin + column
        # Each panel of a block asks for its share of the next strip's weights.
        share = ceil_div(self.rows, max(self.area // _WIDTH // self.blocks, 1))
        ahead = weights + self.rows * self.row_stride + turn.minimum((self.rows - 1) // share) * (product.k * share)
        tile, starts = _FoldedTile(builder, self.rows, count), range(0, count, LANES)

        def add(k: Value, place: Value, masks: list[Value | None]) -> None:
            vectors = [builder.load_where(x, right, place + at, LANES) for x, at in zip(masks, starts, strict=True)]
            tile.add([builder.load(left, weights + k + row * self.row_stride) for row in range(self.rows)], vectors)

        # Unrolled, the masks are made only once. But LLVM would hoist a folded tail's steps, and run out of registers.
        is_unrolled = taps.count <= (1 if tile.is_folded else _UNROLLED_TAPS)
        channels = math.gcd(self.channels, 2) if taps.count == 1 else 1
        taps.mark_padding(column, count)
        masks = [[taps.mask(tap, at, count) for at in starts] for tap in range(taps.count * is_unrolled)]
        with builder.loop(0, self.channels, channels) as channel:
            plane, k = image + channel * self.channel_stride, channel * taps.count
            if taps.count > 1:  # With one tap, the processor itself runs several channels ahead.
                later = ceil_div(_STEPS_AHEAD, taps.count) * self.channel_stride
                for line in sorted({(offset + start) // LANES for offset in taps.offsets for start in starts}):
                    builder.prefetch(right, plane + (later + line * LANES))
            for line in range(0, channels * taps.count * share, LANES):
                builder.prefetch(left, ahead + k * share + line)
            for step, (number, tap) in enumerate(itertools.product(range(channels), range(len(masks)))):
                add(k + step, plane + (number * self.channel_stride + taps.offsets[tap]), masks[tap])
            if not is_unrolled:
                with builder.loop(0, taps.count) as turn:
                    place = plane + builder.load(taps.offset_table, turn)
                    add(k + turn, place, [taps.mask(turn, at, count) for at in starts])
        return tile

    def _prefetch_epilogue(self, top: Value, column: Value) -> None:
        """Asks for a tile of each whole array that the epilogue touches."""
        builder, product = self.builder, self.product
        with builder.loop(top, top + self.rows) as row:
            corner = (self.matrix.emit(builder) * product.m + row) * product.n + column
            for memory, line in itertools.product(product.whole_arrays(), range(0, _WIDTH, LANES)):
                builder.prefetch(memory, corner + line)


def shifted_kernel(call: Call, processor: Processor) -> Kernel:
    program = _Program(call, processor)
    program.emit()
    return program.builder.finish("convolution", math.prod(program.grid))
