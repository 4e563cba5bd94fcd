"""Attention's options, checked and turned into the op's operands."""

import math
import numbers
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, product_operands
from parigrad.arrays.random import key_to_draw_with
from parigrad.core.dtypes import HALF_FLOATS, bool_, int64, is_float, is_integer, widened
from parigrad.core.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from parigrad.core.shapes import broadcast_shapes
from parigrad.graph.op import Node, constant
from parigrad.library.attention.decomposition import (
    SWAP_LENGTH_AND_HEADS,
    after_dropout,
    attention_weights,
    dropout_arguments,
)
from parigrad.library.attention.op import WIDEST_SCALE, as_numbers, attend, check_heads, is_moderate
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import checked
from parigrad.ops.sources import positions

__all__ = ["attention", "scaled_dot_product_attention"]


def _operands(q: Array, k: Array, v: Array, layout: str) -> tuple[Node, Node, Node]:
    """As [batch, length, heads, width]."""
    if layout not in ("bshd", "bhsd"):
        raise ArgumentError(f"attention: layout={layout!r} is unknown. Use 'bshd' or 'bhsd'.")
    nodes = product_operands(q, k, v)
    is_swapped = layout == "bhsd" and all(node.ndim == 4 for node in nodes)
    query, key, value = (node.permute(*SWAP_LENGTH_AND_HEADS) for node in nodes) if is_swapped else nodes
    check_heads(query, key, value)  # The options take their shapes from these.
    return query, key, value


def mask_operand(mask: Any, query: Node, key: Node) -> Node | None:
    if mask is None:
        return None
    node = as_node(mask, query.device)
    if is_float(node.dtype) and not (node.dtype is query.dtype and node.dtype in HALF_FLOATS):  # Kernels widen that.
        node = node.astype(widened(query.dtype))
    return node.broadcast_to((query.shape[0], query.shape[2], query.shape[1], key.shape[1]))


def _lengths(kv_length: Any, key: Node) -> Node | None:
    if kv_length is None:
        return None
    batch, keys = key.shape[:2]
    if isinstance(kv_length, numbers.Integral) and not isinstance(kv_length, bool):
        if not 0 <= int(kv_length) <= keys:
            raise IndexingError(f"attention: kv_length={kv_length} is out of range. Use a length from 0 to {keys}.")
        return constant(int(kv_length), int64, key.device).broadcast_to((batch,))
    node = as_node(kv_length, key.device)
    if not is_integer(node.dtype):
        raise DTypeError(f"attention: kv_length counts keys, so it cannot be {node.dtype}. Pass integers.")
    if node.shape not in ((), (1,), (batch,)):
        raise ShapeError(
            f"attention: kv_length has shape {node.shape}. Pass one length, or {batch}: one for each batch entry."
        )
    return checked(node, keys + 1, wrap=False).broadcast_to((batch,))


def _attrs(query: Node, causal: bool, scale: float | None, window: Any = None, softcap: Any = None) -> dict[str, Any]:
    attrs: dict[str, Any] = {"scale": 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else float(scale)}
    attrs["causal"] = bool(causal)
    if window is not None:
        attrs["window"] = min(int(window), 1 << 62) if isinstance(window, numbers.Integral) else window
    if softcap is not None:
        attrs["softcap"] = float(softcap) if isinstance(softcap, numbers.Real) else softcap
    return attrs


def _scale_arguments(query: Node, scale: Any, softcap: Any) -> dict[str, Any]:
    """As an operand, a scale that changes between calls compiles nothing."""
    if softcap is not None or not (isinstance(scale, float) and is_moderate(scale) and is_float(query.dtype)):
        return {"scale": float(scale)}
    number = constant(scale, widened(query.dtype), query.device)
    return {"scale": WIDEST_SCALE, "numbers": as_numbers([number], query.shape[0])}


