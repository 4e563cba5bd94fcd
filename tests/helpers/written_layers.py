"""Layers as people write them in plain ops. Each takes `xp` first, and runs in parigrad or in NumPy's float64."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.compiler.passes.simplify import simplify
from parigrad.compiler.patterns import FUSED_OPS, rewrite_patterns
from parigrad.parity.reference.graphs import with_bodies
from parigrad.tracing.to_graph import trace_to_graph

LOWEST_BFLOAT16 = -3.3895313892515355e38
HUGE_FILL = -(2.0**100)  # The same in every precision, so that scores tie alike.


class Form(NamedTuple):
    op: str
    function: Callable
    shapes: tuple
    library: Callable | None = None  # The call whose kernels it should get.


def ops_after_rewriting(function, *args):
    graph = rewrite_patterns(simplify(trace_to_graph(function, *args).closed()))
    return [node.op.name for node in with_bodies(graph)]


def fused_ops(function, *args):
    return sorted(name for name in ops_after_rewriting(function, *args) if name in FUSED_OPS)


def wide(x):
    return x if isinstance(x, np.ndarray) else x.astype(pg.float32)


def like(x, other):
    return x.astype(other.dtype)


def rsqrt(x):
    return 1 / np.sqrt(x) if isinstance(x, np.ndarray) else pg.rsqrt(x)


def erf(x):
    return np.vectorize(math.erf)(x) if isinstance(x, np.ndarray) else pg.erf(x)


def written_softmax(xp, x, axis=-1):
    weights = xp.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def softmax(x, axis=-1):
    return written_softmax(np, x, axis) if isinstance(x, np.ndarray) else F.softmax(x, axis)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def textbook_layer_norm(xp, x, w, b):
    return (x - mean(x)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def bert_layer_norm(xp, x, w, b):
    u = mean(x)
    return w * ((x - u) / xp.sqrt(mean((x - u) ** 2) + 1e-12)) + b


def aten_layer_norm(xp, x, w, b):
    d = wide(x) - wide(x).sum(-1)[..., None] * (1 / x.shape[-1])
    return like(b + d * rsqrt(1e-5 + (d * d).mean(-1))[..., None] * w, x)


def flax_layer_norm(xp, x, w, b):
    y = wide(x)
    variance = xp.maximum(0.0, mean(xp.square(y)) - xp.square(mean(y)))
    return like((y - mean(y)) * (rsqrt(variance + 1e-6) * w) + b, x)


def equinox_layer_norm(xp, x, w, b):
    return w * ((x - mean(x)) * rsqrt(xp.maximum(0.0, x.var(-1, keepdims=True)) + 1e-5)) + b


def channels_first_layer_norm(xp, x, w, b):
    d = x - mean(x, 1)
    return w[:, None] * (d / xp.sqrt(mean(d * d, 1) + 1e-6)) + b[:, None]


def llama_rms_norm(xp, x, w):
    y = wide(x)
    return w * like(y * rsqrt(mean(y**2) + 1e-6), x)


def log_softmax(xp, x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


def log_softmax_by_logsumexp(xp, x):
    peak = x.max(-1, keepdims=True)
    return x - (peak + xp.log(xp.exp(x - peak).sum(-1, keepdims=True)))


def jax_softmax(xp, x):
    peak = x.max(-1, keepdims=True)
    weights = xp.exp(wide(x) - wide(peak if xp is np else pg.stop_gradient(peak)))
    return like(weights * (1 / weights.sum(-1)[..., None]), x)


def rotate_half(xp, x):
    half = x.shape[-1] // 2
    return xp.concat([-x[..., half:], x[..., :half]], axis=-1)


def llama_rope(xp, x, cos, sin):
    x = x.swapaxes(1, 2)
    return (x * cos[:, None] + rotate_half(xp, x) * sin[:, None]).swapaxes(1, 2)


def gptj_rope(xp, x, cos, sin):
    rotated = xp.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)
    return x * xp.repeat(cos, 2, -1)[:, None] + xp.repeat(sin, 2, -1)[:, None] * rotated


def halves_rope(xp, x, cos, sin, sign=1):
    (a, b), cos, sin = xp.split(x, 2, axis=-1), cos[:, None], sin[:, None]
    if sign < 0:
        return xp.concat([a * cos + b * sin, a * (-sin) + b * cos], axis=-1)
    return xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)


def pairs_rope(xp, x, cos, sin):
    pairs, cos, sin = wide(x).reshape(*x.shape[:-1], -1, 2), cos[:, None], sin[:, None]
    a, b = pairs[..., 0], pairs[..., 1]
    return like(xp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape), x)


def strided_rope(xp, x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return xp.stack([cos * a - sin * b, sin * a + cos * b], axis=-1).reshape(x.shape)


def partial_rope(xp, x, cos, sin):
    turned = x[..., :8]
    return xp.concat([turned * cos[:, None] + rotate_half(xp, turned) * sin[:, None], x[..., 8:]], axis=-1)


def partial_halves_rope(xp, x, cos, sin):
    a, b, cos, sin = x[..., :4], x[..., 4:8], cos[:, None], sin[:, None]
    return xp.concat([a * cos - b * sin, b * cos + a * sin, x[..., 8:]], axis=-1)


def heads_first(function):
    """From [batch, length, heads, width] and back, as a model's projections give and take them."""

    def attention(xp, q, k, v, *rest, **options):
        return function(xp, *(x.swapaxes(1, 2) for x in (q, k, v)), *rest, **options).swapaxes(1, 2)

    return attention


