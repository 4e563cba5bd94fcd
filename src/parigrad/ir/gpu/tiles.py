"""Matrix tiles on a GPU: in shared memory, in a warp's registers, and multiplied.

A warp's accumulators are fragments of 16 x 8. Thread t holds four values of each: rows t // 4 and 8 more, at
columns 2 * (t % 4) and 1 more. Low-precision floats multiply on tensor cores (`mma`), and anything
else in float32, with fused multiply-adds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from parigrad.core.dtypes import HALF_FLOATS, DType, bool_, float32, uint16, uint32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, barrier
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, IntLike, Memory, Value
from parigrad.ir.low_precision import narrow, read, write
from parigrad.ir.tensors import Tensor

ROWS, COLUMNS = 16, 8
BY_ROW, BY_COLUMN = (0, 0, 1, 1), (0, 1, 0, 1)  # They spread a value for each row, or column, over a fragment.
Fragments: TypeAlias = list[list[Value]]


class SharedTile(NamedTuple):
    memory: Memory
    rows: int
    width: int
    stride: int  # One vector more than the width, which spreads a column over all banks.
    start: IntLike = 0

    def stage(self, number: IntLike) -> "SharedTile":
        return self._replace(start=number * (self.rows * self.stride))

    def place(self, row: IntLike, column: IntLike) -> Any:
        return self.start + row * self.stride + column


def each(function: Callable[..., Value], *fragments: Fragments) -> Fragments:
    """Maps `function(strip, column, *values)` over fragments of one shape."""
    return [
        [function(strip, column, *values) for column, values in enumerate(zip(*rows, strict=True))]
        for strip, rows in enumerate(zip(*fragments, strict=True))
    ]


def current(variables: Fragments) -> Fragments:
    return each(lambda strip, column, variable: variable.get(), variables)


class Tiles(ABC):
    """Each of a block's `warps` owns `strips` strips of 16 rows."""

    def __init__(self, builder: Builder, gpu: Gpu, dtype: DType, warps: int, strips: int) -> None:
        self.builder, self.gpu, self.dtype, self.strips = builder, gpu, dtype, strips
        self.threads, self.rows = warps * WARP, warps * strips * ROWS
        warp, self.thread = divide(builder.thread(), WARP)
        self.first_row = warp * (strips * ROWS)
        quad, in_quad = divide(self.thread, 4)
        self.row, self.column = self.first_row + quad, in_quad * 2  # Of this thread's first value.

    def shared(self, rows: int, width: int, stages: int = 1) -> SharedTile:
        width = round_up(width, ROWS)
        stride = width + VECTOR_BYTES // self.dtype.itemsize
        return SharedTile(self.builder.shared_memory(self.dtype, stages * rows * stride), rows, width, stride)

    def zeros(self, width: int) -> Fragments:
        zero = self.builder.const(0, float32, 4)
        return [[self.builder.variable(zero) for _ in range(width // COLUMNS)] for _ in range(self.strips)]

    def rows_of(self, strip: int) -> Value:
        return self.builder.pack([self.row + (strip * ROWS + 8 * (lane // 2)) for lane in range(4)])

    def columns_of(self, column: int) -> Value:
        return self.builder.pack([self.column + (column * COLUMNS + lane % 2) for lane in range(4)])

    def copy(self, into: Memory, place: Value, tensor: Tensor, source: Value, lanes: int, valid: Value | bool) -> None:
        """Brings aligned elements into shared memory, or zeros if not valid. They are there after `await_copies`."""
        builder = self.builder
        if self.gpu.has_tensor_cores and into.dtype is tensor.memory.dtype and lanes * into.dtype.itemsize >= 4:
            builder.emit("copy_async", (place, source, builder.lift(valid, bool_)), attr=(into, tensor.memory, lanes))
        else:
            write(
                into,
                place,
                builder.lift(valid, bool_).select(read(tensor.memory, source, lanes, align=lanes), 0),
                lanes,
            )

    def end_copies(self) -> None:
        if self.gpu.has_tensor_cores:
            self.builder.emit("end_copies")

    def await_copies(self, pending: int | None = None) -> None:
        if self.gpu.has_tensor_cores:
            self.builder.emit("await_copies", attr=pending)
        barrier(self.builder)

    def load(
        self, tile: SharedTile, tensor: Tensor, batch: Value, first: IntLike, head: Value, length: IntLike | None = None
    ) -> None:
        """Copies the rows from `first` on of one head of [batch, length, heads, width], padded with zeros.

        Rows from `length` on are padding too. Only if that is a value may `first` lie past the end.
        """
        builder, width = self.builder, tensor.shape[3]
        length = tensor.shape[1] if length is None else length
        lanes = tensor.vector_lanes(VECTOR_BYTES // self.dtype.itemsize)
        across = tile.width // lanes

        def copy_vector(row: Value, vector: Value) -> None:
            position, column, valid = row + first, vector * lanes, builder.lift(True, bool_)
            place = tile.place(row, column)
            if isinstance(length, Value):
                position, valid = position.minimum((length - 1).maximum(0)), position < length
            elif not divides(tile.rows, length):
                position, valid = position.minimum(length - 1), position < length
            if width < tile.width:
                column, valid = column.minimum(width - lanes), valid & (column < width)
            self.copy(tile.memory, place, tensor, tensor.place(batch, position, head, column), lanes, valid)

        self.for_each_vector(tile.rows, across, copy_vector)

    def for_each_vector(self, rows: int, across: int, visit: Callable[[Value, Value], None]) -> None:
        """Shares out the vectors of a tile among the threads, and calls `visit(row, vector)`."""
        builder, across, first = self.builder, int(across), 0
        if across > self.threads or rows * across > 16 * self.threads:
            with builder.loop(builder.thread(), rows * across, self.threads) as number:
                visit(*divide(number, across))
            return
        while first < across:  # In runs of a power of two, so that a thread keeps to one column of each.
            run = 1 << ((across - first).bit_length() - 1)
            (row, vector), rows_at_once = divide(builder.thread(), run), self.threads // run
            for skipped in range(0, rows, rows_at_once):
                with builder.when(skipped + rows_at_once <= rows or row < rows - skipped):
                    visit(row + skipped, vector + first)
            first += run

    def store(
        self, values: Fragments, tensor: Tensor, batch: Value, first: Value, head: Value, left: Value | None = None
    ) -> None:
        """To the rows from `first` on of one head: whole rows, or with `left` the columns from there on."""
        builder, (_, length, _, extent) = self.builder, tensor.shape
        width = extent if left is None else COLUMNS * len(values[0])
        is_inside = left is None or divides(width, extent)

        def from_left(column: Value) -> Value:
            return column if left is None else column + left

        lanes, is_paired = tensor.vector_lanes(2), tensor.vector_lanes(16) == 16 and self.dtype in HALF_FLOATS
        for strip, fragments in enumerate(values):
            for half in (0, 1):
                row = first + self.row + (strip * ROWS + 8 * half)
                pairs = [x.shuffle([2 * half, 2 * half + 1]) for x in fragments[: ceil_div(width, COLUMNS)]]
                if is_paired and tensor.memory.dtype is self.dtype:
                    runs = [
                        self._swapped(number * COLUMNS, *pairs[number : number + 2])
                        for number in range(0, len(pairs), 2)
                    ]
                    with builder.when(divides(self.rows, length) or row < length):
                        for column, bits in runs:
                            with builder.when(is_inside or from_left(column) < extent):
                                place = tensor.place(batch, row, head, from_left(column))
                                builder.store(tensor.memory, place, bits, align=4)
                    continue
                with builder.when(divides(self.rows, length) or row < length):
                    for start in range(0, width, COLUMNS):
                        for lane in range(0, 2, lanes):
                            value = pairs[start // COLUMNS].shuffle(range(lane, lane + lanes))
                            column = from_left(self.column + (start + lane))
                            with builder.when((is_inside and start + COLUMNS <= width) or column < extent):
                                write(tensor.memory, tensor.place(batch, row, head, column), value, lanes)

    def _swapped(self, start: int, first: Value, second: Value) -> tuple[Value, Value]:
        """Four columns for each thread from two fragments, so that a row's writes fill a whole sector of memory."""
        builder, is_odd = self.builder, (self.thread & 1).differs(0)
        words = builder.pure("pair", (narrow(first.shuffle(range(4), second), self.dtype),), uint32, 2)
        low, high = words.shuffle([0]), words.shuffle([1])
        other = builder.emit("warp_shuffle", (is_odd.select(low, high),), uint32, 1, 1)
        words = builder.pack([is_odd.select(other, low), is_odd.select(high, other)])
        bits = words.convert(uint16).shuffle([0, 2, 1, 3], (words >> 16).convert(uint16))
        return (self.column & 4) + (self.thread & 1) * COLUMNS + start, bits

    def product(self, left: Any, right: SharedTile) -> Fragments:
        """Variables that hold `left @ right.T`."""
        self.multiply(totals := self.zeros(right.rows), left, right, transposed=True)
        return totals

    def await_products(self, pending: int = 0) -> None:  # noqa: B027
        """Totals may be used only after this, which leaves the last few products running."""

    @abstractmethod
    def left_of_tile(self, tile: SharedTile) -> Any:
        """This warp's rows of a tile, as a left operand."""

    @abstractmethod
    def left_of_fragments(self, values: Fragments) -> Any:
        """Accumulated values as a left operand, good until the next call."""

    @abstractmethod
    def multiply(self, totals: Fragments, left: Any, right: SharedTile, transposed: bool) -> None:
        """Adds `left @ right`, or `left @ right.T`, to the variables `totals`."""


class TensorCoreTiles(Tiles):
    def _load_tiles(self, tile: SharedTile, place: Value, transposed: bool) -> Value:
        return self.builder.emit("load_tiles", (place,), uint32, 4, (tile.memory, transposed))

    def left_of_tile(self, tile: SharedTile) -> Fragments:
        half, row = divide(self.thread, 16)
        corner = tile.place(self.first_row + row, half * 8)
        return [
            [self._load_tiles(tile, corner + (strip * ROWS * tile.stride + k), False) for k in range(0, tile.width, 16)]
            for strip in range(self.strips)
        ]

    def left_of_columns(self, tile: SharedTile) -> Fragments:
        """This warp's rows of the tile's transpose."""
        half, within = divide(self.thread, 16)
        row, column = half * 8 + (within & 7), self.first_row + (within & 8)
        return [
            [self._load_tiles(tile, tile.place(row + k, column + strip * ROWS), True) for k in range(0, tile.rows, 16)]
            for strip in range(self.strips)
        ]

    def left_of_fragments(self, values: Fragments) -> Fragments:
        def words(a: Value, b: Value) -> Value:
            return self.builder.pure("pair", (narrow(a.shuffle(range(8), b), self.dtype),), uint32, 4)

        return [[words(a, b) for a, b in zip(row[::2], row[1::2], strict=True)] for row in values]

    def multiply(self, totals: Fragments, left: Fragments, right: SharedTile, transposed: bool) -> None:
        half, row = divide(self.thread, 16)
        corner = right.place(half * 8 + (row & 7), row & 8) if transposed else right.place(row, half * 8)
        for step in range(len(left[0])):
            for column in range(0, len(totals[0]), 2):
                k, n = step * 16, column * COLUMNS
                skipped = n * right.stride + k if transposed else k * right.stride + n
                words = self._load_tiles(right, corner + skipped, not transposed)
                for strip, variables in enumerate(totals):
                    for side in (0, 1):
                        total = variables[column + side]
                        operands = (left[strip][step], words.shuffle([2 * side, 2 * side + 1]), total.get())
                        total.set(self.builder.emit("mma", operands, float32, 4, self.dtype))


class _FloatTiles(Tiles):
    _spilled: SharedTile | None = None

    def left_of_tile(self, tile: SharedTile) -> SharedTile:
        return tile

    def left_of_fragments(self, values: Fragments) -> SharedTile:
        tile = self._spilled = self._spilled or self.shared(self.rows, len(values[0]) * COLUMNS)
        barrier(self.builder)
        for strip, fragments in enumerate(values):
            for column, value in enumerate(fragments):
                for half in (0, 1):
                    place = tile.place(self.row + (strip * ROWS + 8 * half), self.column + column * COLUMNS)
                    self.builder.store(tile.memory, place, value.shuffle([2 * half, 2 * half + 1]), align=2)
        barrier(self.builder)
        return tile

    def multiply(self, totals: Fragments, left: SharedTile, right: SharedTile, transposed: bool) -> None:
        builder = self.builder

        def load(tile: SharedTile, row: Value, column: Value, lanes: int) -> Value:
            return builder.load(tile.memory, tile.place(row, column), lanes, align=lanes)

        with builder.loop(0, left.width, 4) as k:
            lefts = [
                [load(left, self.row + (strip * ROWS + half), k, 4) for half in (0, 8)] for strip in range(self.strips)
            ]
            for column in range(len(totals[0])):
                n = self.column + column * COLUMNS
                if transposed:
                    even, odd = load(right, n, k, 4), load(right, n + 1, k, 4)
                    rights = [even.shuffle([step, 4 + step] * 2, odd) for step in range(4)]
                else:
                    rights = [load(right, k + step, n, 2).shuffle([0, 1, 0, 1]) for step in range(4)]
                for (upper, lower), variables in zip(lefts, totals, strict=True):
                    for step, value in enumerate(rights):
                        factors = upper.shuffle([step, step, 4 + step, 4 + step], lower)
                        variables[column].set(builder.fma(factors, value, variables[column].get()))


def uses_tensor_cores(gpu: Gpu, dtype: DType) -> bool:
    return gpu.has_tensor_cores and dtype in HALF_FLOATS


def make_tiles(builder: Builder, gpu: Gpu, dtype: DType, warps: int, strips: int) -> Tiles:
    if uses_tensor_cores(gpu, dtype):
        return TensorCoreTiles(builder, gpu, dtype, warps, strips)
    return _FloatTiles(builder, gpu, float32, warps, strips)
