"""Reductions. Low-precision floats accumulate in float32, and sums of integers in 64 bits."""

import functools
import math
import operator
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float, wide_under_autocast
from parigrad.arrays.operands import as_float, as_node, wide_operands
from parigrad.core.dtypes import as_dtype, bool_, int32, int64, is_complex, is_float, uint64
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Axes, as_axes, as_axis, replaced
from parigrad.graph.op import Node
from parigrad.ops.complex import imag, real
from parigrad.ops.elementwise import ABS, EXP, LOG, STOP_GRADIENT, WHERE
from parigrad.ops.powers import length_root
from parigrad.ops.reductions import ARG_EXTREME, identity

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "average", "count_nonzero", "logsumexp", "max", "mean", "min",
    "nanmax", "nanmean", "nanmin", "nanprod", "nansum", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


def accumulated(x: Array, dtype: Any) -> Node:
    """The operand of a sum or a product, in the dtype of the result."""
    node = as_node(x)
    if dtype is None:
        dtype = {"b": int64, "i": int64, "u": uint64}.get(node.dtype.kind) or wide_under_autocast(node.dtype)
    return node.astype(as_dtype(dtype))


def sum(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return Array(accumulated(x, dtype).sum(axis, keepdims))


def prod(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return Array(accumulated(x, dtype).reduce("prod", axis, keepdims))


def count_nonzero(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(as_node(x).astype(bool_).astype(int64).sum(axis, keepdims))


def _count(node: Node, axis: Axes) -> int:
    shape = node.shape
    return math.prod(shape if axis is None else map(shape.__getitem__, as_axes(axis, len(shape))))


def mean(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    node = as_float(x if dtype is None else Array(accumulated(x, dtype)))
    result = node.wide().sum(axis, keepdims) / _count(node, axis)
    return Array(result.astype(node.dtype if dtype is None else as_dtype(dtype)))


def average(x: Array, /, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    """The weighted mean. `weights` has the shape of `x`, or of its axes `axis`."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    (node, shares), dtype = wide_operands(x, weights, floating=True)
    axes = as_axes(axis, node.ndim)
    if shares.ndim != node.ndim or shares.shape != node.shape:
        if shares.shape != (wanted := tuple(node.shape[n] for n in axes)):
            raise ShapeError(f"average: weights {shares.shape} do not fit {node.shape}. Give them shape {wanted}.")
        shares = shares.permute(*(axes.index(n) for n in sorted(axes)))
        shares = shares.reshape(tuple(extent if n in axes else 1 for n, extent in enumerate(node.shape)))
    return Array(((node * shares).sum(axes, keepdims) / shares.sum(axes, keepdims)).astype(dtype))


def _spread(x: Array, axis: Axes, correction: float, ddof: float, keepdims: bool, root: bool) -> Array:
    if correction and ddof:
        raise ArgumentError("correction and ddof mean the same. Pass only one.")
    node = sensitive_float(x)
    count, parts = _count(node, axis), (real(node), imag(node)) if is_complex(node.dtype) else (node,)
    centered = [part.wide() - part.wide().sum(axis, keepdims=True) / count for part in parts]
    squares = functools.reduce(operator.add, [distance * distance for distance in centered])
    freedom = count - correction - ddof
    variance = squares.sum(axis, keepdims) / (freedom if freedom > 0 else math.nan)
    return Array((length_root(variance) if root else variance).astype(parts[0].dtype))


def var(x: Array, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    """Divides by the count minus `correction`, which NumPy calls `ddof`. It is NaN unless that is positive."""
    return _spread(x, axis, correction, ddof, keepdims, root=False)


def std(x: Array, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    return _spread(x, axis, correction, ddof, keepdims, root=True)


def max(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(as_node(x).reduce("max", axis, keepdims))


def min(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(as_node(x).reduce("min", axis, keepdims))


amax, amin = max, min


def ptp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The maximum minus the minimum."""
    node = as_node(x)
    return Array(node.max(axis, keepdims) - node.reduce("min", axis, keepdims))


def _without_nan(node: Node, how: str) -> Node:
    return WHERE(node.equals(node), node, identity(how, node.dtype))


def nansum(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return sum(Array(_without_nan(as_node(x), "sum")), axis, dtype=dtype, keepdims=keepdims)


def nanprod(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return prod(Array(_without_nan(as_node(x), "prod")), axis, dtype=dtype, keepdims=keepdims)


def nanmean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    node = as_float(x)
    total = _without_nan(node.wide(), "sum").sum(axis, keepdims)
    count = node.equals(node).astype(int64).sum(axis, keepdims)
    return Array((total / count.astype(total.dtype)).astype(node.dtype))


def _nan_extreme(node: Node, how: str, axis: Axes, keepdims: bool) -> Array:
    if not is_float(node.dtype):
        return Array(node.reduce(how, axis, keepdims))
    extreme = _without_nan(node.wide(), how).reduce(how, axis, keepdims)
    return Array(WHERE(node.equals(node).max(axis, keepdims), extreme, math.nan).astype(node.dtype))


def nanmax(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The maximum, ignoring NaN. It is NaN only if every element is."""
    return _nan_extreme(as_node(x), "max", axis, keepdims)


def nanmin(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _nan_extreme(as_node(x), "min", axis, keepdims)


def _some(flags: Node, axis: Axes, keepdims: bool) -> Node:
    if flags.size == 0:
        return flags.astype(int32).sum(axis, keepdims).astype(bool_)
    return flags.max(axis, keepdims)


def any(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(_some(as_node(x).astype(bool_), axis, keepdims))


def all(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(~_some(~as_node(x).astype(bool_), axis, keepdims))


def _arg_extreme(x: Array, axis: int | None, keepdims: bool, extreme: str) -> Array:
    node = as_node(x)
    if axis is None:
        flat = ARG_EXTREME(node.reshape((node.size,)), axis=0, extreme=extreme)
        return Array(flat.reshape((1,) * node.ndim if keepdims else ()))
    axis = as_axis(axis, node.ndim)
    kept = ARG_EXTREME(node, axis=axis, extreme=extreme)
    return Array(kept if keepdims else kept.reshape(replaced(node.shape, axis)))


def argmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first NaN if there is one, and otherwise of the first maximum."""
    return _arg_extreme(x, axis, keepdims, "max")


def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _arg_extreme(x, axis, keepdims, "min")


def logsumexp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    node = sensitive_float(x)
    if node.size == 0:
        return Array(LOG(node.sum(axis, keepdims)))
    peak = STOP_GRADIENT(node.wide()).max(axis, keepdims=True)
    shift = WHERE(ABS(peak) < math.inf, peak, 0)
    total = EXP(node.wide() - shift).sum(axis, keepdims)
    return Array((LOG(total) + shift.reshape(total.shape)).astype(node.dtype))
