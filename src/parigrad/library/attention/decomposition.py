"""Attention and its derivative in plain ops, which is what they mean and what runs where no kernel fits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from parigrad.core.dtypes import bool_
from parigrad.graph.op import Node
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.dropout import seeds, survives
from parigrad.ops.elementwise import EXP, LOG, STOP_GRADIENT, TANH, WHERE
from parigrad.ops.sources import positions

SWAP_LENGTH_AND_HEADS = (0, 2, 1, 3)


def dropout_arguments(key: Node, rate: float, q: Node, k: Node) -> dict[str, Any]:
    """The op's operands and attribute, for arrays of [batch, length, heads, width]."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    query_seeds, key_seeds = seeds(key, (batch, heads, queries), (batch, heads, keys))
    return {"query_seeds": query_seeds, "key_seeds": key_seeds, "dropout": rate}


def survivors(query_seeds: Any, key_seeds: Any, dropout_mask: Any, rate: float | None) -> Any:
    """[..., queries, keys], for nodes or NumPy's arrays. `None` if there is no dropout."""
    if rate is None:
        return dropout_mask
    *leading, keys = key_seeds.shape
    return survives(query_seeds.reshape((*query_seeds.shape, 1)), key_seeds.reshape((*leading, 1, keys)), rate)


def survivor_scale(rate: float | None, dropout_scale: Any) -> Any:
    """From the op's two attributes, of which it has at most one."""
    return dropout_scale if rate is None else 1 / (1 - rate) if rate < 1 else 0.0


def after_dropout(
    x: Node,
    query_seeds: Node | None = None,
    key_seeds: Node | None = None,
    dropout_mask: Node | None = None,
    dropout: float | None = None,
    dropout_scale: float | Node | None = None,
    **_: Any,
) -> Node:
    """Weights [B,H,T,S], or their gradients."""
    kept = survivors(query_seeds, key_seeds, dropout_mask, dropout)
    return x if kept is None else WHERE(kept, x * survivor_scale(dropout, dropout_scale), 0)


def number_names(attrs: Mapping[str, Any]) -> list[str]:
    """The attributes whose values the operand `numbers` holds, in its order."""
    return [name for name in ("scale", "softcap", "fill", "dropout_scale") if attrs.get(name) is not None]


def _with_numbers(attrs: dict[str, Any], numbers: Node | None) -> dict[str, Any]:
    if numbers is None:
        return attrs
    columns = STOP_GRADIENT(numbers).reshape((*numbers.shape, 1, 1))
    return attrs | {name: columns.slice(1, place, 1) for place, name in enumerate(number_names(attrs))}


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


def _keys_read(x: Node, kv_length: Node | None) -> Node:
    """[B,S,G,D] with zeros from each length on, since a weight of zero would not hide a NaN."""
    if kv_length is None:
        return x
    return WHERE(positions(x.shape, 1, x.device) < kv_length.reshape((x.shape[0], 1, 1, 1)), x, 0)


def _products(q: Node, k: Node, scale: float | Node) -> Node:
    return MATMUL(_by_head(q, q.shape[2]), _by_head(k, q.shape[2]).transposed()) * scale


def _kept_and_added(mask: Node | None, keep: Node | None) -> tuple[Node | None, Node | None]:
    """The op's boolean mask and its float one."""
    return (mask, None) if mask is not None and mask.dtype is bool_ else (keep, mask)


def masked_scores(
    scores: Node,
    mask: Node | None,
    lengths: Node | None,
    causal: bool,
    window: int | None = None,
    fill: float | Node | None = None,
    adds_fill: bool = False,
    adds_mask_last: bool = False,
    keep: Node | None = None,
    later: Node | None = None,
    **_: Any,
) -> Node:
    """If these are the scores of only a block of the queries, `later` counts those after it."""
    batch, (queries, keys), hidden = scores.shape[0], scores.shape[2:], fill or -math.inf
    keep, bias = _kept_and_added(mask, keep)
    if bias is not None and not adds_mask_last:
        scores = scores + bias.astype(scores.dtype)
    if keep is not None:
        scores = WHERE(keep, scores, hidden)
    length = keys if lengths is None else lengths.maximum(0).minimum(keys).reshape((batch, 1, 1, 1))
    query, key = (positions(scores.shape, axis, scores.device) for axis in (2, 3))
    if causal:
        last = query + (length - queries)
        last = last if later is None else last - later
        is_seen = key <= last if window is None else (key <= last) & (last - key < window)
        scores = WHERE(is_seen, scores, scores + hidden if adds_fill else hidden)
    elif lengths is not None:
        scores = WHERE(key < length, scores, -np.inf)
    return scores + bias.astype(scores.dtype) if bias is not None and adds_mask_last else scores


def _scores(q: Node, k: Node, mask: Node | None, lengths: Node | None, keep: Node | None, **attrs: Any) -> Node:
    scores = _products(q, k, attrs["scale"])
    if (softcap := attrs.get("softcap")) is not None:
        scores = TANH(scores / softcap) * softcap
    return masked_scores(scores, mask, lengths, keep=keep, **attrs)


