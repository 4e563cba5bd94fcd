"""Rules for attention's two passes, which the back end records as ops of its own."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import is_float, uint32
from parigrad.frontends import namespace as pg
from parigrad.graph.op import Node
from parigrad.library.attention.decomposition import SWAP_LENGTH_AND_HEADS, dropout_arguments
from parigrad.library.attention.op import ATTENTION, needs_row_max
from parigrad.nn.functional._attention import causal_from_first, mask_operand
from parigrad.ops.views import sum_to


def _swapped(x: Node) -> Node:
    return x.permute(*SWAP_LENGTH_AND_HEADS)


def _call(
    q: Array, k: Array, v: Array, bias: Array | None, key: Array | None, p: float, causal: bool, scale: float | None
) -> Node:
    """A call of our op, from arrays of [batch, heads, length, width]. `key` is for the dropout."""
    queries, keys, values = (_swapped(x._value) for x in (q, k, v))
    mask = None if bias is None else bias._value
    if causal and q.shape[2] != k.shape[2]:
        mask, causal = causal_from_first(mask, q.shape[2], k.shape[2], q._value), False
    attrs: dict[str, Any] = {"scale": 1 / math.sqrt(q.shape[3]) if scale is None else float(scale), "causal": causal}
    if needs_row_max(mask, attrs):
        attrs["keeps_row_max"] = True
    if key is not None:
        attrs |= dropout_arguments(key._value.astype(uint32), float(p), queries, keys)
    return ATTENTION(queries, keys, values, mask and mask_operand(Array(mask), queries, keys), **attrs)


def forward(*arguments: Any) -> tuple[Array, Array]:
    """The result, and each query's logsumexp above its largest score. Without a float mask, the two are one."""
    call = _call(*arguments)
    out, *statistics = ATTENTION.all(*call.inputs, **call.attrs)
    return Array(_swapped(out)), pg.stack([Array(statistics[0]), Array(statistics[-1])])


def backward(grad: Array, out: Array, statistics: Array, *arguments: Any) -> list[Array]:
    """The gradients of q, k, v and the mask."""
    call, bias = _call(*arguments), arguments[3]
    saved = [_swapped(out._value), statistics[0]._value, statistics[1]._value][: len(call.results)]
    assert ATTENTION.vjp is not None
    grads: Any = ATTENTION.vjp([_swapped(grad._value), None], saved, *call.inputs, **call.attrs)
    has_gradient = bias is not None and is_float(bias.dtype)
    for_bias = Array(sum_to(grads[3], bias.shape)) if has_gradient else pg.zeros(0)
    return [*(Array(_swapped(x)) for x in grads[:3]), for_bias]
