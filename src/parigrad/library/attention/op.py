"""Scaled dot-product attention and its derivative, on [batch, heads, length, width] views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, bool_, float32, int64, is_float, uint32, widened
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import booleans, integers, sample, values
from parigrad.graph.schema import (
    BOOL,
    FLAG,
    MARK,
    POSITIVE,
    SHAPE,
    check_dtype,
    check_products,
    check_shape,
    check_type,
    check_widens_to,
    integer,
    number,
    tuple_of,
)
from parigrad.library.attention.decomposition import (
    decomposed_attention,
    decomposed_backward,
    decomposed_mask_backward,
    survivor_scale,
    survivors,
)
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.views import concat

WIDEST_SCALE = 2.0**20


def needs_row_max(mask: Node | None, attrs: dict[str, Any]) -> bool:
    """Whether a mask may give all the scores of a query a huge offset, which a logsumexp could not hold as well."""
    return (attrs.get("fill") is not None and not attrs.get("adds_fill")) or (
        mask is not None and mask.dtype is not bool_
    )


def attend(q: Node, k: Node, v: Node, mask: Node | None, *others: Node | None, **attrs: Any) -> Node:
    """The op's output, from a call that keeps the statistics that its mask needs."""
    if needs_row_max(mask, attrs):
        attrs["keeps_row_max"] = True
    return ATTENTION.all(q, k, v, mask, *others, **attrs)[0]


def is_moderate(scale: float) -> bool:
    return 1 / WIDEST_SCALE < scale < WIDEST_SCALE


def as_numbers(scalars: Sequence[Node], batch: int) -> Node:
    """The operand `numbers`, from values with no axes."""
    row = concat([x.reshape((1,)) for x in scalars], 0) if len(scalars) > 1 else scalars[0]
    return row.broadcast_to((batch, len(scalars)))


