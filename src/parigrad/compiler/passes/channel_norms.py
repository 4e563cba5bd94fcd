"""Batch norm and group norm of activations that are stored channels last, in the fewest passes over them.

Each direction reads the activations once for two sums down their columns. It then reads them again for one
multiply-add, with coefficients that a small kernel has made for each channel.

For bfloat16 the mean goes into those coefficients. That cancels some of float32's digits, but fewer than bfloat16 has
lost to the same mean. Floats with more digits are centered first, which takes one more read going forward.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from parigrad.compiler.passes.layouts import innermost
from parigrad.core.dtypes import HALF_FLOATS, bfloat16, float32
from parigrad.graph.closed import Mapped, copy_node
from parigrad.graph.op import Node
from parigrad.ir.gpu.block_tiles import SIDE
from parigrad.ir.specs import Space
from parigrad.library.lowered import PARTIAL_COLUMN_SUM, REDUCE, VIEW, as_view, is_free
from parigrad.library.lowering import Lowering
from parigrad.ops.batch_norm import BATCH_NORM, BATCH_NORM_BACKWARD
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import COPY, SQRT
from parigrad.ops.group_norm import GROUP_NORM, GROUP_NORM_BACKWARD

_MAX_RECOMPUTED = 48  # Nodes, with views and casts.


class _Groups(NamedTuple):
    """The activations as [examples, pixels, channels]. To batch norm, the whole batch is one example."""

    examples: int
    pixels: int
    channels: int
    groups: int
    is_coarse: bool  # Whether their values are bfloat16, even if they have been widened.

    def pixels_of(self, x: Node) -> Node:
        return x.permute(0, *range(2, x.ndim), 1).reshape(self[:3]).wide()

    def like(self, values: Node, x: Node) -> Node:
        last = values.astype(x.dtype).reshape((x.shape[0], *x.shape[2:], self.channels))
        return last.permute(0, x.ndim - 1, *range(1, x.ndim - 1))

    def sums(self, values: Node) -> Node:
        """For each example and channel. Block tiles can share a kernel with what makes the values, and store those."""
        if self.examples == 1 or not self.pixels % SIDE:
            rows = Space(self.examples * self.pixels, self.channels, 1)
            tiles = PARTIAL_COLUMN_SUM(values, space=rows, row_tile=SIDE)
            values = tiles.reshape((self.examples, tiles.shape[0] // self.examples, self.channels))
        return values.sum(1, keepdims=True)

    def means(self, sums: Node) -> Node:
        """For each example and group."""
        size = self.channels // self.groups
        return sums.reshape((self.examples, self.groups, size)).sum(2, keepdims=True) / (self.pixels * size)

    def spread(self, statistic: Node) -> Node:
        """From each group to its channels."""
        shape = self.examples, self.groups, self.channels // self.groups
        return statistic.wide().reshape((*shape[:2], 1)).broadcast_to(shape).reshape((self.examples, 1, self.channels))


def _forward(groups: _Groups, x: Node, weight: Node, bias: Node, eps: float) -> tuple[Node, Node, Node, Node]:
    values = groups.pixels_of(x)
    mean = groups.means(groups.sums(values))
    if groups.is_coarse:
        variance = (groups.means(groups.sums(values * values)) - mean * mean).maximum(0)
    else:
        centered = values - groups.spread(mean)
        variance = groups.means(groups.sums(centered * centered))
    scale = 1 / SQRT(variance + eps)
    center, bias = groups.spread(mean), bias.astype(scale.dtype)
    slope = groups.spread(scale) * weight.astype(scale.dtype)
    out = values * slope + (bias - center * slope) if groups.is_coarse else (values - center) * slope + bias
    return groups.like(out, x), mean, variance, scale


def _backward(groups: _Groups, grads: Sequence[Node], x: Node, weight: Node, mean: Node, scale: Node) -> Mapped:
    """`grads` has the cotangent twice: for the sums, and for the second pass."""
    values, (first, second) = groups.pixels_of(x), map(groups.pixels_of, grads)
    mean, scale, weight = groups.spread(mean), groups.spread(scale), weight.astype(scale.dtype)
    for_bias, for_weight = groups.sums(first), groups.sums(first * (values - mean)) * scale
    shift, along = (groups.spread(groups.means(sums * weight)) * scale for sums in (for_bias, for_weight))
    slope = along * scale
    values, offset = (values, mean * slope - shift) if groups.is_coarse else (values - mean, -shift)
    for_x = second * (weight * scale) - values * slope + offset
    return groups.like(for_x, x), for_weight.sum((0, 1)), for_bias.sum((0, 1))


def _is_map(node: Node) -> bool:
    if node.op is VIEW:
        return bool(node.attrs["layout"].is_whole(node.inputs[0].size))
    return node.op.kind == "elementwise" and node.op is not COPY


def _rounds_a_total(node: Node) -> bool:
    """Then the kernel that makes the total had better store it rounded."""
    if node.op is not CAST or node.dtype.itemsize >= (x := node.inputs[0]).dtype.itemsize:
        return False
    return as_view(x)[0].op is REDUCE


def _recomputed(grad: Node, x: Node) -> Node:
    """A copy of the elementwise ops that make a cotangent, if they need only one large array beside `x`.

    So it is with an activation's derivative. Neither its mask or operand, nor the cotangent itself, is then stored.
    """
    source = as_view(x)[0]
    copies: set[Node] = set()
    loaded, pending = set(), [as_view(grad)[0]]
    while pending and len(copies) <= _MAX_RECOMPUTED:
        if (node := pending.pop()) is source or (node.op is VIEW and node.attrs["layout"].repeats):
            continue
        if _is_map(node) and not _rounds_a_total(node):
            pending += () if node in copies else node.inputs
            copies.add(node)
        else:
            loaded.add(node)
    if pending or len(loaded) > 1:
        return grad
    made: dict[Node, Node] = {}
    for node in sorted(copies | {grad} if grad.op is VIEW else copies, key=lambda node: node.serial):
        made[node] = copy_node(node, [made.get(operand, operand) for operand in node.inputs])
    return made.get(grad, grad)


def by_columns(lowering: Lowering, node: Node, inputs: Sequence[Node]) -> Mapped | None:
    """A norm or its derivative, on lowered inputs, if it is one that this form suits."""
    is_forward = node.op in (BATCH_NORM, GROUP_NORM)
    if not is_forward and node.op not in (BATCH_NORM_BACKWARD, GROUP_NORM_BACKWARD):
        return None
    x = inputs[0 if is_forward else 1]
    is_last = any(innermost(as_view(each)[1]) == 1 for each in (x, inputs[0]))
    if not is_last or not x.size or x.dtype not in (float32, *HALF_FLOATS):
        return None
    (batch, channels), area, eps = x.shape[:2], math.prod(x.shape[2:]), node.attrs.get("eps", 0)
    base = as_view(x)[0]
    is_coarse = (base.inputs[0] if base.op is CAST and is_free(base) else base).dtype is bfloat16
    if is_batch := node.op in (BATCH_NORM, BATCH_NORM_BACKWARD):
        groups = _Groups(1, batch * area, channels, channels, is_coarse)
    else:
        groups = _Groups(batch, area, channels, node.attrs["groups"] if is_forward else inputs[3].shape[1], is_coarse)

    def forward(x: Node, weight: Node, bias: Node) -> Mapped:
        out, mean, variance, scale = _forward(groups, x, weight, bias, eps)
        return (out, mean.reshape((channels,)), variance.reshape((channels,))) if is_batch else (out, mean, scale)

    def backward(first: Node, second: Node, x: Node, weight: Node, mean: Node, last: Node) -> Mapped:
        return _backward(groups, (first, second), x, weight, mean, 1 / SQRT(last.wide() + eps) if is_batch else last)

    if is_forward:
        return lowering.inline(inputs, forward)
    return lowering.inline([_recomputed(inputs[0], x), _recomputed(inputs[0], x), *inputs[1:]], backward)
