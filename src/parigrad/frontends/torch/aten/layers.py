"""Rules for products, convolution, pooling, norms, attention and losses, which stay whole to reach fused kernels."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import Rule, cast, for_each, refuse, rule
from parigrad.graph.op import Op
from parigrad.nn import functional as F
from parigrad.nn.functional._norms import affine_operands
from parigrad.ops.batch_norm import BATCH_NORM
from parigrad.ops.group_norm import GROUP_NORM

_REDUCTIONS = ("none", "mean", "sum")

rule("mm.default bmm.default matmul mv dot")(pg.matmul)
rule("addmm.default")(pg.addmm)


@rule("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@rule("_grouped_mm")
def grouped_mm(x: Array, weights: Array, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Array:
    """`offs` has the end of each expert's rows. Those after the last give zeros."""
    if x.ndim != 2 or bias is not None:
        raise refuse("a _grouped_mm of a stack of matrices, or with a bias")
    if weights.ndim == 2:  # The groups lie along the inner axis, as for the gradient of the matrices.
        return grouped_mm_backward(x.T, pg.zeros((offs.size, x.shape[0], weights.shape[1]), x.dtype), offs, weights)[1]
    experts = pg.sum(pg.arange(x.shape[0])[:, None] >= offs, 1)
    out = F.grouped_matmul(x, weights, pg.minimum(experts, weights.shape[0] - 1))
    return pg.where(experts[:, None] < weights.shape[0], out, 0)


def grouped_mm_backward(x: Array, weights: Array, offs: Array, grad: Array) -> tuple[Array, ...]:
    return pg.vjp(lambda x, weights: grouped_mm(x, weights, offs), x, weights)[1](grad)


@rule("convolution")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    axes = weight.ndim - 2
    step, pad, spread, extra = (for_each(axes, x) for x in (stride, padding, dilation, output_padding))
    if transposed:
        return getattr(F, f"conv_transpose{axes}d")(x, weight, bias, step, pad, extra, groups, spread)
    return getattr(F, f"conv{axes}d")(x, weight, bias, step, pad, spread, groups)


def _softmax(function: Rule) -> Rule:
    def apply(x: Array, dim: int, dtype: Any = None) -> Array:
        """The core op's third argument is not a dtype, but says whether to give float32."""
        dtype = (pg.float32 if dtype else None) if isinstance(dtype, bool) else dtype
        return function(pg.atleast_1d(cast(x, dtype)), dim).reshape(x.shape)

    return apply


rule("_softmax softmax.int")(_softmax(F.softmax))
rule("_log_softmax log_softmax.int")(_softmax(F.log_softmax))


def _over_last_axes(norm: Rule, x: Array, count: int, weight: Array | None, bias: Array | None, eps: float) -> Array:
    rows = x.reshape((*x.shape[:-count], math.prod(x.shape[-count:])))
    return norm(rows, *(None if v is None else v.reshape(v.size) for v in (weight, bias)), eps=eps).reshape(x.shape)


def _statistics(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> tuple[Array, Array]:
    """The mean and the variance. Like any of our arrays, they cost nothing unless they are used."""
    wide = cast(x, widened(x.dtype))
    return pg.mean(wide, axes, keepdims=keepdims), pg.var(wide, axes, keepdims=keepdims)


def _own_statistics(norm: Op, x: Array, weight: Any, bias: Any, **attrs: Any) -> list[Array]:
    """From the same op as the layer's result, which the compiler then runs once."""
    affine = affine_operands(norm.name, x._value, 1, weight, bias)
    return [Array(each) for each in norm.all(x._value, *affine, **attrs)[1:]]


@rule("layer_norm")
def layer_norm(
    x: Array, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> Array:
    return _over_last_axes(F.layer_norm, x, len(shape), weight, bias, eps)


@rule("native_layer_norm")
def native_layer_norm(x: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    mean, variance = _statistics(x, tuple(range(-len(shape), 0)), keepdims=True)
    return layer_norm(x, shape, weight, bias, eps), mean, pg.rsqrt(variance + eps)


@rule("rms_norm")
def rms_norm(x: Array, shape: list[int], weight: Array | None = None, eps: float | None = None) -> Array:
    eps = float(pg.finfo(widened(x.dtype)).eps) if eps is None else eps
    return _over_last_axes(F.rms_norm, x, len(shape), weight, None, eps)


@rule("native_group_norm")
def native_group_norm(
    x: Array, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Array, ...]:
    mean, scale = _own_statistics(GROUP_NORM, x, weight, bias, groups=groups, eps=float(eps))
    return F.group_norm(x, groups, weight, bias, eps), mean[..., 0], scale[..., 0]


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    running: list[Any] = [None if old is None else old.copy() for old in (mean, variance)]
    out = F.batch_norm(x, running[0], running[1], weight, bias, training, momentum, eps)
    if not training:
        return out, pg.zeros(0), pg.zeros(0), *running
    mean, variance = _own_statistics(BATCH_NORM, x, weight, bias, eps=float(eps))
    return out, mean, pg.rsqrt(variance + eps), *running


@rule("_batch_norm_with_update_functional.default")
def batch_norm_with_update(x: Array, weight: Any, bias: Any, mean: Array, variance: Array, *options: float) -> Any:
    out, mean, scale, *running = batch_norm(x, weight, bias, mean, variance, True, *options)
    return out, mean, scale, pg.zeros(0, pg.uint8), *running


@rule("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_no_stats(x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


rule("scaled_dot_product_attention")(F.scaled_dot_product_attention)


@rule("cross_entropy_loss")
def cross_entropy(
    logits: Array, target: Array, weight: Any = None, reduction: int = 1, ignore_index: int = -100, smoothing: float = 0
) -> Array:
    return F.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction], label_smoothing=smoothing
    )
