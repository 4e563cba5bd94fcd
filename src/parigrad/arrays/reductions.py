"""Reductions. Narrow floats accumulate in float32, and sums of integers in 64 bits."""

import builtins
import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, as_node
from parigrad.core.dtypes import as_dtype, bool_, int32, int64, is_float, uint64
from parigrad.core.shapes import Axes, as_axes, as_axis, replaced
from parigrad.ops.elementwise import ABS, EXP, LOG, SQRT, STOP_GRADIENT, WHERE
from parigrad.ops.reductions import ARG_EXTREME
from parigrad.ops.registry import Node

__all__ = ["all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "std", "sum", "var"]


def sum(x: Array, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    node = as_node(x)
    if dtype is None:
        dtype = node.dtype if is_float(node.dtype) else uint64 if node.dtype.kind == "u" else int64
    return Array(node.astype(as_dtype(dtype)).sum(axis, keepdims))


def _count(node: Node, axis: Axes) -> int:
    return math.prod(node.shape[reduced] for reduced in as_axes(axis, node.ndim))


def mean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    node = as_float(x)
    return Array((node.wide().sum(axis, keepdims) / _count(node, axis)).astype(node.dtype))


def _variance(node: Node, axis: Axes, correction: float, keepdims: bool) -> Node:
    count = _count(node, axis)
    centered = node.wide() - node.wide().sum(axis, keepdims=True) / count
    return (centered * centered).sum(axis, keepdims) / builtins.max(count - correction, 0)


def var(x: Array, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Array:
    node = as_float(x)
    return Array(_variance(node, axis, correction, keepdims).astype(node.dtype))


def std(x: Array, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Array:
    node = as_float(x)
    return Array(SQRT(_variance(node, axis, correction, keepdims)).astype(node.dtype))


def max(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(as_node(x).reduce("max", axis, keepdims))


def min(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(as_node(x).reduce("min", axis, keepdims))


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
    """The first NaN, else the first maximum."""
    return _arg_extreme(x, axis, keepdims, "max")


def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _arg_extreme(x, axis, keepdims, "min")


def logsumexp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    node = as_float(x)
    peak = STOP_GRADIENT(node.wide()).max(axis, keepdims=True)
    shift = WHERE(ABS(peak) < math.inf, peak, 0)
    total = EXP(node.wide() - shift).sum(axis, keepdims)
    return Array((LOG(total) + shift.reshape(total.shape)).astype(node.dtype))