def _vjp(
    grads: Sequence[Node | None],
    outs: Sequence[Node],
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
) -> list[Node | None]:
    if needs_row_max(mask, attrs) and not attrs.get("keeps_row_max"):  # A graph file may hold such a call.
        attrs["keeps_row_max"] = True
        outs = ATTENTION.all(
            q, k, v, mask, kv_length, may_skip, keep, numbers, query_seeds, key_seeds, dropout_mask, **attrs
        )
    out, logsumexp, row_max = outs[0], outs[1], outs[2] if attrs.get("keeps_row_max") else None
    grad = out.filled(0) if grads[0] is None else grads[0]
    delta = (grad.wide() * out.wide()).sum(-1).permute(0, 2, 1)
    if grads[1] is not None:
        delta = delta - grads[1]
    operands: tuple[Any, ...] = q, k, v, grad, logsumexp, delta, mask, kv_length, may_skip, keep, row_max, numbers
    operands += query_seeds, key_seeds, dropout_mask
    for_mask = MASK_BACKWARD(*operands, **attrs) if mask is not None and is_float(mask.dtype) else None
    return [*ATTENTION_BACKWARD.all(*operands, **attrs), for_mask, *[None] * 7]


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
    keep: np.ndarray | None,
    numbers: np.ndarray | None,
    query_seeds: np.ndarray | None,
    key_seeds: np.ndarray | None,
    dropout_mask: np.ndarray | None,
    scale: Any,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    as_written: bool = False,
    fill: float | None = None,
    adds_fill: bool = False,
    adds_mask_last: bool = False,
    keeps_row_max: bool = False,
    dropout: float | None = None,
    dropout_scale: float | None = None,
) -> tuple[np.ndarray, ...]:
    queries, keys = q.shape[1], k.shape[1]
    if numbers is not None:
        columns = iter(numbers.T[:, :, None, None, None])
        named = scale, softcap, fill, dropout_scale
        scale, softcap, fill, dropout_scale = (None if x is None else next(columns) for x in named)
    length = np.reshape(keys if kv_length is None else kv_length.clip(0, keys), (-1, 1, 1, 1))
    k, v = (np.where(np.arange(keys)[:, None, None] < length, x, 0) for x in (k, v))
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) * scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    hidden = -np.inf if fill is None else fill
    is_seen = visible_keys(np.arange(queries), keys, length, causal, window)
    keep, bias = (mask, None) if mask is not None and mask.dtype == bool_ else (keep, mask)
    scores = scores if bias is None or adds_mask_last else scores + bias
    scores = scores if keep is None else np.where(keep, scores, hidden)
    scores = np.where(is_seen, scores, scores + hidden if adds_fill else hidden)
    scores = scores + bias if adds_mask_last else scores
    peak = scores.max(-1, keepdims=True)
    peak = np.where(np.isneginf(peak), 0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = total if as_written else np.where(total == 0, 1, total)
    statistics = (np.log(total), peak) if keeps_row_max else (peak + np.log(total),)
    weights = weights / total
    if (kept := survivors(query_seeds, key_seeds, dropout_mask, dropout)) is not None:
        weights = np.where(kept, weights * survivor_scale(dropout, dropout_scale), 0)
    return np.einsum("bhts,bshd->bthd", weights, v), *(x[..., 0] for x in statistics)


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
    keep: Node | None,
    numbers: Node | None,
    query_seeds: Node | None,
    key_seeds: Node | None,
    dropout_mask: Node | None,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    as_written: bool = False,
    fill: float | None = None,
    adds_fill: bool = False,
    adds_mask_last: bool = False,
    keeps_row_max: bool = False,
    dropout: float | None = None,
    dropout_scale: float | None = None,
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
    for name, flags in ("keep", keep), ("dropout_mask", dropout_mask):
        if flags is not None:
            check_type("attention", name, flags, (batch, heads, queries, k.shape[1]), bool_)
    if numbers is not None:
        count = sum(x is not None for x in (scale, softcap, fill, dropout_scale))
        check_type("attention", "numbers", numbers, (batch, count), wide)
    if (dropout_mask is None) != (dropout_scale is None) or (dropout_mask is not None and dropout is not None):
        raise ArgumentError("attention: pass dropout_mask and dropout_scale together, and then no dropout.")
    for name, seeds, length in ("query_seeds", query_seeds, queries), ("key_seeds", key_seeds, k.shape[1]):
        if (seeds is None) != (dropout is None):
            raise ArgumentError("attention: pass all of dropout, query_seeds and key_seeds, or none of them.")
        if seeds is not None:
            check_type("attention", name, seeds, (batch, heads, length), uint32)
    if (keep is not None or adds_mask_last) and (not as_written or adds_fill or mask is None or mask.dtype is bool_):
        raise ArgumentError("attention: keep and adds_mask_last need as_written=True, a float mask and no adds_fill.")
    if not as_written and (may_skip is not None or fill is not None or adds_fill):
        raise ArgumentError("attention: may_skip, fill and adds_fill apply only with as_written=True.")
    if as_written and (kv_length is not None or window is not None or (adds_fill and not causal)):
        raise ArgumentError("attention: as_written takes no kv_length and no window, and adds_fill needs causal=True.")
    if window is not None and not causal:
        raise ArgumentError("attention: a window looks back from each query. Pass causal=True too, or use a mask.")
    return [((batch, queries, heads, v.shape[3]), q.dtype), *[((batch, heads, queries), wide)] * (1 + keeps_row_max)]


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
    mask, kv_length, may_skip, keep, row_max, *others = optional
    out, statistic, *_ = attention_types(q, k, v, mask, kv_length, may_skip, keep, *others, **attrs)
    if (row_max is not None) != attrs.get("keeps_row_max", False):
        raise ArgumentError("attention_backward: pass both row_max and keeps_row_max=True, or neither.")
    if row_max is not None:
        check_type("attention_backward", "row_max", row_max, *statistic)
    for name, x, wanted in ("grad", grad, out), ("logsumexp", logsumexp, statistic), ("delta", delta, statistic):
        check_type("attention_backward", name, x, *wanted)
    if joined and math.prod(joined) != q.size + k.size + v.size:
        raise ShapeError(f"attention_backward: the three gradients do not fill the shape {joined}.")
    return (joined, q.dtype) if joined else [q.type, k.type, v.type]


def _mask_backward_type(q: Node, k: Node, v: Node, *others: Any, summed: tuple[int, ...] = (), **attrs: Any) -> Any:
    _backward_types(q, k, v, *others, **attrs)
    if (mask := others[3]) is None or mask.dtype is bool_:
        raise ArgumentError("attention_mask_backward: only a float mask has a gradient. Pass one.")
    return tuple(1 if axis in summed else extent for axis, extent in enumerate(mask.shape)), mask.dtype


def _mask_backward_batch(*inputs: Any, summed: tuple[int, ...] = (), **attrs: Any) -> Node:
    (whole,) = folding_examples("attention_mask_backward")(*inputs, **attrs)
    return whole.sum([axis + 1 for axis in summed], keepdims=True)


def _sample(
    batch: int, lengths: Shape, heads: Shape, width: int, mask: Any = None, causal: bool = False, **attrs: Any
) -> Any:
    q, kv = values(batch, lengths[0], heads[0], width), values(batch, lengths[1], heads[1], width)
    masks = [mask(batch, heads[0], *lengths)] if mask else []
    return sample(q, kv, kv, *masks, scale=width**-0.5, causal=causal, **attrs)


def _sample_with_two_masks(queries: int, keys: int, **attrs: Any) -> Any:
    kv, scores = values(1, keys, 1, 8), (1, 2, queries, keys)
    attrs |= {"as_written": True, "fill": -2.0, "keeps_row_max": True, "absent": ("kv_length", "may_skip")}
    return sample(values(1, queries, 2, 8), kv, kv, values(*scores), booleans(*scores), scale=0.5, **attrs)


def _sample_with_dropout(queries: int, keys: int, width: int, **attrs: Any) -> Any:
    kv, seeds = values(2, keys, 1, width), [values(2, 2, length, dtype=uint32) for length in (queries, keys)]
    absent = ("mask", "kv_length", "may_skip", "keep", "numbers")
    return sample(values(2, queries, 2, width), kv, kv, *seeds, scale=width**-0.5, absent=absent, **attrs)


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
    "adds_mask_last": FLAG,  # Adds a float mask after scores are hidden, and so to `fill` too.
    # Gives each query's largest score as a third result, and the logsumexp of the scores less that. Added together,
    # a mask of -1e9 would round the log away. Derivatives take the maximum for a constant.
    "keeps_row_max": FLAG,
    # The share of the weights that become zero after the softmax. The others grow to make up for them.
    "dropout": number("a probability, from 0 to 1", 0, 1).optional(),
    "dropout_scale": number("a finite float32 of 0 or more", 0, _LARGEST).optional(),
    "padded_masks": MARK,  # Lowering's promise that a mask's rows may be read up to a whole vector.
}
OPERANDS = "q k v mask? kv_length? may_skip? keep? numbers? query_seeds? key_seeds? dropout_mask?"
_BACKWARD_OPERANDS = OPERANDS.replace("q k v", "q k v grad logsumexp delta").replace("keep?", "keep? row_max?")
# Gives the gradients of q, k and v, or if `joined` one array of that shape in which they lie side by side at each
# position. `delta` [B,H,T] is each query's sum of grad * out.
ATTENTION_BACKWARD = define_op(
    "attention_backward",
    "composite",
    _backward_types,
    operands=_BACKWARD_OPERANDS,
    attrs=ATTENTION_ATTRS | {"joined": SHAPE.optional(()).internal()},
    check=_check_size,
    decomposition=decomposed_backward,
    batch=folding_examples("attention_backward"),
)
# Gives the gradient of a float mask, which is `summed` over the batch (0) or the heads (1) where those share the mask.
MASK_BACKWARD = define_op(
    "attention_mask_backward",
    "composite",
    _mask_backward_type,
    operands=_BACKWARD_OPERANDS,
    attrs=ATTENTION_ATTRS | {"summed": tuple_of(integer(0, 1)).optional(())},
    check=_check_size,
    decomposition=decomposed_mask_backward,
    batch=_mask_backward_batch,
)
# q [B,T,H,D], k [B,S,G,D], v [B,S,G,E], mask [B,H,T,S] and kv_length [B] give the output [B,T,H,E], and the log of each
# softmax's denominator [B,H,T], which is 0 for a query that sees no key. A length is clamped to the keys.
# Where may_skip [B] is true, it promises that the keys after the diagonal do not matter. Beside a float mask,
# keep [B,H,T,S] is a boolean one.
# numbers [B,N] gives at run time the scale, and then the soft cap, the fill and the dropout's scale if it has them,
# with the bits that the attributes would give. It has no derivative. It promises a scale from 2**-20 up to the
# attribute's, and a finite fill that is no higher than the attribute's.
# query_seeds [B,H,T] and key_seeds [B,H,S] decide which weights `dropout` keeps, as ops/dropout.py describes. Or
# else dropout_mask [B,H,T,S] says so, for attention that was written with its own, and they grow by `dropout_scale`.
ATTENTION = define_op(
    "attention",
    "composite",
    attention_types,
    operands=OPERANDS,
    attrs=ATTENTION_ATTRS,
    check=_check_size,
    reference=_reference,
    vjp=_vjp,
    decomposition=decomposed_attention,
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
        _sample(2, (37, 70), (2, 1), 8, mask=values, causal=True, keeps_row_max=True),
        _sample(1, (2, 300), (2, 1), 8, mask=values, keeps_row_max=True),
        _sample_with_two_masks(9, 40, causal=True),
        _sample_with_two_masks(37, 70, causal=True, adds_mask_last=True),
        _sample_with_two_masks(2, 300, causal=False, adds_mask_last=True),
        _sample_with_dropout(5, 9, 8, causal=True, dropout=0.5),
        _sample_with_dropout(70, 75, 64, causal=False, dropout=0.1),
        sample(
            *(values(1, length, 2, 8) for length in (37, 48, 48)),
            booleans(1, 2, 37, 48),
            scale=0.5,
            causal=False,
            dropout_scale=1.5,
            absent=("mask", "kv_length", "may_skip", "keep", "numbers", "query_seeds", "key_seeds"),
        ),
    ],
    accuracy="accumulated",
)
