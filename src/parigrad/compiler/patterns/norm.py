"""Layer norm and RMS norm: `(x - mean) / sqrt(variance + eps) * weight + bias`, grouped in any way."""

import math
from typing import NamedTuple

from parigrad.compiler.patterns.matcher import (
    Match,
    Matcher,
    Rows,
    either_order,
    factor_of,
    holds,
    is_close,
    operands,
    unshaped,
    unwidened,
)
from parigrad.compiler.patterns.ratios import times_size
from parigrad.compiler.patterns.scalars import KnownScalar
from parigrad.core.dtypes import widened
from parigrad.graph.op import Node
from parigrad.ops.elementwise import ADD, DIVIDE, EQUAL, MAXIMUM, MULTIPLY, POWER, SQRT, SUBTRACT, WHERE
from parigrad.ops.norm import NORM
from parigrad.ops.reductions import SUM

_MAX_FACTORS = 3  # The input, the inverse deviation and the weight.


class _Variance(NamedTuple):
    x: Node
    rows: Rows
    center: bool
    total: Node  # The sum of squares.
    squares_mean: bool = False  # Whether it is written as mean(x * x) - mean(x) ** 2.


def _mean(matcher: Matcher, node: Node | None) -> tuple[Node, Rows] | None:
    """The sum of which the node is the mean, and its rows."""
    if node is None:
        return None
    scaling, total = matcher.scaled(node, unshaped)
    if not operands(total := unshaped(total), SUM):
        return None
    rows = Rows(total.inputs[0].shape, total.attrs["axes"])
    if not rows.can_be_fused or (0 in rows.axes and len(rows.shape) > 1):  # Along the batch, it is a batch norm.
        return None
    matcher.conditions.append(lambda: is_close(times_size(factor_of(scaling), rows.length), 1, total.dtype))
    return total, rows


def _is_mean_of(matcher: Matcher, node: Node | None, x: Node, rows: Rows) -> bool:
    mean = _mean(matcher, node)
    return mean is not None and mean[1] == rows and holds(mean[0].inputs[0], x)


def _squared(matcher: Matcher, node: Node) -> Node | None:
    if (pair := operands(node, MULTIPLY)) and holds(pair[0], unwidened(pair[1])):
        return unwidened(pair[0])
    return unwidened(pair[0]) if (pair := operands(node, POWER)) and matcher.number(pair[1]) == 2 else None


def _centered(matcher: Matcher, node: Node, rows: Rows) -> Node | None:
    """The `x` of `x - mean(x)`."""
    if not (pair := operands(node, SUBTRACT)):
        return None
    x = unwidened(pair[0])
    return x if _is_mean_of(matcher, rows.statistic(pair[1]), x, rows) else None


def _mean_square(matcher: Matcher, node: Node) -> _Variance | None:
    if (mean := _mean(matcher, node)) is None or (x := _squared(matcher, mean[0].inputs[0])) is None:
        return None
    return _Variance(x, mean[1], False, mean[0])


def _variance(matcher: Matcher, node: Node) -> _Variance | None:
    if (found := _mean_square(matcher, node)) is not None:
        x = _centered(matcher, found.x, found.rows)
        return found if x is None else found._replace(x=x, center=True)
    for clamped, least in either_order(unshaped(node), MAXIMUM):
        if matcher.number(least) != 0:
            continue
        if (found := _variance(matcher, clamped)) is not None:  # No variance is negative.
            return found
        # Without the maximum, a difference that cancels can be negative, and the NaN of its root could not be kept.
        pair = operands(unshaped(clamped), SUBTRACT)
        found = _mean_square(matcher, pair[0]) if pair else None
        if found and _is_mean_of(matcher, _squared(matcher, unshaped(pair[1])), found.x, found.rows):
            return found._replace(center=True, squares_mean=True)
    return None


