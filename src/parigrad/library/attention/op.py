"""Scaled dot-product attention and its derivative, on [batch, heads, length, width] views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, bool_, float32, int64, is_float, widened
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Shape, broadcast_shapes
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import booleans, integers, sample, values
from parigrad.graph.schema import (
    BOOL,
    FLAG,
    POSITIVE,
    SHAPE,
    check_dtype,
    check_products,
    check_shape,
    check_type,
    check_widens_to,
    number,
)
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.elementwise import EXP, LOG, STOP_GRADIENT, TANH, WHERE
from parigrad.ops.sources import positions
from parigrad.ops.views import BROADCAST

SWAP_LENGTH_AND_HEADS = (0, 2, 1, 3)
_TIES_BELOW = -1024.0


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


def _products(q: Node, k: Node, scale: float) -> Node:
    return MATMUL(_by_head(q, q.shape[2]), _by_head(k, q.shape[2]).transposed()) * scale


def masked_scores(
    scores: Node,
    mask: Node | None,
    lengths: Node | None,
    causal: bool,
    window: int | None = None,
    fill: float | None = None,
    adds_fill: bool = False,
    later: Node | None = None,
    **_: Any,
) -> Node:
    """If these are the scores of only a block of the queries, `later` counts those after it."""
    batch, (queries, keys), hidden = scores.shape[0], scores.shape[2:], fill or -math.inf
    if mask is not None:
        scores = WHERE(mask, scores, hidden) if mask.dtype is bool_ else scores + mask.astype(scores.dtype)
    length = keys if lengths is None else lengths.maximum(0).minimum(keys).reshape((batch, 1, 1, 1))
    query, key = (positions(scores.shape, axis, scores.device) for axis in (2, 3))
    if causal:
        last = query + (length - queries)
        last = last if later is None else last - later
        is_seen = key <= last if window is None else (key <= last) & (last - key < window)
        return WHERE(is_seen, scores, scores + hidden if adds_fill else hidden)
    return scores if lengths is None else WHERE(key < length, scores, -np.inf)


def _scores(q: Node, k: Node, mask: Node | None, lengths: Node | None, **attrs: Any) -> Node:
    scores = _products(q, k, attrs["scale"])
    if (softcap := attrs.get("softcap")) is not None:
        scores = TANH(scores / softcap) * softcap
    return masked_scores(scores, mask, lengths, **attrs)


def softmax_and_logsumexp(scores: Node, as_written: bool = False) -> tuple[Node, Node]:
    """Along the last axis, which the log lacks. Where every score is minus infinity both are zeros.

    `as_written`, the weights are then NaN, and the log is minus infinity.
    """
    peak = STOP_GRADIENT(scores).max(-1, keepdims=True)
    empty = peak.equals(-np.inf)
    peak = WHERE(empty, 0, peak)
    weights = EXP(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = total if as_written else WHERE(empty, 1, total)
    return weights / total, (peak + LOG(total)).reshape(peak.shape[:-1])


def attention_weights(
    q: Node, k: Node, mask: Node | None = None, kv_length: Node | None = None, **attrs: Any
) -> tuple[Node, Node]:
    """The weights [B,H,T,S], stored, and the log of each denominator."""
    return softmax_and_logsumexp(
        _scores(q, _keys_read(k, kv_length), mask, kv_length, **attrs), attrs.get("as_written", False)
    )


def weighted_values(weights: Node, v: Node) -> Node:
    return MATMUL(weights, _by_head(v, weights.shape[1])).permute(*SWAP_LENGTH_AND_HEADS).astype(v.dtype)


def _attention(
    q: Node, k: Node, v: Node, mask: Node | None, kv_length: Node | None, may_skip: Node | None, **attrs: Any
) -> tuple[Node, Node]:
    weights, logsumexp = attention_weights(q, k, mask, kv_length, **attrs)
    return weighted_values(weights, _keys_read(v, kv_length)), logsumexp


def _score_gradient(
    scores: Node, v: Node, grad: Node, logsumexp: Node, delta: Node, mask: Node | None, **attrs: Any
) -> tuple[Node, Node]:
    heads, column = grad.shape[2], (*logsumexp.shape, 1)
    weights = EXP(scores - logsumexp.reshape(column))
    for_weights = MATMUL(_by_head(grad, heads), _by_head(v, heads).transposed())
    for_scores = weights * (for_weights - delta.reshape(column))
    if "fill" in attrs and not attrs.get("adds_fill"):  # A score that it replaced has weight, but no slope.
        filled = masked_scores(scores.filled(0), mask if mask and mask.dtype is bool_ else None, None, **attrs)
        for_scores = WHERE(filled.equals(0), for_scores, 0)
    return weights, for_scores


def _attention_backward(
    q: Node,
    k: Node,
    v: Node,
    grad: Node,
    logsumexp: Node,
    delta: Node,
    mask: Node | None,
    kv_length: Node | None,
    may_skip: Node | None,
    **attrs: Any,
) -> tuple[Node, Node, Node]:
    heads, scale, k, v = q.shape[2], attrs["scale"], _keys_read(k, kv_length), _keys_read(v, kv_length)
    scores = _scores(q, k, mask, kv_length, **attrs)
    weights, for_scores = _score_gradient(scores, v, grad, logsumexp, delta, mask, **attrs)
    if "softcap" in attrs:
        bent = TANH(_products(q, k, scale) / attrs["softcap"])
        for_scores = for_scores * (1 - bent * bent)
    return (
        _by_position(MATMUL(for_scores, _by_head(k, heads)) * scale, q),
        _by_position(MATMUL(for_scores.transposed(), _by_head(q, heads)) * scale, k),
        _by_position(MATMUL(weights.transposed(), _by_head(grad, heads)), v),
    )


def may_tie(mask: Node | None, fill: float | None) -> bool:
    """Whether all the scores of a query may round to one huge negative number."""
    return fill is not None or (mask is not None and mask.dtype is not bool_)


def _share_of_ties(logsumexp: Node, keys: int, mask: Node | None, **attrs: Any) -> Node:
    """What each query's recomputed weights must be multiplied by.

    Where its scores tie at a mask's huge number, the log of their count is rounded away in `logsumexp`.
    """
    while mask is not None and mask.op is BROADCAST and mask.inputs:
        mask = mask.inputs[0]
    shape = broadcast_shapes(
        "attention", (1, 1, logsumexp.shape[2] if attrs["causal"] else 1, keys), mask.shape if mask else ()
    )
    unhidden = logsumexp.filled(0 if mask and is_float(mask.dtype) else -math.inf, shape)
    offsets = masked_scores(unhidden, mask, None, **attrs)
    peak = offsets.max(3)
    count = offsets.equals(peak.reshape((*peak.shape, 1))).astype(peak.dtype).sum(3)
    is_tie = (peak < _TIES_BELOW) & logsumexp.equals(peak + LOG(count))
    return STOP_GRADIENT(WHERE(is_tie, EXP(logsumexp - peak) / count, 1))


def _vjp(
    grads: Sequence[Node | None],
    outs: Sequence[Node],
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    kv_length: Node | None,
    may_skip: Node | None,
    **attrs: Any,
) -> list[Node | None]:
    (out, logsumexp), for_mask = outs, None
    grad, of_log = out.filled(0) if grads[0] is None else grads[0], grads[1]
    if attrs.get("as_written") and may_tie(mask, None if attrs.get("adds_fill") else attrs.get("fill")):
        share = _share_of_ties(logsumexp, k.shape[1], mask, **attrs)
        grad = (grad.wide() * share.permute(0, 2, 1).reshape((*grad.shape[:3], 1))).astype(grad.dtype)
        of_log = of_log and of_log * share
    delta = (grad.wide() * out.wide()).sum(-1).permute(0, 2, 1)
    if of_log is not None:
        delta = delta - of_log
    for_q, for_k, for_v = ATTENTION_BACKWARD.all(q, k, v, grad, logsumexp, delta, mask, kv_length, may_skip, **attrs)
    if mask is not None and is_float(mask.dtype):
        k, v = _keys_read(k, kv_length), _keys_read(v, kv_length)
        scores = _scores(q, k, mask, kv_length, **attrs)
        for_mask = _score_gradient(scores, v, grad, logsumexp, delta, mask, **attrs)[1].astype(mask.dtype)
    return [for_q, for_k, for_v, for_mask, None, None]


def visible_keys(places: np.ndarray, keys: int, length: Any, causal: bool, window: int | None) -> np.ndarray:
    """[..., queries, keys] in NumPy: whether a query sees a key. `places` numbers the queries' positions from 0."""
    last = places[:, None] + (length - 1 - places.max(initial=0)) if causal else length - 1
    age = last - np.arange(keys)
    return (age >= 0) & (age < (window or keys))


