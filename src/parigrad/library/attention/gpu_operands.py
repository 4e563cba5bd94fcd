"""How a GPU reads the operands that have an entry for each score: masks, and the seeds of dropout.

What is the same along a row of a tile stays in registers. The rest follows the streamed tiles through shared memory.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from parigrad.core.shapes import round_up
from parigrad.core.sizes import divides
from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.ir.gpu.tiles import BY_COLUMN, BY_ROW, COLUMNS, ROWS, Tiles
from parigrad.ir.kernel import IntLike, Memory, Value
from parigrad.ir.low_precision import from_storage, read
from parigrad.ir.tensors import Tensor
from parigrad.library.attention.common import Scores, varies_along

_QUERIES, _KEYS = 2, 3
T = TypeVar("T")


class _StagedTile(NamedTuple):
    """[queries, keys] in shared memory. An axis along which the operand does not vary has one entry."""

    memory: Memory
    queries: int
    keys: int
    stride: int
    lanes: int  # Of one copy.

    def place(self, stage: IntLike, query: IntLike, key: IntLike) -> IntLike:
        within = (query * self.stride if self.queries > 1 else 0) + (key if self.keys > 1 else 0)
        return within + stage * (self.queries * self.stride)


class ScoreOperands:
    def __init__(self, scores: Scores, tiles: Tiles, streamed: int, stages: int, is_staging: bool) -> None:
        self.scores, self.tiles, self.streamed, self._stages = scores, tiles, streamed, stages
        self._is_staging = is_staging
        self.tensors = [x for x in (scores.keep, scores.bias, scores.dropout_mask, *scores.seeds) if x is not None]
        self._memories: dict[Tensor, Memory] = {}

    def tile(self, batch: Value, head: Value, first_row: Value, by_key: bool = False) -> "ScoreTile":
        """For a block whose rows are keys if `by_key`, else queries."""
        return ScoreTile(self, batch, head, first_row, by_key)

    def staged(self, x: Tensor, by_key: bool) -> _StagedTile | None:
        """`None` if it is better read straight from memory."""
        size, (kept, streamed) = x.memory.dtype.itemsize, (self.tiles.rows, self.streamed)
        is_whole, lanes = varies_along(x, _QUERIES) and varies_along(x, _KEYS), VECTOR_BYTES // size
        if not (is_whole and self.scores.has_padded_masks):
            lanes = x.vector_lanes(lanes)
        if not self._is_staging or (is_whole and (lanes * size < 4 or not self.tiles.gpu.has_tensor_cores)):
            return None
        if not is_whole:
            shape, count = ((streamed, 1, 1, 1) if by_key else (1, streamed, streamed, lanes)), streamed
        else:  # The padding spreads a fragment over all banks.
            by_rows, by_columns = streamed + max(COLUMNS, VECTOR_BYTES // size), kept + VECTOR_BYTES // size
            shape = (streamed, kept, by_columns, lanes) if by_key else (kept, streamed, by_rows, lanes)
            count = max(kept * by_rows, streamed * by_columns if self.scores.saved else 0)
        if x not in self._memories:  # Blocks of both kinds use the same.
            self._memories[x] = self.tiles.builder.shared_memory(x.memory.dtype, self._stages * count)
        return _StagedTile(self._memories[x], *shape)


class ScoreTile:
    """The operands for one block's rows, against each streamed tile in turn."""

    def __init__(self, operands: ScoreOperands, batch: Value, head: Value, first_row: Value, by_key: bool) -> None:
        self.scores, self.tiles, self.first_row, self._by_key = operands.scores, operands.tiles, first_row, by_key
        self._at = batch, head
        self._staged: dict[Tensor, _StagedTile] = {}
        self._of_rows: dict[Tensor, list[Value]] = {}
        for x in operands.tensors:
            if not varies_along(x, _QUERIES if by_key else _KEYS):
                self._of_rows[x] = [self._read_rows(x, strip) for strip in range(self.tiles.strips)]
            elif (staged := operands.staged(x, by_key)) is not None:
                self._staged[x] = staged

    def by_axis(self, of_rows: T, of_columns: T) -> tuple[T, T]:
        """That of the queries, and that of the keys."""
        return (of_columns, of_rows) if self._by_key else (of_rows, of_columns)

    def places(self, first: Value, strip: int, column: int) -> tuple[Value, Value]:
        """The queries and keys of a fragment, in the tile whose columns start at `first`."""
        return self.by_axis(self.tiles.rows_of(strip) + self.first_row, self.tiles.columns_of(column) + first)

    def _read_rows(self, x: Tensor, strip: int) -> Value:
        rows = self.tiles.rows_of(strip).shuffle([0, 2]) + self.first_row
        return self.scores.entries(*self._at, rows, rows)(x).splat(2).shuffle(BY_ROW)

    def load(self, first: IntLike, stage: IntLike) -> None:
        """Starts the copies for the tile whose columns start at `first`."""
        for x, tile in self._staged.items():
            copy = functools.partial(self._copy, x, stage, *self.by_axis(self.first_row, first))
            self.tiles.for_each_vector(tile.queries, tile.keys // tile.lanes, copy)

    def _copy(self, x: Tensor, stage: IntLike, query0: IntLike, key0: IntLike, row: Value, vector: Value) -> None:
        """Past the end it repeats entries, whose scores are hidden."""
        tile, (queries, keys) = self._staged[x], x.shape[2:]
        query, key = row + query0, vector * tile.lanes + key0
        query = query if divides(tile.queries, queries) else query.minimum(queries - 1)
        if not divides(tile.keys, keys) or self.scores.kv_splits != 1:
            key = key.minimum(round_up(keys, tile.lanes) - tile.lanes)
        source = x.place(*self._at, query if tile.queries > 1 else 0, key if tile.keys > 1 else 0)
        place = self.tiles.builder.lift(tile.place(stage, row, vector * tile.lanes))
        self.tiles.copy(tile.memory, place, x, source, tile.lanes, True)

    def entries(self, first: Value, stage: Value) -> Callable[[int, int, Tensor], Value]:
        """Gives an operand's entries for the fragment of a strip and a column."""
        tiles = self.tiles

        @functools.cache
        def pair(x: Tensor, row: int, column: int) -> Value:
            tile = self._staged[x]
            corner = tile.place(stage, *self.by_axis(tiles.row, tiles.column))
            place = tiles.builder.lift(corner) + tile.place(0, *self.by_axis(row, column * COLUMNS))
            if self._by_key and tile.stride > 1:
                stored = tiles.builder.pack([tiles.builder.load(tile.memory, place + n * tile.stride) for n in (0, 1)])
                return from_storage(stored, tile.memory.dtype)
            return read(tile.memory, place, 2, align=2)

        def entry(strip: int, column: int, x: Tensor) -> Value:
            if x in self._of_rows:
                return self._of_rows[x][strip]
            if x not in self._staged:
                return self.scores.entries(*self._at, *self.places(first, strip, column))(x)
            if not varies_along(x, _KEYS if self._by_key else _QUERIES):
                return pair(x, 0, column).shuffle(BY_COLUMN)
            return pair(x, strip * ROWS, column).shuffle(range(4), pair(x, strip * ROWS + 8, column))

        return entry

    def survival(self, first: Value, stage: Value) -> Callable[[int, int], Value | None]:
        """Gives which weights of a fragment dropout keeps, if there is any."""
        entries = self.entries(first, stage)
        return lambda strip, column: self.scores.survives(functools.partial(entries, strip, column))
