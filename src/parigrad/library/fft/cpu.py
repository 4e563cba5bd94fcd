"""A pass of a Fourier transform on a processor. Each lane of a vector works on a transform of its own.

Those transforms, the columns, go through their stages in the level-1 cache, with real and imaginary parts apart.
A row that fits the level-2 cache takes two passes in one kernel, so that memory is read and written once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import divides, is_sized, maximum, minimum
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import transposed
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.library.fft.common import Complex, even_factors, root, transform
from parigrad.library.impl import define_impl

LONGEST_PASS = 512
LONGEST_ROW = 1 << 15
SHORTEST_CUT_ROW = 128  # A shorter row has no two factors that fill vectors, so the lanes take different rows.
_MAX_RADIX = 10  # Beyond this the points spill out of the registers.
_PROGRAM_POINTS = 1 << 14
_ROWS_FOR_A_TABLE = 32  # Filling the table costs about as much as one row does.
_LINE_BYTES = 64


class _ComplexMatrix(NamedTuple):
    """Pairs in memory as [point, column], where one of the strides is 1."""

    memory: Memory
    origin: Value
    point_stride: int
    column_stride: int
    soon: tuple[Value, int] | None = None  # The origin and the step of as many vectors that are needed later.

    def place(self, point: IntLike, column: IntLike = 0) -> Value:
        return self.origin * 2 + column * (2 * self.column_stride) + point * (2 * self.point_stride)


def _lanes(columns: int, most: int) -> int:
    if is_sized(columns):
        return next(lanes for lanes in (most, 2, 1) if columns >= lanes)
    return min(most, 1 << (columns.bit_length() - 1))


def _first_column(block: Value, lanes: int, columns: int) -> Value:
    """A last block that would stick out moves back, and writes some results a second time."""
    return block * lanes if divides(lanes, columns) else (block * lanes).minimum(columns - lanes)


class _SplitComplex:
    """Scratch for complex vectors: each is its real parts and then its imaginary ones."""

    def __init__(self, builder: Builder, call: Call, count: int, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.memory = builder.shared_memory(call.results[0].dtype, 2 * count * lanes)

    def load(self, number: Value, skip: int = 0) -> Complex:
        place = number * (2 * self.lanes) + skip * 2 * self.lanes
        return Complex(*(self.builder.load(self.memory, place + part, self.lanes) for part in (0, self.lanes)))

    def store(self, number: Value, skip: int, value: Complex) -> None:
        place = number * (2 * self.lanes) + skip * 2 * self.lanes
        self.builder.store(self.memory, place, value.real)
        self.builder.store(self.memory, place + self.lanes, value.imag)


class _ColumnTransform:
    """Transforms `lanes` columns of `length` points at a time."""

    def __init__(self, builder: Builder, call: Call, length: int, lanes: int, max_lanes: int) -> None:
        self.builder, self.length, self.lanes, self.dtype = builder, length, lanes, call.results[0].dtype
        self.radices = even_factors(length, _MAX_RADIX)
        self.buffers = [_SplitComplex(builder, call, length, lanes) for _ in range(2)]
        self.roots = builder.shared_memory(self.dtype, 2 * (length + max_lanes))
        if len(self.radices) > 1:
            with builder.loop(0, length, max_lanes) as first:
                roots = root(first + builder.lane_numbers(max_lanes), length, self.dtype)
                self._store_pairs(self.roots, first * 2, roots)

    def _store_pairs(self, memory: Memory, place: Value, value: Complex) -> None:
        lanes = value.real.lanes
        picks = [lane + part for lane in range(lanes) for part in (0, lanes)]
        self.builder.store(memory, place, value.real.shuffle(picks, value.imag))

    def _prefetch(self, matrix: _ComplexMatrix, first: Value, count: int) -> None:
        if matrix.soon is None or matrix.column_stride != 1:
            return
        origin, step = matrix.soon
        for vector in range(count):
            for line in range(0, 2 * self.lanes, _LINE_BYTES // self.dtype.itemsize):
                self.builder.prefetch(matrix.memory, origin * 2 + first * (2 * step) + (2 * vector * step + line))

    def _transpose(self, matrix: _ComplexMatrix, parts: _SplitComplex, is_load: bool) -> None:
        """Between columns that each lie in one piece and the scratch, where they lie across the lanes."""
        builder, lanes = self.builder, self.lanes
        whole, tail = divmod(2 * self.length, lanes)

        def move(first: Value, count: int) -> None:
            outer = [matrix.place(0) + first + 2 * lane * matrix.column_stride for lane in range(lanes)]
            inner = [first * lanes + number * lanes for number in range(count)]
            if is_load:
                rows = [builder.load(matrix.memory, place, count).padded(lanes) for place in outer]
                for place, value in zip(inner, transposed(rows), strict=False):
                    builder.store(parts.memory, place, value)
            else:
                rows = [builder.load(parts.memory, place, lanes) for place in inner]
                for place, value in zip(outer, transposed(rows + rows[:1] * (lanes - count)), strict=True):
                    builder.store(matrix.memory, place, value.shuffle(range(count)))

        if whole:
            with builder.loop(0, whole * lanes, lanes) as first:
                move(first, lanes)
        if tail:
            move(builder.lift(whole * lanes), tail)

    def run(
        self,
        source: _ComplexMatrix,
        target: _ComplexMatrix,
        swaps_source: bool,
        finish: Callable[[Value, Complex], Complex],
    ) -> None:
        """`finish(k, value)` gives what is stored for result k."""
        builder, lanes, (old, new) = self.builder, self.lanes, self.buffers
        if source.column_stride != 1:
            self._transpose(source, old, is_load=True)

        def load(stage: int, point: Value, skip: int) -> Complex:
            if stage or source.column_stride != 1:
                return old.load(point, skip).swapped(swaps_source and not stage)
            place = source.place(point) + 2 * skip * source.point_stride
            pairs = builder.load(source.memory, place, 2 * lanes)
            return Complex(*(pairs.shuffle(range(part, 2 * lanes, 2)) for part in (0, 1))).swapped(swaps_source)

        def store(is_last: bool, point: Value, skip: int, value: Complex) -> None:
            value = finish(point + skip, value) if is_last else value
            if is_last and target.column_stride == 1:
                self._store_pairs(target.memory, target.place(point) + 2 * skip * target.point_stride, value)
            else:
                new.store(point, skip, value)

        done = 1
        for stage, radix in enumerate(self.radices):
            rest = self.length // (done * radix)
            with builder.loop(0, rest) as m, builder.loop(0, done) as s:
                for matrix in [source] * (stage == 0) + [target] * (rest == 1):
                    self._prefetch(matrix, (m * done + s) * radix, radix)
                results = transform([load(stage, m * done + s, j * rest * done) for j in range(radix)])
                for k, value in enumerate(results):
                    if k and rest > 1:
                        value *= Complex(*(builder.load(self.roots, m * (2 * k * done) + part) for part in (0, 1)))
                    store(rest == 1, m * (radix * done) + s, k * done, value)
            old, new, done = new, old, done * radix
        if target.column_stride != 1:
            self._transpose(target, old, is_load=False)


def _ending(call: Call, value: Complex) -> Complex:
    return value.scaled(call.attr("scale")).swapped(call.attr("inverse"))


def _share(count: int, points: int, least: int, threads: int) -> int:
    """How many of `count` pieces of work, of so many points each, a program takes."""
    return minimum(count, maximum(ceil_div(_PROGRAM_POINTS, points), minimum(least, count // (4 * threads))))


def _pass_kernel(call: Call, max_lanes: int, threads: int) -> Kernel:
    builder, (outer, length, rest, done, _) = Builder(int64), call.operands[0].shape
    source, target = (builder.argument(call.results[0].dtype) for _ in range(2))
    # The lanes go along the last of these axes that has more than one element.
    grid = [outer, rest, done]
    axis = 2 if done > 1 else 1 if rest > 1 else 0
    count, lanes = grid[axis], _lanes(grid[axis], max_lanes)
    grid[axis] = ceil_div(count, lanes)
    columns, blocks = _ColumnTransform(builder, call, length, lanes, max_lanes), math.prod(grid)
    share = _share(blocks, length * lanes, 16, threads)
    with builder.loop(builder.program_id() * share, (builder.program_id() * share + share).minimum(blocks)) as block:
        at = coordinates(block, grid)
        at[axis] = _first_column(at[axis], lanes, count)
        start, m, s = at[0] * (length * rest * done), at[1], at[2]

        def finish(k: Value, value: Complex) -> Complex:
            if rest > 1:
                value *= root((m + builder.lane_numbers(lanes) if axis == 1 else m) * k, length * rest, columns.dtype)
            return _ending(call, value)

        read, written = start + m * done + s, start + m * (length * done) + s
        columns.run(
            _ComplexMatrix(source, read, rest * done, 1 if axis else length, (read + lanes, rest * done)),
            _ComplexMatrix(target, written, done, 1 if axis == 2 else length, (written + lanes, done)),
            call.attr("inverse"),
            finish,
        )
    return builder.finish("fft", ceil_div(blocks, share))


def _rows_kernel(call: Call, max_lanes: int, threads: int) -> Kernel:
    builder, (rows, length, *_), dtype = Builder(int64), call.operands[0].shape, call.results[0].dtype
    source, target = (builder.argument(dtype) for _ in range(2))
    radix, rest = even_factors(length, length - 1)
    first = _ColumnTransform(builder, call, radix, _lanes(rest, max_lanes), max_lanes)
    second = _ColumnTransform(builder, call, rest, _lanes(radix, max_lanes), max_lanes)
    spacing = radix + _LINE_BYTES // (2 * dtype.itemsize)  # Or a column would lie in few sets of the cache.
    middle, blocks = builder.shared_memory(dtype, 2 * rest * spacing), ceil_div(rest, first.lanes)
    twiddles = _SplitComplex(builder, call, blocks * radix, first.lanes)
    with builder.loop(0, blocks) as block, builder.loop(0, radix) as k:
        m = _first_column(block, first.lanes, rest) + builder.lane_numbers(first.lanes)
        twiddles.store(block * radix + k, 0, root(m * k, length, dtype))
    share = _share(rows, length, _ROWS_FOR_A_TABLE, threads)
    with builder.loop(builder.program_id() * share, (builder.program_id() * share + share).minimum(rows)) as row:
        next_row = (row + 1) * length  # It is fetched in the order of memory, not in that of its use.
        with builder.loop(0, blocks) as block:
            m = _first_column(block, first.lanes, rest)
            first.run(
                _ComplexMatrix(source, row * length + m, rest, 1, (next_row + m * radix, first.lanes)),
                _ComplexMatrix(middle, m * spacing, 1, spacing),
                call.attr("inverse"),
                lambda k, value: value * twiddles.load(block * radix + k),
            )
        with builder.loop(0, ceil_div(radix, second.lanes)) as block:
            s = _first_column(block, second.lanes, radix)
            second.run(
                _ComplexMatrix(middle, s, spacing, 1),
                _ComplexMatrix(target, row * length + s, radix, 1, (next_row + s * rest, second.lanes)),
                False,
                lambda k, value: _ending(call, value),
            )
    return builder.finish("fft", ceil_div(rows, share))


def fft_kernel(call: Call, processor: Processor) -> Kernel:
    _, length, rest, done, _ = call.operands[0].shape
    kernel = _rows_kernel if rest * done == 1 and length >= SHORTEST_CUT_ROW else _pass_kernel
    return kernel(call, processor.lanes * 4 // call.results[0].dtype.itemsize, processor.threads)


define_impl("fft_pass", "cpu", fft_kernel)