def _under_root(matcher: Matcher, node: Node) -> tuple[Node, KnownScalar | None]:
    """The variance and eps."""
    # `x ** 0.5` guards its root against minus infinity, which no variance is.
    if (choice := operands(node, WHERE)) and choice[0].op is EQUAL and choice[0].inputs:
        is_guard = matcher.number(choice[0].inputs[1]) == -math.inf and operands(choice[2], ADD)
        if is_guard and choice[0].inputs[0] is (pair := operands(choice[2], ADD))[0] and matcher.number(pair[1]) == 0:
            node = pair[0]
    for variance, other in either_order(unshaped(node), ADD):
        if (eps := matcher.real(other)) is not None:
            return variance, eps
    return node, None


class _Factors:
    """Sorts the factors of a product into the input, the deviation and the weight."""

    def __init__(self, matcher: Matcher, root: Node, variance: _Variance) -> None:
        self._matcher, self._root, self._variance = matcher, root, variance

    def _is_input(self, node: Node) -> bool:
        x, rows, center, *_ = self._variance
        if not center:
            return holds(node, x)
        return (own := _centered(self._matcher, node, rows)) is not None and holds(own, x)

    def _factors(self, node: Node, depth: int) -> list[str | Node] | None:
        rows = self._variance.rows
        if self._is_input(node):
            return ["input"]
        pair = operands(row, DIVIDE) if (row := rows.statistic(node)) else ()
        if pair and unshaped(pair[1]) is self._root and self._matcher.number(pair[0]) == 1:
            return ["inverse"]
        if depth and (pair := operands(node, DIVIDE)) and rows.statistic(pair[1]) is self._root:
            return (left := self._factors(pair[0], depth - 1)) and [*left, "inverse"]
        if depth and (pair := operands(node, MULTIPLY)):
            left, right = (self._factors(x, depth - 1) for x in pair)
            if left and right and any(isinstance(factor, str) for factor in left + right):
                return left + right
        return None if (weight := rows.vector(node)) is None else [weight]

    def weights(self, node: Node) -> list[Node] | None:
        """None or one, if the node is the normalised input times them."""
        factors = self._factors(node, _MAX_FACTORS - 1) or []
        is_norm = sorted(x for x in factors if isinstance(x, str)) == ["input", "inverse"]
        return [x for x in factors if isinstance(x, Node)] if is_norm and len(factors) <= _MAX_FACTORS else None


def _fused(root: Node, variance: _Variance, eps: KnownScalar | None, weight: Node | None, bias: Node | None) -> Node:
    def norm(x: Node) -> Node:
        vectors = weight or x.filled(1, x.shape[-1:]), bias or x.filled(0, x.shape[-1:])
        epsilon = eps and eps.astype(widened(x.dtype)).as_node()
        out, mean, _ = NORM.all(x, *vectors, epsilon, eps=0.0, center=variance.center, as_written=True)
        if not variance.squares_mean:
            return out
        # Where the square of the mean overflows, the written difference is one of infinities. A `where` on the result
        # itself would keep that row's cotangent from the bias.
        return out + WHERE(mean * mean < math.inf, out.scalar(-0.0), out.scalar(math.nan))

    x = variance.x
    return variance.rows.apply(norm, x if x.dtype is root.dtype else x.wide()).astype(root.dtype)


def match_norm(matcher: Matcher, sqrt: Node) -> Match | None:
    if not operands(sqrt, SQRT):
        return None
    under, eps = _under_root(matcher, sqrt.inputs[0])
    if (variance := _variance(matcher, under)) is None:
        return None
    if variance.squares_mean and (eps is None or eps.number() == 0):
        return None
    matcher.conditions.append(lambda: eps is None or 0 <= eps.number() < math.inf)
    rows, product = variance.rows, _Factors(matcher, sqrt, variance)
    for root in matcher.roots_after(sqrt):
        for scaled, *offsets in either_order(root, ADD) or [(root,)]:
            if (weights := product.weights(scaled)) is None or not matcher.only_feeds(variance.total, root):
                continue
            if (bias := rows.vector(offsets[0]) if offsets else None) or not offsets:
                return Match(root, _fused(root, variance, eps, weights[0] if weights else None, bias))
    return None
