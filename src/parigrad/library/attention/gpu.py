"""Flash attention on a GPU, and its derivative: an online softmax, on tensor cores for half floats.

A block keeps some rows of one side in shared memory and streams the other side past them. The derivative has blocks
that keep queries and blocks that keep keys, so that no two add to one gradient and no atomics are needed.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from parigrad.core.dtypes import float32, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import maximum, minimum
from parigrad.graph.op import Node
from parigrad.ir.gpu.hardware import Gpu, across_threads
from parigrad.ir.gpu.tiles import (
    BY_COLUMN,
    BY_ROW,
    COLUMNS,
    ROWS,
    Fragments,
    SharedTile,
    each,
    uses_tensor_cores,
)
from parigrad.ir.gpu.warpgroups import PANEL, WgmmaTiles
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import IntLike, Kernel, Value
from parigrad.ir.specs import Call
from parigrad.library.attention.common import surviving
from parigrad.library.attention.gpu_mask_gradient import mask_gradient_kernel
from parigrad.library.attention.gpu_streaming import FlashAttention, Tiling
from parigrad.library.attention.op import MASK_BACKWARD
from parigrad.library.attention.query_blocks import SHORT_KEYS
from parigrad.library.impl import define_impl
from parigrad.library.target import Target

WIDEST_HEAD = 256
# Without tensor cores, and with little shared memory, attention's kernel is several times slower than its matmuls.
# So much work on few keys stores its scores, whose memory is then still a bounded multiple of the length.
_MANY_SCORES = 1 << 22
_MAX_ACCUMULATED_WIDTH = 256  # Beyond it, registers hold the gradient of the keys or that of the values, not both.


def _with_wgmma(warps: int, streamed: int, blocks: int, stages: int = 2) -> Tiling:
    return Tiling(warps, 1, streamed, stages, uses_wgmma=True, min_blocks_per_sm=blocks)


# By the panels in a head: the fastest of those tried on an H100, and then those that leave room for a mask.
_FORWARD_WITH_WGMMA = {
    1: [_with_wgmma(4, 64, 4), _with_wgmma(4, 64, 3), _with_wgmma(4, 64, 2)],
    2: [_with_wgmma(8, 64, 2), _with_wgmma(4, 64, 2), _with_wgmma(8, 64, 1)],
    3: [_with_wgmma(8, 64, 1), _with_wgmma(8, 32, 1)],
    4: [_with_wgmma(8, 64, 1), _with_wgmma(8, 32, 1)],
}
_BACKWARD_WITH_WGMMA = {
    1: [_with_wgmma(4, 64, 3, stages=3), _with_wgmma(4, 64, 3), _with_wgmma(4, 64, 2)],
    2: [_with_wgmma(4, 64, 2), _with_wgmma(8, 64, 1)],
    3: [_with_wgmma(8, 64, 1), _with_wgmma(8, 32, 1)],
    4: [_with_wgmma(8, 32, 1), _with_wgmma(4, 32, 1)],
}


def _larger(a: Value, b: Value) -> Value:
    """May drop a NaN, which still shows in the sum of weights."""
    return a.builder.apply("larger", a, b)


def _halves(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """From a fragment's four values to one for each of its two rows."""
    return combine(value.shuffle([0, 2]), value.shuffle([1, 3]))


