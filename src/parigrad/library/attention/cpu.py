"""Flash attention on a processor, and its derivative: an online softmax over blocks of keys.

Scores are held transposed, [key, query], with queries along the lanes, so that a softmax needs no sum across lanes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from parigrad.core.dtypes import float32, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_sized, minimum
from parigrad.graph.op import Node
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.elementary import exp_of_weight
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.low_precision import write
from parigrad.ir.specs import Call
from parigrad.library.attention.common import Entries, surviving
from parigrad.library.attention.cpu_blocks import BLOCK, AttentionBlocks, Matrix
from parigrad.library.attention.cpu_decoding import decoding_kernel
from parigrad.library.impl import define_impl
from parigrad.library.target import Target


@contextmanager
def _blocks_in_turn(part: Value, parts: int, queries: int) -> Iterator[Value]:
    """The first query of each block that falls to this part. A loop's step cannot be a run-time size."""
    if not is_sized(parts):
        with part.builder.loop(part * BLOCK, queries, parts * BLOCK) as query0:
            yield query0
        return
    with part.builder.loop(0, (ceil_div(queries, BLOCK) + parts - 1 - part) // parts) as turn:
        yield (turn * parts + part) * BLOCK


def attention_kernel(call: Call, processor: Processor) -> Kernel:
    blocks = AttentionBlocks(call, processor)
    builder, scores = blocks.builder, blocks.scores
    out = scores.results[0]
    # With few heads, programs also share out the query blocks, in turn so that causal work stays even.
    parts = minimum(ceil_div(scores.queries, BLOCK), ceil_div(4 * processor.threads, scores.batch * scores.heads))
    grid = (scores.batch, scores.heads, parts)
    batch, head, part = coordinates(builder.program_id(), grid)
    keys, values = blocks.load_keys_and_values(batch, head // scores.sharing)
    (q_rows, q_columns), (out_rows, out_columns) = blocks.pair(scores.width), blocks.pair(scores.value_width)
    weights, running = blocks.matrix(BLOCK, BLOCK), blocks.matrix(3, BLOCK)
    peaks, totals, decays = range(3)
    finished = (totals, peaks)[: len(scores.results) - 1]  # The rows that end up holding the statistics.

    with _blocks_in_turn(part, parts, scores.queries) as query0:
        blocks.load_rows(q_rows, scores.q, batch, query0, head)
        blocks.transpose(q_rows, q_columns)
        blocks.clear(out_columns)
        with blocks.query_vectors() as column:
            blocks.put(running, peaks, column, blocks.full(-math.inf))
            blocks.put(running, totals, column, blocks.full(0))
        with builder.loop(*blocks.keys_seen(q_rows, query0), BLOCK) as key0:
            blocks.multiply(weights, blocks.rows_of(keys, key0), q_columns, scores.width)
            masks = blocks.masks(batch, head, query0, key0)
            with blocks.query_vectors() as column:
                old_peak, entries_of = blocks.get(running, peaks, column), masks(column)
                peak = builder.variable(old_peak)
                with builder.loop(0, BLOCK, 2) as pair:
                    both = [
                        blocks.score(blocks.get(weights, key, column), entries_of(key), query0 + column, key0 + key)[0]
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
                with builder.loop(0, BLOCK) as key:
                    weight = exp_of_weight(blocks.get(weights, key, column) - shift)
                    blocks.put(weights, key, column, surviving(weight, scores.survives(entries_of(key))))
                    total.set(total.get() + weight)
                blocks.put(running, totals, column, total.get())
            blocks.multiply(
                out_columns,
                blocks.columns_of(values, key0),
                weights,
                BLOCK,
                initial=lambda old, column: old * blocks.get(running, decays, column),
            )
        with blocks.query_vectors() as column:
            total = blocks.get(running, totals, column)
            empty = scores.is_empty(total)
            statistics = scores.statistics(empty, blocks.get(running, peaks, column), total)
            for slot, statistic in zip(finished, statistics, strict=True):
                blocks.put(running, slot, column, statistic)
            inverse = scores.rescaled(1 / empty.select(1, total))
            with builder.loop(0, out_columns.rows) as row:
                blocks.put(out_columns, row, column, blocks.get(out_columns, row, column) * inverse)
        blocks.transpose(out_columns, out_rows)
        blocks.store_rows(out_rows, out, batch, query0, head)
        with builder.loop(0, (scores.queries - query0).minimum(BLOCK)) as row:
            place = batch, head, query0 + row
            scores.write_statistics([blocks.get(running, slot, row, 1) for slot in finished], *place)
    return builder.finish("attention", math.prod(grid))


class _Slopes(NamedTuple):
    """Of one key in a block, for a vector of queries."""

    key: Value
    column: Value
    entries: Entries
    weight: Value  # After dropout.
    slope: Value  # The gradient of the masked score.
    bend: Value | None  # The factor that takes it back through the masks and the soft cap.


@contextmanager
def _each_slope(
    blocks: AttentionBlocks, products: Matrix, pulled: Matrix, saved: Matrix, *place: Value
) -> Iterator[_Slopes]:
    """From a block's products of keys and queries, and those of values and the output's gradient."""
    scores, (query0, key0), masks = blocks.scores, place[2:], blocks.masks(*place)
    with blocks.query_vectors() as column:
        logsumexp, delta, *row_max = (blocks.get(saved, slot, column) for slot in range(len(scores.saved) - 1))
        entries_of = masks(column)
        with blocks.builder.loop(0, BLOCK) as key:
            survived = scores.survives(entries := entries_of(key))
            score, bend = blocks.score(blocks.get(products, key, column), entries, query0 + column, key0 + key)
            weight = exp_of_weight((scores.below_row_max(score, *row_max) if row_max else score) - logsumexp)
            slope = scores.slope(weight, blocks.get(pulled, key, column), delta, survived)
            yield _Slopes(key, column, entries, surviving(scores.rescaled(weight), survived), slope, bend)


def attention_backward_kernel(call: Call, processor: Processor) -> Kernel:
    """One program owns a key head, so that no two programs add to one gradient."""
    blocks = AttentionBlocks(call, processor)
    builder, scores = blocks.builder, blocks.scores
    for_q, for_k, for_v = scores.results
    batch, group = coordinates(builder.program_id(), (scores.batch, scores.groups))
    keys, values = blocks.load_keys_and_values(batch, group)
    key_grads, value_grads = blocks.matrix(keys.rows, keys.columns), blocks.matrix(values.rows, values.columns)
    (q_rows, q_columns), (grad_rows, grad_columns) = blocks.pair(scores.width), blocks.pair(scores.value_width)
    _, q_grads = blocks.pair(scores.width)
    weights, slopes, saved = (blocks.matrix(rows, BLOCK) for rows in (BLOCK, BLOCK, len(scores.saved) - 1))
    blocks.clear(key_grads)
    blocks.clear(value_grads)

    def kept(old: Value, column: Value) -> Value:
        return old

    with builder.loop(0, scores.sharing) as member, builder.loop(0, scores.queries, BLOCK) as query0:
        head = group * scores.sharing + member
        blocks.load_queries([(q_rows, q_columns), (grad_rows, grad_columns)], saved, batch, head, query0)
        blocks.clear(q_grads)
        with builder.loop(*blocks.keys_seen(q_rows, query0), BLOCK) as key0:
            blocks.multiply(weights, blocks.rows_of(keys, key0), q_columns, scores.width)
            blocks.multiply(slopes, blocks.rows_of(values, key0), grad_columns, scores.value_width)
            with _each_slope(blocks, weights, slopes, saved, batch, head, query0, key0) as x:
                blocks.put(weights, x.key, x.column, x.weight)
                slope = x.slope * scores.scale
                blocks.put(slopes, x.key, x.column, slope if x.bend is None else slope * x.bend)
            blocks.multiply(value_grads, blocks.rows_of(weights), grad_rows, BLOCK, (key0, BLOCK), kept)
            blocks.multiply(key_grads, blocks.rows_of(slopes), q_rows, BLOCK, (key0, BLOCK), kept)
            blocks.multiply(q_grads, blocks.columns_of(keys, key0), slopes, BLOCK, initial=kept)
        blocks.transpose(q_grads, q_rows)
        blocks.store_rows(q_rows, for_q, batch, query0, head)
    blocks.store_rows(key_grads, for_k, batch, 0, group)
    blocks.store_rows(value_grads, for_v, batch, 0, group)
    return builder.finish("attention_backward", scores.batch * scores.groups)


def mask_backward_kernel(call: Call, processor: Processor) -> Kernel:
    """One program owns a block of the mask's rows, and sums over all that share them."""
    blocks = AttentionBlocks(call, processor)
    builder, scores = blocks.builder, blocks.scores
    (out,), widths = scores.results, (scores.width, scores.value_width)
    grid = *out.shape[:2], ceil_div(scores.queries, BLOCK)
    *place, block = coordinates(builder.program_id(), grid)
    query0, queries = block * BLOCK, [*map(blocks.pair, widths)]
    keys, products = [blocks.matrix(BLOCK, width) for width in widths], blocks.pair(BLOCK)
    totals, saved = (blocks.matrix(rows, BLOCK) for rows in (round_up(scores.keys, BLOCK), len(scores.saved) - 1))
    blocks.clear(totals)
    with scores.sharers_of_mask(*place) as (batch, head):
        blocks.load_queries(queries, saved, batch, head, query0)
        with builder.loop(0, scores.length, BLOCK) as key0:
            for n, tensor in enumerate((scores.k, scores.v)):
                blocks.load_rows(keys[n], tensor, batch, key0, head // scores.sharing, scores.length)
                blocks.multiply(products[n], blocks.rows_of(keys[n]), queries[n][1], widths[n])
            with _each_slope(blocks, *products, saved, batch, head, query0, key0) as x:
                slope = scores.for_mask(x.slope, x.entries, *blocks.places(query0 + x.column, key0 + x.key))
                blocks.put(totals, key0 + x.key, x.column, blocks.get(totals, key0 + x.key, x.column) + slope)
    with builder.loop(0, scores.keys, BLOCK) as key0:
        blocks.transpose(totals._replace(rows=BLOCK), products[0], key0)
        rows = (scores.queries - query0).minimum(BLOCK)
        with builder.loop(0, rows) as row, builder.loop(0, BLOCK, blocks.lanes) as column:
            value = blocks.get(products[0], row, column)
            with blocks.within_keys(key0 + column):
                write(out.memory, out.place(*place, query0 + row, key0 + column), value)
    return builder.finish(call.op, math.prod(grid))


def _is_supported(node: Node, target: Target) -> bool:
    return widened(node.inputs[0].dtype) is float32


define_impl("attention", "cpu", attention_kernel, supports=_is_supported)
define_impl("attention_backward", "cpu", attention_backward_kernel, supports=_is_supported)
define_impl("attention_mask_backward", "cpu", mask_backward_kernel, supports=_is_supported)
define_impl("attention_decoding", "cpu", decoding_kernel)
