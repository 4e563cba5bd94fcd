"""Attention is one kernel. A few queries on many keys would not fill the device, so they get split-KV decoding."""

import math
from functools import partial
from typing import Any

from parigrad.core.dtypes import float32
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import constant_factor, minimum, oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant, define_lowered_op, named_operands
from parigrad.graph.schema import ABSENT, POSITIVE
from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.library.attention.decomposition import softmax_and_statistics
from parigrad.library.attention.op import (
    ATTENTION,
    ATTENTION_ATTRS,
    ATTENTION_BACKWARD,
    MASK_BACKWARD,
    OPERANDS,
    attention_types,
)
from parigrad.library.attention.query_blocks import in_query_blocks, unrepeated
from parigrad.library.impl import choose_impl
from parigrad.library.lowered import as_view, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import iota


def _split_types(q: Node, k: Node, v: Node, *optional: Any, kv_splits: int, packed_heads: int, **attrs: Any) -> Any:
    _, *statistics = attention_types(q, k, v, *optional, **attrs)
    batch, rows, groups, _ = q.shape
    if groups != k.shape[2] or rows % packed_heads:
        raise ShapeError(f"attention_decoding: {q.shape} has not {packed_heads} rows for each position and key head.")
    return [
        ArrayType((batch * kv_splits, groups, rows, v.shape[3]), q.dtype if kv_splits == 1 else float32),
        *[ArrayType((batch, groups, rows, kv_splits), float32)] * len(statistics),
    ]


# Attention in which `packed_heads` consecutive queries stand at one position, over each of `kv_splits` shares of the
# keys. Its output has heads before rows, so that with one query no copy is needed to unfold it.
DECODING = define_lowered_op(
    "attention_decoding",
    "opaque",
    _split_types,
    operands=OPERANDS,
    attrs=ATTENTION_ATTRS | {"packed_heads": POSITIVE, "kv_splits": POSITIVE},
)

_WORD_BYTES = 4
_MIN_KEYS = 32
_MAX_KV_SPLITS = 128
_FEW_PARTIAL_RESULTS = 1 << 18


def _suits_decoding(queries: int, keys: int, on_gpu: bool) -> bool:
    """One query always does, so a growing cache keeps its plan. The rest is one guard, which self-attention meets."""
    return queries == 1 or minimum((16 if on_gpu else 8) - queries, keys - _MIN_KEYS) >= 0


def _kv_splits(node: Node, on_gpu: bool) -> int:
    """It orders sums, so threads have no say. Merging one split changes no bits, so a run-time count may be 1."""
    (batch, queries, _, _), (_, keys, groups, _) = (x.shape for x in node.inputs[:2])
    programs, shortest = (1024, 64) if on_gpu else (32, 256)
    seen = minimum(keys, node.attrs.get("window", keys) + queries - 1)
    return oblivious(minimum(ceil_div(programs, batch * groups), ceil_div(seen, shortest), _MAX_KV_SPLITS))


def _merged(logs: Node, maxima: Node | None = None, *, as_written: bool) -> tuple[Node, ...]:
    """From the statistics of the splits, along the last axis, each one's share and then the statistics of the whole."""
    if maxima is None:
        return softmax_and_statistics(logs, as_written)
    row_max = maxima.max(-1, keepdims=True)
    row_max = WHERE(row_max.equals(-math.inf), 0, row_max)
    return *softmax_and_statistics(maxima - row_max + logs, as_written), row_max.reshape(logs.shape[:-1])