def _forward(call: Call, gpu: Gpu, tiling: Tiling) -> Kernel:
    attention = FlashAttention(call, gpu, tiling)
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (keys, values), out = attention.streams, scores.results[0]
    batch, split, head, query0 = attention.query_block(builder.program_id())
    queries, tile = tiles.shared(attention.kept, scores.width), attention.operands.tile(batch, head, query0)
    tiles.load(queries, scores.q, batch, query0, head)
    start, end = attention.keys_seen(query0, split)
    pipeline = attention.stream(start, end, attention.key_loader(batch, head, tile))
    pipeline.await_tile()
    left, outputs = tiles.left_of_tile(queries), tiles.zeros(values.width)
    peaks, totals = ([builder.variable(builder.const(x, float32, 2)) for _ in outputs] for x in (-math.inf, 0))

    with pipeline.turns() as (key0, stage, fetch):
        products = tiles.product(left, keys.stage(stage))
        fetch()
        tiles.await_products()
        weights, _ = attention.masked(products, tile, key0, stage)
        for strip, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            old = highest = peak.get()
            for score in weights[strip]:
                highest = _larger(highest, _halves(score, _larger))
            peak.set(highest := across_threads(highest, _larger, 1, 4))
            shift = highest.equals(-math.inf).select(0, highest)
            decay = attention.exp(old - shift)
            weights[strip] = [attention.exp(score - shift.shuffle(BY_ROW)) for score in weights[strip]]
            total.set(
                builder.fma(total.get(), decay, _halves(sum(weights[strip][1:], weights[strip][0]), operator.add))
            )
            for output in outputs[strip]:
                output.set(output.get() * decay.shuffle(BY_ROW))
        survival = tile.survival(key0, stage)
        weights = each(lambda strip, column, weight: surviving(weight, survival(strip, column)), weights)
        tiles.multiply(outputs, tiles.left_of_fragments(weights), values.stage(stage), transposed=False)

    inverses = []
    for strip, (peak, share) in enumerate(zip(peaks, totals, strict=True)):
        total = across_threads(share.get(), operator.add, 1, 4)
        empty = scores.is_empty(total)
        inverses.append(scores.rescaled(1 / empty.select(1, total)).shuffle(BY_ROW))
        statistics = scores.statistics(empty, peak.get() * (1 / attention.unit), total)
        for half in (0, 1):
            query = query0 + tiles.row + (strip * ROWS + 8 * half)
            with builder.when(tiles.column.equals(0) & (query < scores.queries)):
                scores.write_statistics([x.shuffle([half]) for x in statistics], batch, head, query, split)
    normalised = each(lambda strip, column, x: scores.normalized(x.get(), inverses[strip]), outputs)
    tiles.store(normalised, out, batch * scores.kv_splits + split, query0, head)
    return builder.finish(call.op, attention.query_programs, tiles.threads, tiling.min_blocks_per_sm)


def _query_gradient(attention: FlashAttention, kept: list[SharedTile], program: Value) -> None:
    scores, tiles = attention.scores, attention.tiles
    (keys, values), grad = attention.streams, scores.saved[0]
    batch, split, head, query0 = attention.query_block(program)
    tile = attention.operands.tile(batch, head, query0)
    load = attention.key_loader(batch, head, tile)
    for into, tensor in zip(kept, (scores.q, grad), strict=True):
        tiles.load(into, tensor, batch, query0, head)
    start, end = attention.keys_seen(query0, split)
    pipeline = attention.stream(start, end, load)
    logs, deltas, *maxima = attention.statistics_of_rows(batch, head, query0)
    pipeline.await_tile()
    lefts, totals = [*map(tiles.left_of_tile, kept)], tiles.zeros(keys.width)

    def slope(strip: int, column: int, weight: Value, pulled: Value) -> Value:
        return uncapped(strip, column, scores.slope(weight, pulled.get(), deltas[strip], survival(strip, column)))

    with pipeline.turns() as (key0, stage, fetch):
        products, pulled = (tiles.product(left, x.stage(stage)) for left, x in zip(lefts, (keys, values), strict=True))
        fetch()
        tiles.await_products(1)
        masked, uncapped = attention.masked(products, tile, key0, stage)
        weights = each(lambda strip, _, score: attention.weight(score, *(x[strip] for x in (logs, *maxima))), masked)
        tiles.await_products()
        survival = tile.survival(key0, stage)
        slopes = each(slope, weights, pulled)
        tiles.multiply(totals, tiles.left_of_fragments(slopes), keys.stage(stage), transposed=False)
    tiles.store(each(lambda strip, column, x: x.get() * scores.scale, totals), scores.results[0], batch, query0, head)