def _reference(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None,
    kv_length: np.ndarray | None,
    may_skip: np.ndarray | None,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    as_written: bool = False,
    fill: float | None = None,
    adds_fill: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    queries, keys = q.shape[1], k.shape[1]
    length = np.reshape(keys if kv_length is None else kv_length.clip(0, keys), (-1, 1, 1, 1))
    k, v = (np.where(np.arange(keys)[:, None, None] < length, x, 0) for x in (k, v))
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) * scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    hidden, is_seen = fill or -np.inf, visible_keys(np.arange(queries), keys, length, causal, window)
    if mask is not None:
        scores = np.where(mask, scores, hidden) if mask.dtype == bool_ else scores + mask
    scores = np.where(is_seen, scores, scores + hidden if adds_fill else hidden)
    peak = scores.max(-1, keepdims=True)
    peak = np.where(np.isneginf(peak), 0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = total if as_written else np.where(total == 0, 1, total)
    return np.einsum("bhts,bshd->bthd", weights / total, v), (peak + np.log(total))[..., 0]


def check_heads(q: Node, k: Node, v: Node) -> None:
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        raise ShapeError(f"attention: q, k and v must have four axes, not shapes {q.shape}, {k.shape}, {v.shape}.")
    (batch, _, heads, width), groups = q.shape, k.shape[2]
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, width) or not groups or heads % groups:
        raise ShapeError(
            f"attention: shapes {q.shape}, {k.shape}, {v.shape} do not fit as [batch, length, heads, width]. k and v "
            "must agree in all but width, q and k in batch and width, and q's heads must be a multiple of k's."
        )


