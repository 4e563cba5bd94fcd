"""Rules for warping images, and for resizing them with antialiasing."""

import functools
import math
from typing import Any

import torch._decomp.decompositions

from parigrad.arrays import Array
from parigrad.core.dtypes import is_float, widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.resizing import AxisResizer
from parigrad.frontends.torch.aten.derivatives import pulled_back
from parigrad.frontends.torch.aten.table import Rule, cast, overloads, refuse, rule
from parigrad.nn import functional as F

_MODES = "bilinear", "nearest", "bicubic"
_PADDINGS = "zeros", "border", "reflection"
_ANTIALIASED_CUBIC_SLOPE = -0.5  # As in Pillow.

rule("affine_grid_generator")(F.affine_grid)


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sampler(x: Array, grid: Array, mode: int = 0, padding: int = 0, align_corners: bool = True) -> Array:
    """The defaults are all that cuDNN's op does."""
    return F.grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampler_backward(grad: Array, x: Array, grid: Array, *options: Any) -> tuple[Array, ...]:
    return pulled_back(lambda x, grid: grid_sampler(x, grid, *options[:3]), grad, x, grid)


rule("cudnn_grid_sampler_backward")(lambda x, grid, grad: grid_sampler_backward(grad, x, grid))


def _antialiased(mode: str) -> Rule:
    def resize(x: Array, size: list[int], align_corners: bool, *factors: float | None) -> Array:
        if not is_float(x.dtype):
            raise refuse("resizing integers with antialiasing")
        x = cast(x, widened(x.dtype))
        for axis, new, factor in zip((2, 3), size, (*factors, None, None), strict=False):
            if (old := x.shape[axis]) == new:
                continue
            if align_corners:
                factor = (int(new) - 1) / (int(old) - 1) if new > 1 and old > 1 else math.inf
            stretch = max(1 / (factor or int(new) / int(old)), 1)
            options = _ANTIALIASED_CUBIC_SLOPE, True, factor or None, (0, 1), stretch, x.dtype
            x = AxisResizer(mode, "half_pixel", "floor", *options).resized(x, axis, new)
        return x

    return resize


def _resize_backward(resize: Rule) -> Rule:
    def backward(grad: Array, size: list[int], shape: list[int], *options: Any) -> Array:
        return pulled_back(lambda x: resize(x, size, *options), grad, pg.zeros(tuple(shape), grad.dtype))[0]

    return backward


for _mode in ("linear", "cubic"):
    rule(f"_upsample_bi{_mode}2d_aa.default")(_antialiased(_mode))
    rule(f"_upsample_bi{_mode}2d_aa_backward.default")(_resize_backward(_antialiased(_mode)))


def _upsample(decomposition: Rule, x: Any, size: Any, *options: Any) -> Any:
    """Eager PyTorch copies an axis whose size a factor such as 1.05 leaves as it is. Its decompositions do not."""
    *others, factors = options
    pairs = zip(x.shape[2:], factors or (), strict=False)
    factors = factors and [1.0 if 1 < factor < 2 and n * factor < n + 1 else factor for n, factor in pairs]
    return decomposition(x, size, *others, factors)


_UPSAMPLING = [f"{name}{axes}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)]
_UPSAMPLING += ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
UPSAMPLING = {
    op: functools.partial(_upsample, op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd])
    for op in overloads(" ".join(f"{name}.vec" for name in _UPSAMPLING))
}