def _key_gradients(
    attention: FlashAttention, kept: list[SharedTile], program: Value, of_keys: bool = True, of_values: bool = True
) -> None:
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (queries, grads), (grad, *statistics), streamed = attention.streams, scores.saved, attention.streamed
    batch, group, block = coordinates(program, (scores.batch, scores.groups, ceil_div(scores.keys, attention.kept)))
    key0 = block * attention.kept
    scores.read_example(batch)
    start, end = scores.queries_seeing(key0, attention.kept, streamed)
    saved = [builder.shared_memory(float32, attention.stages * streamed) for _ in statistics]
    for into, tensor in zip(kept[: 1 + of_keys], (scores.k, scores.v), strict=False):
        tiles.load(into, tensor, batch, key0, group, scores.length)
    for_keys, for_values = tiles.zeros(queries.width * of_keys), tiles.zeros(grads.width * of_values)

    def load(first: IntLike, stage: IntLike) -> None:
        tiles.load(queries.stage(stage), scores.q, batch, first, head)
        tiles.load(grads.stage(stage), grad, batch, first, head)
        with builder.loop(builder.thread(), streamed, tiles.threads) as row:
            for memory, tensor in zip(saved, statistics, strict=True):
                source = tensor.place(batch, head, (row + first).minimum(scores.queries - 1))
                tiles.copy(memory, row + stage * streamed, tensor, source, 1, True)
        tile.load(first, stage)

    def pull() -> Fragments:
        return tiles.product(tiles.left_of_tile(kept[1]), grads.stage(stage))

    def weight(strip: int, column: int, score: Value) -> Value:
        return attention.weight(score, statistic(0, column), statistic(2, column) if scores.keeps_row_max else None)

    def slope(strip: int, column: int, weight: Value, pulled: Value) -> Value:
        of_score = scores.slope(weight, pulled.get(), statistic(1, column), survival(strip, column))
        return uncapped(strip, column, of_score)

    def statistic(which: int, column: int) -> Value:
        place = stage * streamed + tiles.column + column * COLUMNS
        return builder.load(saved[which], place, 2, align=2).shuffle(BY_COLUMN)

    def add_to_values() -> None:
        survivors = each(lambda strip, column, x: surviving(x, survival(strip, column)), weights)
        tiles.multiply(for_values, tiles.left_of_fragments(survivors), grads.stage(stage), transposed=False)

    # Under dropout both products wait for the slopes, or else registers would have to hold which weights survive.
    starts_with_values = of_values and not (of_keys and scores.has_dropout)
    with builder.loop(0, scores.sharing) as member:
        head = group * scores.sharing + member
        tile = attention.operands.tile(batch, head, key0, by_key=True)
        pipeline = attention.stream(start, end, load)
        with pipeline.turns() as (query0, stage, fetch):
            products = tiles.product(tiles.left_of_tile(kept[0]), queries.stage(stage))
            # Where products run behind the threads, the second starts now. Elsewhere it would only hold registers.
            pulled = pull() if of_keys and isinstance(tiles, WgmmaTiles) else None
            fetch()
            tiles.await_products(int(of_keys))
            masked, uncapped = attention.masked(products, tile, query0, stage)
            weights, survival = each(weight, masked), tile.survival(query0, stage)
            if starts_with_values:
                add_to_values()
            if of_keys:
                pulled = pulled or pull()
                tiles.await_products(int(starts_with_values))
                slopes = each(slope, weights, pulled)
                if of_values and not starts_with_values:
                    add_to_values()
                tiles.multiply(for_keys, tiles.left_of_fragments(slopes), queries.stage(stage), transposed=False)
        # The next head fills the first stage anew. With no query to stream, nothing has waited for this one's copies.
        tiles.await_copies()
    if of_keys:
        tiles.store(each(lambda *at: at[2].get() * scores.scale, for_keys), scores.results[1], batch, key0, group)
    if of_values:
        tiles.store(each(lambda *at: scores.rescaled(at[2].get()), for_values), scores.results[2], batch, key0, group)


def _backward(call: Call, gpu: Gpu, tiling: Tiling) -> Kernel:
    attention = FlashAttention(call, gpu, tiling)
    builder, scores = attention.builder, attention.scores
    kept = [attention.tiles.shared(attention.kept, width) for width in (scores.width, scores.value_width)]
    key_programs = scores.batch * scores.groups * ceil_div(scores.keys, attention.kept)
    roles: list[Callable[..., None]] = [_key_gradients]
    if scores.width + scores.value_width > _MAX_ACCUMULATED_WIDTH:
        roles = [partial(_key_gradients, of_values=False), partial(_key_gradients, of_keys=False)]
    program, first = builder.program_id(), 0
    for number, role in enumerate(roles):
        is_before_end = program < first + key_programs
        with builder.when(is_before_end & (program >= first) if number else is_before_end):
            role(attention, kept, program - first)
        first += key_programs
    with builder.when(program >= first):
        _query_gradient(attention, kept, program - first)
    programs = first + attention.query_programs
    return builder.finish("attention_backward", programs, attention.tiles.threads, tiling.min_blocks_per_sm)