def softmax_and_statistics(
    scores: Node, as_written: bool = False, keeps_row_max: bool = False, **_: Any
) -> tuple[Node, ...]:
    """The weights along the last axis, then the op's statistics, which lack that axis.

    Where every score is minus infinity all are zeros. `as_written`, the weights are then NaN, and the logsumexp is
    minus infinity.
    """
    peak = STOP_GRADIENT(scores).max(-1, keepdims=True)
    empty = peak.equals(-np.inf)
    peak = WHERE(empty, 0, peak)
    weights = EXP(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = total if as_written else WHERE(empty, 1, total)
    statistics = (LOG(total), peak) if keeps_row_max else (peak + LOG(total),)
    return weights / total, *(x.reshape(peak.shape[:-1]) for x in statistics)


def attention_weights(
    q: Node, k: Node, mask: Node | None = None, kv_length: Node | None = None, keep: Node | None = None, **attrs: Any
) -> tuple[Node, ...]:
    """The weights [B,H,T,S], stored, then the statistics."""
    return softmax_and_statistics(_scores(q, _keys_read(k, kv_length), mask, kv_length, keep, **attrs), **attrs)


def _weighted_values(weights: Node, v: Node) -> Node:
    return MATMUL(weights, _by_head(v, weights.shape[1])).permute(*SWAP_LENGTH_AND_HEADS).astype(v.dtype)


def decomposed_attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    kv_length: Node | None,
    may_skip: Node | None,
    keep: Node | None,
    numbers: Node | None,
    query_seeds: Node | None,
    key_seeds: Node | None,
    dropout_mask: Node | None,
    **attrs: Any,
) -> tuple[Node, ...]:
    attrs = _with_numbers(attrs, numbers)
    weights, *statistics = attention_weights(q, k, mask, kv_length, keep, **attrs)
    weights = after_dropout(weights, query_seeds, key_seeds, dropout_mask, **attrs)
    return _weighted_values(weights, _keys_read(v, kv_length)), *statistics


def _score_gradient(
    scores: Node,
    v: Node,
    grad: Node,
    logsumexp: Node,
    delta: Node,
    row_max: Node | None,
    query_seeds: Node | None,
    key_seeds: Node | None,
    dropout_mask: Node | None,
    **attrs: Any,
) -> tuple[Node, Node]:
    """The weights after dropout, and the gradient of the masked scores."""
    heads, column = grad.shape[2], (*logsumexp.shape, 1)
    if row_max is not None:
        scores = scores - STOP_GRADIENT(row_max).reshape(column)
        scores = scores - STOP_GRADIENT(scores).maximum(0)  # As in `Scores.below_row_max`.
    weights = EXP(scores - logsumexp.reshape(column))
    for_weights = MATMUL(_by_head(grad, heads), _by_head(v, heads).transposed())
    dropped, for_weights = (
        after_dropout(x, query_seeds, key_seeds, dropout_mask, **attrs) for x in (weights, for_weights)
    )
    return dropped, weights * (for_weights - delta.reshape(column))


def _unless_filled(slopes: Node, mask: Node | None, keep: Node | None, **attrs: Any) -> Node:
    """A score that a finite `fill` replaced has weight, but no slope."""
    if "fill" not in attrs or attrs.get("adds_fill"):
        return slopes
    filled = masked_scores(slopes.filled(0), _kept_and_added(mask, keep)[0], None, **attrs)
    return WHERE(filled.equals(0), slopes, 0)


def decomposed_backward(
    q: Node,
    k: Node,
    v: Node,
    grad: Node,
    logsumexp: Node,
    delta: Node,
    mask: Node | None,
    kv_length: Node | None,
    may_skip: Node | None,
    keep: Node | None,
    row_max: Node | None,
    numbers: Node | None,
    query_seeds: Node | None,
    key_seeds: Node | None,
    dropout_mask: Node | None,
    **attrs: Any,
) -> tuple[Node, Node, Node]:
    attrs = _with_numbers(attrs, numbers)
    heads, scale, k, v = q.shape[2], attrs["scale"], _keys_read(k, kv_length), _keys_read(v, kv_length)
    scores = _scores(q, k, mask, kv_length, keep, **attrs)
    weights, for_scores = _score_gradient(
        scores, v, grad, logsumexp, delta, row_max, query_seeds, key_seeds, dropout_mask, **attrs
    )
    for_scores = _unless_filled(for_scores, mask, keep, **attrs)
    if "softcap" in attrs:
        bent = TANH(_products(q, k, scale) / attrs["softcap"])
        for_scores = for_scores * (1 - bent * bent)
    return (
        _by_position(MATMUL(for_scores, _by_head(k, heads)) * scale, q),
        _by_position(MATMUL(for_scores.transposed(), _by_head(q, heads)) * scale, k),
        _by_position(MATMUL(weights.transposed(), _by_head(grad, heads)), v),
    )


def decomposed_mask_backward(
    q: Node,
    k: Node,
    v: Node,
    grad: Node,
    logsumexp: Node,
    delta: Node,
    mask: Node,
    kv_length: Node | None,
    may_skip: Node | None,
    keep: Node | None,
    row_max: Node | None,
    numbers: Node | None,
    query_seeds: Node | None,
    key_seeds: Node | None,
    dropout_mask: Node | None,
    summed: tuple[int, ...] = (),
    **attrs: Any,
) -> Node:
    attrs = _with_numbers(attrs, numbers)
    scores, v = _scores(q, _keys_read(k, kv_length), mask, kv_length, keep, **attrs), _keys_read(v, kv_length)
    slopes = _score_gradient(scores, v, grad, logsumexp, delta, row_max, query_seeds, key_seeds, dropout_mask, **attrs)[
        1
    ]
    slopes = slopes if attrs.get("adds_mask_last") else _unless_filled(slopes, mask, keep, **attrs)
    return slopes.sum(summed, keepdims=True).astype(mask.dtype)
