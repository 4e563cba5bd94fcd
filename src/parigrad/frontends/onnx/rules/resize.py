"""`Resize`: along each axis, a weighted sum of a few elements, by a table from the host."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.arrays.host_tables import host_table
from parigrad.arrays.indexing import take
from parigrad.core.dtypes import DType, float32, is_float, limits, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_axis
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Numbers

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _AxisResizer(NamedTuple):
    """Its methods take the old and the new extent. Without a `scale`, that is their ratio."""

    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    excludes_outside: bool
    scale: float | None
    region: tuple[float, float]
    stretch: float  # Antialiasing widens the filter by this much.
    dtype: DType

    @property
    def taps(self) -> int:
        return 1 if self.mode == "nearest" else 2 * math.ceil((1 if self.mode == "linear" else 2) * self.stretch)

    def centers(self, old: int, new: int) -> np.ndarray:
        places, exact = np.arange(new, dtype=np.float64), new if self.scale is None else self.scale * old
        match self.coordinates:
            case "asymmetric":
                return places * old / exact
            case "align_corners":
                return places * (old - 1) / max(new - 1, 1)
            case "tf_crop_and_resize":
                start, end = self.region
                return (start + (end - start) * (places / (new - 1) if new != 1 else places + 0.5)) * (old - 1)
            case "pytorch_half_pixel" if new == 1:
                return places
        shift = old / 2 * (1 - new / exact) if self.coordinates == "half_pixel_symmetric" else 0
        return shift + (places + 0.5) * old / exact - 0.5

    def _neighbours(self, old: int, new: int) -> np.ndarray:
        centers = self.centers(old, new)[:, None]
        if self.mode == "nearest":
            return _ROUNDINGS[self.rounding](centers)
        return np.floor(centers) + np.arange(1 - self.taps // 2, 1 + self.taps // 2)

    def places(self, old: int, new: int) -> np.ndarray:
        return self._neighbours(old, new).clip(0, old - 1).astype(np.int32)

    def weights(self, old: int, new: int) -> np.ndarray:
        places, a = self._neighbours(old, new), self.cubic_a
        gap = np.abs(places - self.centers(old, new)[:, None]) / self.stretch
        if self.mode == "linear":
            weights = np.maximum(1 - gap, 0)
        else:
            near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, a * (((gap - 5) * gap + 8) * gap - 4)
            weights = np.where(gap <= 1, near, np.where(gap < 2, far, 0))
        if self.excludes_outside:
            weights = np.where((places < 0) | (places >= old), 0, weights)
        totals = weights.sum(1, keepdims=True)
        return (weights / np.where(totals == 0, 1, totals)).astype(self.dtype)

    def inside(self, old: int, new: int) -> np.ndarray:
        centers = self.centers(old, new)
        return (centers >= 0) & (centers <= old - 1)


def _scaled(extent: int, scale: float) -> int:
    """The product is rounded to float32, as in ONNX's shape inference. A simple ratio keeps a size general."""
    ratio = Fraction(float(scale))
    if ratio.denominator <= 64 and extent * ratio.numerator < 2**24:
        return extent * ratio.numerator // ratio.denominator
    return math.floor(np.float32(int(extent)) * np.float32(scale))


@rule("Resize")
def resize(
    x: Array,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Array:
    if bool(scales) == bool(sizes):
        raise ArgumentError("it needs either scales or sizes.")
    axes = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds, crops = [x.shape[axis] for axis in axes], coordinate_transformation_mode == "tf_crop_and_resize"
    factors: list[Any] = [float(scale) for scale in scales] if scales else [None] * len(axes)
    news = sizes or [_scaled(old, scale) for old, scale in zip(olds, factors, strict=True)]
    if sizes and keep_aspect_ratio_policy != "stretch":
        ratios = [int(new) / int(old) for old, new in zip(olds, sizes, strict=True)]
        factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(ratios)] * len(axes)
        news = [int(factors[0] * old + 0.5) for old in olds]
    wide = widened(x.dtype) if is_float(x.dtype) else float32
    result, masks = x if mode == "nearest" else x.astype(wide), []
    for n, (axis, old, new, scale) in enumerate(zip(axes, olds, news, factors, strict=True)):
        region = (roi[n], roi[len(axes) + n]) if crops and roi else (0.0, 1.0)
        if scale in (None, 1) and region == (0, 1) and new == old:
            continue
        stretch = max(1 / (scale or int(new) / int(old)), 1) if antialias else 1
        options = coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(exclude_outside)
        resizer, ones = _AxisResizer(mode, *options, scale, region, stretch, wide), (1,) * (x.ndim - 1 - axis)

        def table(function: Any, *shape: int, extents: tuple[int, int] = (old, new)) -> Array:
            return Array(host_table(function, *extents, device=x._value.device, shape=shape))

        result = take(result, table(resizer.places, new, resizer.taps), axis)
        if mode == "nearest":
            result = result.squeeze(axis + 1)
        else:
            weights = table(resizer.weights, new, resizer.taps)
            result = (result * weights.reshape(weights.shape + ones)).sum(axis + 1)
        if crops:
            masks.append(table(resizer.inside, new).reshape((new, *ones)))
    for inside in masks:
        result = ew.where(inside, result, extrapolation_value)
    if is_float(result.dtype) and not is_float(x.dtype):
        result = ew.clip(ew.round(result), *limits(x.dtype))
    return result.astype(x.dtype)