def _dropout_arguments(rate: float, key: Array | None, q: Node, k: Node) -> dict[str, Any]:
    if not 0 <= rate <= 1:
        raise ArgumentError(f"attention: dropout is a probability, so it must be from 0 to 1, not {rate}.")
    return dropout_arguments(key_to_draw_with(key, q.device), float(rate), q, k) if rate != 0 else {}


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Any = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    kv_length: Any = None,
    dropout: float = 0.0,
    key: Array | None = None,
    layout: str = "bshd",
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for each head, in memory that is linear in length.

    The arrays are [batch, length, heads, width], or with `layout="bhsd"` [batch, heads, length, width]. Consecutive
    query heads may share a key head. `softcap` turns a scaled score `s` into `softcap * tanh(s / softcap)`. `mask`
    broadcasts to [batch, heads, queries, keys]: a bool mask keeps where true, and a float mask adds. Keys from
    `kv_length` on (one length, or one for each batch entry) are never read. `causal` aligns the last query with the
    last key read, and `window` then counts the query's own key. A query that sees no key gives zeros.
    `dropout` is the share of the weights to drop, which the random `key` chooses, or else the global stream.
    """
    query, keys, value = _operands(q, k, v, layout)
    attrs = _attrs(query, causal, None, window, softcap)
    if scale is not None and scale != attrs["scale"]:
        attrs |= _scale_arguments(query, scale, attrs.get("softcap"))
    if dropout:
        attrs |= _dropout_arguments(dropout, key, query, keys)
    out = attend(query, keys, value, mask_operand(mask, query, keys), _lengths(kv_length, keys), **attrs)
    return Array(out.permute(*SWAP_LENGTH_AND_HEADS) if layout == "bhsd" else out)


def attention_and_weights(
    q: Array,
    k: Array,
    v: Array,
    mask: Node | None,
    causal: bool,
    scale: float | None,
    dropout_p: float,
    need_weights: bool,
) -> tuple[Array, Array | None]:
    """Attention on [batch, length, heads, width], and its weights [batch, heads, queries, keys] after dropout.

    The output does not come from the weights, so they are computed only if they are read.
    """
    query, key, value = _operands(q, k, v, "bshd")
    mask, attrs = mask_operand(None if mask is None else Array(mask), query, key), _attrs(query, causal, scale)
    dropout = _dropout_arguments(dropout_p, None, query, key)
    out = Array(attend(query, key, value, mask, **attrs, **dropout))  # Its rule checks the operands for both ways.
    if not need_weights:
        return out, None
    if key.shape[1]:
        weights = attention_weights(query, key, mask, **attrs)[0]
    else:
        weights = query.wide().filled(0, (query.shape[0], query.shape[2], query.shape[1], 0))
    return out, Array(after_dropout(weights, **dropout).astype(query.dtype))


def causal_from_first(mask: Node | None, queries: int, keys: int, like: Node) -> Node:
    """The mask with PyTorch's `is_causal`, which aligns the first query with the first key."""
    query, key = (positions((queries, keys), axis, like.device) for axis in (0, 1))
    return key <= query if mask is None else WHERE(key <= query, mask, False if mask.dtype is bool_ else -math.inf)


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """PyTorch's call, on [..., heads, length, width]. `is_causal` aligns the first query with the first key."""
    nodes = product_operands(query, key, value)

    def shapes() -> str:
        return ", ".join(str(node.shape) for node in nodes)

    if min(node.ndim for node in nodes) < 2:
        raise ShapeError(f"scaled_dot_product_attention: shapes {shapes()} must each end in [length, width].")
    axes = max(node.ndim for node in nodes)
    counts = [node.shape[-3] if node.ndim > 2 else 1 for node in nodes]
    heads, groups = counts[1] if counts[0] == 1 else counts[0], counts[2] if counts[1] == 1 else counts[1]
    if not enable_gqa and groups not in (1, heads):
        raise ShapeError(f"scaled_dot_product_attention: the heads of {shapes()} differ. Pass enable_gqa=True.")
    batch = broadcast_shapes("scaled_dot_product_attention", *(node.shape[:-3] for node in nodes))

    def with_one_batch_axis(node: Node, *rest: int) -> Node:
        return node.broadcast_to((*batch, *rest)).reshape((math.prod(batch), *rest))

    q, k, v = (
        Array(with_one_batch_axis(node, count, *node.shape[-2:]).permute(*SWAP_LENGTH_AND_HEADS))
        for node, count in zip(nodes, (heads, groups, groups), strict=True)
    )
    mask, causal = None if attn_mask is None else as_node(attn_mask, q.device), False
    if mask is not None and mask.ndim > 3:
        mask = with_one_batch_axis(mask, *mask.shape[-3:])
    if is_causal and q.shape[1] == k.shape[1]:
        causal = True
    elif is_causal:
        mask = causal_from_first(mask, q.shape[1], k.shape[1], q._value)
    out = attention_and_weights(q, k, v, mask, causal, scale, dropout_p, need_weights=False)[0]._value
    shape = (*batch, heads, q.shape[1], v.shape[3])
    return Array(out.permute(*SWAP_LENGTH_AND_HEADS).reshape(shape[-axes:]))
