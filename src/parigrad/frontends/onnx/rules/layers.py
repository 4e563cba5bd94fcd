"""Products, norms, softmax, attention and dropout. Those that have function bodies are here to reach fused kernels."""

import math
from collections.abc import Callable
from typing import Any, Literal

from parigrad.arrays import elementwise as ew
from parigrad.arrays import linalg, manipulation, random, reductions
from parigrad.arrays.array import Array
from parigrad.arrays.contraction import einsum
from parigrad.arrays.creation import arange, ones
from parigrad.arrays.matrix_products import addmm
from parigrad.core.dtypes import float32, float64, is_float, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_axis
from parigrad.frontends.onnx.rules.indexing import positions_along
from parigrad.frontends.onnx.rules.reductions import log_sum_exp
from parigrad.frontends.onnx.rules.shapes import padded
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import Number
from parigrad.nn import functional as F


@rule("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@rule("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    a, b, c = a.mT if transA and a.ndim > 1 else a, b.T if transB else b, c if beta else None
    if c is not None and is_float(a.dtype) and a.ndim == 2:
        return addmm(c, a, b, alpha=alpha, beta=beta)
    wide = widened(a.dtype) if is_float(a.dtype) else float64
    product = a @ b if alpha == 1 else (a @ b).astype(wide) * alpha
    if c is not None:
        product = product + (c if beta == 1 else c.astype(wide) * beta)
    return product if alpha == beta == 1 else product.astype(a.dtype)


@rule("Einsum")
def einstein_sum(*inputs: Array, equation: str) -> Array:
    result = einsum(equation.replace(" ", ""), *inputs)
    return result if is_float(result.dtype) else result.astype(inputs[0].dtype)


@rule("Det")
def determinant(x: Array) -> Array:
    return linalg.det(x)


def _rows(x: Array, axis: int) -> Array:
    """With the axes from this one on as one."""
    axis = as_axis(axis, x.ndim)
    return x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))


def _hardmax(x: Array, axis: int) -> Array:
    return (reductions.argmax(x, axis, keepdims=True) == positions_along(x.shape, as_axis(axis, x.ndim))).astype(
        x.dtype
    )


def _log_softmax(x: Array, axis: int) -> Array:
    wide = x.astype(widened(x.dtype))
    peak, rest = log_sum_exp(wide, (as_axis(axis, x.ndim),))
    return (wide - peak - rest).astype(x.dtype)


def _along_axis(function: Callable[[Array, int], Array]) -> Callable[..., Array]:
    def apply(x: Array, *, axis: int | None = None, version: int) -> Array:
        if version >= 13:
            return function(x, -1 if axis is None else axis)
        return function(_rows(x, 1 if axis is None else axis), -1).reshape(x.shape)

    return apply


rule("Softmax")(_along_axis(F.softmax))
rule("LogSoftmax")(_along_axis(_log_softmax))
rule("Hardmax")(_along_axis(_hardmax))


def _normalized(norm: Callable[..., Array], x: Array, scale: Array, bias: Array | None, axis: int, eps: float) -> Array:
    axis = as_axis(axis, x.ndim)
    if all(y is None or (y.shape == x.shape[axis:] and y.dtype == x.dtype) for y in (scale, bias)):
        weights = (None if y is None else y.ravel() for y in (scale, bias))
        return norm(_rows(x, axis), *weights, eps=eps).reshape(x.shape)
    result = norm(_rows(x, axis), eps=eps).reshape(x.shape).astype(scale.dtype) * scale
    return result if bias is None else result + bias


@rule("LayerNormalization", outputs=3)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int,
) -> Any:
    result = _normalized(F.layer_norm, x, scale, bias, axis, epsilon)
    if outputs == 1:
        return result
    wide, axes = x.astype(float32), tuple(range(as_axis(axis, x.ndim), x.ndim))
    return result, wide.mean(axes, keepdims=True), ew.rsqrt(wide.var(axes, keepdims=True) + epsilon)


@rule("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1) -> Array:
    return _normalized(F.rms_norm, x, scale, None, axis, epsilon)


@rule("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    version: int,
) -> Array:
    if version < 21:  # They were given for each group.
        scale, bias = (y.repeat(x.shape[1] // num_groups) for y in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@rule("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


@rule("BatchNormalization", outputs=3)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
    outputs: int,
) -> Any:
    """In training mode the new statistics are results, and the stored ones stay as they are."""
    if not training_mode:
        if outputs > 1:
            raise ArgumentError("it has the outputs of training mode, but is not in that mode.")
        return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon).astype(x.dtype)
    wide, axes = x.astype(widened(x.dtype)), (0, *range(2, x.ndim))
    pairs = (mean, wide.mean(axes)), (variance, wide.var(axes))
    running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]
    return F.batch_norm(x, None, None, scale, bias, True, eps=epsilon).astype(x.dtype), *running


@rule("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    wide = x.astype(widened(x.dtype))
    norm = linalg.vector_norm(wide, axis=axis, keepdims=True, ord=p)
    return (wide / ew.where(norm == 0, 1, norm)).astype(x.dtype)


@rule("LRN")
def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    squares = padded(ew.square(x.astype(widened(x.dtype))), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, n : n + x.shape[1]] for n in range(size))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)


@rule("Dropout", outputs=2)
def dropout(x: Array, ratio: Array | None = None, training: Number = False) -> Any:
    if not training:
        return x, ones(x.shape, bool)
    share = 0.5 if ratio is None else ratio.astype(float32)
    kept = random.uniform(x.shape) >= share
    return ew.where(kept, x / (1 - share), 0).astype(x.dtype), kept


@rule("Attention", outputs=3)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    is_causal: Flag = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Any:
    """`qk_matmul_output_mode` acts only on the fourth output. A node that has one runs by its function body."""
    is_packed, past = q.ndim == 3, 0
    if is_packed:
        counts = q_num_heads, kv_num_heads, kv_num_heads
        q, k, v = (
            x.reshape((*x.shape[:2], n, x.shape[2] // n)).swapaxes(1, 2) for x, n in zip((q, k, v), counts, strict=True)
        )
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        k, v = manipulation.concat([past_key, k], axis=2), manipulation.concat([past_value, v], axis=2)
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        mask = mask if mask.dtype == bool else mask.astype(q.dtype)
        hidden = False if mask.dtype == bool else -math.inf
        mask = padded(mask, [(0, keys - mask.shape[-1])], fill=hidden)
    causal = bool(is_causal)
    if causal and past + queries != keys:  # Ours aligns the last query with the last key.
        causal, seen = False, arange(keys) <= arange(queries)[:, None] + past
        mask = seen if mask is None else ew.where(seen, mask, hidden)
    options = {"scale": scale, "softcap": softcap or None, "causal": causal, "mask": mask}
    result = F.attention(q, k, v, layout="bhsd", **options)  # type: ignore[arg-type]
    if is_packed:
        result = result.swapaxes(1, 2).reshape((q.shape[0], queries, q.shape[1] * v.shape[3]))
    return result, k, v
