"""`Resize`, and `GridSample`."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.core.dtypes import float32, is_float, limits, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_axis
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Numbers
from parigrad.frontends.resizing import AxisResizer, Coordinates
from parigrad.nn import functional as F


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
        resizer = AxisResizer(mode, *options, scale, region, stretch, wide)
        if crops:
            masks.append(resizer.table(resizer.inside, x, axis, new))
        result = resizer.resized(result, axis, new)
    for inside in masks:
        result = ew.where(inside, result, extrapolation_value)
    if is_float(result.dtype) and not is_float(x.dtype):
        result = ew.clip(ew.round(result), *limits(x.dtype))
    return result.astype(x.dtype)


@rule("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    image = x if is_float(x.dtype) or x.dtype.itemsize < 4 else x.astype("float64")
    return F.grid_sample(image, grid, name, padding_mode, bool(align_corners)).astype(x.dtype)