def _decoding(node: Node, on_gpu: bool, *inputs: Node) -> tuple[Node, ...]:
    """The query heads that share a key head become rows of one, so that each key is read once."""
    given, kv_splits = named_operands(node, inputs), _kv_splits(node, on_gpu)
    q, (batch, queries, heads, width), (_, keys, groups, value_width) = given.q, given.q.shape, given.v.shape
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
    operands = vars(given) | {"q": packed}
    operands |= {name: packed_mask(operands[name]) for name in ("mask", "keep") if operands[name]}
    out, *statistics = DECODING.all(
        *filter(None, operands.values()), packed_heads=packed_heads, kv_splits=kv_splits, **node.attrs
    )
    merge = partial(_merged, as_written=node.attrs.get("as_written", False))
    if kv_splits > 1 and on_gpu and out.size <= _FEW_PARTIAL_RESULTS:
        # Each element works out the shares anew, which is sooner done than a kernel of their own.
        spread = batch, groups, rows, value_width, kv_splits
        each = [x.reshape((batch, groups, rows, 1, kv_splits)).broadcast_to(spread) for x in statistics]
        out = out.reshape((batch, kv_splits, groups, rows, value_width)).permute(0, 2, 3, 4, 1)
        as_rows = out.size // kv_splits, kv_splits
        out = (out.reshape(as_rows) * merge(*(x.reshape(as_rows) for x in each))[0]).sum(-1).astype(q.dtype)
        _, *statistics = merge(*statistics)
    elif kv_splits > 1:
        shares, *statistics = merge(*statistics)
        shares = shares.permute(0, 3, 1, 2).reshape((batch, kv_splits, groups, rows, 1))
        out = (out.reshape((batch, kv_splits, groups, rows, value_width)) * shares).sum(1).astype(q.dtype)
    out = out.reshape((batch, groups, queries, packed_heads, value_width)).permute(0, 2, 1, 3, 4)
    statistics = [x.reshape((batch, groups, queries, packed_heads)).permute(0, 1, 3, 2) for x in statistics]
    return out.reshape((batch, queries, heads, value_width)), *(x.reshape((batch, heads, queries)) for x in statistics)


def _without_may_skip(node: Node, *inputs: Node) -> tuple[Node, ...]:
    operands = vars(named_operands(node, inputs)) | {"may_skip": None}
    return node.op.all(*operands.values(), **{name: value for name, value in node.attrs.items() if name != ABSENT})


def _row_alignment(mask: Node) -> int:
    """In bytes."""
    layout = as_view(mask)[1]
    strides = [stride for extent, stride in zip(layout.shape[:3], layout.strides, strict=False) if extent > 1]
    lanes = constant_factor(VECTOR_BYTES, layout.shape[3], layout.offset, *strides) if layout.strides[3] == 1 else 1
    return lanes * mask.dtype.itemsize


def _with_padded_rows(keys: int, shape: tuple[int, ...], mask: Node) -> Node:
    columns = iota(round_up(keys, VECTOR_BYTES), mask.device).minimum(keys - 1)
    return TAKE(mask, columns, axis=3).slice(3, 0, keys).broadcast_to(shape)


def _call(lowering: Lowering, node: Node, inputs: tuple[Node, ...]) -> Node:
    """A GPU's asynchronous copies move aligned words, so a mask whose rows do not start at one is padded first."""
    if (gpu := lowering.target.gpu) is None or not gpu.has_tensor_cores:
        return lowering.call(node, inputs)
    given = {name: x for name, x in vars(named_operands(node, inputs)).items() if x is not None}
    masks = {name: unrepeated(given[name]) for name in ("mask", "keep", "dropout_mask") if name in given}
    masks = {name: x for name, x in masks.items() if 1 not in x.shape[2:] and _row_alignment(x) < VECTOR_BYTES}
    if all(_row_alignment(x) >= _WORD_BYTES for x in masks.values()):
        return lowering.call(node, inputs)
    for name, x in masks.items():
        given[name] = lowering.inline([x], partial(_with_padded_rows, x.shape[3], given[name].shape))
    call = lowering.call(node, [*given.values()])
    call.attrs = call.attrs | {"padded_masks": True}
    return call


@lowering_rule(MASK_BACKWARD)
def _mask_backward(lowering: Lowering, node: Node, *inputs: Node) -> Mapped | None:
    if any(operand.size == 0 for operand in inputs):
        return zeros(node.shape, node)
    return None if choose_impl(node, lowering.target) is None else _call(lowering, node, inputs)


@lowering_rule(ATTENTION, ATTENTION_BACKWARD)
def _attention(lowering: Lowering, node: Node, *inputs: Node) -> Mapped | None:
    if any(operand.size == 0 for operand in inputs):
        return tuple(zeros(shape, constant(0, dtype, node.device)) for shape, dtype in node.results)
    if choose_impl(node, lowering.target) is None:
        return in_query_blocks(lowering, node, *inputs)
    on_gpu = lowering.target.gpu is not None
    if not on_gpu and (given := named_operands(node)).may_skip and not given.mask:  # The kernel finds that itself.
        return lowering.inline(inputs, partial(_without_may_skip, node))
    may_decode = node.op is ATTENTION and node.attrs.keys().isdisjoint(("dropout", "dropout_scale"))
    if may_decode and _suits_decoding(inputs[0].shape[1], inputs[1].shape[1], on_gpu):
        return lowering.inline(inputs, partial(_decoding, node, on_gpu))
    return _call(lowering, node, inputs)
