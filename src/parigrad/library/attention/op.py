"""Scaled dot-product attention and its derivative, on [batch, heads, length, width] views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, bool_, is_float, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import booleans, integers, sample, values
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import EXP, LOG, STOP_GRADIENT, TANH, WHERE
from parigrad.ops.sources import positions

SWAP_LENGTH_AND_HEADS = (0, 2, 1, 3)


def _by_head(x: Node, heads: int) -> Node:
    """[B,S,G,D] as wide [B,H,S,D], with each key head repeated for the query heads that share it."""
    batch, length, groups, width = x.shape
    x = x.wide().permute(*SWAP_LENGTH_AND_HEADS).reshape((batch, groups, 1, length, width))
    return x.broadcast_to((batch, groups, heads // groups, length, width)).reshape((batch, heads, length, width))


def _by_position(x: Node, like: Node) -> Node:
    """The transpose of `_by_head`."""
    batch, length, groups, width = like.shape
    grouped = x.reshape((batch, groups, x.shape[1] // groups, length, width)).sum(2)
    return grouped.permute(*SWAP_LENGTH_AND_HEADS).astype(like.dtype)


def _split(limits: Sequence[Any]) -> tuple[Any, Any]:
    """The mask and the lengths, or `None` for either."""
    by_axes = {x.ndim: x for x in limits}
    return by_axes.get(4), by_axes.get(1)


def _keys_read(x: Node, limits: Sequence[Node]) -> Node:
    """[B,S,G,D] with zeros from each length on, since a weight of zero would not hide a NaN."""
    if (lengths := _split(limits)[1]) is None:
        return x
    return WHERE(positions(x.shape, 1, x.device) < lengths.reshape((x.shape[0], 1, 1, 1)), x, 0)


def _products(q: Node, k: Node, scale: float) -> Node:
    return MATMUL(_by_head(q, q.shape[2]), _by_head(k, q.shape[2]).transposed()) * scale


def _scores(
    q: Node,
    k: Node,
    limits: Sequence[Node],
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    later: Node | None = None,
) -> Node:
    """If `q` is only a block of the queries, `later` counts those after it."""
    (mask, lengths), scores = _split(limits), _products(q, k, scale)
    if softcap is not None:
        scores = TANH(scores / softcap) * softcap
    if mask is not None:
        scores = WHERE(mask, scores, -np.inf) if mask.dtype is bool_ else scores + mask.astype(scores.dtype)
    length = k.shape[1] if lengths is None else lengths.maximum(0).minimum(k.shape[1]).reshape((q.shape[0], 1, 1, 1))
    query, key = (positions(scores.shape, axis, q.device) for axis in (2, 3))
    if causal:
        last = query + (length - q.shape[1])
        last = last if later is None else last - later
        return WHERE(key <= last if window is None else (key <= last) & (last - key < window), scores, -np.inf)
    return scores if lengths is None else WHERE(key < length, scores, -np.inf)


def softmax_and_logsumexp(scores: Node) -> tuple[Node, Node]:
    """Along the last axis, which the log lacks. Both are zeros where every score is minus infinity."""
    peak = STOP_GRADIENT(scores).max(-1, keepdims=True)
    empty = peak.equals(-np.inf)
    peak = WHERE(empty, 0, peak)
    weights = EXP(scores - peak)
    total = WHERE(empty, 1, weights.sum(-1, keepdims=True))
    return weights / total, (peak + LOG(total)).reshape(peak.shape[:-1])


def attention_weights(q: Node, k: Node, *limits: Node, **attrs: Any) -> tuple[Node, Node]:
    """The weights [B,H,T,S], stored, and the log of each denominator."""
    return softmax_and_logsumexp(_scores(q, _keys_read(k, limits), limits, **attrs))


def weighted_values(weights: Node, v: Node) -> Node:
    return MATMUL(weights, _by_head(v, weights.shape[1])).permute(*SWAP_LENGTH_AND_HEADS).astype(v.dtype)


def _attention(q: Node, k: Node, v: Node, *limits: Node, **attrs: Any) -> tuple[Node, Node]:
    weights, logsumexp = attention_weights(q, k, *limits, **attrs)
    return weighted_values(weights, _keys_read(v, limits)), logsumexp


def _score_gradient(
    q: Node, k: Node, v: Node, grad: Node, logsumexp: Node, delta: Node, limits: Sequence[Node], **attrs: Any
) -> tuple[Node, Node]:
    heads, column = q.shape[2], (*logsumexp.shape, 1)
    weights = EXP(_scores(q, k, limits, **attrs) - logsumexp.reshape(column))
    for_weights = MATMUL(_by_head(grad, heads), _by_head(v, heads).transposed())
    return weights, weights * (for_weights - delta.reshape(column))


def _attention_backward(
    q: Node, k: Node, v: Node, grad: Node, logsumexp: Node, delta: Node, *limits: Node, **attrs: Any
) -> tuple[Node, Node, Node]:
    heads, scale, k, v = q.shape[2], attrs["scale"], _keys_read(k, limits), _keys_read(v, limits)
    weights, for_scores = _score_gradient(q, k, v, grad, logsumexp, delta, limits, **attrs)
    if "softcap" in attrs:
        bent = TANH(_products(q, k, scale) / attrs["softcap"])
        for_scores = for_scores * (1 - bent * bent)
    return (
        _by_position(MATMUL(for_scores, _by_head(k, heads)) * scale, q),
        _by_position(MATMUL(for_scores.transposed(), _by_head(q, heads)) * scale, k),
        _by_position(MATMUL(weights.transposed(), _by_head(grad, heads)), v),
    )


def _vjp(grads: Sequence[Node | None], outs: Sequence[Node], *inputs: Node, **attrs: Any) -> list[Node | None]:
    (q, k, v, *limits), (out, logsumexp) = inputs, outs
    grad = out.filled(0) if grads[0] is None else grads[0]
    delta = (grad.wide() * out.wide()).sum(-1).permute(0, 2, 1)
    if grads[1] is not None:
        delta = delta - grads[1]
    cotangents: list[Node | None] = [*ATTENTION_BACKWARD.all(q, k, v, grad, logsumexp, delta, *limits, **attrs)]
    for node in limits:
        if is_float(node.dtype):
            read = _keys_read(k, limits), _keys_read(v, limits)
            cotangents.append(_score_gradient(q, *read, grad, logsumexp, delta, limits, **attrs)[1].astype(node.dtype))
        else:
            cotangents.append(None)
    return cotangents


def _reference(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *limits: np.ndarray,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
) -> Any:
    (mask, lengths), queries, keys = _split(limits), q.shape[1], k.shape[1]
    length = np.reshape(keys if lengths is None else lengths.clip(0, keys), (-1, 1, 1, 1))
    k, v = (np.where(np.arange(keys)[:, None, None] < length, x, 0) for x in (k, v))
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) * scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool_ else scores + mask
    age = (np.arange(queries)[:, None] + length - queries if causal else length - 1) - np.arange(keys)
    scores = np.where((age >= 0) & (age < (window or keys)), scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isneginf(peak), 0, peak))
    total = weights.sum(-1, keepdims=True)
    return (np.einsum("bhts,bshd->bthd", weights / np.where(total == 0, 1, total), v),)


def _sample(batch: int, lengths: Shape, heads: Shape, width: int, mask: Any = None, causal: bool = False) -> Any:
    q, kv = values(batch, lengths[0], heads[0], width), values(batch, lengths[1], heads[1], width)
    masks = [mask(batch, heads[0], *lengths)] if mask else []
    return sample(q, kv, kv, *masks, scale=width**-0.5, causal=causal)


# Gives the gradients of q, k and v. `delta` [B,H,T] is each query's sum of grad * out.
ATTENTION_BACKWARD = define_op(
    "attention_backward",
    "composite",
    lambda q, k, v, *_, **attrs: [q.type, k.type, v.type],
    decomposition=_attention_backward,
    batch=folding_examples("attention_backward"),
)
# q [B,T,H,D], k [B,S,G,D], v [B,S,G,E] and the limits, an optional mask [B,H,T,S] and then optional int64 lengths [B],
# give the output [B,T,H,E], and the log of each softmax's denominator [B,H,T], which is 0 for a query that sees no key.
# A length is clamped to the keys. The attributes `window` and `softcap` are absent unless they apply.
ATTENTION = define_op(
    "attention",
    "composite",
    lambda q, k, v, *limits, **attrs: [
        ((*q.shape[:3], v.shape[3]), q.dtype),
        ((q.shape[0], q.shape[2], q.shape[1]), widened(q.dtype)),
    ],
    reference=_reference,
    vjp=_vjp,
    decomposition=_attention,
    batch=folding_examples("attention"),
    dtypes=FLOATS,
    samples=[
        _sample(1, (3, 3), (2, 2), 4, causal=True),
        _sample(2, (5, 9), (4, 2), 8, causal=True),
        _sample(1, (9, 4), (1, 1), 5, causal=True),
        _sample(2, (7, 2), (2, 2), 8, mask=booleans),
        _sample(1, (37, 70), (2, 1), 24, mask=values),
        _sample(1, (128, 128), (2, 2), 32, causal=True),
        _sample(1, (150, 203), (2, 2), 64, causal=True),
        _sample(1, (70, 130), (1, 1), 128),
        sample(
            *(values(2, length, heads, 4) for length, heads in ((2, 2), (40, 1), (40, 1))),
            integers((2,), 5, 40),
            scale=0.5,
            causal=True,
            window=9,
            softcap=1.5,
        ),
    ],
    accuracy="accumulated",
)