def attention_types(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    kv_length: Node | None,
    may_skip: Node | None,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    as_written: bool = False,
    fill: float | None = None,
    adds_fill: bool = False,
) -> list[tuple[Shape, DType]]:
    check_dtype("attention", q.dtype, FLOATS)
    check_heads(q, k, v)
    (batch, queries, heads, _), wide = q.shape, widened(q.dtype)
    if not q.dtype is k.dtype is v.dtype:
        raise DTypeError(f"attention: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one dtype.")
    if mask is not None:
        if mask.dtype is not bool_ and not is_float(mask.dtype):
            raise DTypeError(f"attention: a mask of {mask.dtype} is ambiguous. Pass bool to keep, or a float to add.")
        if mask.dtype is not bool_:
            check_widens_to("attention", wide, mask)
        check_shape("attention", "mask", mask, (batch, heads, queries, k.shape[1]))
    if kv_length is not None:
        check_type("attention", "kv_length", kv_length, (batch,), int64)
    if may_skip is not None:
        check_type("attention", "may_skip", may_skip, (batch,), bool_)
    if not as_written and (may_skip is not None or fill is not None or adds_fill):
        raise ArgumentError("attention: may_skip, fill and adds_fill apply only with as_written=True.")
    if as_written and (kv_length is not None or window is not None or (adds_fill and not causal)):
        raise ArgumentError("attention: as_written takes no kv_length and no window, and adds_fill needs causal=True.")
    if window is not None and not causal:
        raise ArgumentError("attention: a window looks back from each query. Pass causal=True too, or use a mask.")
    return [((batch, queries, heads, v.shape[3]), q.dtype), ((batch, heads, queries), wide)]


