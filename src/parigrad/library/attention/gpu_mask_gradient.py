"""The gradient of a float mask on a GPU. A block makes one tile of it, and sums over all that share the tile."""

import math
from functools import partial

from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import Gpu, barrier
from parigrad.ir.gpu.tiles import current, each
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Kernel, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.attention.gpu_streaming import FlashAttention, Tiling


def mask_gradient_kernel(call: Call, gpu: Gpu, tiling: Tiling) -> Kernel:
    attention = FlashAttention(call, gpu, tiling)
    builder, scores, tiles = attention.builder, attention.scores, attention.tiles
    (out,), grad = scores.results, scores.saved[0]
    grid = *out.shape[:2], ceil_div(scores.queries, attention.kept), ceil_div(scores.keys, attention.streamed)
    *place, query_block, key_block = coordinates(builder.program_id(), grid)
    query0, key0, stage = query_block * attention.kept, key_block * attention.streamed, builder.lift(0)
    kept = [tiles.shared(attention.kept, width) for width in (scores.width, scores.value_width)]
    totals = tiles.zeros(attention.streamed)

    def add(strip: int, column: int, total: Value, score: Value, pulled: Value) -> Value:
        logsumexp, delta, *row_max = (x[strip] for x in statistics)
        slope = scores.slope(attention.weight(score, logsumexp, *row_max), pulled.get(), delta, survival(strip, column))
        total.set(
            total.get() + scores.for_mask(slope, partial(entries, strip, column), *tile.places(key0, strip, column))
        )
        return total

    with scores.sharers_of_mask(*place) as (batch, head):
        tile = attention.operands.tile(batch, head, query0)
        for into, tensor in zip(kept, (scores.q, grad), strict=True):
            tiles.load(into, tensor, batch, query0, head)
        attention.key_loader(batch, head, tile)(key0, stage)
        statistics = attention.statistics_of_rows(batch, head, query0)
        tiles.await_copies()
        products, pulled = (
            tiles.product(tiles.left_of_tile(a), b) for a, b in zip(kept, attention.streams, strict=True)
        )
        tiles.await_products()
        entries, survival = tile.entries(key0, stage), tile.survival(key0, stage)
        each(add, totals, attention.masked(products, tile, key0, stage)[0], pulled)
        barrier(builder)  # The next turn fills the same tiles.
    by_query = Tensor(builder, out.layout.permuted((0, 2, 1, 3)), out.memory)
    tiles.store(current(totals), by_query, place[0], query0, place[1], key0)
    return builder.finish(call.op, math.prod(grid), tiles.threads)
