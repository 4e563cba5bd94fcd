"""Keeps a convolutional network's activations channels last, from its first convolution to its last.

A convolution gives its result as a transposed view of an array that is stored channels last. An op that reads such a
view is restated on the stored order, and gives a transposed view in turn. So transposes sink through the graph until
the next convolution cancels them, and shapes stay as they were recorded. Only sums change their order.
"""

import math
from collections.abc import Sequence

from parigrad.core.dtypes import HALF_FLOATS
from parigrad.core.shapes import Shape
from parigrad.core.sizes import is_same
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node
from parigrad.ir.arithmetic import has_kernel
from parigrad.ir.layout import Layout
from parigrad.library.convolution.common import ConvolutionWork, is_best_channels_last
from parigrad.library.convolution.op import CONVOLUTION, TRANSPOSED_CONVOLUTION
from parigrad.library.lowered import as_view, permuted, reshaped, viewed
from parigrad.library.lowering import Lowering
from parigrad.library.matmul.op import MATMUL
from parigrad.library.target import Target
from parigrad.library.windows.op import Slides, windows_of
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, COPY
from parigrad.ops.indexing import SCATTER_ADD, TAKE
from parigrad.ops.views import CONCAT

Order = tuple[int, ...]  # Axes, from the outermost in memory to the innermost.


def prefers_channels_last(nodes: Sequence[Node], target: Target) -> bool:
    """Never beside work in exact mode, whose kernels could not share the norms' sums down columns."""

    def work(x: Node, weight: Node, slides: Slides) -> ConvolutionWork:
        products = x.shape[0] * weight.size * math.prod(windows_of(slides))
        return ConvolutionWork(products, x.dtype in HALF_FLOATS, x.shape[1] > 1)

    convolutions = [node for node in nodes if node.op in (CONVOLUTION, TRANSPOSED_CONVOLUTION)]
    if not convolutions or any(node.exact for node in nodes):
        return False
    return is_best_channels_last(target, [work(x.inputs[0], x.inputs[1], x.attrs["slides"]) for x in convolutions])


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


def _with_indices(order: Order, axis: int, rank: int) -> Order:
    """The order of what is taken from a table in this order, by indices of this rank."""
    starts = [old + (rank - 1) * (old > axis) for old in order]
    return tuple(start + n for old, start in zip(order, starts, strict=True) for n in range(rank if old == axis else 1))


def _taken(node: Node, table: Node, indices: Node) -> Node | None:
    if (order := _order([table])) is None:
        return None
    axes = _with_indices(order, axis := node.attrs["axis"], indices.ndim)
    shape = tuple(node.shape[new] for new in axes)
    return _restored(_applied(node, [permuted(table, order), indices], shape, axis=order.index(axis)), axes)


def _scattered(lowering: Lowering, node: Node, table: Node, indices: Node, updates: Node) -> Mapped | None:
    """As in the gradient of a resize. The channels become the last axis, so that each index moves a whole row."""
    axis, channels = node.attrs["axis"], innermost(as_view(updates)[1])
    if channels is None or channels >= axis or _moving(as_view(table)[1]):
        return None
    order = (*range(channels), *range(channels + 1, node.ndim), channels)

    def define(table: Node, indices: Node, updates: Node) -> Node:
        updates = updates.permute(*_with_indices(order, axis, indices.ndim))
        made = SCATTER_ADD(table.permute(*order), indices, updates, **node.attrs | {"axis": axis - 1})
        return made.permute(*map(order.index, range(node.ndim)))

    return lowering.inline([table, indices, updates], define)


def _with_bias(lowering: Lowering, node: Node, total: Node) -> Node | None:
    """A 1 x 1 convolution leaves its product unrounded for a bias, which the matmul can add before it stores it."""
    total, layout = as_view(total)
    if total.op is not ADD:
        return None
    (product, whole), (bias, rows) = map(as_view, total.inputs)
    if product.op is not MATMUL or product.attrs != {"wide": True} or product.ndim != 2 or bias.op is not CAST:
        return None
    operands, (height, width) = [*product.inputs, *bias.inputs], product.shape
    fits = whole.is_whole(product.size) and bias.shape == (width,) and rows.runs() == [(height, 0), (width, 1)]
    if not fits or [x.dtype for x in operands] != [node.dtype] * 3:
        return None
    made = lowering.inline(operands, MATMUL)
    assert isinstance(made, Node)
    return viewed(made, layout)


def in_memory_order(lowering: Lowering, node: Node, operands: Sequence[Node]) -> Mapped | None:
    """The node on its lowered operands, as a view of the same op on their stored order, if that is another."""
    if node.op is TAKE:
        return _taken(node, *operands)
    if node.op is SCATTER_ADD:
        return _scattered(lowering, node, *operands)
    if node.op is CAST and (product := _with_bias(lowering, node, *operands)) is not None:
        return product
    if node.op.kind == "elementwise" and node.op is not COPY and has_kernel(node.op.name):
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
