"""Online-softmax attention on a GPU, and its derivative.

A block keeps some rows of one side in shared memory and streams the other side past them. The derivative has blocks
that keep queries and blocks that keep keys, so that no two add to one gradient and no atomics are needed.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from parigrad.core.dtypes import float32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.kernels.elementary import exp_of_weight, log
from parigrad.kernels.gpu.hardware import Gpu, across_threads, barrier
from parigrad.kernels.gpu.tiles import (
    COLUMNS,
    ROWS,
    Fragments,
    SharedTile,
    current,
    each,
    make_tiles,
    uses_tensor_cores,
)
from parigrad.kernels.indices import coordinates
from parigrad.kernels.ir import Kernel, Place, Value
from parigrad.kernels.narrow import read, write
from parigrad.kernels.scores import Scores
from parigrad.kernels.specs import Call

WIDEST_HEAD = 256
_BY_ROW, _BY_COLUMN = (0, 0, 1, 1), (0, 1, 0, 1)


class Tiling(NamedTuple):
    subgroups: int
    strips: int
    streamed: int  # Rows in each tile of the streamed side.


def _larger(a: Value, b: Value) -> Value:
    """May drop a NaN, which still shows in the sum of weights."""
    return a.builder.apply("larger", a, b)


def _halves(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """From a fragment's four values to one for each of its two rows."""
    return combine(value.shuffle([0, 2]), value.shuffle([1, 3]))


