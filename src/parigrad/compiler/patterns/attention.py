"""Attention: a softmax between two matrix products, with any views, scales, soft cap, masks and dropout on the way.

The scores are followed as a strided layout of the first product's result. That shows which of their axes are the
batch, the queries and the keys, however they were reshaped and permuted.
"""

import functools
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parigrad.compiler.patterns.extents import are_equal
from parigrad.compiler.patterns.masks import as_triangle
from parigrad.compiler.patterns.matcher import (
    Match,
    Matcher,
    Scaling,
    factor_of,
    is_free_cast,
    operands,
    unbroadcast,
    unwidened,
)
from parigrad.compiler.patterns.scalars import KnownScalar
from parigrad.core.dtypes import bfloat16, bool_, float32
from parigrad.core.shapes import Shape, replaced
from parigrad.graph.op import Node, Op
from parigrad.ir.layout import Layout
from parigrad.library.attention.decomposition import SWAP_LENGTH_AND_HEADS
from parigrad.library.attention.op import WIDEST_SCALE, as_numbers, attend, is_moderate
from parigrad.library.attention.skipping import fill_bound, may_skip_later_keys, scale_bound
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import ADD, DIVIDE, MULTIPLY, NEGATIVE, SUBTRACT, TANH, WHERE
from parigrad.ops.random import RANDOM_WORDS
from parigrad.ops.views import BROADCAST, PERMUTE, RESHAPE

# For each op that scores may pass through, the operands that they may be.
_SCORE_OPERANDS = {
    RESHAPE: (0,), PERMUTE: (0,), CAST: (0,), TANH: (0,), DIVIDE: (0,), SUBTRACT: (0,), MULTIPLY: (0, 1), ADD: (0, 1),
    WHERE: (1, 2),
}  # fmt: skip
_LONGEST_PATH = 32
_LONGEST_DRAW = 16  # Ops from random words to a mask.

Path = list[tuple[Node, int]]  # Nodes in order, each with the number of its operand that holds the scores.


def _is_product(node: Node) -> bool:
    """One that was allowed TensorFloat-32 would only become slower."""
    is_plain = node.op is MATMUL and len(operands(node, MATMUL)) == 2 and not node.attrs
    return is_plain and node.dtype in (float32, bfloat16) and all(x.size for x in node.inputs)


def _path_to(matcher: Matcher, node: Node, depth: int = _LONGEST_PATH) -> Path | None:
    """From a product to this node, if nothing else reads the scores on the way."""
    if not depth or not matcher.has_one_use(node):
        return None
    if _is_product(node):
        return [(node, 0)]
    if is_free_cast(node) if node.op is CAST else operands(node, node.op):
        for place in _SCORE_OPERANDS.get(node.op, ()):
            if path := _path_to(matcher, node.inputs[place], depth - 1):
                return [*path, (node, place)]
    return None


def _viewed(layout: Layout, node: Node) -> Layout | None:
    if node.op is PERMUTE:
        return layout.permuted(node.attrs["axes"])
    return layout.reshaped(node.shape) if node.op is RESHAPE else layout


class _Mask(NamedTuple):
    values: Node
    layout: Layout  # Of the scores that it meets.
    fill: KnownScalar | None = None  # What a boolean mask selects. Any other mask is added.
    is_inverted: bool = False  # Whether it hides where it is true, or is subtracted.
    factor: KnownScalar | None = None  # By which it is scaled after it is added.


def _one(like: Node) -> KnownScalar:
    return KnownScalar.of_constant(1, float32, like)


def _scaled(value: KnownScalar | None, op: Op, by: KnownScalar) -> KnownScalar:
    """In float32. `None` stands for 1."""
    by = by.astype(float32)
    return by if value is None and op is MULTIPLY else (value or _one(by.node)).apply(op, by)


