"""Running values and differences along an axis. Dtypes are as in the reductions."""

import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, as_node, promoted
from parigrad.arrays.reductions import accumulated
from parigrad.core.dtypes import bool_
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis, as_integer, replaced
from parigrad.graph.op import Node
from parigrad.library.cumulative import op as scans
from parigrad.ops.elementary import LOGADDEXP
from parigrad.ops.elementwise import ABS, STOP_GRADIENT, WHERE
from parigrad.ops.reductions import identity
from parigrad.ops.views import concat, pad

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "logcumsumexp"]


def _running(node: Node, how: str, axis: int | None, reverse: bool, exclusive: bool) -> Array:
    if axis is None or node.ndim == 0:
        node, axis = node.reshape((node.size,)), axis or 0
    return Array(scans.cumulative(node, how, as_axis(axis, node.ndim), bool(reverse), bool(exclusive)))


def cumsum(
    x: Array, /, axis: int | None = None, *, dtype: Any = None, reverse: bool = False, exclusive: bool = False
) -> Array:
    """Without an axis, it sums along the flattened array.

    `reverse` starts at the far end, and `exclusive` leaves each element out of its own sum.
    """
    return _running(accumulated(x, dtype), "sum", axis, reverse, exclusive)


def cumprod(
    x: Array, /, axis: int | None = None, *, dtype: Any = None, reverse: bool = False, exclusive: bool = False
) -> Array:
    return _running(accumulated(x, dtype), "prod", axis, reverse, exclusive)


def cummax(x: Array, /, axis: int | None = None, *, reverse: bool = False, exclusive: bool = False) -> Array:
    """The result is NaN from the first NaN on. Among equal elements, the latest takes the gradient."""
    return _running(as_node(x), "max", axis, reverse, exclusive)


def cummin(x: Array, /, axis: int | None = None, *, reverse: bool = False, exclusive: bool = False) -> Array:
    return _running(as_node(x), "min", axis, reverse, exclusive)


def logcumsumexp(x: Array, /, axis: int | None = None) -> Array:
    """`log(cumsum(exp(x)))`, with no overflow or underflow however far apart the elements are."""
    node = as_float(x)
    if axis is None or node.ndim == 0:
        node, axis = node.reshape((node.size,)), axis or 0
    wide, axis, shift = node.wide(), as_axis(axis, node.ndim), 1

    def shifted(x: Node, fill: float) -> Node:
        return pad(x.slice(axis, 0, x.shape[axis] - shift), axis, shift, 0, fill)

    peak = scans.cumulative(STOP_GRADIENT(wide), "max", axis)
    peak = WHERE(ABS(peak) < math.inf, peak, 0)
    above = wide - peak  # Kept apart, so that a large peak rounds the result only once.
    while shift < node.shape[axis]:  # Each round doubles the number of elements that a total covers.
        above = LOGADDEXP(above, shifted(above, -math.inf) + (shifted(peak, 0) - peak))
        shift *= 2
    return Array((peak + above).astype(node.dtype))


def _standard(node: Node, how: str, axis: int | None, include_initial: bool) -> Array:
    if axis is None and node.ndim > 1:
        raise ShapeError(f"cumulative_{how}: shape {node.shape} has several axes. Pass axis, or use cum{how}.")
    node = node.reshape(node.shape or (1,))
    axis = as_axis(0 if axis is None else axis, node.ndim)
    running = scans.cumulative(node, how, axis)
    return Array(pad(running, axis, 1, 0, identity(how, node.dtype)) if include_initial else running)


def cumulative_sum(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    return _standard(accumulated(x, dtype), "sum", axis, include_initial)


def cumulative_prod(x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    return _standard(accumulated(x, dtype), "prod", axis, include_initial)


def diff(x: Array, /, n: int = 1, axis: int = -1, *, prepend: Any = None, append: Any = None) -> Array:
    """Each element minus the one before it, repeated `n` times. For bool, whether they differ."""
    if (n := as_integer(n, "n")) < 0:
        raise ArgumentError(f"diff: n is {n}. Use 0 or more.")
    if n == 0:  # As in NumPy, nothing is joined on either.
        prepend = append = None
    parts = promoted(*(part for part in (prepend, x, append) if part is not None))
    shape = parts[prepend is not None].shape
    axis = as_axis(axis, len(shape))
    node = concat([part if part.ndim else part.broadcast_to(replaced(shape, axis, 1)) for part in parts], axis)
    for _ in range(min(n, node.shape[axis])):
        later, earlier = (node.slice(axis, start, node.shape[axis] - 1) for start in (1, 0))
        node = later.differs(earlier) if node.dtype is bool_ else later - earlier
    return Array(node)