class _Attention:
    def __init__(self, call: Call, gpu: Gpu, tiling: Tiling) -> None:
        self.builder = gpu.builder(call)
        self.scores = scores = Scores(self.builder, call)
        self.tiles = make_tiles(self.builder, gpu, call.operands[0].dtype, tiling.subgroups, tiling.strips)
        self.kept, self.streamed = self.tiles.rows, tiling.streamed
        self.streams = [self.tiles.shared(self.streamed, width, 2) for width in (scores.width, scores.value_width)]
        # Weights that are about to be narrowed can come from the hardware's rough power of two. A mask rules that
        # out, because scaling its most negative values would overflow.
        self.in_twos = uses_tensor_cores(gpu, call.operands[0].dtype) and scores.mask is None
        self.unit = math.log2(math.e) if self.in_twos else 1.0

    def exp(self, x: Value) -> Value:
        return self.builder.apply("rough_exp2", x) if self.in_twos else exp_of_weight(x)

    @contextmanager
    def streaming(
        self, start: Place, end: Place, load: Callable[[Place, Place], None]
    ) -> Iterator[tuple[Value, Value]]:
        """Gives each tile's first row and stage. `load(first, stage)` fetches a tile while the last one is used."""
        builder = self.builder
        with builder.loop(start, end, self.streamed) as first:
            stage = ((first - start) >> (self.streamed.bit_length() - 1)) & 1
            self.tiles.await_copies()
            with builder.when(first + self.streamed < end):
                load(first + self.streamed, 1 - stage)
            yield first, stage

    def key_loader(self, batch: Value, head: Value) -> Callable[[Place, Place], None]:
        def load(first: Place, stage: Place) -> None:
            for tile, tensor in zip(self.streams, (self.scores.k, self.scores.v), strict=True):
                self.tiles.load(tile.stage(stage), tensor, batch, first, head // self.scores.sharing)

        return load

    def product(self, left: object, right: SharedTile) -> Fragments:
        totals = self.tiles.zeros(self.streamed)
        self.tiles.multiply(totals, left, right, transposed=True)
        return totals

    def masked(
        self, products: Fragments, batch: Value, head: Value, query0: Value, key0: Value, by_key: bool
    ) -> Fragments:
        """The scores of a tile, in `unit`s. Its rows are keys if `by_key`, else queries."""
        scores, tiles = self.scores, self.tiles
        queries, keys = (self.streamed, self.kept) if by_key else (self.kept, self.streamed)

        def places(strip: int, column: int) -> tuple[Value, Value]:
            rows, columns = tiles.rows_of(strip), tiles.columns_of(column)
            return (columns + query0, rows + key0) if by_key else (rows + query0, columns + key0)

        def scaled(strip: int, column: int, product: Value) -> Value:
            score = product.get() * (scores.scale * self.unit)
            product.set(score if scores.mask is None else scores.with_mask(score, batch, head, *places(strip, column)))
            return product

        def bounded(strip: int, column: int, score: Value) -> Value:
            score.set(scores.within_bounds(score.get(), *places(strip, column)))
            return score

        each(scaled, products)
        last_seen = query0 + scores.lead if scores.causal else scores.keys - 1
        with self.builder.when((key0 + (keys - 1) > last_seen) | (query0 + queries > scores.queries)):
            each(bounded, products)
        return current(products)

    def query_block(self, task: Value) -> tuple[Value, Value, Value]:
        """The batch, head and first query. Late queries come first, since under `causal` they take longest."""
        blocks = ceil_div(self.scores.queries, self.kept)
        batch, head, block = coordinates(task, (self.scores.batch, self.scores.heads, blocks))
        return batch, head, (blocks - 1 - block) * self.kept

    @property
    def query_tasks(self) -> int:
        return self.scores.batch * self.scores.heads * ceil_div(self.scores.queries, self.kept)


def _forward(call: Call, gpu: Gpu, tiling: Tiling) -> Kernel:
    attention = _Attention(call, gpu, tiling)
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (keys, values), (out, log_total) = attention.streams, scores.results
    batch, head, query0 = attention.query_block(builder.task())
    queries, load = tiles.shared(attention.kept, scores.width), attention.key_loader(batch, head)
    tiles.load(queries, scores.q, batch, query0, head)
    load(0, 0)
    tiles.await_copies()
    left, outputs = tiles.left_of_tile(queries), tiles.zeros(values.width)
    peaks, totals = ([builder.variable(builder.const(x, float32, 2)) for _ in outputs] for x in (-math.inf, 0))

    with attention.streaming(0, scores.keys_seen_before(query0 + attention.kept), load) as (key0, stage):
        products = attention.product(left, keys.stage(stage))
        weights = attention.masked(products, batch, head, query0, key0, by_key=False)
        for strip, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            old = highest = peak.get()
            for score in weights[strip]:
                highest = _larger(highest, _halves(score, _larger))
            peak.set(highest := across_threads(highest, _larger, 1, 4))
            shift = highest.equals(-math.inf).select(0, highest)
            decay = attention.exp(old - shift)
            weights[strip] = [attention.exp(score - shift.shuffle(_BY_ROW)) for score in weights[strip]]
            total.set(
                builder.fma(total.get(), decay, _halves(sum(weights[strip][1:], weights[strip][0]), operator.add))
            )
            for output in outputs[strip]:
                output.set(output.get() * decay.shuffle(_BY_ROW))
        tiles.multiply(outputs, tiles.left_of_fragments(weights), values.stage(stage), transposed=False)

    inverses = []
    for strip, (peak, partial) in enumerate(zip(peaks, totals, strict=True)):
        total = across_threads(partial.get(), operator.add, 1, 4)
        empty = total.equals(0)
        inverses.append((1 / empty.select(1, total)).shuffle(_BY_ROW))
        logs = empty.select(0, peak.get() * (1 / attention.unit) + log(total))
        for half in (0, 1):
            query = query0 + tiles.row + (strip * ROWS + 8 * half)
            with builder.when(tiles.column.equals(0) & (query < scores.queries)):
                write(log_total.memory, log_total.place(batch, head, query), logs.shuffle([half]))
    tiles.store(each(lambda strip, column, x: x.get() * inverses[strip], outputs), out, batch, query0, head)
    return builder.finish("attention", attention.query_tasks, tiles.threads)


def _query_gradient(attention: _Attention, kept: list[SharedTile], task: Value) -> None:
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (keys, values), (grad, *statistics) = attention.streams, scores.saved
    batch, head, query0 = attention.query_block(task)
    load = attention.key_loader(batch, head)
    for tile, tensor in zip(kept, (scores.q, grad), strict=True):
        tiles.load(tile, tensor, batch, query0, head)
    load(0, 0)
    rows = [
        (tiles.rows_of(strip).shuffle([0, 2]) + query0).minimum(scores.queries - 1) for strip in range(tiles.strips)
    ]
    logs, pulls = ([read(x.memory, x.place(batch, head, row)).shuffle(_BY_ROW) for row in rows] for x in statistics)
    tiles.await_copies()
    lefts, totals = [tiles.left_of_tile(tile) for tile in kept], tiles.zeros(keys.width)

    def slope(strip: int, column: int, score: Value, pulled: Value) -> Value:
        return attention.exp(builder.fma(logs[strip], -attention.unit, score)) * (pulled.get() - pulls[strip])

    with attention.streaming(0, scores.keys_seen_before(query0 + attention.kept), load) as (key0, stage):
        products = attention.product(lefts[0], keys.stage(stage))
        masked = attention.masked(products, batch, head, query0, key0, by_key=False)
        slopes = each(slope, masked, attention.product(lefts[1], values.stage(stage)))
        tiles.multiply(totals, tiles.left_of_fragments(slopes), keys.stage(stage), transposed=False)
    tiles.store(each(lambda strip, column, x: x.get() * scores.scale, totals), scores.results[0], batch, query0, head)


def _key_gradients(attention: _Attention, kept: list[SharedTile], task: Value) -> None:
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (queries, grads), (grad, *statistics), streamed = attention.streams, scores.saved, attention.streamed
    batch, group, block = coordinates(task, (scores.batch, scores.groups, ceil_div(scores.keys, attention.kept)))
    key0 = block * attention.kept
    start = (key0 - scores.lead).maximum(0) & -streamed if scores.causal else builder.lift(0)
    saved = [builder.scratch(float32, 2 * streamed) for _ in statistics]
    for tile, tensor in zip(kept, (scores.k, scores.v), strict=True):
        tiles.load(tile, tensor, batch, key0, group)
    for_keys, for_values = tiles.zeros(queries.width), tiles.zeros(grads.width)

    def load(first: Place, stage: Place) -> None:
        tiles.load(queries.stage(stage), scores.q, batch, first, head)
        tiles.load(grads.stage(stage), grad, batch, first, head)
        with builder.loop(builder.thread(), streamed, tiles.threads) as row:
            for memory, tensor in zip(saved, statistics, strict=True):
                source = tensor.place(batch, head, (row + first).minimum(scores.queries - 1))
                tiles.copy(memory, row + stage * streamed, tensor, source, 1, True)

    def statistic(which: int, column: int) -> Value:
        place = stage * streamed + tiles.column + column * COLUMNS
        return builder.load(saved[which], place, 2, align=2).shuffle(_BY_COLUMN)

    with builder.loop(0, scores.sharing) as member:
        head = group * scores.sharing + member
        barrier(builder)  # The head before may still be reading the first stage.
        load(start, 0)
        with attention.streaming(start, scores.queries, load) as (query0, stage):
            products = attention.product(tiles.left_of_tile(kept[0]), queries.stage(stage))
            weights = each(
                lambda strip, column, score: attention.exp(builder.fma(statistic(0, column), -attention.unit, score)),
                attention.masked(products, batch, head, query0, key0, by_key=True),
            )
            tiles.multiply(for_values, tiles.left_of_fragments(weights), grads.stage(stage), transposed=False)
            slopes = each(
                lambda strip, column, weight, pulled: weight * (pulled.get() - statistic(1, column)),
                weights,
                attention.product(tiles.left_of_tile(kept[1]), grads.stage(stage)),
            )
            tiles.multiply(for_keys, tiles.left_of_fragments(slopes), queries.stage(stage), transposed=False)
    tiles.store(each(lambda strip, column, x: x.get() * scores.scale, for_keys), scores.results[1], batch, key0, group)
    tiles.store(current(for_values), scores.results[2], batch, key0, group)


def _backward(call: Call, gpu: Gpu, tiling: Tiling) -> Kernel:
    attention = _Attention(call, gpu, tiling)
    builder, scores = attention.builder, attention.scores
    kept = [attention.tiles.shared(attention.kept, width) for width in (scores.width, scores.value_width)]
    key_tasks = scores.batch * scores.groups * ceil_div(scores.keys, attention.kept)
    with builder.when(builder.task() < key_tasks):
        _key_gradients(attention, kept, builder.task())
    with builder.when(builder.task() >= key_tasks):
        _query_gradient(attention, kept, builder.task() - key_tasks)
    return builder.finish("attention_backward", key_tasks + attention.query_tasks, attention.tiles.threads)


def _first_that_fits(build: Callable[[Call, Gpu, Tiling], Kernel], call: Call, gpu: Gpu, best: Tiling) -> Kernel:
    for tiling in (best, Tiling(4, 1, 32), Tiling(2, 1, 16), Tiling(1, 1, 16)):
        if (kernel := build(call, gpu, tiling)).scratch_bytes <= gpu.shared_bytes:
            break
    return kernel


def fits_shared_memory(width: int, value_width: int, gpu: Gpu) -> bool:
    """Whether the smallest float32 tiling does: three tiles of each width, one of weights, and the statistics."""
    floats = sum(3 * ROWS * (round_up(extent, ROWS) + 4) for extent in (width, value_width)) + ROWS * (ROWS + 8)
    return 4 * floats <= gpu.shared_bytes


def _widest(call: Call) -> int:
    return max(operand.shape[3] for operand in call.operands[:3])


def attention_kernel(call: Call, gpu: Gpu) -> Kernel:
    return _first_that_fits(_forward, call, gpu, Tiling(4, 1, 64 if _widest(call) <= 128 else 32))


def attention_backward_kernel(call: Call, gpu: Gpu) -> Kernel:
    # Two strips use twice what is read from shared memory, but only narrow heads leave the registers for them.
    q = call.operands[0]
    strips = 2 if _widest(call) <= 64 and q.shape[1] >= 512 and uses_tensor_cores(gpu, q.dtype) else 1
    return _first_that_fits(_backward, call, gpu, Tiling(4, strips, 32))
