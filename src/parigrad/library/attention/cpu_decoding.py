"""Flash decoding on a processor, for a few queries. Keys lie along the lanes, and each is read from memory once."""

import math
import operator
from collections.abc import Callable

from parigrad.core.shapes import round_up
from parigrad.core.sizes import is_sized
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.elementary import exp_of_weight
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.specs import Call
from parigrad.library.attention.cpu_blocks import BLOCK, AttentionBlocks, Matrix


def _across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Every lane gets the result."""
    for bit in range(value.lanes.bit_length() - 1):
        value = combine(value, value.shuffle([lane ^ (1 << bit) for lane in range(value.lanes)]))
    return value


def _sum_of_each(vectors: list[Value]) -> Value:
    """Lane n is the sum of vector n. Each round halves the vectors, by adding neighbouring lanes."""
    while len(vectors) > 1:
        evens, odds = (range(side, 2 * vectors[0].lanes, 2) for side in (0, 1))
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _products(blocks: AttentionBlocks, queries: Matrix, row: Value, keys: Matrix, first: int) -> Value:
    """One query times a vector's worth of keys."""
    builder = blocks.builder
    totals = [builder.variable(blocks.full(0)) for _ in range(blocks.lanes)]
    with builder.loop(0, keys.columns, blocks.lanes) as column:
        query = blocks.get(queries, row, column)
        for key, total in enumerate(totals, first):
            total.set(builder.fma(query, blocks.get(keys, key, column), total.get()))
    return _sum_of_each([total.get() for total in totals])


def decoding_kernel(call: Call, processor: Processor) -> Kernel:
    blocks = AttentionBlocks(call, processor)
    builder, scores, lanes = blocks.builder, blocks.scores, blocks.lanes
    if not is_sized(scores.queries):
        blocks.tile_rows = min(blocks.tile_rows, 1 << (scores.queries - 1).bit_length())
    rows = (0, round_up(scores.queries, blocks.tile_rows))
    grid = (scores.batch, scores.kv_splits, scores.heads)
    batch, split, head = coordinates(builder.program_id(), grid)
    scores.read_example(batch)
    widths = (scores.width, scores.value_width, BLOCK, lanes, lanes)
    queries, outputs, weights, peaks, totals = (blocks.matrix(rows[1], width) for width in widths)
    keys, values = blocks.matrix(BLOCK, scores.width), blocks.matrix(BLOCK, scores.value_width)
    blocks.load_rows(queries, scores.q, batch, 0, head, builder.lift(scores.queries), scores.queries)
    blocks.clear(outputs)
    blocks.clear(weights)  # The last tile of rows may reach past the queries.
    blocks.clear(totals)
    with builder.loop(0, scores.queries) as row:
        blocks.put(peaks, row, 0, blocks.full(-math.inf))

    with builder.loop(
        *scores.share(scores.keys_seen(builder.lift(0), scores.queries, BLOCK), split, BLOCK), BLOCK
    ) as key0:
        blocks.load_rows(keys, scores.k, batch, key0, head, scores.length)
        blocks.load_rows(values, scores.v, batch, key0, head, scores.length)
        with builder.loop(0, scores.queries) as row:
            columns = range(0, BLOCK, lanes)
            found = []
            for n in columns:
                entries = scores.entries(batch, head, *blocks.places(row, key0 + n, False))
                found.append(blocks.score(_products(blocks, queries, row, keys, n), entries, row, key0 + n, False)[0])
            peak = old_peak = blocks.get(peaks, row, 0)
            for score in found:
                peak = peak.maximum(score)  # A NaN score shows in the total.
            blocks.put(peaks, row, 0, peak := _across_lanes(peak, Value.maximum))
            shift = peak.equals(-math.inf).select(0, peak)
            decay = exp_of_weight(old_peak - shift)
            total = blocks.get(totals, row, 0) * decay
            for column, score in zip(columns, found, strict=True):
                blocks.put(weights, row, column, weight := exp_of_weight(score - shift))
                total += weight
            blocks.put(totals, row, 0, total)
            for column in range(0, outputs.columns, lanes):
                blocks.put(outputs, row, column, blocks.get(outputs, row, column) * decay)
        blocks.multiply(outputs, blocks.rows_of(weights), values, BLOCK, rows, lambda old, column: old)

    with builder.loop(0, scores.queries) as row:
        total = _across_lanes(blocks.get(totals, row, 0), operator.add)
        empty = scores.is_empty(total)
        inverse = 1 / empty.select(1, total)
        for column in range(0, outputs.columns, lanes):
            blocks.put(outputs, row, column, scores.normalized(blocks.get(outputs, row, column), inverse))
        statistics = scores.statistics(empty, blocks.get(peaks, row, 0), total)
        scores.write_statistics([x.shuffle([0]) for x in statistics], batch, head, row, split)
    blocks.store_rows(outputs, scores.results[0], batch * scores.kv_splits + split, 0, head)
    return builder.finish("attention_decoding", math.prod(grid))
