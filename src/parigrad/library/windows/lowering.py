"""Windows become a strided view of the padded array. A processor pads and folds with kernels of its own."""

import math
from collections.abc import Iterable
from typing import Any

from parigrad.core.dtypes import DType
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op, define_variant
from parigrad.graph.schema import FLOAT, SHAPE, tuple_of
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, permuted, reshaped, viewed
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.windows.common import window_layout
from parigrad.library.windows.op import FOLD, WINDOWS, Slide, Slides, bordered, borders
from parigrad.ops.elementwise import COPY

_LARGEST_CPU_PLANE = 1 << 18


def _bordered_type(x: Node, widths: tuple[tuple[int, int], ...], fill: float) -> tuple[Shape, DType]:
    first = x.ndim - len(widths)
    if not 0 <= first < x.ndim or any(len(pair) != 2 for pair in widths):
        raise ShapeError(f"bordered: {widths} is not a pair of widths for each of the last axes of {x.shape}.")
    return x.shape[:first] + tuple(n + sum(pair) for n, pair in zip(x.shape[first:], widths, strict=True)), x.dtype


# These are for a processor, where fused kernels would read rows of odd lengths one element at a time.
BORDERED = define_lowered_op(
    "bordered", "opaque", _bordered_type, operands="x", attrs={"widths": tuple_of(SHAPE), "fill": FLOAT}
)
FOLD_PLANES = define_variant("fold_planes", FOLD)


def goes_by_planes(lowering: Lowering, node: Node, extents: Shape) -> bool:
    """Whether a processor may choose its own order of arithmetic, and a plane of these extents stays in its cache."""
    return lowering.target.gpu is None and not needs_order(node) and math.prod(extents) <= _LARGEST_CPU_PLANE


def as_planes(slides: Slides, *arrays: Node) -> tuple[Any, ...]:
    """The slides and the arrays, where windows along one axis become those of images with one row."""
    if len(slides) == 2:
        return slides, *arrays
    return (Slide(1, 1), *slides), *(reshaped(x, (*x.shape[:-1], 1, x.shape[-1])) for x in arrays)


def is_channels_last(x: Node) -> bool:
    """Whether in [batch, channels, ..., rows, columns] the channels lie closer together than the pixels."""
    shape, strides, _ = as_view(x)[1]
    steps = [abs(stride) for extent, stride in zip(shape[-2:], strides[-2:], strict=True) if extent > 1 and stride]
    return bool(steps) and shape[1] > 1 and 0 < strides[1] < steps[-1]


def in_order_of(x: Node, axes: Iterable[int]) -> Node:
    """The same array, stored with these axes from the outermost to the innermost."""
    base, layout = as_view(moved := permuted(x, order := tuple(axes)))
    return x if layout.is_whole(base.size) else permuted(COPY(moved), tuple(map(order.index, range(x.ndim))))


def _padded(lowering: Lowering, x: Node, slides: Slides, fill: float) -> Node:
    widths = borders(x.shape, slides)
    if not any(before for before, _ in widths) and not any(after for _, after in widths):
        return x
    if lowering.target.gpu is None and x.size:
        return lowering.call(BORDERED(x, widths=widths, fill=fill), [x])
    padded = lowering.inline([x], lambda x: bordered(x, widths, fill))
    assert isinstance(padded, Node)
    return padded


@lowering_rule(WINDOWS)
def _windows(lowering: Lowering, node: Node, x: Node) -> Mapped:
    slides = node.attrs["slides"]
    base, layout = as_view(_padded(lowering, x, slides, node.attrs.get("fill", 0)))
    return viewed(base, window_layout(layout, slides))


@lowering_rule(FOLD)
def _fold(lowering: Lowering, node: Node, x: Node) -> Node | None:
    if not goes_by_planes(lowering, node, node.attrs["extents"]):
        return None
    return lowering.call(FOLD_PLANES(x, **node.attrs), [x])
