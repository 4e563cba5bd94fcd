"""Attention is one kernel, except for a few queries on many keys, whose work is rearranged to fill the device."""

from functools import partial

from parigrad.core.dtypes import float32
from parigrad.core.shapes import ceil_div
from parigrad.graph.closed import Mapped
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op, constant
from parigrad.library.attention.op import ATTENTION, ATTENTION_BACKWARD, softmax_and_logsumexp
from parigrad.library.attention.query_blocks import in_query_blocks
from parigrad.library.lowered import zeros
from parigrad.library.lowering import Lowering, lowering_rule, needs_order


def _split_types(q: Node, k: Node, v: Node, *limits: Node, kv_splits: int, **attrs: object) -> list[ArrayType]:
    batch, rows, groups, _ = q.shape
    return [
        ArrayType((batch * kv_splits, groups, rows, v.shape[3]), q.dtype if kv_splits == 1 else float32),
        ArrayType((batch, groups, rows, kv_splits), float32),
    ]


# Attention in which `packed_heads` consecutive queries stand at one position, over each of `kv_splits` shares of the
# keys.
# Its output has heads before rows, so that with one query no copy is needed to unfold it.
DECODING = Op("attention_decoding", "opaque", _split_types)

_MIN_KEYS = 32
_MAX_KV_SPLITS = 128
_FEW_PARTIAL_RESULTS = 1 << 18


def _kv_splits(node: Node, on_gpu: bool) -> int:
    """It orders sums, so threads have no say."""
    (batch, queries, _, _), (_, keys, groups, _) = (x.shape for x in node.inputs[:2])
    programs, shortest = (1024, 64) if on_gpu else (32, 256)
    seen = min(keys, node.attrs.get("window", keys) + queries - 1)
    return min(ceil_div(programs, batch * groups), ceil_div(seen, shortest), _MAX_KV_SPLITS)


def _decoding(
    q: Node, k: Node, v: Node, *limits: Node, kv_splits: int, on_gpu: bool, **attrs: object
) -> tuple[Node, Node]:
    """The query heads that share a key head become rows of one, so that each key is read once."""
    (batch, queries, heads, width), (_, keys, groups, value_width) = q.shape, v.shape
    packed_heads = heads // groups
    rows = queries * packed_heads

    def packed_mask(mask: Node) -> Node:
        return (
            mask.reshape((batch, groups, packed_heads, queries, keys))
            .permute(0, 1, 3, 2, 4)
            .reshape((batch, groups, rows, keys))
        )

    packed = (
        q.reshape((batch, queries, groups, packed_heads, width))
        .permute(0, 1, 3, 2, 4)
        .reshape((batch, rows, groups, width))
    )
    limits = tuple(packed_mask(x) if x.ndim == 4 else x for x in limits)
    out, logs = DECODING.all(packed, k, v, *limits, packed_heads=packed_heads, kv_splits=kv_splits, **attrs)
    if kv_splits > 1 and on_gpu and out.size <= _FEW_PARTIAL_RESULTS:
        # Each element works out the shares anew, which is sooner done than a kernel of their own.
        each = logs.reshape((batch, groups, rows, 1, kv_splits)).broadcast_to(
            (batch, groups, rows, value_width, kv_splits)
        )
        out = out.reshape((batch, kv_splits, groups, rows, value_width)).permute(0, 2, 3, 4, 1)
        as_rows = out.size // kv_splits, kv_splits
        out = (out.reshape(as_rows) * softmax_and_logsumexp(each.reshape(as_rows))[0]).sum(-1).astype(q.dtype)
        logs = softmax_and_logsumexp(logs)[1]
    elif kv_splits > 1:
        shares, logs = softmax_and_logsumexp(logs)
        shares = shares.permute(0, 3, 1, 2).reshape((batch, kv_splits, groups, rows, 1))
        out = (out.reshape((batch, kv_splits, groups, rows, value_width)) * shares).sum(1).astype(q.dtype)
    out = out.reshape((batch, groups, queries, packed_heads, value_width)).permute(0, 2, 1, 3, 4)
    logs = logs.reshape((batch, groups, queries, packed_heads)).permute(0, 1, 3, 2)
    return out.reshape((batch, queries, heads, value_width)), logs.reshape((batch, heads, queries))


@lowering_rule(ATTENTION, ATTENTION_BACKWARD)
def _attention(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    if any(operand.size == 0 for operand in inputs):
        return tuple(zeros(shape, constant(0, dtype, node.device)) for shape, dtype in node.results)
    if needs_order(node) or not lowering.target.supports(node):
        return in_query_blocks(lowering, node, *inputs)
    on_gpu = lowering.target.gpu is not None
    queries, keys = (x.shape[1] for x in inputs[:2])
    if node.op is ATTENTION and queries <= (16 if on_gpu else 8) and keys >= _MIN_KEYS:
        return lowering.inline(
            inputs, partial(_decoding, kv_splits=_kv_splits(node, on_gpu), on_gpu=on_gpu, **node.attrs)
        )
    return lowering.call(node, inputs)