def lower_triangle(xp, scores):
    queries, keys = scores.shape[-2:]
    return xp.tril(xp.ones((queries, keys)), keys - queries)


@heads_first
def nanogpt_attention(xp, q, k, v):
    scores, length = (q @ k.mT) * (1 / math.sqrt(k.shape[-1])), q.shape[2]
    buffer = xp.tril(xp.ones((512, 512))).reshape(1, 1, 512, 512)
    return softmax(xp.where(buffer[:, :, :length, :length] == 0, -math.inf, scores)) @ v


@heads_first
def filled_attention(xp, q, k, v):
    scores = q @ k.mT / math.sqrt(k.shape[-1])
    return written_softmax(xp, xp.where(lower_triangle(xp, scores) > 0, scores, -1e4)) @ v


@heads_first
def scaled_late_attention(xp, q, k, v):
    scores = q @ k.mT
    later = xp.triu(xp.ones(scores.shape[-2:], dtype=xp.bool), 1)
    return softmax(xp.where(later, -math.inf, scores) / k.shape[-1] ** 0.5) @ v


def repeat_kv(xp, x, times):
    batch, groups, length, width = x.shape
    spread = xp.broadcast_to(x[:, :, None], (batch, groups, times, length, width))
    return spread.reshape(batch, groups * times, length, width)


