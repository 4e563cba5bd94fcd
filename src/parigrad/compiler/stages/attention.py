"""Attention is one kernel, except for a few queries on many keys, whose work is rearranged to fill the device."""

from functools import partial

from parigrad.compiler.graph import Mapped
from parigrad.compiler.lowered import zeros
from parigrad.compiler.stages.base import Lowering, needs_order, stage
from parigrad.compiler.stages.query_blocks import in_query_blocks
from parigrad.core.dtypes import float32
from parigrad.core.node import ArrayType
from parigrad.core.shapes import ceil_div
from parigrad.ops.attention import ATTENTION, ATTENTION_BACKWARD, softmax_and_log_total
from parigrad.ops.registry import Node, Op, constant


def _part_types(q: Node, k: Node, v: Node, *limits: Node, parts: int, **attrs: object) -> list[ArrayType]:
    batch, rows, groups, _ = q.shape
    return [
        ArrayType((batch * parts, groups, rows, v.shape[3]), q.dtype if parts == 1 else float32),
        ArrayType((batch, groups, rows, parts), float32),
    ]


# Attention in which `fold` consecutive queries stand at one position, over each of `parts` shares of the keys.
# Its output has heads before rows, so that with one query no copy is needed to unfold it.
DECODING = Op("attention_decoding", "opaque", _part_types)

_FEWEST_KEYS = 32
_MOST_PARTS = 128
_FEW_PARTIAL_RESULTS = 1 << 18


def _parts(node: Node, on_gpu: bool) -> int:
    """It orders sums, so threads have no say."""
    (batch, queries, _, _), (_, keys, groups, _) = (x.shape for x in node.inputs[:2])
    tasks, shortest = (1024, 64) if on_gpu else (32, 256)
    seen = min(keys, node.attrs.get("window", keys) + queries - 1)
    return min(ceil_div(tasks, batch * groups), ceil_div(seen, shortest), _MOST_PARTS)


def _decoding(q: Node, k: Node, v: Node, *limits: Node, parts: int, on_gpu: bool, **attrs: object) -> tuple[Node, Node]:
    """The query heads that share a key head become rows of one, so that each key is read once."""
    (batch, queries, heads, width), (_, keys, groups, value_width) = q.shape, v.shape
    fold = heads // groups
    rows = queries * fold

    def folded_mask(mask: Node) -> Node:
        return (
            mask.reshape((batch, groups, fold, queries, keys))
            .permute(0, 1, 3, 2, 4)
            .reshape((batch, groups, rows, keys))
        )

    folded = (
        q.reshape((batch, queries, groups, fold, width)).permute(0, 1, 3, 2, 4).reshape((batch, rows, groups, width))
    )
    limits = tuple(folded_mask(x) if x.ndim == 4 else x for x in limits)
    out, logs = DECODING.all(folded, k, v, *limits, fold=fold, parts=parts, **attrs)
    if parts > 1 and on_gpu and out.size <= _FEW_PARTIAL_RESULTS:
        # Each element works out the shares anew, which is sooner done than a kernel of their own.
        each = logs.reshape((batch, groups, rows, 1, parts)).broadcast_to((batch, groups, rows, value_width, parts))
        out = out.reshape((batch, parts, groups, rows, value_width)).permute(0, 2, 3, 4, 1)
        as_rows = out.size // parts, parts
        out = (out.reshape(as_rows) * softmax_and_log_total(each.reshape(as_rows))[0]).sum(-1).astype(q.dtype)
        logs = softmax_and_log_total(logs)[1]
    elif parts > 1:
        shares, logs = softmax_and_log_total(logs)
        shares = shares.permute(0, 3, 1, 2).reshape((batch, parts, groups, rows, 1))
        out = (out.reshape((batch, parts, groups, rows, value_width)) * shares).sum(1).astype(q.dtype)
    out = out.reshape((batch, groups, queries, fold, value_width)).permute(0, 2, 1, 3, 4)
    logs = logs.reshape((batch, groups, queries, fold)).permute(0, 1, 3, 2)
    return out.reshape((batch, queries, heads, value_width)), logs.reshape((batch, heads, queries))


@stage(ATTENTION, ATTENTION_BACKWARD)
def _attention(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    if any(operand.size == 0 for operand in inputs):
        return tuple(zeros(shape, constant(0, dtype, node.device)) for shape, dtype in node.results)
    if needs_order(node) or not lowering.target.claims(node):
        return in_query_blocks(lowering, node, *inputs)
    on_gpu = lowering.target.gpu is not None
    queries, keys = (x.shape[1] for x in inputs[:2])
    if node.op is ATTENTION and queries <= (16 if on_gpu else 8) and keys >= _FEWEST_KEYS:
        return lowering.inline(inputs, partial(_decoding, parts=_parts(node, on_gpu), on_gpu=on_gpu, **node.attrs))
    return lowering.call(node, inputs)
