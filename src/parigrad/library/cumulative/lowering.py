"""Scans take the form [outer, length, inner]. A long one is cut into chunks, each told the total of those before it."""

import functools
import math

from parigrad.core.dtypes import DType, float64
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import if_at_least, is_same, maximum, oblivious
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import BOOL, DTYPE, MARK, POSITIVE, check_shape, misfit, one_of
from parigrad.ir.combine import accumulator
from parigrad.ir.specs import Space
from parigrad.library.cumulative.op import SCANS
from parigrad.library.impl import needs_order
from parigrad.library.lowered import as_view, is_free, permuted, reshaped, sliced, viewed
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.reduce.lowering import in_order, in_stages, memory_order
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import COPY


def _earlier_chunks(length: int, chunk: int) -> int:
    return 0 if is_same(length, chunk) else oblivious(ceil_div(length, chunk) - 1)


def _running_type(x: Node, carries: Node | None = None, *, dtype: DType, chunk: int, **_: object) -> ArrayType:
    if x.ndim != 3 or (carries is None) != (x.shape[1] <= chunk):
        raise misfit("running", (x, carries), f"[outer, length, inner], with carries if the length exceeds {chunk}")
    if carries is not None:
        check_shape("running", "carries", carries, (x.shape[0], _earlier_chunks(x.shape[1], chunk), x.shape[2]))
    return ArrayType(x.shape, dtype)


# Scans each `chunk` of the middle axis. Each but the first goes on from its own row of `carries`.
RUNNING = define_lowered_op(
    "running",
    "opaque",
    _running_type,
    operands="x carries?",
    attrs={
        "dtype": DTYPE,
        "how": one_of(*SCANS),
        "reverse": BOOL,
        "exclusive": BOOL,
        "chunk": POSITIVE,
        "ordered": MARK,
    },
)

_ROW_CHUNK = 4096  # The templates rely on both being whole numbers of their tiles.
_COLUMN_CHUNK = 64
_ORDERED_CHUNK = 256


def _chunk(space: Space, on_gpu: bool) -> int:
    """Cutting costs a second read, so it is only for want of programs. It orders sums, so threads have no say."""
    outer, length, inner = space
    chunk = _ROW_CHUNK if inner == 1 else _COLUMN_CHUNK
    # As one formula, so that a run-time size takes one guard.
    if not on_gpu:
        longest = if_at_least(outer * ceil_div(inner, 256), 16, length, (1 << 16) // (outer * inner))
    elif inner == 1:
        longest = if_at_least(outer, 256, 1 << 20, 4 * _ROW_CHUNK)
    else:
        longest = if_at_least(outer * inner, 1 << 17, 4096, chunk)
    return length if length <= maximum(longest, chunk) else chunk


def _before_cast(x: Node) -> Node:
    """The kernel widens as it reads, which saves a pass over a mask that is counted."""
    base, layout = as_view(x)
    if base.op is not CAST or base.dtype is not accumulator(base.dtype):
        return x
    (source,) = base.inputs
    if source.dtype.kind not in "biu" and not is_free(base):
        return x
    return source if base is x else viewed(source, layout)


@lowering_rule(*SCANS.values())
def _scan(lowering: Lowering, node: Node, x: Node) -> Node:
    if x.dtype is float64 and not lowering.target.has_float64:
        return lowering.on_host(node, [COPY(x)])
    order = tuple(range(x.ndim)) if needs_order(node) else memory_order(x)
    x, axis = permuted(_before_cast(x), order), order.index(node.attrs["axis"])
    space = Space(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    running = _in_chunks(lowering, node, reshaped(x, tuple(space)), node.dtype, node.attrs["exclusive"])
    return permuted(reshaped(running, x.shape), tuple(order.index(n) for n in range(x.ndim)))


def _in_chunks(lowering: Lowering, node: Node, x: Node, dtype: DType, exclusive: bool) -> Node:
    how, reverse = node.op.name.removeprefix("cum"), node.attrs["reverse"]
    outer, length, inner = space = Space(*x.shape)
    chunk, reduce, attrs, operands = _chunk(space, lowering.target.gpu is not None), in_stages, {}, [x]
    if needs_order(node):
        chunk, attrs = length if length <= _ORDERED_CHUNK else _ORDERED_CHUNK, {"ordered": True}
        reduce = functools.partial(in_order, is_row=node.attrs["axis"] == node.ndim - 1)
    if earlier := _earlier_chunks(length, chunk):  # Chunks count from where the scan starts, so these are all whole.
        passed = sliced(x, 1, length - earlier * chunk if reverse else 0, earlier * chunk).astype(accumulator(dtype))
        totals = reshaped(reduce(passed, how, Space(outer * earlier, chunk, inner)), (outer, earlier, inner))
        operands.append(_in_chunks(lowering, node, totals, totals.dtype, False) if earlier > 1 else totals)
    running = RUNNING(*operands, dtype=dtype, how=how, reverse=reverse, exclusive=exclusive, chunk=chunk, **attrs)
    return lowering.call(running, operands)