@heads_first
def llama_attention(xp, q, k, v):
    k, v = (repeat_kv(xp, x, q.shape[1] // x.shape[1]) for x in (k, v))
    mask = xp.triu(xp.full((q.shape[2], k.shape[2]), -math.inf, dtype=q.dtype), 1)
    return like(softmax(wide(q @ k.mT * q.shape[-1] ** -0.5 + mask)), q) @ v


@heads_first
def bert_attention(xp, q, k, v, keep):
    mask = (1.0 - like(keep > 0, q)[:, None, None]) * LOWEST_BFLOAT16
    return softmax(q @ k.mT / math.sqrt(q.shape[-1]) + mask) @ v


@heads_first
def dropped_attention(xp, q, k, v, draws):
    weights = softmax(q @ k.mT / 4)
    return (like(wide(weights) * 1.25, weights) * like(draws > 0, weights)) @ v


@heads_first
def multiplied_attention(xp, q, k, v, bias, draws):
    """As PyTorch writes dropout, on weights whose batch and heads are one axis."""
    weights = softmax(q @ k.mT + bias).reshape(-1, q.shape[2], k.shape[2])
    weights = weights * like(draws.reshape(weights.shape) > 0, weights) / 0.5
    return (weights @ v.reshape(-1, *v.shape[2:])).reshape(q.shape)


def flax_attention(xp, q, k, v, keep, fill=LOWEST_BFLOAT16):
    scores = xp.einsum("...qhd,...khd->...hqk", q / math.sqrt(q.shape[-1]), k)
    return xp.einsum("...hqk,...khd->...qhd", softmax(xp.where(keep > 0, scores, fill)), v)


def grouped_attention(xp, q, k, v):
    batch, length, heads, width = q.shape
    scores = xp.einsum("btkgd,bskd->bkgts", q.reshape(batch, length, k.shape[2], -1, width), k) * 0.25
    is_seen = xp.arange(length)[:, None] >= xp.arange(length)
    return xp.einsum("bkgts,bskd->btkgd", softmax(xp.where(is_seen, scores, -math.inf)), v).reshape(q.shape)


def keys_first_attention(xp, q, k, v):
    weights = written_softmax(xp, xp.einsum("bjhd,bihd->bijh", k, q) / 4, axis=2)
    return xp.einsum("bjhd,bijh->bihd", v, weights)


@heads_first
def bart_attention(xp, q, k, v, bias):
    (batch, heads, length, width), flat = q.shape, (-1, *q.shape[2:])
    scores = (q * width**-0.5).reshape(flat) @ k.reshape(flat).mT
    scores = (scores.reshape(batch, heads, length, length) + bias).reshape(-1, length, length)
    return (softmax(scores) @ v.reshape(flat)).reshape(q.shape)


@heads_first
def gemma_attention(xp, q, k, v, bias):
    scores = xp.tanh(q @ k.mT * 0.25 / 3.0) * 3.0 + bias
    return softmax(xp.where(lower_triangle(xp, scores) == 1, scores, -math.inf)) @ v


@heads_first
def padded_attention(xp, q, k, v, keep):
    scores = xp.where((keep > 0)[:, None, None], q @ k.mT * 0.25, -1e9)
    return softmax(xp.where(lower_triangle(xp, scores) == 0, -1e9, scores)) @ v


@heads_first
def gpt2_attention(xp, q, k, v, keep, stored=None, fill=LOWEST_BFLOAT16):
    """Padding is added after the causal fill, so a query of padding shares its weight with the keys after it."""
    scores = q @ k.mT * 0.25
    is_seen = lower_triangle(xp, scores) > 0
    is_seen = is_seen if stored is None else is_seen & (stored > -2.5) | (stored > 100)
    padding = like(xp.where(keep > -1, 0.0, HUGE_FILL), q)[:, None, None]
    return softmax(xp.where(is_seen, scores, fill) + padding) @ v


@heads_first
def biased_attention(xp, q, k, v, keep, bias, fill=-1e9, is_bias_last=False):
    scores, is_seen = q @ k.mT * 0.25, keep > -1
    if keep.shape[-2] > 1:
        is_seen = is_seen & (lower_triangle(xp, scores) > 0) | (keep > 100)
    return (
        softmax(xp.where(is_seen, scores, fill) + bias if is_bias_last else xp.where(is_seen, scores + bias, fill)) @ v
    )


@heads_first
def tempered_attention(xp, q, k, v, temperature):
    return softmax(q @ k.mT * temperature) @ v


ROWS, VECTOR = (3, 5, 40), (40,)
AFFINE, HEADS, GROUPS = (ROWS, VECTOR, VECTOR), (2, 40, 4, 16), (2, 40, 2, 16)
QKV, TABLE = (HEADS,) * 3, (40, 8)
TANH_SLOPE = math.sqrt(2 / math.pi)
tanh_gelu, causal_attention = partial(F.gelu, approximate="tanh"), partial(F.attention, causal=True)

FORMS = {
    "textbook layer norm": Form("norm", textbook_layer_norm, AFFINE, F.layer_norm),
    "BERT's layer norm": Form("norm", bert_layer_norm, AFFINE, F.layer_norm),
    "ATen's layer norm": Form("norm", aten_layer_norm, AFFINE, F.layer_norm),
    "Flax's layer norm": Form("norm", flax_layer_norm, AFFINE),
    "Equinox's layer norm": Form("norm", equinox_layer_norm, AFFINE, F.layer_norm),
    "layer norm of channels": Form("norm", channels_first_layer_norm, ((3, 40, 5), VECTOR, VECTOR), F.layer_norm_2d),
    "layer norm of two axes": Form(
        "norm", lambda xp, x, w: w * (x - mean(x, (1, 2))) * x.var((1, 2), keepdims=True) ** -0.5, (ROWS, ROWS[1:])
    ),
    "layer norm of one row": Form("norm", textbook_layer_norm, ((1, 1, 40), VECTOR, VECTOR), F.layer_norm),
    "Llama's RMS norm": Form("norm", llama_rms_norm, (ROWS, VECTOR), F.rms_norm),
    "Gemma's RMS norm": Form("norm", lambda xp, x, w: x * (mean(x * x) + 1e-6) ** -0.5 * (1 + w), (ROWS, VECTOR)),
    "bare RMS norm": Form("norm", lambda xp, x: x / xp.sqrt(mean(xp.square(x)) + 1e-6), (ROWS,), F.rms_norm),
    "softmax": Form("softmax", written_softmax, (ROWS,), F.softmax),
    "softmax along a middle axis": Form(
        "softmax", partial(written_softmax, axis=1), (ROWS,), partial(F.softmax, axis=1)
    ),
    "JAX's softmax": Form("softmax", jax_softmax, (ROWS,), F.softmax),
    "log-softmax": Form("log_softmax", log_softmax, (ROWS,), F.log_softmax),
    "log-softmax by logsumexp": Form("log_softmax", log_softmax_by_logsumexp, (ROWS,), F.log_softmax),
    "BERT's GELU": Form("gelu", lambda xp, x: x * 0.5 * (1.0 + erf(x / math.sqrt(2.0))), (ROWS,), F.gelu),
    "ONNX's GELU": Form("gelu", lambda xp, x: (erf(0.7071067811865476 * x) + 1) * x / 2, (ROWS,), F.gelu),
    "GELU with NumPy's scalars": Form("gelu", lambda xp, x: x * (0.5 + 0.5 * erf(x / np.sqrt(np.float32(2)))), (ROWS,)),
    "GPT-2's GELU": Form(
        "gelu", lambda xp, x: 0.5 * x * (1.0 + xp.tanh(TANH_SLOPE * (x + 0.044715 * x**3.0))), (ROWS,), tanh_gelu
    ),
    "fast GELU": Form(
        "gelu", lambda xp, x: x * (0.5 * (1 + xp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))), (ROWS,), tanh_gelu
    ),
    "Llama's rope": Form("rope", llama_rope, (HEADS, (2, 40, 16), (2, 40, 16))),
    "rope with heads first": Form(
        "rope", lambda xp, x, cos, sin: cos * x + sin * rotate_half(xp, x), ((2, 4, 40, 16), (40, 16), (40, 16))
    ),
    "GPT-J's rope": Form("rope", gptj_rope, (HEADS, TABLE, TABLE)),
    "rope on halves": Form("rope", halves_rope, (HEADS, TABLE, TABLE), F.rope),
    "rope that turns back": Form("rope", partial(halves_rope, sign=-1), (HEADS[1:], TABLE, TABLE)),
    "rope on pairs": Form("rope", pairs_rope, (HEADS, TABLE, TABLE), partial(F.rope, interleaved=True)),
    "rope on the first features": Form("rope", partial_rope, (HEADS, TABLE, TABLE)),
    "rope on the first features' halves": Form("rope", partial_halves_rope, (HEADS, (40, 4), (40, 4)), F.rope),
    "rope without heads": Form("rope", strided_rope, ((2, 40, 16), TABLE, TABLE)),
    "nanoGPT's attention": Form("attention", nanogpt_attention, QKV, causal_attention),
    "attention with a finite fill": Form("attention", filled_attention, QKV),
    "attention on cached keys": Form("attention", filled_attention, ((2, 3, 4, 16), *[(2, 70, 4, 16)] * 2)),
    "attention scaled after its mask": Form("attention", scaled_late_attention, QKV, causal_attention),
    "Llama's attention": Form("attention", llama_attention, (HEADS, GROUPS, GROUPS), causal_attention),
    "BERT's attention": Form("attention", bert_attention, (*QKV, (2, 40))),
    "attention with dropout": Form("attention", dropped_attention, (*QKV, (2, 4, 40, 40))),
    "attention with shared dropout": Form("attention", dropped_attention, (*QKV, (40, 40))),
    "attention with PyTorch's dropout": Form("attention", multiplied_attention, (*QKV, (4, 40, 40), (2, 4, 40, 40))),
    "Flax's attention": Form("attention", flax_attention, (*QKV, (2, 1, 40, 40))),
    "attention with a boolean mask": Form("attention", partial(flax_attention, fill=-math.inf), (*QKV, (40, 40))),
    "one query on many keys": Form(
        "attention", partial(flax_attention, fill=-math.inf), ((2, 1, 2, 16), *[(2, 600, 2, 16)] * 2, (2, 1, 1, 600))
    ),
    "grouped attention by einsum": Form("attention", grouped_attention, (HEADS, GROUPS, GROUPS)),
    "attention with keys first": Form("attention", keys_first_attention, QKV, F.attention),
    "BART's attention": Form("attention", bart_attention, (*QKV, (2, 1, 40, 40))),
    "Gemma's attention with a bias": Form("attention", gemma_attention, (*QKV, (4, 40, 40))),
    "causal attention with padding": Form("attention", padded_attention, (*QKV, (2, 40))),
    "GPT-2's attention": Form("attention", partial(gpt2_attention, fill=HUGE_FILL), (*QKV, (2, 40))),
    "GPT-2's attention with a stored mask": Form("attention", gpt2_attention, (*QKV, (2, 40), (40, 40))),
    "T5's attention": Form("attention", biased_attention, (*QKV, (2, 1, 1, 40), (4, 40, 40))),
    "decoding with a mask and a bias": Form(
        "attention", biased_attention, ((2, 1, 2, 16), *[(2, 600, 2, 16)] * 2, (2, 1, 1, 600), (2, 1, 600))
    ),
    "attention with a learned scale": Form("attention", tempered_attention, (*QKV, (4, 1, 1))),
    "attention with one head": Form("attention", lambda xp, q, k, v: softmax(q @ k.mT / 4) @ v, (ROWS,) * 3),
    "attention on matrices": Form("attention", lambda xp, q, k, v: softmax(q @ k.T) @ v, ((7, 8), (9, 8), (9, 3))),
}

LONG = ((2, 130, 2, 8),) * 3


@heads_first
def buffered_attention(xp, q, k, v, keep, fill=None):
    """The mask is causal only if `keep` is positive there, which shows at run time."""
    scores = q @ k.mT * 0.25
    is_seen = (lower_triangle(xp, scores) > 0) & (keep > -2.5) | (keep > 100)
    masked = scores + like(xp.where(is_seen, 0.0, -1e9), q) if fill is None else xp.where(is_seen, scores, fill)
    return softmax(masked) @ v


# So long that kernels skip the keys after the diagonal, where that changes nothing.
FORMS |= {
    "long causal attention": Form("attention", nanogpt_attention, LONG),
    "long attention with a finite fill": Form("attention", filled_attention, LONG),
    "long additive attention": Form("attention", llama_attention, LONG),
    "long attention with padding": Form("attention", padded_attention, (*LONG, (2, 130))),
    "long attention with a stored mask": Form(
        "attention", partial(buffered_attention, fill=-math.inf), (*LONG, (130, 130))
    ),
    "long GPT-2 attention": Form("attention", partial(gpt2_attention, fill=HUGE_FILL), (*LONG, (2, 130))),
    "long attention with a stored mask and ALiBi": Form(
        "attention", partial(biased_attention, fill=-math.inf), (*LONG, (130, 130), (2, 1, 130))
    ),
    "long attention with a bias after a stored mask": Form(
        "attention", partial(biased_attention, fill=-1e4, is_bias_last=True), (*LONG, (130, 130), (2, 1, 130))
    ),
    "long attention with a stored bias": Form("attention", buffered_attention, (*LONG, (130, 130))),
}
