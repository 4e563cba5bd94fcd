"""Scaled dot-product attention and its derivative, on [batch, heads, length, width] views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, bool_, widened
from parigrad.core.shapes import Shape
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import EXP, LOG, STOP_GRADIENT, WHERE
from parigrad.ops.matmul import MATMUL
from parigrad.ops.registry import Node, define_op
from parigrad.ops.samples import booleans, sample, values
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


def _scores(q: Node, k: Node, mask: Sequence[Node], scale: float, causal: bool) -> Node:
    heads = q.shape[2]
    scores = MATMUL(_by_head(q, heads), _by_head(k, heads).transposed()) * scale
    for node in mask:
        scores = WHERE(node, scores, -np.inf) if node.dtype is bool_ else scores + node.astype(scores.dtype)
    if causal:
        query, key = (positions(scores.shape, axis, q.device) for axis in (2, 3))
        scores = WHERE(key <= query + (k.shape[1] - q.shape[1]), scores, -np.inf)
    return scores


def _attention(q: Node, k: Node, v: Node, *mask: Node, scale: float, causal: bool) -> tuple[Node, Node]:
    scores = _scores(q, k, mask, scale, causal)
    peak = STOP_GRADIENT(scores).max(-1, keepdims=True)
    empty = peak.equals(-np.inf)
    peak = WHERE(empty, 0, peak)
    weights = EXP(scores - peak)
    total = WHERE(empty, 1, weights.sum(-1, keepdims=True))
    out = MATMUL(weights / total, _by_head(v, q.shape[2])).permute(*SWAP_LENGTH_AND_HEADS).astype(q.dtype)
    return out, (peak + LOG(total)).reshape(peak.shape[:3])


def _score_gradient(
    q: Node, k: Node, v: Node, grad: Node, log_total: Node, pull: Node, mask: Sequence[Node], **attrs: Any
) -> tuple[Node, Node]:
    heads, column = q.shape[2], (*log_total.shape, 1)
    weights = EXP(_scores(q, k, mask, **attrs) - log_total.reshape(column))
    for_weights = MATMUL(_by_head(grad, heads), _by_head(v, heads).transposed())
    return weights, weights * (for_weights - pull.reshape(column))


def _attention_backward(
    q: Node, k: Node, v: Node, grad: Node, log_total: Node, pull: Node, *mask: Node, scale: float, causal: bool
) -> tuple[Node, Node, Node]:
    heads = q.shape[2]
    weights, for_scores = _score_gradient(q, k, v, grad, log_total, pull, mask, scale=scale, causal=causal)
    return (
        _by_position(MATMUL(for_scores, _by_head(k, heads)) * scale, q),
        _by_position(MATMUL(for_scores.transposed(), _by_head(q, heads)) * scale, k),
        _by_position(MATMUL(weights.transposed(), _by_head(grad, heads)), v),
    )


def _vjp(grads: Sequence[Node | None], outs: Sequence[Node], *inputs: Node, **attrs: Any) -> list[Node | None]:
    (q, k, v, *mask), (out, log_total) = inputs, outs
    grad = out.filled(0) if grads[0] is None else grads[0]
    pull = (grad.wide() * out.wide()).sum(-1).permute(0, 2, 1)
    if grads[1] is not None:
        pull = pull - grads[1]
    cotangents: list[Node | None] = [*ATTENTION_BACKWARD.all(q, k, v, grad, log_total, pull, *mask, **attrs)]
    for node in mask:
        if node.dtype is bool_:
            cotangents.append(None)
        else:
            cotangents.append(_score_gradient(q, k, v, grad, log_total, pull, mask, **attrs)[1].astype(node.dtype))
    return cotangents


def _reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, *mask: np.ndarray, scale: float, causal: bool) -> Any:
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) * scale
    for item in mask:
        scores = np.where(item, scores, -np.inf) if item.dtype == bool_ else scores + item
    if causal:
        scores = np.where(np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isneginf(peak), 0, peak))
    total = weights.sum(-1, keepdims=True)
    return (np.einsum("bhts,bshd->bthd", weights / np.where(total == 0, 1, total), v),)


def _sample(batch: int, lengths: Shape, heads: Shape, width: int, mask: Any = None, causal: bool = False) -> Any:
    q, kv = values(batch, lengths[0], heads[0], width), values(batch, lengths[1], heads[1], width)
    masks = [mask(batch, heads[0], *lengths)] if mask else []
    return sample(q, kv, kv, *masks, scale=width**-0.5, causal=causal)


# Gives the gradients of q, k and v. `pull` [B,H,T] is each query's sum of grad * out.
ATTENTION_BACKWARD = define_op(
    "attention_backward",
    "composite",
    lambda q, k, v, *_, **attrs: [q.type, k.type, v.type],
    twin=_attention_backward,
    batch=folding_examples("attention_backward"),
)
# q [B,T,H,D], k [B,S,G,D], v [B,S,G,E] and an optional mask [B,H,T,S] give the output [B,T,H,E], and the log of each
# softmax's denominator [B,H,T], which is 0 for a query that sees no key.
ATTENTION = define_op(
    "attention",
    "composite",
    lambda q, k, v, *mask, **attrs: [
        ((*q.shape[:3], v.shape[3]), q.dtype),
        ((q.shape[0], q.shape[2], q.shape[1]), widened(q.dtype)),
    ],
    reference=_reference,
    vjp=_vjp,
    twin=_attention,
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
    ],
    accuracy="accumulated",
)
