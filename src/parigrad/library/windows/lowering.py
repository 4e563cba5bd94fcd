"""Windows become a strided view of the padded array. A processor pads and folds with kernels of its own."""

import math

from parigrad.core.dtypes import DType
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.core.sizes import is_same
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op, define_variant
from parigrad.graph.schema import FLOAT, SHAPE, tuple_of
from parigrad.ir.layout import Layout
from parigrad.library.depthwise.lowering import summed_by_depthwise_kernel
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, viewed
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.windows.common import window_layout
from parigrad.library.windows.op import FOLD, WINDOW_SUM, WINDOWS, Slides, bordered, borders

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


@lowering_rule(WINDOW_SUM)
def _window_sum(lowering: Lowering, node: Node, x: Node) -> Node | None:
    return summed_by_depthwise_kernel(lowering, node, x)


@lowering_rule(FOLD)
def _fold(lowering: Lowering, node: Node, x: Node) -> Node | None:
    base, (shape, strides, offset) = as_view(x)
    first, last = (x.ndim - count * len(node.attrs["slides"]) for count in (2, 1))
    if all(is_same(strides[axis], 0) or shape[axis] == 1 for axis in range(first, last)):  # As in a sum's derivative.
        each = viewed(base, Layout(shape[:first] + shape[last:], strides[:first] + strides[last:], offset))
        if (made := summed_by_depthwise_kernel(lowering, node, each)) is not None:
            return made
    if not goes_by_planes(lowering, node, node.attrs["extents"]):
        return None
    return lowering.call(FOLD_PLANES(x, **node.attrs), [x])