def _check_size(q: Node, k: Node, v: Node, *_: Node | None, **attrs: Any) -> None:
    check_products("attention", *q.shape[:3], k.shape[1], max(k.shape[3], v.shape[3]))


def _backward_types(
    q: Node,
    k: Node,
    v: Node,
    grad: Node,
    logsumexp: Node,
    delta: Node,
    *optional: Any,
    joined: Shape = (),
    **attrs: Any,
) -> Any:
    out, statistic = attention_types(q, k, v, *optional, **attrs)
    for name, x, wanted in ("grad", grad, out), ("logsumexp", logsumexp, statistic), ("delta", delta, statistic):
        check_type("attention_backward", name, x, *wanted)
    if joined and math.prod(joined) != q.size + k.size + v.size:
        raise ShapeError(f"attention_backward: the three gradients do not fill the shape {joined}.")
    return (joined, q.dtype) if joined else [q.type, k.type, v.type]


def _sample(
    batch: int, lengths: Shape, heads: Shape, width: int, mask: Any = None, causal: bool = False, **attrs: Any
) -> Any:
    q, kv = values(batch, lengths[0], heads[0], width), values(batch, lengths[1], heads[1], width)
    masks = [mask(batch, heads[0], *lengths)] if mask else []
    return sample(q, kv, kv, *masks, scale=width**-0.5, causal=causal, **attrs)


_LARGEST = float(np.finfo(float32).max)
ATTENTION_ATTRS = {
    "scale": number("a finite float32", -_LARGEST, _LARGEST),
    "causal": BOOL,
    "window": POSITIVE._replace(wanted="an int of 1 or more, since it counts the query's own key").optional(),
    "softcap": number("a positive, finite number, or None for no cap", 1 / _LARGEST, _LARGEST).optional(),
    # Gives what a plain softmax would: NaN for a query that sees no key, and a share to every value, even of zero. A
    # hidden score is then `fill`, or else minus infinity, and with `adds_fill` the causal rule adds that to it.
    "as_written": FLAG,
    "fill": number("a negative, finite float32", -_LARGEST, -1 / _LARGEST).optional(),
    "adds_fill": FLAG,
}
# Gives the gradients of q, k and v, or if `joined` one array of that shape in which they lie side by side at each
# position. `delta` [B,H,T] is each query's sum of grad * out.
ATTENTION_BACKWARD = define_op(
    "attention_backward",
    "composite",
    _backward_types,
    operands="q k v grad logsumexp delta mask? kv_length? may_skip?",
    attrs=ATTENTION_ATTRS | {"joined": SHAPE.optional(()).internal()},
    check=_check_size,
    decomposition=_attention_backward,
    batch=folding_examples("attention_backward"),
)
# q [B,T,H,D], k [B,S,G,D], v [B,S,G,E], mask [B,H,T,S] and kv_length [B] give the output [B,T,H,E], and the log of each
# softmax's denominator [B,H,T], which is 0 for a query that sees no key. A length is clamped to the keys.
# Where may_skip [B] is true, it promises that the keys after the diagonal do not matter.
ATTENTION = define_op(
    "attention",
    "composite",
    attention_types,
    operands="q k v mask? kv_length? may_skip?",
    attrs=ATTENTION_ATTRS,
    check=_check_size,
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
            absent=("mask",),
        ),
        _sample(2, (9, 40), (2, 1), 8, mask=booleans, causal=True, as_written=True, fill=-2.0),
        _sample(1, (70, 70), (2, 2), 16, causal=True, as_written=True, fill=-1.5, adds_fill=True),
    ],
    accuracy="accumulated",
)
