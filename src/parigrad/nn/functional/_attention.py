"""Attention's options, checked and turned into the op's operands."""

import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, product_operands
from parigrad.core.dtypes import FLOATS, bool_, is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.ops.attention import ATTENTION, SWAP_LENGTH_AND_HEADS
from parigrad.ops.registry import check_dtype

__all__ = ["attention"]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "bshd",
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for each head, in memory that is linear in length.

    The arrays are [batch, length, heads, width], or with `layout="bhsd"` [batch, heads, length, width]. Consecutive
    query heads may share a key head. `mask` broadcasts to [batch, heads, queries, keys]: a bool mask keeps where true,
    and a float mask adds. `causal` aligns the last query with the last key. A query that sees no key gives zeros.
    """
    if layout not in ("bshd", "bhsd"):
        raise ArgumentError(f"attention: layout={layout!r} is unknown. Use 'bshd' or 'bhsd'.")
    nodes = product_operands(q, k, v)
    check_dtype("attention", nodes[0].dtype, FLOATS)
    shapes = ", ".join(str(node.shape) for node in nodes)
    if any(node.ndim != 4 for node in nodes):
        raise ShapeError(f"attention: q, k and v must have four axes ({layout}), not shapes {shapes}.")
    query, key, value = (node.permute(*SWAP_LENGTH_AND_HEADS) if layout == "bhsd" else node for node in nodes)
    batch, queries, heads, width = query.shape
    groups = key.shape[2]
    if (
        key.shape[:3] != value.shape[:3]
        or (key.shape[0], key.shape[3]) != (batch, width)
        or not groups
        or heads % groups
    ):
        raise ShapeError(
            f"attention: shapes {shapes} do not fit in layout '{layout}'. k and v must agree in all but width, q and k "
            "in batch and width, and q's heads must be a multiple of k's."
        )
    masks = []
    if mask is not None:
        node = as_node(mask, query.device)
        if node.dtype is not bool_ and not is_float(node.dtype):
            raise DTypeError(f"attention: a mask of {node.dtype} is ambiguous. Pass bool to keep, or a float to add.")
        node = node if node.dtype is bool_ else node.astype(query.wide().dtype)
        masks.append(node.broadcast_to((batch, heads, queries, key.shape[1])))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else float(scale)
    out = ATTENTION.all(query, key, value, *masks, scale=scale, causal=bool(causal))[0]
    return Array(out.permute(*SWAP_LENGTH_AND_HEADS) if layout == "bhsd" else out)
