"""Rules for the backward ops that AOTAutograd records. Those that are missing here are decomposed by PyTorch."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.derivatives import derivative_of, pulled_back
from parigrad.frontends.torch.aten.layers import convolution
from parigrad.frontends.torch.aten.table import cast, refuse, rule
from parigrad.nn import functional as F
from parigrad.ops.batch_norm import BATCH_NORM_BACKWARD
from parigrad.ops.group_norm import GROUP_NORM_BACKWARD
from parigrad.ops.norm import NORM_BACKWARD

for _name in ("gelu", "silu", "mish"):
    rule(f"{_name}_backward.default")(derivative_of(_name))
for _name in (f"{mode}_pad{axes}d" for mode in ("reflection", "replication") for axes in (1, 2, 3)):
    rule(f"{_name}_backward.default")(derivative_of(_name))


@rule("convolution_backward.default")
def convolution_backward(grad: Array, x: Array, weight: Array, bias_shape: Any, *options: Any) -> list[Array | None]:
    *geometry, wanted = options
    grads = pulled_back(lambda x, weight: convolution(x, weight, None, *geometry), grad, x, weight)
    for_bias = pg.sum(grad, (0, *range(2, grad.ndim)))
    return [each if is_wanted else None for each, is_wanted in zip((*grads, for_bias), wanted, strict=True)]


rule("hardshrink_backward.default softshrink_backward.default")(
    lambda grad, x, limit: pg.where(abs(x) <= limit, 0, grad)
)


@rule("_weight_norm_interface_backward.default")
def weight_norm_backward(grad: Array, v: Array, g: Array, norms: Array, dim: int) -> tuple[Array, ...]:
    axes, wide = tuple(axis for axis in range(v.ndim) if axis != dim), widened(v.dtype)
    return pulled_back(lambda v, g: v * (g * pg.rsqrt(pg.sum(v * v, axes, keepdims=True))), grad, cast(v, wide), g)


@rule("embedding_dense_backward.default")
def embedding_backward(grad: Array, indices: Array, rows: int, padding_idx: int, scale_grad_by_freq: bool) -> Array:
    if scale_grad_by_freq:
        raise refuse("an embedding with scale_grad_by_freq")
    table, padding = pg.zeros((rows, grad.shape[-1]), grad.dtype), None if padding_idx < 0 else padding_idx
    return pulled_back(lambda table: F.embedding(indices, table, padding), grad, table)[0]


def _norm_backward(grad: Array, x: Array, count: int, mean: Array | None, scale: Array, weight: Any) -> list[Array]:
    """Over the last `count` axes. Without a mean it is RMS norm."""
    outer, inner, wide = x.shape[:-count], x.shape[-count:], widened(x.dtype)
    width = math.prod(inner)
    weight = pg.ones(width, x.dtype) if weight is None else weight.reshape(width)
    rows = [cast(each, x.dtype).reshape((*outer, width))._value for each in (grad, x)]
    statistics = [cast(each, wide).reshape((*outer, 1))._value for each in (scale if mean is None else mean, scale)]
    grads = NORM_BACKWARD.all(*rows, weight._value, *statistics, center=mean is not None)
    return [Array(each).reshape(shape) for each, shape in zip(grads, (x.shape, inner, inner), strict=True)]


@rule("native_layer_norm_backward.default")
def layer_norm_backward(
    grad: Array, x: Array, shape: list[int], mean: Array, scale: Array, weight: Any, bias: Any, wanted: list[bool]
) -> list[Array]:
    return _norm_backward(grad, x, len(shape), mean, scale, weight)


@rule("_fused_rms_norm_backward.default")
def rms_norm_backward(grad: Array, x: Array, shape: list[int], scale: Array, weight: Any, wanted: Any) -> list[Array]:
    return _norm_backward(grad, x, len(shape), None, scale, weight)[:2]


@rule("native_group_norm_backward.default")
def group_norm_backward(grad: Array, x: Array, mean: Array, scale: Array, weight: Any, *sizes: Any) -> list[Array]:
    weight = pg.ones(x.shape[1], x.dtype) if weight is None else weight
    operands = cast(grad, x.dtype), x, weight, *(cast(each, widened(x.dtype))[..., None] for each in (mean, scale))
    return [Array(each) for each in GROUP_NORM_BACKWARD.all(*(each._value for each in operands))]


@rule("native_batch_norm_backward.default")
def batch_norm_backward(grad: Array, x: Array, weight: Any, *others: Any) -> list[Array]:
    running_mean, running_variance, mean, scale, training, eps, _ = others
    wide, axes = widened(x.dtype), (0, *range(2, x.ndim))
    weight = pg.ones(x.shape[1], wide) if weight is None else cast(weight, wide)
    if training:
        operands = cast(grad, x.dtype), x, weight, cast(mean, wide), cast(scale, wide) ** -2  # It holds `eps` already.
        return [Array(each) for each in BATCH_NORM_BACKWARD.all(*(each._value for each in operands), eps=0.0)]
    grad, scale, channels = cast(grad, wide), pg.rsqrt(cast(running_variance, wide) + eps), (-1, *[1] * (x.ndim - 2))
    centered = cast(x, wide) - cast(running_mean, wide).reshape(channels)
    return [grad * (weight * scale).reshape(channels), pg.sum(grad * centered, axes) * scale, pg.sum(grad, axes)]