@dataclass
class _WrittenScores:
    """All that happens between the first product and the softmax."""

    layout: Layout
    scale: KnownScalar | None = None
    softcap: KnownScalar | None = None
    masks: list[_Mask] = field(default_factory=list)
    factors: list[tuple[Node, Node, Layout]] = field(default_factory=list)  # Unknown scales, after their ops.

    def follow(self, matcher: Matcher, node: Node, place: int) -> bool:
        """Whether attention can take this step too."""
        op, is_plain = node.op, not self.masks and self.softcap is None
        if op.kind == "view":
            self.layout = (layout := _viewed(self.layout, node)) or self.layout
            return layout is not None
        if op is CAST:
            return node.dtype is float32 or self._round_masks()
        if op is TANH:
            self.softcap = _one(node)
            return is_plain
        if op is WHERE:
            if (fill := matcher.scalar(node.inputs[3 - place])) is None:
                return False
            self.masks.append(_Mask(node.inputs[0], self.layout, fill.astype(float32), place == 2))
            return fill.number() < 0
        other = node.inputs[1 - place]
        if op is ADD or op is SUBTRACT:
            self.masks.append(_Mask(other, self.layout, is_inverted=op is SUBTRACT))
            return True
        if (scalar := matcher.real(other)) is None:
            self.factors.append((node, other, self.layout))
            return is_plain
        self.scale = _scaled(self.scale, op, scalar)
        self.softcap = self.softcap and _scaled(self.softcap, op, scalar)
        self.masks = [
            x._replace(fill=_scaled(x.fill, op, scalar)) if x.fill else x._replace(factor=_scaled(x.factor, op, scalar))
            for x in self.masks
        ]
        return is_moderate(scalar.number())

    def _round_masks(self) -> bool:
        """The most negative float32 is minus infinity in bfloat16, so a mask that may hold it is left as written."""
        self.masks = [x._replace(fill=x.fill and x.fill.astype(bfloat16).astype(float32)) for x in self.masks]
        return all(x.fill is not None or unwidened(unbroadcast(x.values)[0]).dtype is bfloat16 for x in self.masks)


def _is_drawn(mask: Node) -> bool:
    """Any other mask may be there to clear the NaN of a query that sees no key, which the fused op would keep."""
    nodes = {mask}
    for _ in range(_LONGEST_DRAW):
        nodes = {x for node in nodes if node.op.kind in ("elementwise", "view") for x in node.inputs}
        if any(x.op is RANDOM_WORDS for x in nodes):
            return True
    return False


@dataclass
class _WrittenDropout:
    """All that happens between the softmax and the second product, apart from views."""

    scale: KnownScalar | None = None
    mask: _Mask | None = None  # True where it keeps a weight, unless it is inverted.

    def follow(self, matcher: Matcher, node: Node, weights: Node, layout: Layout | None) -> bool:
        """Whether attention can take this step too."""
        op, inputs, is_first = node.op, operands(node, node.op), self.mask is None
        if op not in (WHERE, MULTIPLY, DIVIDE) or not inputs or layout is None:
            return False
        place = inputs.index(weights)
        if op is WHERE:
            self.mask = _Mask(inputs[0], layout, is_inverted=place == 2)
            return is_first and _is_drawn(inputs[0]) and matcher.number(inputs[3 - place]) == 0
        if (scalar := matcher.real(other := inputs[1 - place])) is not None:
            self.scale = _scaled(self.scale, op, scalar)
            return (op is MULTIPLY or place == 0) and is_moderate(scalar.number())
        flags = unbroadcast(other)[0]
        if op is DIVIDE or flags.op is not CAST or not flags.inputs or flags.inputs[0].dtype is not bool_:
            return False
        self.mask = _Mask(flags.inputs[0].broadcast_to(other.shape), layout)
        return is_first


def _is_move(node: Node) -> bool:
    return node.op is PERMUTE or node.op is RESHAPE or is_free_cast(node)


def _written_dropout(matcher: Matcher, softmax: Node, steps: list[Node], layout: Layout) -> _WrittenDropout | None:
    """`None` if the steps do anything else, or scale the weights without dropping any."""
    dropout = _WrittenDropout()
    seen: Layout | None = layout
    for weights, node in itertools.pairwise([softmax, *steps]):
        if _is_move(node):
            seen = seen and _viewed(seen, node)
        elif not dropout.follow(matcher, node, weights, seen):
            return None
    if dropout.scale is not None and (dropout.mask is None or not is_moderate(dropout.scale.number())):
        return None
    return dropout


