"""Attention with its projections, as PyTorch lays them out."""

import math
from typing import Any

from parigrad.arrays import creation
from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node
from parigrad.core.dtypes import bool_, is_float, widened
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node
from parigrad.nn import functional as F
from parigrad.nn import init
from parigrad.nn.functional._attention import attention_and_weights, causal_from_first
from parigrad.nn.layers import Linear
from parigrad.nn.module import Module
from parigrad.ops.elementwise import WHERE
from parigrad.ops.views import concat


def _added_mask(name: str, mask: Any, like: Node, shapes: dict[Shape, Shape]) -> Node:
    """What to add to the scores. `shapes` maps each shape allowed to one that broadcasts to the scores."""
    node, wide = as_node(mask, like.device), widened(like.dtype)
    if node.shape not in shapes:
        raise ShapeError(f"MultiheadAttention: {name} must be {' or '.join(map(str, shapes))}, not {node.shape}.")
    if node.dtype is bool_:
        node = WHERE(node, -math.inf, like.wide().scalar(0))
    elif not is_float(node.dtype):
        raise DTypeError(
            f"MultiheadAttention: {name} is {node.dtype}. Pass bool to hide where true, or a float to add."
        )
    return node.astype(wide).reshape(shapes[node.shape])


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ArgumentError(
                f"MultiheadAttention: embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}."
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def zeros(*shape: int) -> Array:
            return creation.zeros(shape, dtype, device=device)

        is_joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = init.xavier_uniform_(zeros(3 * embed_dim, embed_dim)) if is_joined else None
        for name, width in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            setattr(self, f"{name}_proj_weight", None if is_joined else init.xavier_uniform_(zeros(embed_dim, width)))
        self.in_proj_bias = zeros(3 * embed_dim) if bias else None
        self.bias_k, self.bias_v = (init.xavier_normal_(zeros(1, 1, embed_dim)) if add_bias_kv else None for _ in "kv")
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, batch_first={self.batch_first}"

    def _projected(self, *inputs: Array) -> list[Array]:
        width, joined, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        thirds = [slice(start, start + width) for start in range(0, 3 * width, width)]
        if joined is not None and inputs[0] is inputs[1] is inputs[2]:
            together = F.linear(inputs[0], joined, bias)
            return [together[..., third] for third in thirds]
        return [
            F.linear(
                x,
                getattr(self, f"{name}_proj_weight") if joined is None else joined[third],
                None if bias is None else bias[third],
            )
            for name, x, third in zip("qkv", inputs, thirds, strict=True)
        ]

    def _by_head(self, x: Array) -> Node:
        """As [batch, length, heads, width]."""
        node = x._value.reshape((*x.shape[:-1], self.num_heads, self.head_dim))
        if x.ndim == 2:
            return node.reshape((1, *node.shape))
        return node if self.batch_first else node.permute(1, 0, 2, 3)

    def _with_added_keys(self, x: Node, learned: Array | None) -> Node:
        shape = (x.shape[0], 1, *x.shape[2:])
        added = [] if learned is None else [learned._value.astype(x.dtype).reshape(x.shape[2:]).broadcast_to(shape)]
        added += [x.filled(0, shape)] * self.add_zero_attn
        return concat([x, *added], 1) if added else x

    def forward(
        self,
        query: Array,
        key: Array,
        value: Array,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        """Returns the output and the attention weights.

        A bool mask hides the positions where it is true, and `is_causal` needs no mask beside it.
        """
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            layout = "[batch, length, width]" if self.batch_first else "[length, batch, width]"
            raise ShapeError(
                f"MultiheadAttention: query {query.shape}, key {key.shape} and value {value.shape} must all be "
                f"{layout}, or all [length, width]."
            )
        q, k, v = map(self._by_head, self._projected(query, key, value))
        (batch, queries, heads, _), keys = q.shape, k.shape[1]
        masks, pair = [], (queries, keys)
        if key_padding_mask is not None:
            shape = (keys,) if query.ndim == 2 else (batch, keys)
            masks.append(_added_mask("key_padding_mask", key_padding_mask, q, {shape: (batch, 1, 1, keys)}))
        if attn_mask is not None:
            shapes: dict[Shape, Shape] = {pair: pair, (batch * heads, *pair): (batch, heads, *pair)}
            masks.append(_added_mask("attn_mask", attn_mask, q, shapes))
        mask, causal = sum(masks[1:], masks[0]) if masks else None, False
        k, v = self._with_added_keys(k, self.bias_k), self._with_added_keys(v, self.bias_v)
        added = k.shape[1] - keys
        if is_causal and queries == keys and not added:
            causal = True
        elif is_causal:
            mask = causal_from_first(mask, queries, keys, q)
        if added and mask is not None:
            mask = concat([mask, mask.filled(mask.dtype is bool_, (*mask.shape[:-1], added))], mask.ndim - 1)
        dropout = self.dropout if self.training else 0.0
        out, weights = attention_and_weights(Array(q), Array(k), Array(v), mask, causal, None, dropout, need_weights)
        out = out if self.batch_first or query.ndim == 2 else out.transpose(1, 0, 2, 3)
        out = self.out_proj(out.reshape(query.shape))
        if weights is None:
            return out, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return out, weights[0] if query.ndim == 2 else weights
