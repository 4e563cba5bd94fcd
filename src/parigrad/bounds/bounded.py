"""Values that carry a bound on their error, and what one rounding adds to it."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from parigrad.core.dtypes import LOW_PRECISION_FLOATS, DType, float32, float64, is_float, widened
from parigrad.core.host import Dots
from parigrad.ir.gpu.hardware import Gpu


class ErrorModel(NamedTuple):
    """How to evaluate: with bounds, in plain float64, rounding as a kernel would, or only in low precision."""

    mode: Literal["bounded", "precise", "rounded", "low_precision"]
    gpu: Gpu | None = None
    flushes: bool = False  # Whether float32 subnormals may become zero.
    has_library: bool = False  # Whether matmul is a vendor's, which may use tensor cores.
    dots: Dots = "none"  # A processor's instructions for bfloat16 products.

    @property
    def has_bounds(self) -> bool:
        return self.mode == "bounded"


class Bounded(NamedTuple):
    """A right kernel's values lie within `radius` of `value`, which is float64 for every float dtype.

    `None` stands for zeros. An infinite radius leaves an element undecided: it may be anything, NaN included.
    """

    value: np.ndarray
    radius: np.ndarray | None = None

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Bounded":
        """After an op that only picks and places elements."""
        if self.radius is None:
            return Bounded(move(self.value))
        return Bounded(move(self.value), move(np.broadcast_to(self.radius, self.value.shape)))

    @property
    def slack(self) -> np.ndarray:
        return np.zeros(()) if self.radius is None else self.radius

    def loosened(self, more: np.ndarray) -> "Bounded":
        return Bounded(self.value, more if self.radius is None else self.radius + more)


def joined(parts: Sequence[Bounded], join: Callable[[list[np.ndarray]], np.ndarray]) -> Bounded:
    value = join([part.value for part in parts])
    if all(part.radius is None for part in parts):
        return Bounded(value)
    return Bounded(value, join([np.broadcast_to(part.slack, part.value.shape) for part in parts]))


@functools.cache
def unit(dtype: DType) -> float:
    """The relative error of one rounding. For float64 it covers the reference's own as well."""
    return float(ml_dtypes.finfo(dtype).eps) * (1.0 if dtype is float64 else 0.5 + 2.0**-20)


@functools.cache
def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def underflow(dtype: DType, model: ErrorModel) -> float:
    """The error of one rounding near zero."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_normal if model.flushes and dtype is float32 else info.smallest_subnormal)


def in_float64(values: np.ndarray) -> np.ndarray:
    return values.astype(float64, copy=False) if is_float(values.dtype) else values


def loaded(values: np.ndarray, model: ErrorModel) -> Bounded:
    wide = in_float64(values)
    if model.flushes and model.has_bounds and widened(values.dtype) is float32:
        size = np.abs(wide)
        if (is_subnormal := (size < underflow(float32, model)) & (size > 0)).any():
            return Bounded(wide, np.where(is_subnormal, size, 0))
    return Bounded(wide)


def _nearest(values: np.ndarray, dtype: DType) -> np.ndarray:
    return values.astype(widened(dtype)).astype(dtype, copy=False).astype(float64)


def are_same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | ((a != a) & (b != b))


def rounded(x: Bounded, dtype: DType, model: ErrorModel, units: float = 1) -> Bounded:
    """A result that is computed to so many `units` in float32 or wider, and then takes `dtype`."""
    if (
        not is_float(dtype)
        or model.mode == "precise"
        or (model.mode == "low_precision" and dtype not in LOW_PRECISION_FLOATS)
    ):
        return x
    if not model.has_bounds:
        return Bounded(_nearest(x.value, dtype))
    wide, (value, radius), top = widened(dtype), x, np.inf
    if units:
        size = np.abs(value) if radius is None else np.abs(value) + radius
        top, floor = size.max(initial=0), units * underflow(wide, model)
        added = size * (units * unit(wide))
        added += (size > 0) * floor
        if not top < np.inf:
            added = np.where(np.isfinite(value), added, 0)
        radius = added if radius is None else added + radius
    if dtype not in LOW_PRECISION_FLOATS and top < 0.99 * largest(dtype):
        return Bounded(value, radius)
    nearest = _nearest(value, dtype)
    if radius is None:
        return Bounded(nearest)
    # Rounding keeps order, so the ends tell. Most low-precision values then have only one possible result.
    low, high = _nearest(value - radius, dtype), _nearest(value + radius, dtype)
    if dtype in LOW_PRECISION_FLOATS:
        value, reach = nearest, np.maximum(high - nearest, nearest - low)
    else:
        value, reach = np.where(np.isfinite(nearest), value, nearest), np.where(np.isfinite(high - low), radius, np.nan)
    if not np.isfinite(reach).all():
        is_sure = are_same(low, high) & ~np.isfinite(low) & (radius < np.inf)
        if largest(dtype) < 1000:  # It overflows to NaN at both ends.
            is_sure &= ~(np.abs(x.value) <= radius)
        reach = np.where(np.isfinite(reach), reach, np.where(is_sure, 0, np.inf))
    return Bounded(value, reach)


def undecided_unless_finite(x: Bounded, model: ErrorModel) -> Bounded:
    """For kernels in which the order of work, or a skipped block, decides how far a NaN or an infinity spreads."""
    if not model.has_bounds:
        return x
    return Bounded(x.value, np.where(np.isfinite(x.value + x.slack), x.slack, np.inf))