class _Axes:
    """The first product's result, cut into the fewest axes of which every given layout's axes are runs."""

    def __init__(self, shape: Shape, layouts: list[Layout]) -> None:
        spans = [pair for x in (Layout.contiguous(shape), *layouts) for pair in zip(x.shape, x.strides, strict=True)]
        cuts = sorted({1} | {cut for n, stride in spans if n > 1 for cut in (stride, n * stride)}, reverse=True)
        self.are_nested = all(outer % inner == 0 for outer, inner in itertools.pairwise(cuts))
        self.extents, self._strides = [outer // inner for outer, inner in itertools.pairwise(cuts)], cuts[1:]
        self.keys = self.within(shape[-1], 1)
        self.rows = self.within(shape[-2], shape[-1])
        self.batch = list(range(len(self.extents) - len(self.keys) - len(self.rows)))
        # Further rows are query heads that share a key head.
        self.queries = [max(self.rows[::-1], key=self.extents.__getitem__)] if self.rows else []
        self.sharing = [axis for axis in self.rows if axis not in self.queries]

    def within(self, extent: int, stride: int) -> list[int]:
        return [axis for axis, own in enumerate(self._strides) if stride <= own < stride * extent]

    def runs(self, layout: Layout) -> list[list[int]]:
        return [self.within(*pair) for pair in zip(layout.shape, layout.strides, strict=True)]

    def shape(self, axes: list[int]) -> Shape:
        return tuple(self.extents[axis] for axis in axes)

    def gathered(self, x: Node, order: list[int], groups: list[list[int]], *rest: int) -> Node:
        """From `x` with these axes in `order` and then `rest`, to one with an axis for each group."""
        wanted = [order.index(axis) for group in groups for axis in group]
        shape = (*(math.prod(self.shape(group)) for group in groups), *rest)
        if wanted != sorted(wanted):
            x = _reshaped(x, (*self.shape(order), *rest)).permute(*wanted, *range(len(order), len(order) + len(rest)))
        return _reshaped(x, shape)

    def compact(self, node: Node, layout: Layout, groups: list[list[int]]) -> Node:
        """What meets scores of this layout, with an axis for each group, of extent 1 where it does not vary."""
        base, shape = unbroadcast(node)
        order = [axis for run, extent in zip(self.runs(layout), shape, strict=True) if extent > 1 for axis in run]
        varying = [group if set(group) & set(order) else [] for group in groups]
        added = [axis for group in varying for axis in group if axis not in order]
        x = unwidened(base)
        if added:
            x = x.reshape(self.shape(order)).broadcast_to(self.shape(added + order))
        return self.gathered(x, added + order, varying)


def _reshaped(x: Node, shape: Shape) -> Node:
    while x.shape != shape and x.op is RESHAPE and x.inputs:
        x = x.inputs[0]
    return x.reshape(shape)


def _unscaled(matcher: Matcher, x: Node, product: Node) -> tuple[Scaling, Node]:
    """Takes a scale off the queries or the keys, through any views and casts."""
    if not (x.inputs and matcher.only_feeds(x, product)):
        return [], x
    if _is_move(x):
        scaling, inner = _unscaled(matcher, x.inputs[0], product)
        if not scaling:
            return [], x
        return scaling, unwidened(inner).astype(x.dtype) if x.op is CAST else x.op(inner, **x.attrs)
    scaling, inner = matcher.scaled(x, keeps_mean=True)
    return (scaling, inner.astype(x.dtype)) if 1 / WIDEST_SCALE < factor_of(scaling) < 1 else ([], x)


def _unrepeated(x: Node, axis: int) -> Node:
    """`x` with one of each run of elements along the axis that a broadcast made equal."""
    if not x.inputs or x.shape[axis] == 1:
        return x
    inner = x.inputs[0]
    if x.op is BROADCAST and unbroadcast(x)[1][axis] == 1:
        return unbroadcast(x)[0].broadcast_to(replaced(x.shape, axis, 1))
    if x.op is PERMUTE or x.op is CAST:
        fewer = _unrepeated(inner, x.attrs["axes"][axis] if x.op is PERMUTE else axis)
        return x if fewer is inner else x.op(fewer, **x.attrs)
    if x.op is RESHAPE:
        after = math.prod(x.shape[axis + 1 :])
        for own in range(inner.ndim):
            if inner.shape[own] > 1 and are_equal([math.prod(inner.shape[own + 1 :])], [after]):
                count = inner.size // (fewer := _unrepeated(inner, own)).size
                if count > 1 and x.shape[axis] % count == 0:
                    return _reshaped(fewer, replaced(x.shape, axis, x.shape[axis] // count))
    return x


def _causal_fill(matcher: Matcher, mask: _Mask, axes: _Axes) -> KnownScalar | None:
    """What the mask selects or adds after the diagonal, if it provably does nothing else."""
    runs, lead = axes.runs(mask.layout), math.prod(axes.shape(axes.keys)) - math.prod(axes.shape(axes.queries))
    if not axes.queries or axes.queries not in runs or axes.keys not in runs:
        return None
    triangle = as_triangle(matcher, mask.values, runs.index(axes.queries), runs.index(axes.keys))
    if triangle is None or not triangle.has_offset(lead) or lead < 0:
        return None
    seen, hidden = triangle.values
    if mask.fill is not None:
        return mask.fill if (seen.number(), hidden.number()) == (not mask.is_inverted, mask.is_inverted) else None
    fill = _scaled(mask.factor, MULTIPLY, hidden.apply(NEGATIVE) if mask.is_inverted else hidden)
    return fill if seen.number() == 0 and fill.number() < 0 else None


def _masking(
    matcher: Matcher, masks: list[_Mask], axes: _Axes, groups: list[list[int]]
) -> tuple[Node | None, Node | None, dict[str, Any]] | None:
    """The op's `mask`, `keep` and attributes. It adds masks either before or after all that select, by one fill."""
    steps = [is_added for is_added, _ in itertools.groupby(mask.fill is None for mask in masks)]
    fills = [mask.fill for mask in masks if mask.fill is not None]
    if len(steps) > 2 or any(fill.number() != fills[0].number() for fill in fills[1:]):
        return None
    attrs: dict[str, Any] = {"causal": False, "fill": fills[0] if fills else None}
    selected, added = [], []
    for mask in masks:
        may_be_causal = not attrs["causal"] and (mask.fill is not None or not fills)
        if may_be_causal and (fill := _causal_fill(matcher, mask, axes)) is not None:
            attrs = {"causal": True, "fill": fill, "adds_fill": mask.fill is None}
            continue
        values = axes.compact(mask.values, mask.layout, groups)
        if mask.fill is not None:
            selected.append(~values if mask.is_inverted else values)
        else:
            values = values if mask.factor is None else values.wide() * mask.factor.as_node()
            added.append(-values if mask.is_inverted else values)
    if steps == [False, True]:
        attrs["adds_mask_last"] = True
    keep = functools.reduce(operator.and_, selected) if selected else None
    if not added:
        return keep, None, attrs
    return functools.reduce(operator.add, map(Node.wide, added)) if len(added) > 1 else added[0], keep, attrs


def _fused(matcher: Matcher, path: Path, softmax: Node, after: list[Node], is_swapped: bool) -> Node | None:
    """With `is_swapped`, the first product is of the keys by the queries."""
    first, (*moves, second) = path[0][0], after
    flip = (*range(first.ndim - 2), first.ndim - 1, first.ndim - 2) if is_swapped else tuple(range(first.ndim))
    shape = tuple(first.shape[axis] for axis in flip)
    scores = _WrittenScores(Layout.contiguous(shape).permuted(flip))
    if not all(scores.follow(matcher, node, place) for node, place in path[1:]):
        return None
    if shape[-1] == 1 or (scores.layout.shape[-1], scores.layout.strides[-1]) != (shape[-1], 1):
        return None
    if (dropout := _written_dropout(matcher, softmax, moves, scores.layout)) is None:
        return None
    views, weights = [node for node in moves if node.op.kind == "view"], scores.layout
    is_right = second.inputs[1] is (moves[-1] if moves else softmax)  # Whether the weights are the right operand.
    while views and views[-1].op is RESHAPE and not is_right:  # It may merge axes that strides cannot.
        views.pop()
    for node in views:
        if (weights := _viewed(weights, node)) is None:  # type: ignore[assignment]
            return None
    if is_right:
        weights = weights.permuted((*range(second.ndim - 2), second.ndim - 1, second.ndim - 2))
    met = [mask.layout for mask in (*scores.masks, dropout.mask) if mask] + [layout for _, _, layout in scores.factors]
    axes = _Axes(shape, [scores.layout, weights, *met])
    order, count = [axis for run in axes.runs(weights) for axis in run], len(axes.batch)
    v = second.inputs[0].transposed() if is_right else second.inputs[1]
    is_by_rows = order[-1:] == axes.keys and sorted(order[:count]) == axes.batch
    if not (axes.are_nested and is_by_rows):
        return None
    if not are_equal((v.shape[-2], math.prod(v.shape[:-2])), (shape[-1], math.prod(shape[:-2]))):
        return None

    (q_scaling, q), (k_scaling, k) = (_unscaled(matcher, x, first) for x in first.inputs)
    q, k = (k.transposed(), q) if is_swapped else (q, k.transposed())
    is_one_example = count == 1 and softmax.ndim > 3 and softmax.shape[0] == 1
    batch, heads = ([], axes.batch) if is_one_example else (axes.batch[:1], axes.batch[1:])
    groups = [batch, heads + axes.sharing, axes.queries]
    q = axes.gathered(q, axes.batch + axes.rows, groups, q.shape[-1])
    k = axes.gathered(k, axes.batch, [batch, heads], *k.shape[-2:])
    v = axes.gathered(v, order[:count], [batch, heads], *v.shape[-2:])
    fewer = [_unrepeated(x, 1) for x in (k, v)]
    if are_equal(*(x.shape[1:2] for x in fewer)):
        k, v = fewer
    for node, factor, layout in scores.factors:
        if (factor := axes.compact(factor, layout, [*groups, axes.keys])).shape[3] > 1:
            return None
        q = node.op(q.wide(), factor.wide()).astype(q.dtype)
    if (masking := _masking(matcher, scores.masks, axes, [*groups, axes.keys])) is None:
        return None
    mask, keep, attrs = masking
    scale, softcap, fill = scores.scale, scores.softcap, attrs["fill"]
    for op, scalar in q_scaling + k_scaling:
        scale = _scaled(scale, op, scalar)
    scale, fill = scale or _one(first), fill if fill and fill.number() > -math.inf else None
    if not all(is_moderate(x.number()) for x in (scale, softcap) if x) or (fill and fill.number() > -1 / WIDEST_SCALE):
        return None
    may_stay_visible = fill is not None or (mask is not None and mask.dtype is not bool_)  # Beside low scores.
    attrs["scale"] = scale_bound(scale.number()) if may_stay_visible else WIDEST_SCALE
    attrs |= {"softcap": softcap and 1.0, "as_written": True}
    attrs["fill"] = fill and fill_bound(fill.number())
    scalars = [x.as_node() for x in (scale, softcap, fill) if x]

    q, k, v = ((x if first.dtype is second.dtype else x.wide()).permute(*SWAP_LENGTH_AND_HEADS) for x in (q, k, v))
    may_skip = may_skip_later_keys(q, k, v, mask, keep, fill and scalars[-1], **attrs)
    of_scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    if dropout.mask is not None:
        flags = axes.compact(dropout.mask.values, dropout.mask.layout, [*groups, axes.keys])
        flags = ~flags if dropout.mask.is_inverted else flags
        attrs |= {"dropout_mask": flags.broadcast_to(of_scores), "dropout_scale": 1.0}
        scalars.append((dropout.scale or _one(first)).as_node())
    numbers = as_numbers(scalars, q.shape[0])
    mask, keep = (x and x.broadcast_to(of_scores) for x in (mask, keep))
    out = attend(q, k, v, mask, may_skip=may_skip, keep=keep, numbers=numbers, **attrs).astype(second.dtype)
    made = [axis for group in groups for axis in group]
    out = axes.gathered(out.permute(*SWAP_LENGTH_AND_HEADS), made, [[axis] for axis in order[:-1]], v.shape[3])
    return _reshaped(out, second.transposed().shape).transposed() if is_right else out.reshape(second.shape)


def match_attention(matcher: Matcher, softmax: Node) -> Match | None:
    after = matcher.sole_users(softmax)
    if not after or not _is_product(after[-1]) or softmax.dtype not in (float32, bfloat16):
        return None
    if not all(_is_move(x) or x.op in (WHERE, MULTIPLY, DIVIDE) for x in after[:-1]):
        return None
    if (path := _path_to(matcher, softmax.inputs[0])) is None:
        return None
    for is_swapped in (False, True):
        if (out := _fused(matcher, path, softmax, after, is_swapped)) is not None:
            return Match(after[-1], out)
    return None
