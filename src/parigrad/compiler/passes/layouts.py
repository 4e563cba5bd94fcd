"""Keeps a convolutional network's activations channels last, from its first convolution to its last.

A convolution gives its result as a transposed view of an array that is stored channels last. An op that reads such a
view is restated on the stored order, and gives a transposed view in turn. So transposes sink through the graph until
the next convolution cancels them, and shapes stay as they were recorded. No element's arithmetic changes.
"""

import math
from collections.abc import Sequence

from parigrad.core.dtypes import HALF_FLOATS
from parigrad.core.shapes import Shape
from parigrad.core.sizes import is_same
from parigrad.graph.op import Node
from parigrad.ir.layout import Layout
from parigrad.library.convolution.op import CONVOLUTION, TRANSPOSED_CONVOLUTION
from parigrad.library.lowered import as_view, permuted, reshaped, viewed
from parigrad.library.target import CUDNN, Target
from parigrad.ops.indexing import TAKE
from parigrad.ops.views import CONCAT

Order = tuple[int, ...]  # Axes, from the outermost in memory to the innermost.

_MIN_PRODUCTS = 1 << 28  # With fewer in every convolution, loading cuDNN costs more than it saves.


def prefers_channels_last(nodes: Sequence[Node], target: Target) -> bool:
    """Tensor cores take a convolution's operands along their channels, so cuDNN transposes any that lie otherwise."""
    return CUDNN in target.libraries and any(
        node.op in (CONVOLUTION, TRANSPOSED_CONVOLUTION)
        and node.inputs[0].dtype in HALF_FLOATS
        and not node.exact
        and _products(node) >= _MIN_PRODUCTS
        for node in nodes
    )


def _products(node: Node) -> int:
    x, weight = node.inputs
    return x.shape[0] * weight.size * math.prod(slide.windows for slide in node.attrs["slides"])


def _moving(layout: Layout) -> list[int]:
    return [axis for axis, stride in enumerate(layout.strides) if stride != 0 and layout.shape[axis] != 1]


def innermost(layout: Layout) -> int | None:
    """The axis that is innermost in memory, if the view transposes it."""
    moving = _moving(layout)
    axis = min(reversed(moving), key=lambda axis: abs(layout.strides[axis]), default=None)
    return None if axis is None or axis == moving[-1] else axis


def _order(operands: Sequence[Node]) -> Order | None:
    """That of the first transposed operand, among those that are broadcast along the fewest axes."""
    layouts = [as_view(x)[1] for x in operands]
    most = max(len(_moving(layout)) for layout in layouts)
    for layout in layouts:
        if len(moving := _moving(layout)) == most and (last := innermost(layout)) is not None:
            # An axis that does not move stays behind the one before it, with which a reshape may join it.
            outer = [axis for axis in moving if axis != last]
            ranks = {axis: rank for rank, axis in enumerate(sorted(outer, key=lambda x: -abs(layout.strides[x])))}
            others = [axis for axis in range(len(layout.shape)) if axis != last]
            return *sorted(others, key=lambda axis: ranks.get(max([-1, *(x for x in outer if x <= axis)]), -1)), last
    return None


def _restored(x: Node, order: Sequence[int]) -> Node:
    return permuted(x, tuple(map(order.index, range(len(order)))))


def _applied(node: Node, operands: Sequence[Node], shape: Shape, **attrs: int) -> Node:
    return Node(node.op, tuple(operands), node.attrs | attrs, shape, node.dtype, node.device)


def _before_broadcasts(node: Node, operands: Sequence[Node]) -> Node | None:
    """What is broadcast has no order, and can follow any. The gradient of a global pool is such an array."""
    views = [as_view(x) for x in operands]
    moving = {axis for _, layout in views for axis in _moving(layout)}
    shape = tuple(extent if axis in moving else 1 for axis, extent in enumerate(node.shape))
    if node.ndim < 3 or all(map(is_same, shape, node.shape)):
        return None
    operands = [viewed(base, layout._replace(shape=shape)) for base, layout in views]
    base, layout = as_view(_in_order(node, operands, shape) or _applied(node, operands, shape))
    return viewed(base, layout.broadcast(node.shape))


def _in_order(node: Node, operands: Sequence[Node], shape: Shape) -> Node | None:
    if (order := _order(operands)) is None:
        return None
    attrs = {"axis": order.index(node.attrs["axis"])} if node.op is CONCAT else {}
    made = _applied(node, [permuted(x, order) for x in operands], tuple(shape[axis] for axis in order), **attrs)
    return _restored(made, order)


def _taken(node: Node, table: Node, indices: Node) -> Node | None:
    if (order := _order([table])) is None:
        return None
    axis, added = node.attrs["axis"], indices.ndim - 1
    axes = [new for old in order for new in range(old + added * (old > axis), old + added * (old >= axis) + 1)]
    shape = tuple(node.shape[new] for new in axes)
    return _restored(_applied(node, [permuted(table, order), indices], shape, axis=order.index(axis)), axes)


def in_memory_order(node: Node, operands: Sequence[Node]) -> Node | None:
    """The node on its lowered operands, as a view of the same op on their stored order, if that is another."""
    if node.op is TAKE:
        return _taken(node, *operands)
    if node.op.kind == "elementwise":
        return _before_broadcasts(node, operands) or _in_order(node, operands, node.shape)
    return _in_order(node, operands, node.shape) if node.op is CONCAT else None


def reshaped_in_memory_order(x: Node, shape: Shape) -> Node:
    """Where strides cannot express a reshape, as after upsampling, the channels stay last all the same."""
    layout = as_view(x)[1]
    if (axis := innermost(layout)) is None or layout.reshaped(shape) is not None:
        return reshaped(x, shape)
    # The axes between two neighbouring cuts hold the same elements in both shapes.
    before = {math.prod(shape[:new]): new for new in range(len(shape) + 1)}
    cuts = [(old, before[count]) for old in range(x.ndim + 1) if (count := math.prod(x.shape[:old])) in before]
    first, last = max(cut for cut in cuts if cut[0] <= axis), min(cut for cut in cuts if cut[0] > axis)
    old, new = (
        (*range(start), *range(end, rank), *range(start, end))
        for start, end, rank in zip(first, last, (x.ndim, len(shape)), strict=True)
    )
    return _restored(reshaped(permuted(x, old), tuple(shape[axis] for axis in new)), new)
