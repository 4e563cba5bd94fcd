"""How a block of an attention kernel streams tiles through shared memory, and scores them."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from parigrad.core.shapes import ceil_div
from parigrad.ir.elementary import exp_of_weight
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.gpu.pipeline import Pipeline
from parigrad.ir.gpu.tiles import (
    BY_ROW,
    Fragments,
    current,
    each,
    make_tiles,
    uses_tensor_cores,
)
from parigrad.ir.gpu.warpgroups import WgmmaTiles
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import IntLike, Value
from parigrad.ir.low_precision import read
from parigrad.ir.specs import Call
from parigrad.library.attention.common import Scores
from parigrad.library.attention.gpu_operands import ScoreOperands, ScoreTile

_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    warps: int
    strips: int
    streamed: int  # Rows in each tile of the streamed side.
    stages: int = 2  # Such tiles in shared memory.
    uses_wgmma: bool = False
    min_blocks_per_sm: int = 0  # As in `Kernel`.
    stages_operands: bool = True  # Whether masks and dropout's seeds pass through shared memory too.


class FlashAttention:
    def __init__(self, call: Call, gpu: Gpu, tiling: Tiling) -> None:
        self.builder = gpu.builder(call)
        self.scores = scores = Scores(self.builder, call)
        dtype = call.operands[0].dtype
        self.tiles = tiles = (
            WgmmaTiles(self.builder, gpu, dtype, tiling.warps)
            if tiling.uses_wgmma
            else make_tiles(self.builder, gpu, dtype, tiling.warps, tiling.strips)
        )
        self.kept, self.streamed, self.stages = tiles.rows, tiling.streamed, tiling.stages
        self.streams = [tiles.shared(self.streamed, width, self.stages) for width in (scores.width, scores.value_width)]
        self.operands = ScoreOperands(scores, tiles, self.streamed, self.stages, tiling.stages_operands)
        # Weights that are about to be rounded can come from the hardware's fast-math power of two, and scores are then
        # held in its units. Scaling a mask's most negative values would overflow, and a row maximum must keep its bits.
        self.is_fast = uses_tensor_cores(gpu, dtype)
        has_offsets = scores.bias is not None or (scores.keep is not None and scores.has_fill)
        self.in_twos = self.is_fast and not scores.keeps_row_max and not has_offsets
        self.unit = _LOG2_E if self.in_twos else 1.0
        # Backwards no maximum is sought, so products stay unscaled until the multiply-add that makes their exponent.
        is_linear = scores.softcap is None and not scores.has_fill
        self.scales_late = self.in_twos and bool(scores.saved) and is_linear and 1e-30 < scores.largest_scale < 1e30

    def exp(self, x: Value) -> Value:
        if not self.is_fast:
            return exp_of_weight(x)
        return self.builder.apply("fast_math_exp2", x if self.in_twos else x * _LOG2_E)

    def weight(self, score: Value, logsumexp: Value, row_max: Value | None = None) -> Value:
        if row_max is not None and self.is_fast:
            exponent = self.builder.fma(self.scores.below_row_max(score, row_max), _LOG2_E, logsumexp * -_LOG2_E)
            return self.builder.apply("fast_math_exp2", exponent)
        if row_max is not None:
            return self.exp(self.scores.below_row_max(score, row_max) - logsumexp)
        if self.scales_late:
            return self.exp(self.builder.fma(score, self.scores.scale_in(self.unit), logsumexp * -self.unit))
        return self.exp(self.builder.fma(logsumexp, -self.unit, score))

    def statistics_of_rows(self, batch: Value, head: Value, query0: Value) -> list[list[Value]]:
        """Each saved statistic of the queries, for each strip."""
        scores, tiles = self.scores, self.tiles
        rows = [(tiles.rows_of(n).shuffle([0, 2]) + query0).minimum(scores.queries - 1) for n in range(tiles.strips)]
        return [[read(x.memory, x.place(batch, head, row)).shuffle(BY_ROW) for row in rows] for x in scores.saved[1:]]

    def stream(self, start: IntLike, end: IntLike, load: Callable[[IntLike, IntLike], None]) -> Pipeline:
        (pipeline := Pipeline(self.tiles, self.stages, start, end, self.streamed, load)).begin()
        return pipeline

    def key_loader(self, batch: Value, head: Value, tile_of_scores: ScoreTile) -> Callable[[IntLike, IntLike], None]:
        scores = self.scores
        length = scores.length if scores.kv_splits == 1 else self.builder.lift(scores.length)  # A split may be empty.

        def load(first: IntLike, stage: IntLike) -> None:
            for tile, tensor in zip(self.streams, (scores.k, scores.v), strict=True):
                self.tiles.load(tile.stage(stage), tensor, batch, first, head // scores.sharing, length)
            tile_of_scores.load(first, stage)

        return load

    def masked(
        self, products: Fragments, tile: ScoreTile, first: Value, stage: Value
    ) -> tuple[Fragments, Callable[[int, int, Value], Value]]:
        """The scores of a tile, as `exp` or `weight` takes them, and the map of their gradients through the soft cap.

        Its columns start at `first`.
        """
        bends: dict[tuple[int, int], Value | None] = {}
        scores, places, entries = self.scores, partial(tile.places, first), tile.entries(first, stage)
        (query0, key0), (queries, keys) = tile.by_axis(tile.first_row, first), tile.by_axis(self.kept, self.streamed)

        def scaled(strip: int, column: int, product: Value) -> Value:
            score, scale = product.get(), None
            if scores.softcap is not None or scores.mask is None:
                score, bends[strip, column] = scores.scaled(score, self.unit)
            elif not self.scales_late:
                scale = scores.scale_in(self.unit)
            if scores.mask is not None:
                score = scores.with_mask(score, partial(entries, strip, column), *places(strip, column), scale)
            product.set(score)
            return product

        def bounded(strip: int, column: int, score: Value) -> Value:
            score.set(scores.within_bounds(score.get(), *places(strip, column), self.unit))
            return score

        def uncapped(strip: int, column: int, slope: Value) -> Value:
            if scores.has_fill:
                slope = scores.unless_filled(slope, partial(entries, strip, column), *places(strip, column))
            return slope if (bend := bends.get((strip, column))) is None else slope * bend

        if not self.scales_late or scores.mask is not None:
            each(scaled, products)
        with self.builder.when(scores.is_on_edge(query0, queries, key0, keys)):
            each(bounded, products)
        return current(products), uncapped

    def query_block(self, program: Value) -> tuple[Value, Value, Value, Value]:
        """The batch, split, head and first query. Late queries come first, since under `causal` they take longest."""
        batch, split, head, block = coordinates(program, self.query_grid)
        self.scores.read_example(batch)
        return batch, split, head, (self.query_grid[-1] - 1 - block) * self.kept

    def keys_seen(self, query0: Value, split: Value) -> tuple[IntLike, Value]:
        return self.scores.share(self.scores.keys_seen(query0, self.kept, self.streamed), split, self.streamed)

    @property
    def query_grid(self) -> tuple[int, ...]:
        return self.scores.batch, self.scores.kv_splits, self.scores.heads, ceil_div(self.scores.queries, self.kept)

    @property
    def query_programs(self) -> int:
        return math.prod(self.query_grid)
