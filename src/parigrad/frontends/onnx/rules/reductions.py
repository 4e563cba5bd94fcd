"""Reductions, and cumulative sums and products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.arrays import cumulative, manipulation, reductions
from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.arrays.creation import full
from parigrad.core import sizes
from parigrad.core.dtypes import float64, is_float, is_integer, limits, widened
from parigrad.core.shapes import as_axis
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import FromShapes, Number, Numbers, Value, as_array, as_numbers

Axes = tuple[int, ...]


def _real(x: Array) -> Array:
    return x.astype(widened(x.dtype) if is_float(x.dtype) else float64)


def _wide(x: Array) -> Array:
    return _real(x) if is_float(x.dtype) else x


def _extreme(is_largest: bool) -> Callable[[Array, Axes], Array]:
    def reduce(x: Array, axes: Axes) -> Array:
        if all(x.shape[axis] > 0 for axis in axes):
            return (reductions.max if is_largest else reductions.min)(x, axes, keepdims=True)
        ends = (-math.inf, math.inf) if is_float(x.dtype) else limits(x.dtype) if is_integer(x.dtype) else (False, True)
        return full([1 if axis in axes else n for axis, n in enumerate(x.shape)], ends[not is_largest], x.dtype)

    return reduce


def _reduction(reduce: Callable[[Array, Axes], Array], on_sizes: Any = None) -> Callable[..., Value]:
    """`reduce` keeps the axes. `on_sizes` does the same to a list of extents."""

    def apply(x: Value, axes: Numbers | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0) -> Value:
        chosen = tuple(as_axis(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim)))
        if on_sizes and not isinstance(x, Array) and x.dtype == np.int64 and x.size and len(chosen) == x.ndim:
            total, shape = on_sizes(as_numbers(x)), (1,) * x.ndim * keepdims
            if type(x) is FromShapes:
                return FromShapes([total], shape, x.dtype)
            return np.full(shape, total % 2**64, np.uint64).astype(x.dtype)
        result = reduce(as_array(x), chosen).astype(x.dtype)
        return result if keepdims else result.squeeze(chosen)

    return apply


def _total(x: Array, axes: Axes) -> Array:
    return reductions.sum(x, axes, keepdims=True)


def log_sum_exp(x: Array, axes: Axes) -> tuple[Array, Array]:
    """In two terms. ONNX asks for a small relative error near zero, so the sum's leading 1 is kept out of it."""
    peak = _extreme(True)(ew.stop_gradient(x), axes)
    peak = ew.where(ew.isfinite(peak), peak, 0)
    largest = (x == peak).astype(x.dtype)
    return peak, ew.log1p(_total(ew.exp(x - peak) - largest, axes) + (_total(largest, axes) - 1))


for _name, _function in {
    "L1": _reduction(lambda x, axes: _total(ew.abs(x), axes)),
    "L2": _reduction(lambda x, axes: ew.sqrt(_total(ew.square(_real(x)), axes))),
    "LogSum": _reduction(lambda x, axes: ew.log(_total(_real(x), axes))),
    "LogSumExp": _reduction(lambda x, axes: ew.add(*log_sum_exp(_real(x), axes))),
    "Max": _reduction(_extreme(True), lambda items: sizes.maximum(*items, items[0])),
    "Mean": _reduction(lambda x, axes: reductions.mean(x if is_float(x.dtype) else _real(x), axes, keepdims=True)),
    "Min": _reduction(_extreme(False), lambda items: sizes.minimum(*items, items[0])),
    "Prod": _reduction(lambda x, axes: reductions.prod(x, axes, keepdims=True), math.prod),
    "Sum": _reduction(_total, sum),
    "SumSquare": _reduction(lambda x, axes: _total(ew.square(_wide(x)), axes)),
}.items():
    rule(f"Reduce{_name}")(_function)


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - find(manipulation.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return apply


def _running(accumulate: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, axis: Number, *, exclusive: Flag = 0, reverse: Flag = 0) -> Array:
        return accumulate(x, axis, exclusive=bool(exclusive), reverse=bool(reverse)).astype(x.dtype)

    return apply


rule("ArgMax")(_position(reductions.argmax))
rule("ArgMin")(_position(reductions.argmin))
rule("CumSum")(_running(cumulative.cumsum))
rule("CumProd")(_running(cumulative.cumprod))