def _first_that_fits(build: Callable[[Call, Gpu, Tiling], Kernel], call: Call, gpu: Gpu, *best: Tiling) -> Kernel:
    shapes = [shape for shape in ((4, 1, 32), (2, 1, 16), (1, 1, 16)) if shape < best[-1][:3]]
    smaller = [Tiling(*shape, stages=min(best[-1].stages, 2)) for shape in shapes]
    for tiling in (*best, *smaller):
        if (kernel := build(call, gpu, tiling)).shared_memory_bytes * max(
            tiling.min_blocks_per_sm, 1
        ) <= gpu.shared_bytes:
            return kernel
    return build(call, gpu, tiling._replace(stages_operands=False))


def fits_shared_memory(width: int, value_width: int, gpu: Gpu) -> bool:
    """Whether the smallest float32 tiling does: three tiles of each width, one of weights, and the statistics."""
    floats = sum(3 * ROWS * (round_up(extent, ROWS) + 4) for extent in (width, value_width)) + ROWS * (ROWS + 8)
    return 4 * floats <= gpu.shared_bytes


def _widest(call: Call) -> int:
    return max(int(operand.shape[3]) for operand in call.operands[:3])


def _suits_wgmma(call: Call, gpu: Gpu) -> bool:
    q, _, v = call.operands[:3]
    has_panels = _widest(call) > PANEL // 2
    return gpu.has_wgmma and uses_tensor_cores(gpu, q.dtype) and has_panels and minimum(q.shape[1], v.shape[1]) > PANEL


def attention_kernel(call: Call, gpu: Gpu) -> Kernel:
    if _suits_wgmma(call, gpu):
        return _first_that_fits(_forward, call, gpu, *_FORWARD_WITH_WGMMA[ceil_div(_widest(call), PANEL)])
    return _first_that_fits(_forward, call, gpu, Tiling(4, 1, 64 if _widest(call) <= 128 else 32))


def decoding_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Small blocks, of which many run at once: the work is reading the keys, not multiplying."""
    warps = next((count for count in (1, 2) if call.operands[0].shape[1] <= count * ROWS), 4)
    return _first_that_fits(_forward, call, gpu, Tiling(warps, 1, 32))


def attention_backward_kernel(call: Call, gpu: Gpu) -> Kernel:
    if _suits_wgmma(call, gpu):
        return _first_that_fits(_backward, call, gpu, *_BACKWARD_WITH_WGMMA[ceil_div(_widest(call), PANEL)])
    # Two strips use twice what is read from shared memory, but only small heads leave the registers for them.
    q = call.operands[0]
    strips = 2 if _widest(call) <= 64 and uses_tensor_cores(gpu, q.dtype) and q.shape[1] >= 512 else 1
    return _first_that_fits(_backward, call, gpu, Tiling(4, strips, 32))


def mask_backward_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Nothing is fetched ahead, since several blocks share a multiprocessor."""
    best = Tiling(4, 1, 64, stages=1, uses_wgmma=_suits_wgmma(call, gpu))
    return _first_that_fits(mask_gradient_kernel, call, gpu, best)


def _is_supported(node: Node, target: Target) -> bool:
    (q, _, v), gpu = node.inputs[:3], target.gpu
    if gpu is None or widened(q.dtype) is not float32:
        return False
    if target.kind == "cuda":  # Each such GPU has the shared memory for these heads.
        return max(q.shape[3], v.shape[3]) <= (WIDEST_HEAD if uses_tensor_cores(gpu, q.dtype) else WIDEST_HEAD // 2)
    if minimum(SHORT_KEYS - v.shape[1], math.prod(q.shape[:3]) * v.shape[1] - _MANY_SCORES) >= 0:
        return False
    tiles = ceil_div(maximum(q.shape[1] * (q.shape[2] // v.shape[2]), v.shape[1]), 16)
    if node.op is MASK_BACKWARD:
        tiles = math.prod((q.shape[0], q.shape[2])[axis] for axis in node.attrs.get("summed", ())) * 4
    trips = tiles * ((q.shape[3] + v.shape[3]) // 2 + 12)
    has_bindings = len(node.inputs) + max(len(node.results), 1) <= target.max_arguments
    has_trips = trips <= (target.max_loop_trips or trips)
    return has_bindings and has_trips and fits_shared_memory(q.shape[3], v.shape[3], gpu)


define_impl("attention", "gpu", attention_kernel, supports=_is_supported)
define_impl("attention_backward", "gpu", attention_backward_kernel, supports=_is_supported)
define_impl("attention_mask_backward", "gpu", mask_backward_kernel, supports=_is_supported)
define_impl("attention_decoding", "gpu", decoding_kernel)
