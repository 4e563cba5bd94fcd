"""The blocks of queries, keys and scores that attention works on in a processor's scratch."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeAlias

from parigrad.core.dtypes import DType, bool_, float32, int32, int64
from parigrad.core.shapes import round_up
from parigrad.core.sizes import divides, is_same
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.cpu.tiles import multiply_accumulate, tile_variables, transposed
from parigrad.ir.kernel import Builder, IntLike, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.attention.common import Entries, Scores, varies_along
from parigrad.library.attention.skipping import largest_operand

BLOCK = 32  # Queries and keys in a block: small, so that causal attention skips nearly half. Fixed, as it orders sums.
EntriesOfKey: TypeAlias = Callable[[Value], Entries]


class Matrix(NamedTuple):
    """Float32 rows in scratch."""

    memory: Memory
    rows: int
    columns: int


class AttentionBlocks:
    """Matrix arithmetic in scratch."""

    def __init__(self, call: Call, processor: Processor) -> None:
        self.builder = Builder(int64)
        self.scores = Scores(self.builder, call)
        self.lanes = processor.lanes
        self._are_keys_harmless: Value | None = None
        self._largest = math.inf  # Of a query or a key beside which a hidden key weighs nothing.
        self.tile_rows = 8 if processor.registers == 32 else 4

    def matrix(self, rows: int, columns: int) -> Matrix:
        rows, columns = round_up(rows, self.lanes), round_up(round_up(columns, self.lanes), self.tile_rows)
        return Matrix(self.builder.shared_memory(float32, rows * columns), rows, columns)

    def pair(self, width: int) -> tuple[Matrix, Matrix]:
        """Room for a block of rows, and for its transpose."""
        rows = self.matrix(BLOCK, width)
        return rows, self.matrix(rows.columns, BLOCK)

    def get(self, matrix: Matrix, row: IntLike, column: IntLike, lanes: int | None = None) -> Value:
        return self.builder.load(matrix.memory, row * matrix.columns + column, lanes or self.lanes)

    def put(self, matrix: Matrix, row: IntLike, column: IntLike, value: Value) -> None:
        self.builder.store(matrix.memory, row * matrix.columns + column, value)

    def full(self, number: float) -> Value:
        return self.builder.const(number, float32, self.lanes)

    def clear(self, matrix: Matrix) -> None:
        with self.builder.loop(0, matrix.rows * matrix.columns, self.lanes) as place:
            self.builder.store(matrix.memory, place, self.full(0))

    def load_rows(
        self,
        into: Matrix,
        tensor: Tensor,
        batch: Value,
        first: IntLike,
        head: Value,
        length: IntLike | None = None,
        count: IntLike | None = None,
    ) -> None:
        """Fills `count` rows, or all. Rows from `length` on or past the end, and columns past the width, are zeros."""
        length, width = tensor.shape[1] if length is None else length, tensor.shape[3]
        is_ragged = not isinstance(length, int) or not divides(BLOCK, length)
        with self.builder.loop(0, into.rows if count is None else count) as row:
            position = (row + first).minimum(length - 1)
            for column in range(0, into.columns, self.lanes):
                value = self.full(0)
                if column < width:
                    place = tensor.place(batch, position, head, column)
                    value = read(tensor.memory, place, min(self.lanes, width - column), tensor.strides[3]).padded(
                        self.lanes
                    )
                    value = (row + first < length).select(value, 0) if is_ragged else value
                self.put(into, row, column, value)

    def store_rows(self, matrix: Matrix, tensor: Tensor, batch: Value, first: IntLike, head: Value) -> None:
        _, length, _, width = tensor.shape
        with self.builder.loop(0, self.builder.lift(length - first).minimum(matrix.rows)) as row:
            for column in range(0, width, self.lanes):
                value = self.get(matrix, row, column, min(self.lanes, width - column))
                write(tensor.memory, tensor.place(batch, row + first, head, column), value)

    def transpose(self, source: Matrix, into: Matrix, first: IntLike = 0) -> None:
        lanes = self.lanes
        with self.builder.loop(0, source.rows, lanes) as row, self.builder.loop(0, source.columns, lanes) as column:
            square = [self.get(source, row + first, column + step * source.columns) for step in range(lanes)]
            for step, value in enumerate(transposed(square)):
                self.put(into, column, row + step * into.columns, value)

    def multiply(
        self,
        into: Matrix,
        left: Callable[[Value, int, Value], Value],
        right: Matrix,
        depth: int,
        rows: tuple[IntLike, int] | None = None,
        initial: Callable[[Value, Value], Value] | None = None,
    ) -> None:
        """into = initial(into, column) + left @ right, on `rows` (first, count). `left` takes (strip, row, k)."""
        builder, lanes = self.builder, self.lanes
        vectors = 2 if into.columns % (2 * lanes) == 0 else 1
        first, count = rows or (0, into.rows)
        with builder.loop(0, into.columns, vectors * lanes) as column, builder.loop(0, count, self.tile_rows) as strip:

            def corner(row: int, vector: int) -> tuple[Value, Value]:
                return strip + first, column + (row * into.columns + vector * lanes)

            def start(row: int, vector: int) -> Value:
                if initial is None:
                    return self.full(0)
                return initial(self.get(into, *corner(row, vector)), column + vector * lanes)

            tile = tile_variables(builder, self.tile_rows, vectors, start)
            multiply_accumulate(
                tile,
                depth,
                lambda row, k: left(strip, row, k),
                lambda k, vector: self.get(right, k, column + vector * lanes),
                unroll=2 if depth % 2 == 0 else 1,
            )
            for row, totals in enumerate(tile):
                for vector, total in enumerate(totals):
                    self.put(into, *corner(row, vector), total.get())

    def rows_of(self, matrix: Matrix, first: IntLike = 0) -> Callable[[Value, int, Value], Value]:
        return lambda strip, row, k: self.get(matrix, strip + first, k + row * matrix.columns, 1)

    def columns_of(self, matrix: Matrix, first: IntLike) -> Callable[[Value, int, Value], Value]:
        return lambda strip, row, k: self.get(matrix, k + first, strip + row, 1)

    @contextmanager
    def query_vectors(self) -> Iterator[Value]:
        with self.builder.loop(0, BLOCK, self.lanes) as column:
            yield column

    def places(self, query: Value, key: Value, by_query: bool = True, dtype: DType = int64) -> tuple[Value, Value]:
        lanes, pair = self.builder.lane_numbers(self.lanes, dtype), (query.convert(dtype), key.convert(dtype))
        return (pair[0] + lanes, pair[1]) if by_query else (pair[0], pair[1] + lanes)

    def masks(self, batch: Value, head: Value, query0: Value, key0: Value) -> Callable[[Value], EntriesOfKey]:
        """Gives for a vector of this block's queries, and then for one of its keys, the entries of masks and seeds.

        A mask that has rows is read along them and transposed, which is several times faster than gathering columns.
        """
        scores, lanes, blocks = self.scores, self.lanes, {}
        for mask in (scores.keep, scores.bias, scores.dropout_mask):
            if mask is None or not varies_along(mask, 2) or not is_same(mask.strides[3], 1):
                continue
            rows, blocks[mask] = self.pair(BLOCK)
            with self.builder.loop(0, BLOCK) as row, self.builder.loop(0, BLOCK, lanes) as column:
                place = mask.place(batch, head, (query0 + row).minimum(scores.queries - 1), key0 + column)
                found = self.builder.variable(self.full(0))
                with self.within_keys(key0 + column):
                    entries = read(mask.memory, place, lanes)
                    found.set(entries.select(self.full(1), 0) if mask.memory.dtype is bool_ else entries)
                self.put(rows, row, column, found.get())
            self.transpose(rows, blocks[mask])

        def from_memory(column: Value, key: IntLike, mask: Tensor) -> Value:
            return scores.entries(batch, head, *self.places(query0 + column, key0 + key))(mask)

        def of_queries(column: Value) -> EntriesOfKey:
            seeds = {x: from_memory(column, 0, x) for x in scores.seeds[:1]}  # Once, for all the keys.

            def entry(key: Value, mask: Tensor) -> Value:
                if mask not in blocks:
                    return seeds[mask] if mask in seeds else from_memory(column, key, mask)
                found = self.get(blocks[mask], key, column)
                return found.differs(0) if mask.memory.dtype is bool_ else found

            return lambda key: partial(entry, key)

        return of_queries

    def within_keys(self, key: Value) -> AbstractContextManager[None]:
        """A block whose vector accesses, from this key on, stop at the last."""
        keys = self.scores.keys
        return nullcontext() if divides(BLOCK, keys) else self.builder.masked(keys - key, self.lanes)

    def load_queries(self, rows_and_columns: list[tuple[Matrix, Matrix]], saved: Matrix, *place: Value) -> None:
        """For a backward pass: a block of the queries and of the output's gradient, and their statistics."""
        scores, (batch, head, query0) = self.scores, place
        for tensor, (rows, columns) in zip((scores.q, scores.saved[0]), rows_and_columns, strict=True):
            self.load_rows(rows, tensor, batch, query0, head)
            self.transpose(rows, columns)
        with self.builder.loop(0, BLOCK) as row:
            for slot, tensor in enumerate(scores.saved[1:]):
                source = tensor.place(batch, head, (query0 + row).minimum(scores.queries - 1))
                self.put(saved, slot, row, read(tensor.memory, source))

    def score(
        self, product: Value, entries: Entries, query: Value, key: Value, by_query: bool = True
    ) -> tuple[Value, Value | None]:
        """The masked score, and the soft cap's slope. Lanes count on from `query` if `by_query`, else from `key`."""
        scores, places = self.scores, partial(self.places, query, key, by_query)
        score, slope = scores.scaled(product)
        if scores.saved and scores.has_fill:
            slope = scores.unless_filled(self.full(1) if slope is None else slope, entries, *places(int64))
        return scores.within_bounds(scores.with_mask(score, entries, *places(int64)), *places(int32)), slope

    def load_keys_and_values(self, batch: Value, group: Value) -> tuple[Matrix, Matrix]:
        scores = self.scores
        scores.read_example(batch)
        keys, values = (self.matrix(round_up(scores.keys, BLOCK), n) for n in (scores.width, scores.value_width))
        count = (scores.length + (BLOCK - 1)) & -BLOCK
        self.load_rows(keys, scores.k, batch, 0, group, scores.length, count)
        self.load_rows(values, scores.v, batch, 0, group, scores.length, count)
        largest = largest_operand(scores.width, scores.largest_scale, -scores.highest_fill)
        if scores.as_written and scores.causal and scores.mask is None and largest is not None:
            self._are_keys_harmless = self._is_below(values, math.inf)
            if scores.adds_fill or scores.has_fill:
                self._largest = largest
                self._are_keys_harmless &= self._is_below(keys, largest)
        return keys, values

    def _is_below(self, matrix: Matrix, limit: float) -> Value:
        """Whether each element's size is."""
        beyond = self.builder.variable(self.full(0))
        with self.builder.loop(0, matrix.rows * matrix.columns, self.lanes) as place:
            x = self.builder.load(matrix.memory, place, self.lanes)
            beyond.set(((x < limit) & (x > -limit)).select(beyond.get(), 1))
        lanes = beyond.get()
        return sum((lanes.shuffle([lane]) for lane in range(1, self.lanes)), lanes.shuffle([0])).equals(0)

    def keys_seen(self, queries: Matrix, query0: Value) -> tuple[IntLike, Value]:
        """The range that this block of queries must visit."""
        if (skips := self._are_keys_harmless) is not None:
            self.scores.skips = skips if self._largest == math.inf else skips & self._is_below(queries, self._largest)
        return self.scores.keys_seen(query0, BLOCK, BLOCK)
