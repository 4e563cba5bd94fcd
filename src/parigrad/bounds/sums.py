"""Bounds for sums, products and extremes of many terms, in whatever order a kernel takes them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.bounds import pieces
from parigrad.bounds.bounded import Bounded, ErrorModel, largest, rounded, underflow, unit
from parigrad.bounds.pieces import end_to_end, in_threads, pieces_of
from parigrad.core.dtypes import DType, float64, is_float, widened

UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_LONGEST_WORST_CASE = 1024

Fold = Callable[[np.ufunc, np.ndarray], np.ndarray]


def tensor_core_depth(length: int) -> int:
    """Tensor cores align a block of products to the largest and truncate: two units, where rounding costs one."""
    return 2 * length + 32


def summed(
    total: np.ndarray,
    size: np.ndarray,
    depth: Any,
    dtype: DType,
    model: ErrorModel,
    inherited: np.ndarray | None = None,
) -> Bounded:
    """A sum whose terms' magnitudes add up to `size`, and in which a term meets at most `depth` additions.

    No partial sum exceeds that of all terms of one sign. In a long sum only the part that does not cancel is taken to
    err in one direction throughout, or the bound would pass the result itself.
    """
    wide, net = widened(dtype), np.abs(total)
    depth = depth + 2.0
    scattered = np.minimum(depth, np.sqrt(depth * _LONGEST_WORST_CASE))
    radius = (size - net) * (0.5 * scattered * unit(wide)) + net * (depth * unit(wide))
    radius += (size > 0) * (depth * underflow(wide, model))
    if inherited is not None:
        radius += inherited * (1 + depth * unit(wide))
    if not (size + radius).max(initial=0) < largest(wide):
        is_sure = ~np.isfinite(total) & (wide is not float64 or ~np.isfinite(size))
        is_sure &= True if inherited is None else inherited < np.inf
        radius = np.where(size + radius < largest(wide), radius, np.where(is_sure, 0, np.inf))
    return rounded(Bounded(total, radius), dtype, model, 0) if _may_change(total, dtype) else Bounded(total, radius)


def _may_change(total: np.ndarray, dtype: DType) -> bool:
    return widened(dtype) is not dtype or not np.abs(total).max(initial=0) < largest(dtype)


def _multiplied(x: Bounded, total: np.ndarray, fold: Fold, depth: Any, dtype: DType, model: ErrorModel) -> Bounded:
    wide, size = widened(dtype), np.abs(x.value)
    radius = fold(np.multiply, size + x.slack) * (1 + unit(wide)) ** (2 * depth + 2.0) - np.abs(total)
    logs = np.log(np.where(size == 0, 1, size))
    above, below = (fold(np.add, np.maximum(sign * logs, 0)) for sign in (1, -1))
    in_range = np.maximum(above, below) < np.log(largest(wide)) - 2  # Else some order overflows or underflows.
    return rounded(Bounded(total, np.where(in_range & (radius >= 0), radius, np.inf)), dtype, model, 0)


def combined(how: str, x: Bounded, fold: Fold, depth: Any, dtype: DType, model: ErrorModel) -> Bounded:
    """A reduction or a scan. `fold(ufunc, values)` applies a ufunc as it does."""
    total = fold(UFUNCS[how], x.value)
    if not model.has_bounds:
        return rounded(Bounded(total), dtype, model)
    slack = None if x.radius is None else np.broadcast_to(x.radius, x.value.shape)
    if is_float(dtype) and how == "sum":
        inherited = None if slack is None else fold(np.add, slack)
        return summed(total, fold(np.add, np.abs(x.value)), depth, dtype, model, inherited)
    if is_float(dtype) and how == "prod":
        return _multiplied(x, total, fold, depth, dtype, model)
    if slack is None:
        return Bounded(total)
    worst = fold(np.maximum, slack)
    if not is_float(dtype):
        return Bounded(total, fold(np.add, slack) if how == "sum" else np.where(worst > 0, np.inf, 0))
    reach = np.maximum(*(np.abs(fold(UFUNCS[how], x.value + r) - total) for r in (slack, -slack)))
    return Bounded(total, np.where(worst < np.inf, np.where(np.isfinite(total), reach, 0), np.inf))


def reduced(how: str, x: Bounded, axis: int, dtype: DType, model: ErrorModel, depth: int | None = None) -> Bounded:
    """The axis is kept. `depth` is its length unless given."""

    def fold(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        return ufunc.reduce(values, axis, dtype=values.dtype, keepdims=True)

    length = x.value.shape[axis]
    return combined(how, x, fold, length if depth is None or how == "prod" else depth, dtype, model)


def added_up(f: Callable[[np.ndarray], np.ndarray], x: Bounded, dtype: DType, model: ErrorModel) -> Bounded:
    """For an `f` that only moves elements and adds them."""
    total = f(x.value)
    if not (model.has_bounds and is_float(dtype)):
        return rounded(Bounded(total), dtype, model)
    inherited = None if x.radius is None else x.moved(f).radius
    return summed(total, f(np.abs(x.value)), f(np.ones_like(x.value)), dtype, model, inherited)


def product(
    a: Bounded, b: Bounded, dtype: DType, model: ErrorModel, depth: Any = None, f: Callable[..., np.ndarray] = np.matmul
) -> Bounded:
    """For an `f` that adds products of one element of each operand."""
    total = f(a.value, b.value)
    if not (model.has_bounds and is_float(dtype)):
        return rounded(Bounded(total), dtype, model)
    sizes, inherited = (np.abs(a.value), np.abs(b.value)), None
    if a.radius is not None:
        inherited = f(np.broadcast_to(a.radius, a.value.shape), sizes[1] + b.slack)
    if b.radius is not None:
        inherited = f(sizes[0], np.broadcast_to(b.radius, b.value.shape)) + (0 if inherited is None else inherited)
    depth, size = a.value.shape[-1] if depth is None else depth, f(*sizes)
    if total.size <= pieces.ELEMENTS or np.ndim(depth):
        return summed(total, size, depth, dtype, model, inherited)
    flat = [x.ravel() for x in (total, size, inherited) if x is not None]

    def bounded(piece: slice) -> list[Bounded]:
        total, size, *inherited = (x[piece] for x in flat)
        return [summed(total, size, depth, dtype, model, *inherited)]

    (result,) = end_to_end(in_threads(bounded, pieces_of(total.size)), [total.size])
    return result.moved(lambda values: values.reshape(total.shape))
