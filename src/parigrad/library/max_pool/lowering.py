"""A processor pools a plane at a time. Elsewhere the decomposition becomes one fused kernel."""

import math

from parigrad.graph.op import Node, define_variant
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.max_pool.op import MAX_POOL, UNPOOL
from parigrad.library.windows.lowering import goes_by_planes
from parigrad.library.windows.op import taps_of

POOL_PLANES = define_variant("pool_planes", MAX_POOL)
UNPOOL_PLANES = define_variant("unpool_planes", UNPOOL)

_MAX_POOLED_TAPS = 64


@lowering_rule(MAX_POOL)
def _max_pool(lowering: Lowering, node: Node, x: Node) -> Node | None:
    slides = node.attrs["slides"]
    fits = x.size and math.prod(taps_of(slides)) <= _MAX_POOLED_TAPS
    if not (fits and goes_by_planes(lowering, node, x.shape[-len(slides) :])):
        return None
    return lowering.call(POOL_PLANES(x, slides=slides), [x])


@lowering_rule(UNPOOL)
def _unpool(lowering: Lowering, node: Node, *inputs: Node) -> Node | None:
    if not goes_by_planes(lowering, node, node.attrs["extents"]):
        return None
    return lowering.call(UNPOOL_PLANES(*inputs, **node.attrs), inputs)
