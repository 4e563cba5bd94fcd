"""A processor pools a plane at a time, and a GPU's thread a tile. Elsewhere the decomposition becomes fused kernels."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.core.dtypes import HALF_FLOATS, DType, float32
from parigrad.core.shapes import Shape
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, Op, define_lowered_op, define_variant, results_of
from parigrad.graph.schema import BOOL, SHAPE
from parigrad.library.impl import needs_order
from parigrad.library.lowered import permuted, reshaped
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.max_pool.op import MAX_POOL, UNPOOL
from parigrad.library.windows.lowering import as_planes, goes_by_planes, in_order_of, is_channels_last
from parigrad.library.windows.op import SLIDES, taps_of

_MAX_POOLED_TAPS, _MAX_TILED_TAPS, _MAX_TILED_STRIDE = 64, 13 * 13, 4


def _stored_type(shape: Shape, dtype: DType, channels_last: bool) -> tuple[Shape, DType]:
    return (shape[0], *shape[2:], shape[1]) if channels_last else shape, dtype


def _pool_tiles_types(x: Node, channels_last: bool, **attrs: Any) -> list[tuple[Shape, DType]]:
    return [_stored_type(shape, dtype, channels_last) for shape, dtype in MAX_POOL.type_rule(x, **attrs)]


def _unpool_tiles_type(x: Node, winners: Node, channels_last: bool, **attrs: Any) -> tuple[Shape, DType]:
    shape, dtype = UNPOOL.type_rule(x, winners, **attrs)
    return _stored_type(shape, dtype, channels_last)


POOL_PLANES = define_variant("pool_planes", MAX_POOL)
UNPOOL_PLANES = define_variant("unpool_planes", UNPOOL)
# These take [batch, channels, rows, columns].
POOL_TILES = define_lowered_op(
    "pool_tiles", "opaque", _pool_tiles_types, operands="x", attrs={"slides": SLIDES, "channels_last": BOOL}
)
UNPOOL_TILES = define_lowered_op(
    "unpool_tiles",
    "opaque",
    _unpool_tiles_type,
    operands="x winners",
    attrs={"slides": SLIDES, "extents": SHAPE, "channels_last": BOOL},
)


def _goes_by_tiles(lowering: Lowering, node: Node, x: Node) -> bool:
    slides = node.attrs["slides"]
    if lowering.target.gpu is None or needs_order(node) or x.dtype not in (float32, *HALF_FLOATS) or not x.size:
        return False
    is_small = math.prod(taps_of(slides)) <= _MAX_TILED_TAPS and all(s.stride <= _MAX_TILED_STRIDE for s in slides)
    return is_small and len(slides) <= 2


def _by_tiles(lowering: Lowering, op: Op, node: Node, inputs: Sequence[Node]) -> list[Node]:
    """The results are stored in the order of the last operand, which in the derivative is that of the pooled array."""
    slides, *arrays = as_planes(node.attrs["slides"], *inputs)
    arrays = [reshaped(x, (math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])) for x in arrays]
    channels_last = is_channels_last(arrays[-1])
    order = (0, 2, 3, 1) if channels_last else range(4)
    arrays = [x if is_channels_last(x) == channels_last else in_order_of(x, order) for x in arrays]
    attrs = {"extents": (1, *node.attrs["extents"])[-2:]} if op is UNPOOL_TILES else {}
    made = results_of(lowering.call(op(*arrays, slides=slides, channels_last=channels_last, **attrs), arrays))
    shape = (node.results or [node.type])[0].shape
    return [reshaped(permuted(x, (0, 3, 1, 2)) if channels_last else x, shape) for x in made]


@lowering_rule(MAX_POOL)
def _max_pool(lowering: Lowering, node: Node, x: Node) -> Mapped | None:
    if _goes_by_tiles(lowering, node, x):
        return tuple(_by_tiles(lowering, POOL_TILES, node, [x]))
    slides = node.attrs["slides"]
    fits = x.size and math.prod(taps_of(slides)) <= _MAX_POOLED_TAPS
    if not (fits and goes_by_planes(lowering, node, x.shape[-len(slides) :])):
        return None
    return lowering.call(POOL_PLANES(x, slides=slides), [x])


@lowering_rule(UNPOOL)
def _unpool(lowering: Lowering, node: Node, *inputs: Node) -> Node | None:
    if _goes_by_tiles(lowering, node, inputs[0]):
        return _by_tiles(lowering, UNPOOL_TILES, node, inputs)[0]
    if not goes_by_planes(lowering, node, node.attrs["extents"]):
        return None
    return lowering.call(UNPOOL_PLANES(*inputs, **node.attrs), inputs)
