"""A packed GEMM on a processor's bfloat16 dot instructions: those of AVX-512 BF16, or AMX.

Both multiply words that hold two steps of K, and take subnormals as zero. Every result is one chain of them in K order,
so it depends on neither the blocks nor the threads.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from parigrad.core.dtypes import float32, int64, uint16, uint32
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import divides, if_at_least, is_at_least, is_sized
from parigrad.ir.cpu import amx
from parigrad.ir.cpu.amx import SIDE
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import transposed, zero_tile
from parigrad.ir.indices import Index, coordinates, divide
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.specs import Call
from parigrad.library.matmul.common import Product, may_use_dots
from parigrad.library.matmul.cpu_blocks import Side, block_size, sides_of, thread_shares
from parigrad.library.matmul.cpu_thin import FEW, finish_row

_UNIT = 2 * SIDE  # The steps of K in a square, the elements in a cache line, and the rows in a strip.
_SQUARE = SIDE * SIDE
_MAX_DEPTH = 512  # A strip of the left operand this deep stays in the level-1 cache.
_MAX_ROWS, _MAX_COLUMNS = 256, 512  # With twice the rows, AMX took 1.6 times as long on 16 cores.
_VECTOR_ROWS, _VECTOR_WORDS = 8, 4  # Of a tile in vector registers, and of K in one trip of its loop.
_PREFETCHES = 2  # Cache lines for each trip.


def suits_pairs(call: Call, processor: Processor) -> bool:
    """It decides bits, so it guards on run-time rows. With few rows, packing would take most of the time."""
    return may_use_dots(call, processor.dots) and call.operands[0].shape[-2] > FEW


class Squares:
    """A block of one operand in scratch, as squares of words. Each 16 positions have a run of them along K.

    The rows of a left square are positions, and those of a right one are pairs of steps. Zeros pad K to whole squares.
    The earlier step is a word's high half, which AVX-512 adds first, so its sums are those of the float32 GEMM.
    """

    def __init__(self, side: Side, span: int, depth: int, is_left: bool, has_whole_steps: bool) -> None:
        self.side, self.span, self.depth, self.is_left = side, span, depth, is_left
        self.builder, self.has_whole_steps = side.origin.builder, has_whole_steps
        self.along_depth = side.depth_stride == 1 or side.stride != 1
        self.spacing = depth // _UNIT * _SQUARE + SIDE  # An odd number of cache lines, so that runs share no set.
        self.memory = self.builder.shared_memory(uint32, span // SIDE * self.spacing)

    def pack(self, first: Value, k0: Value, steps: Value) -> None:
        """It reads in the order of the operand's memory, and transposes the squares that then lie the wrong way."""
        builder, count = self.builder, (self.side.extent - first).minimum(self.span)
        runs, squares = (count + (SIDE - 1)) // SIDE, (steps + (_UNIT - 1)) // _UNIT
        corner, across = self.side.place(first, k0), squares if self.along_depth else runs
        with builder.loop(0, runs if self.along_depth else squares) as band:
            (self._copy_run if self.along_depth else self._interleave)(corner, band, count, steps)
            if self.along_depth != self.is_left:
                with builder.loop(0, across) as other:
                    run, square = (band, other) if self.along_depth else (other, band)
                    places = [run * self.spacing + square * _SQUARE + row * SIDE for row in range(SIDE)]
                    rows = transposed([builder.load(self.memory, place, SIDE) for place in places])
                    for place, row in zip(places, rows, strict=True):
                        builder.store(self.memory, place, row)

    def _copy_run(self, corner: Value, run: Value, count: Value, steps: Value) -> None:
        builder, side = self.builder, self.side
        with builder.loop(0, (count - run * SIDE).minimum(SIDE)) as row, builder.loop(0, steps, _UNIT) as k:
            place = corner + (run * SIDE + row) * side.stride + k * side.depth_stride
            halves = self._read(place, side.depth_stride, None if self.has_whole_steps else steps - k)
            swapped = halves.shuffle([lane ^ 1 for lane in range(_UNIT)])
            self._store(run * self.spacing + row * SIDE + k * (_SQUARE // _UNIT), swapped)

    def _interleave(self, corner: Value, square: Value, count: Value, steps: Value) -> None:
        builder, side = self.builder, self.side

        def line(k: Value) -> Value:
            valid = None if self.has_whole_steps and divides(_UNIT, side.extent) else (k < steps).select(count - at, 0)
            return self._read(corner + k * side.depth_stride + at, 1, valid)

        with builder.loop(square * SIDE, square * SIDE + SIDE) as word, builder.loop(0, count, _UNIT) as at:
            earlier, later = line(2 * word), line(2 * word + 1)
            for half in range(2):
                picks = [half * SIDE + lane // 2 + lane % 2 * _UNIT for lane in range(_UNIT)]
                self._store(((at >> 4) + half) * self.spacing + word * SIDE, later.shuffle(picks, earlier))

    def _read(self, place: Value, stride: int, valid: Value | None) -> Value:
        """The bits of 32 elements, or of `valid` elements and zeros after them."""
        builder, memory = self.builder, self.side.memory
        places = place if stride == 1 else place + builder.lane_numbers(_UNIT) * stride
        if valid is None:
            return builder.load(memory, places, _UNIT)
        halves = builder.variable(builder.const(0, uint16, _UNIT))
        with builder.masked(valid, _UNIT):
            assert builder.mask is not None
            halves.set(builder.mask.select(builder.load(memory, places, _UNIT), 0))
        return halves.get()

    def _store(self, place: Value, halves: Value) -> None:
        self.builder.store(self.memory, place, self.builder.pure("bitcast", (halves,), uint32, SIDE))

    def prefetch(self, first: Value, k0: Value, number: Value) -> None:
        """Asks for one cache line of a strip that is packed later."""
        side, number = self.side, number.minimum(self.depth - 1)
        position, line = divide(number, self.depth // _UNIT) if self.along_depth else (0, number)
        self.builder.prefetch(side.memory, side.place(first + position, k0 + line * (_UNIT if self.along_depth else 1)))


class _RepackedSquares(Squares):
    """A right operand that is no strided matrix, such as an image's patches, comes by way of panels of float32."""

    def __init__(self, side: Side, span: int, depth: int, panels: Any) -> None:
        super().__init__(side, span, depth, False, False)
        self.panels = panels

    def pack(self, first: Value, k0: Value, steps: Value) -> None:
        builder, panels = self.builder, self.panels
        panels.pack(k0, steps)

        def bits(k: Value, half: int) -> Value:
            floats = builder.load(panels.memory, panels.place(panel, k) + half * SIDE, SIDE)
            return (k < steps).select(floats.bitcast(uint32), 0)

        with (
            builder.loop(0, (panels.count + (_UNIT - 1)) // _UNIT) as panel,
            builder.loop(0, (steps + (_UNIT - 1)) & -_UNIT, 2) as k,
        ):
            for half in range(2):
                place = (2 * panel + half) * self.spacing + k * (SIDE // 2)
                builder.store(self.memory, place, bits(k, half) | (bits(k + 1, half) >> 16))


class PairedGemm:
    """One block of the result, made strip by strip. A strip's epilogue runs while its totals are in the cache."""

    def __init__(self, call: Call, processor: Processor, right_panels: Callable[..., Any] | None = None) -> None:
        self.builder = builder = Builder(int64)
        self.product = product = Product(builder, call)
        self.has_amx, k = processor.dots == "amx", product.depth
        self.depth = _MAX_DEPTH if is_sized(k) else block_size(k, _MAX_DEPTH, _UNIT, 1)
        self.is_deep = not is_at_least(self.depth, k)
        down, across = thread_shares(product, _UNIT, processor.threads)
        tallest, widest = (2 * _MAX_ROWS, _MAX_COLUMNS // 4) if right_panels else (_MAX_ROWS, _MAX_COLUMNS)
        self.rows = block_size(product.m, tallest * (1 if self.is_deep else 8), _UNIT, down)
        self.columns = block_size(product.n, widest, _UNIT, across)
        self.grid = (product.batch, ceil_div(product.m, self.rows), ceil_div(product.n, self.columns))
        matrix, self.row_block, self.column_block = coordinates(builder.program_id(), self.grid)
        self.matrix = Index.of(matrix, product.batch)
        left, right = sides_of(product, self.matrix)
        has_whole_steps = divides(_UNIT, product.k) and divides(_UNIT, k)
        self.left = Squares(left, _UNIT, self.depth, True, has_whole_steps)
        if right_panels is None:
            self.right = Squares(right, self.columns, self.depth, False, has_whole_steps)
        else:
            panels = right_panels(right, self.column_block * self.columns, self.columns, _UNIT, self.depth, SIDE)
            self.right = _RepackedSquares(right, self.columns, self.depth, panels)
        self.pitch = self.columns + SIDE
        # With several blocks of K, each strip keeps its totals between them. Otherwise all use the same memory.
        self.totals = builder.shared_memory(float32, (self.rows if self.is_deep else _UNIT) * self.pitch)

    def emit(self) -> None:
        builder, product, depth = self.builder, self.product, self.depth
        (start, stop), row0, column0 = (
            product.steps(self.matrix),
            self.row_block * self.rows,
            self.column_block * self.columns,
        )
        end, width = (row0 + self.rows).minimum(product.m), (product.n - column0).minimum(self.columns)
        with (
            amx.configured(builder) if self.has_amx else contextlib.nullcontext(),
            builder.loop(start, stop if self.is_deep else start + 1, depth) as k0,
        ):
            steps, resumes = (stop - k0).minimum(depth), k0 > start if self.is_deep else None
            self.right.pack(column0, k0, steps)
            with builder.loop(row0, end, _UNIT) as top:
                self.left.pack(top, k0, steps)
                totals = (top - row0) * if_at_least(product.depth, depth + 1, self.pitch, 0)

                def prefetch(trip: Value) -> None:
                    for line in range(_PREFETCHES):
                        self.left.prefetch(top + _UNIT, k0, trip * _PREFETCHES + line)

                if self.has_amx:
                    self._on_tiles(totals, width, steps, resumes, prefetch)
                else:
                    self._on_vectors(totals, (end - top).minimum(_UNIT), width, steps, resumes)
                with (
                    builder.when(not self.is_deep or k0 + depth >= stop),
                    builder.loop(top, (top + _UNIT).minimum(end)) as row,
                ):
                    first = totals + (row - top) * self.pitch
                    finish_row(product, self.matrix, row, self.column_block, self.columns, self.totals, first)

    def _on_tiles(
        self, totals: Value, width: Value, steps: Value, resumes: Value | None, prefetch: Callable[[Value], None]
    ) -> None:
        """Tiles 0 to 3 hold two by two squares of totals, 4 and 5 the left squares, and 6 and 7 the right."""
        builder, left, right, squares = self.builder, self.left, self.right, (steps + (_UNIT - 1)) // _UNIT
        with builder.loop(0, (width + (_UNIT - 1)) // _UNIT) as panel:
            corners = list(enumerate(itertools.product(range(2), repeat=2)))
            places = [totals + panel * _UNIT + (row * self.pitch + column) * SIDE for _, (row, column) in corners]
            for tile in range(4):
                builder.emit("amx_zero", attr=(tile,))
            if resumes is not None:
                with builder.when(resumes):
                    for tile, place in enumerate(places):
                        amx.move("amx_load", tile, self.totals, place, self.pitch)
            with builder.loop(0, squares) as square:
                for tile, (row, column) in corners:
                    if column == 0:
                        amx.move("amx_load", 4 + row, left.memory, square * _SQUARE + row * left.spacing)
                    if row == 0:
                        place = 2 * panel * right.spacing + square * _SQUARE + column * right.spacing
                        amx.move("amx_stream", 6 + column, right.memory, place)
                    builder.emit("amx_dot", attr=(tile, 4 + row, 6 + column))
                prefetch(panel * squares + square)
            for tile, place in enumerate(places):
                amx.move("amx_store", tile, self.totals, place, self.pitch)

    def _on_vectors(self, totals: Value, height: Value, width: Value, steps: Value, resumes: Value | None) -> None:
        builder, left, right = self.builder, self.left, self.right
        with builder.loop(0, height, _VECTOR_ROWS) as top, builder.loop(0, width, _UNIT) as column:
            tile, corner = zero_tile(builder, _VECTOR_ROWS, 2, SIDE), totals + top * self.pitch + column
            places = [
                (total, corner + (row * self.pitch + vector * SIDE))
                for row, variables in enumerate(tile)
                for vector, total in enumerate(variables)
            ]
            if resumes is not None:
                with builder.when(resumes):
                    for total, place in places:
                        total.set(builder.load(self.totals, place, SIDE))
            with builder.loop(0, (steps + 1) >> 1, _VECTOR_WORDS) as first:
                lefts = (top >> 4) * left.spacing + (top & 15) * SIDE + ((first >> 4) * _SQUARE + (first & 15))
                rights = (column >> 4) * right.spacing + first * SIDE
                for word in range(_VECTOR_WORDS):
                    vectors = [
                        builder.load(right.memory, rights + (n * right.spacing + word * SIDE), SIDE) for n in (0, 1)
                    ]
                    for row, variables in enumerate(tile):
                        pair = builder.load(left.memory, lefts + (row * SIDE + word)).splat(SIDE)
                        for total, vector in zip(variables, vectors, strict=True):
                            total.set(builder.pure("dot_bfloat16", (pair, vector, total.get()), float32, SIDE))
            for total, place in places:
                builder.store(self.totals, place, total.get())
