"""Blocked online-softmax attention on a processor, and its derivative.

Scores are held transposed, [key, query], with queries along the lanes, so that a softmax needs no sum across lanes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from parigrad.core.dtypes import float32, int32, int64
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.cpu.tiles import multiply_accumulate, tile_variables, transposed
from parigrad.kernels.elementary import exp_of_weight, log
from parigrad.kernels.indices import coordinates
from parigrad.kernels.ir import Builder, Kernel, Memory, Place, Value
from parigrad.kernels.narrow import read, write
from parigrad.kernels.scores import Scores
from parigrad.kernels.specs import Call
from parigrad.kernels.tensors import Tensor

_BLOCK = 32  # Queries and keys in a block: small, so that causal attention skips nearly half. Fixed, as it orders sums.


class _Matrix(NamedTuple):
    """Float32 rows in scratch."""

    memory: Memory
    rows: int
    columns: int


class _Blocks:
    """Matrix arithmetic in scratch."""

    def __init__(self, call: Call, processor: Processor) -> None:
        self.builder = Builder(int64)
        self.scores = Scores(self.builder, call)
        self.lanes = processor.lanes
        self.tile_rows = 8 if processor.registers == 32 else 4

    def matrix(self, rows: int, columns: int) -> _Matrix:
        rows, columns = round_up(rows, self.lanes), round_up(round_up(columns, self.lanes), self.tile_rows)
        return _Matrix(self.builder.scratch(float32, rows * columns), rows, columns)

    def pair(self, width: int) -> tuple[_Matrix, _Matrix]:
        """Room for a block of rows, and for its transpose."""
        rows = self.matrix(_BLOCK, width)
        return rows, self.matrix(rows.columns, _BLOCK)

    def get(self, matrix: _Matrix, row: Place, column: Place, lanes: int | None = None) -> Value:
        return self.builder.load(matrix.memory, row * matrix.columns + column, lanes or self.lanes)

    def put(self, matrix: _Matrix, row: Place, column: Place, value: Value) -> None:
        self.builder.store(matrix.memory, row * matrix.columns + column, value)

    def full(self, number: float) -> Value:
        return self.builder.const(number, float32, self.lanes)

    def clear(self, matrix: _Matrix) -> None:
        with self.builder.loop(0, matrix.rows * matrix.columns, self.lanes) as place:
            self.builder.store(matrix.memory, place, self.full(0))

    def load_rows(self, into: _Matrix, tensor: Tensor, batch: Value, first: Place, head: Value) -> None:
        """Rows past the end, and columns past the width, become zeros."""
        _, length, _, width = tensor.shape
        with self.builder.loop(0, into.rows) as row:
            position = (row + first).minimum(length - 1)
            for column in range(0, into.columns, self.lanes):
                value = self.full(0)
                if column < width:
                    place = tensor.place(batch, position, head, column)
                    value = read(tensor.memory, place, min(self.lanes, width - column), tensor.strides[3]).padded(
                        self.lanes
                    )
                    value = (row + first < length).select(value, 0) if length % _BLOCK else value
                self.put(into, row, column, value)

    def store_rows(self, matrix: _Matrix, tensor: Tensor, batch: Value, first: Place, head: Value) -> None:
        _, length, _, width = tensor.shape
        with self.builder.loop(0, self.builder.lift(length - first).minimum(matrix.rows)) as row:
            for column in range(0, width, self.lanes):
                value = self.get(matrix, row, column, min(self.lanes, width - column))
                write(tensor.memory, tensor.place(batch, row + first, head, column), value)

    def transpose(self, source: _Matrix, into: _Matrix) -> None:
        lanes = self.lanes
        with self.builder.loop(0, source.rows, lanes) as row, self.builder.loop(0, source.columns, lanes) as column:
            square = [self.get(source, row, column + step * source.columns) for step in range(lanes)]
            for step, value in enumerate(transposed(square)):
                self.put(into, column, row + step * into.columns, value)

    def multiply(
        self,
        into: _Matrix,
        left: Callable[[Value, int, Value], Value],
        right: _Matrix,
        depth: int,
        rows: tuple[Place, int] | None = None,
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

    def rows_of(self, matrix: _Matrix, first: Place = 0) -> Callable[[Value, int, Value], Value]:
        return lambda strip, row, k: self.get(matrix, strip + first, k + row * matrix.columns, 1)

    def columns_of(self, matrix: _Matrix, first: Place) -> Callable[[Value, int, Value], Value]:
        return lambda strip, row, k: self.get(matrix, k + first, strip + row, 1)

    @contextmanager
    def query_vectors(self) -> Iterator[Value]:
        with self.builder.loop(0, _BLOCK, self.lanes) as column:
            yield column

    def score(self, product: Value, batch: Value, head: Value, first_query: Value, key: Value) -> Value:
        builder, scores = self.builder, self.scores
        masked = scores.with_mask(
            product * scores.scale, batch, head, first_query + builder.lane_numbers(self.lanes), key
        )
        queries = first_query.convert(int32) + builder.lane_numbers(self.lanes, int32)
        return scores.within_bounds(masked, queries, key.convert(int32))

    def load_keys_and_values(self, batch: Value, group: Value) -> tuple[_Matrix, _Matrix]:
        scores = self.scores
        keys, values = (
            self.matrix(round_up(scores.keys, _BLOCK), width) for width in (scores.width, scores.value_width)
        )
        self.load_rows(keys, scores.k, batch, 0, group)
        self.load_rows(values, scores.v, batch, 0, group)
        return keys, values


def attention_kernel(call: Call, processor: Processor) -> Kernel:
    blocks = _Blocks(call, processor)
    builder, scores = blocks.builder, blocks.scores
    out, log_total = scores.results
    # With few heads, tasks also share out the query blocks, in turn so that causal work stays even.
    parts = min(ceil_div(scores.queries, _BLOCK), ceil_div(4 * processor.threads, scores.batch * scores.heads))
    grid = (scores.batch, scores.heads, parts)
    batch, head, part = coordinates(builder.task(), grid)
    keys, values = blocks.load_keys_and_values(batch, head // scores.sharing)
    (q_rows, q_columns), (out_rows, out_columns) = blocks.pair(scores.width), blocks.pair(scores.value_width)
    weights, running = blocks.matrix(_BLOCK, _BLOCK), blocks.matrix(3, _BLOCK)
    peaks, totals, decays = range(3)

    with builder.loop(part * _BLOCK, scores.queries, parts * _BLOCK) as query0:
        blocks.load_rows(q_rows, scores.q, batch, query0, head)
        blocks.transpose(q_rows, q_columns)
        blocks.clear(out_columns)
        with blocks.query_vectors() as column:
            blocks.put(running, peaks, column, blocks.full(-math.inf))
            blocks.put(running, totals, column, blocks.full(0))
        with builder.loop(0, scores.keys_seen_before(query0 + _BLOCK), _BLOCK) as key0:
            blocks.multiply(weights, blocks.rows_of(keys, key0), q_columns, scores.width)
            with blocks.query_vectors() as column:
                old_peak = blocks.get(running, peaks, column)
                peak = builder.variable(old_peak)
                with builder.loop(0, _BLOCK, 2) as pair:
                    both = [
                        blocks.score(blocks.get(weights, key, column), batch, head, query0 + column, key0 + key)
                        for key in (pair, pair + 1)
                    ]
                    blocks.put(weights, pair, column, both[0])
                    blocks.put(weights, pair + 1, column, both[1])
                    peak.set(peak.get().maximum(both[0].maximum(both[1])))  # A NaN score shows in the total.
                blocks.put(running, peaks, column, peak.get())
                shift = peak.get().equals(-math.inf).select(0, peak.get())
                decay = exp_of_weight(old_peak - shift)
                blocks.put(running, decays, column, decay)
                total = builder.variable(blocks.get(running, totals, column) * decay)
                with builder.loop(0, _BLOCK) as key:
                    weight = exp_of_weight(blocks.get(weights, key, column) - shift)
                    blocks.put(weights, key, column, weight)
                    total.set(total.get() + weight)
                blocks.put(running, totals, column, total.get())
            blocks.multiply(
                out_columns,
                blocks.columns_of(values, key0),
                weights,
                _BLOCK,
                initial=lambda old, column: old * blocks.get(running, decays, column),
            )
        with blocks.query_vectors() as column:
            total = blocks.get(running, totals, column)
            empty = total.equals(0)
            blocks.put(running, totals, column, empty.select(0, blocks.get(running, peaks, column) + log(total)))
            inverse = 1 / empty.select(1, total)
            with builder.loop(0, out_columns.rows) as row:
                blocks.put(out_columns, row, column, blocks.get(out_columns, row, column) * inverse)
        blocks.transpose(out_columns, out_rows)
        blocks.store_rows(out_rows, out, batch, query0, head)
        with builder.loop(0, (scores.queries - query0).minimum(_BLOCK)) as row:
            write(log_total.memory, log_total.place(batch, head, query0 + row), blocks.get(running, totals, row, 1))
    return builder.finish("attention", math.prod(grid))


def attention_backward_kernel(call: Call, processor: Processor) -> Kernel:
    """One task owns a key head, so that no two tasks add to one gradient."""
    blocks = _Blocks(call, processor)
    builder, scores = blocks.builder, blocks.scores
    (grad, *statistics), (for_q, for_k, for_v) = scores.saved, scores.results
    batch, group = coordinates(builder.task(), (scores.batch, scores.groups))
    keys, values = blocks.load_keys_and_values(batch, group)
    key_grads, value_grads = blocks.matrix(keys.rows, keys.columns), blocks.matrix(values.rows, values.columns)
    (q_rows, q_columns), (grad_rows, grad_columns) = blocks.pair(scores.width), blocks.pair(scores.value_width)
    _, q_grads = blocks.pair(scores.width)
    weights, slopes, saved = blocks.matrix(_BLOCK, _BLOCK), blocks.matrix(_BLOCK, _BLOCK), blocks.matrix(2, _BLOCK)
    blocks.clear(key_grads)
    blocks.clear(value_grads)

    def kept(old: Value, column: Value) -> Value:
        return old

    with builder.loop(0, scores.sharing) as member, builder.loop(0, scores.queries, _BLOCK) as query0:
        head = group * scores.sharing + member
        for tensor, rows, columns in ((scores.q, q_rows, q_columns), (grad, grad_rows, grad_columns)):
            blocks.load_rows(rows, tensor, batch, query0, head)
            blocks.transpose(rows, columns)
        with builder.loop(0, _BLOCK) as row:
            for slot, tensor in enumerate(statistics):
                place = tensor.place(batch, head, (query0 + row).minimum(scores.queries - 1))
                blocks.put(saved, slot, row, read(tensor.memory, place))
        blocks.clear(q_grads)
        with builder.loop(0, scores.keys_seen_before(query0 + _BLOCK), _BLOCK) as key0:
            blocks.multiply(weights, blocks.rows_of(keys, key0), q_columns, scores.width)
            blocks.multiply(slopes, blocks.rows_of(values, key0), grad_columns, scores.value_width)
            with blocks.query_vectors() as column:
                log_total, pull = blocks.get(saved, 0, column), blocks.get(saved, 1, column)
                with builder.loop(0, _BLOCK) as key:
                    score = blocks.score(blocks.get(weights, key, column), batch, head, query0 + column, key0 + key)
                    weight = exp_of_weight(score - log_total)
                    blocks.put(weights, key, column, weight)
                    blocks.put(slopes, key, column, weight * (blocks.get(slopes, key, column) - pull) * scores.scale)
            blocks.multiply(value_grads, blocks.rows_of(weights), grad_rows, _BLOCK, (key0, _BLOCK), kept)
            blocks.multiply(key_grads, blocks.rows_of(slopes), q_rows, _BLOCK, (key0, _BLOCK), kept)
            blocks.multiply(q_grads, blocks.columns_of(keys, key0), slopes, _BLOCK, initial=kept)
        blocks.transpose(q_grads, q_rows)
        blocks.store_rows(q_rows, for_q, batch, query0, head)
    blocks.store_rows(key_grads, for_k, batch, 0, group)
    blocks.store_rows(value_grads, for_v, batch, 0, group)
    return builder.finish("attention_backward", scores.batch * scores.groups)
