"""Small windows are pooled by tiles, or on a processor with channels first, by planes. Others are decomposed."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.core.dtypes import DType
from parigrad.core.shapes import Shape
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, Op, define_lowered_op, define_variant, results_of
from parigrad.graph.schema import BOOL, SHAPE
from parigrad.library.lowered import permuted, reshaped
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.max_pool.op import MAX_POOL, UNPOOL
from parigrad.library.windows.lowering import goes_by_planes
from parigrad.library.windows.op import SLIDES, taps_of, windows_of
from parigrad.library.windows.orders import as_batch, as_planes, has_templates, in_order_of, is_channels_last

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


def _goes_by_tiles(lowering: Lowering, node: Node, *inputs: Node) -> bool:
    slides, x = node.attrs["slides"], inputs[-1]
    if not has_templates(node, inputs[0]) or math.prod(windows_of(slides)) == 1:
        return False
    if lowering.target.gpu is None and not (
        is_channels_last(x := as_batch(as_planes(slides, x)[1])) and x.shape[1] % 4 == 0
    ):
        return False
    return math.prod(taps_of(slides)) <= _MAX_TILED_TAPS and all(s.stride <= _MAX_TILED_STRIDE for s in slides)


def _by_tiles(lowering: Lowering, op: Op, node: Node, inputs: Sequence[Node]) -> list[Node]:
    """The results are stored in the order of the last operand, which in the derivative is that of the pooled array."""
    slides, *arrays = as_planes(node.attrs["slides"], *inputs)
    arrays = [as_batch(x) for x in arrays]
    channels_last = is_channels_last(arrays[-1])
    order = (0, 2, 3, 1) if channels_last else range(4)
    arrays = [x if is_channels_last(x) == channels_last else in_order_of(lowering, x, order) for x in arrays]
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
    if _goes_by_tiles(lowering, node, *inputs):
        return _by_tiles(lowering, UNPOOL_TILES, node, inputs)[0]
    if not goes_by_planes(lowering, node, node.attrs["extents"]):
        return None
    return lowering.call(UNPOOL_PLANES(*inputs, **node.attrs), inputs)
