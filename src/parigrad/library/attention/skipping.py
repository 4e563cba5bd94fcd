"""When attention that keeps the results of plain ops may skip the keys after the diagonal, as causal attention does.

Plain ops multiply a hidden key's value by a weight of zero, which spreads a NaN, and a finite mask leaves a key some
weight beside scores that are low enough. So a kernel skips only once a pass over its operands has ruled these out.
The cpu's kernels hold all the keys and values of a head, so without a mask they look for themselves.
"""

import functools
import math
import operator
from typing import Any

from parigrad.core.dtypes import bool_, float32
from parigrad.core.shapes import broadcast_shapes
from parigrad.core.sizes import minimum
from parigrad.graph.op import Node, constant
from parigrad.library.attention.decomposition import masked_scores
from parigrad.ops.elementwise import ABS
from parigrad.ops.sources import positions

_MIN_QUERIES = 128  # With fewer, skipping saves less than the pass costs.
# By a gap, hidden scores lie below the others. Scores within a quarter of it leave them a weight of exactly zero.
_MIN_GAP, _MAX_GAP = 1e3, 1e38
_GAP_OF_A_FLOAT_MASK = 1e8
_GAPS = 1e7, 1e6, 1e5, 1e4, _MIN_GAP


def largest_operand(width: int, scale: float, gap: float) -> float | None:
    """How large queries and keys may be if a mask lowers hidden scores by this gap. `None` if the gap is too small."""
    return math.sqrt(min(gap, _MAX_GAP) / (4 * width * max(scale, 1))) if gap >= _MIN_GAP else None


def _all(flags: Node) -> Node:
    """For each example, or for all if there is one."""
    return flags.reduce("min", range(1, flags.ndim))


def scale_bound(scale: float) -> float:
    """The attribute beside a scale that is given at run time. One value serves a wide range."""
    bound = 1.0
    while scale > bound:
        bound *= 4
    return bound


def fill_bound(fill: float) -> float:
    """As `scale_bound`, for a finite fill."""
    return next((-gap for gap in _GAPS if fill <= -gap), -1 / _MAX_GAP)


def may_skip_later_keys(
    q: Node, k: Node, v: Node, mask: Node | None, keep: Node | None, hidden: Node | None, **attrs: Any
) -> Node | None:
    """The op's operand `may_skip`, or `None` if it is not worth finding. A mask's axes may have an extent of 1.

    `hidden` is the very fill, which the attribute only bounds.
    """
    (batch, queries, _, width), keys = q.shape, k.shape[1]
    causal, fill, adds_fill = attrs["causal"], attrs.get("fill"), attrs.get("adds_fill", False)
    hiding = keep or mask
    if not (causal or (hiding is not None and 1 not in hiding.shape[2:])):
        return None
    is_added = adds_fill if causal else hiding is not None and hiding.dtype is not bool_
    gap = _GAP_OF_A_FLOAT_MASK if is_added and not causal else min(-(fill or -math.inf), _MAX_GAP)
    if (largest := largest_operand(width, attrs["scale"], gap)) is None:
        return None
    if minimum(queries - _MIN_QUERIES, keys - queries) < 0:
        return None
    depends_on_scores = is_added or fill is not None or keep is not None or attrs.get("adds_mask_last")
    flags = [ABS(v) < math.inf]
    if depends_on_scores:
        flags += [ABS(x) < largest for x in (q, k)]
    if len({x.shape for x in flags}) == 1:
        flags = [functools.reduce(operator.and_, flags)]
    if mask is not None and (depends_on_scores or not causal):
        shape = broadcast_shapes("attention", (queries, keys), mask.shape, keep.shape if keep else ())
        zeros = constant(0, float32, q.device).broadcast_to(shape)
        attrs["fill"] = hidden
        offsets = masked_scores(zeros, mask, None, keep=keep, **attrs)
        is_earlier = positions(shape, 3, q.device) <= positions(shape, 2, q.device) + (keys - queries)
        is_fine = (is_earlier | (offsets <= -gap)).reduce("min", 3)
        flags.append(is_fine & (offsets.max(3) >= -gap / 8) if depends_on_scores else is_fine)
    return functools.reduce(operator.and_, map(_all, flags)).broadcast_to((batch,))
