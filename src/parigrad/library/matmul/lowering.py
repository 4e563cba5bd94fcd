"""A matmul becomes a call, a sum of shorter products if its inner axis is long (split-K), or a reduction."""

import math

from parigrad.core.dtypes import DType, float64, is_float, widened
from parigrad.core.shapes import Shape, ceil_div, round_up
from parigrad.core.sizes import maximum, minimum, oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op, define_variant, named_operands
from parigrad.graph.schema import MARK, POSITIVE
from parigrad.ir.specs import Space
from parigrad.library.impl import choose_impl, needs_order
from parigrad.library.lowered import REDUCE, as_view, reshaped, sliced
from parigrad.library.lowering import Lowering, lowering_rule, ordered
from parigrad.library.matmul.common import CHUNK_UNIT, EXACT_CHUNKS_FROM, all_within, exact_chunk
from parigrad.library.matmul.cpu_thin import FEW, NARROW, SHORTEST
from parigrad.library.matmul.op import MATMUL, matmul_composed
from parigrad.library.reduce.lowering import as_columns
from parigrad.library.target import Target
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE


def _split_type(a: Node, b: Node, chunk: int, **_: bool) -> tuple[Shape, DType]:
    (*batch, rows, columns), dtype = MATMUL.type_rule(a, b)
    return (*batch, oblivious(ceil_div(a.shape[-1], chunk)), rows, columns), widened(dtype)


# The wide products [..., chunks, M, N] of each `chunk` steps of the inner axis. The last may be fewer.
SPLIT_MATMUL = define_lowered_op(
    "split_matmul", "opaque", _split_type, operands="a b", attrs={"chunk": POSITIVE, "ordered": MARK}
)
# A matmul that keeps to exact mode's order, which common.py defines.
CHAINED_MATMUL = define_variant("chained_matmul", MATMUL)

_MIN_PARTS = 3
_ENOUGH_RESULTS = 1 << 22
_SHORTEST_PART, LONGEST_PART = 512, 1 << 16
_ENOUGH_CPU_RESULTS, _FEW_CPU_RESULTS = 1 << 18, 1 << 12
_SHORTEST_CPU_PART = 4096
_MAX_CPU_PARTS = 256
_TINY, _MANY_MATRICES = 8, 256  # A GPU's tile would be nearly empty.


def _lacks_programs(results: int, inner: int, target: Target, least: int = 0) -> bool:
    """Whether cutting an inner axis of `least` or more would fill the device better.

    It does not depend on the number of threads, because it orders sums.
    """
    shortest, most = _SHORTEST_PART, _ENOUGH_RESULTS // _MIN_PARTS
    if target.gpu is None:
        shortest, most = _SHORTEST_CPU_PART, _FEW_CPU_RESULTS
    return all_within((inner, max(least, _MIN_PARTS * shortest), None), (results, 1, most))


def _chunk(results: int, inner: int, target: Target) -> int | None:
    """How many steps of the inner axis one program should take, if not all."""
    if target.gpu is None and _lacks_programs(results, inner, target):
        chunk = maximum(ceil_div(inner, minimum(_ENOUGH_CPU_RESULTS // results, _MAX_CPU_PARTS)), _SHORTEST_CPU_PART)
    elif target.splits_products and (_lacks_programs(results, inner, target) or inner > 2 * LONGEST_PART):
        chunk = minimum(maximum(ceil_div(inner, maximum(_ENOUGH_RESULTS // results, 1)), _SHORTEST_PART), LONGEST_PART)
    else:
        return None
    return round_up(chunk, CHUNK_UNIT)


def _streams(a: Node, b: Node) -> bool:
    """Whether a processor's thin kernels take this product with a vector.

    A lone one may be short, so that a growing context keeps its plan. A batch would have a program for each.
    """
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    left, right = (as_view(x)[1].strides for x in (a, b))
    shortest = 2 if math.prod(a.shape[:-2]) == 1 else SHORTEST
    if left[-1] == right[-2] == 1 and all_within((inner, SHORTEST, None), (rows * columns, shortest, None)):
        return True
    return rows == 1 and right[-1] == 1 and all_within((inner, shortest, None), (columns, SHORTEST, None))


def is_reduction(node: Node, a: Node, b: Node, target: Target) -> bool:
    """Whether there is too little to reuse for a template to pay."""
    sides = (*a.shape[-2:], b.shape[-1])
    has_vector = any(side <= 1 for side in sides)
    if target.gpu is None:
        return not is_float(a.dtype) or (has_vector and not _streams(a, b))
    return has_vector or all_within((maximum(*sides), 1, _TINY), (math.prod(node.shape[:-2]), _MANY_MATRICES, None))


def as_reduction(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    """A fused product and sum, along whichever axis is contiguous."""
    a, b = inputs[:2]
    inner_last = as_view(a)[1].strides[-1] == 1 if b.shape[-1] == 1 else as_view(b)[1].strides[-2] == 1

    def define(*operands: Node) -> Node:
        given = named_operands(node, operands)
        a, b, bias = given.a, given.b, given.bias if node.op is MATMUL else None
        if node.op is not MATMUL:
            a = TAKE(a, given.left, axis=0)
            b = TAKE(b.transposed(), given.right, axis=0).transposed() if inner_last else TAKE(b, given.right, axis=0)
        return matmul_composed(a, b, bias, wide=True, inner_last=inner_last).astype(node.dtype)

    return lowering.inline(inputs, define)


def _made_to_stream(lowering: Lowering, a: Node, b: Node) -> tuple[Node, Node]:
    """If the large operand of a thin product runs along K, the small one is copied to do so too."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    left, right = as_view(a)[1].strides[-1] == 1, as_view(b)[1].strides[-2] == 1
    if lowering.target.gpu is not None or left == right:
        return a, b
    if right and all_within((rows, 1, FEW), (inner, SHORTEST, None), (columns, SHORTEST, None)):
        return COPY(a), b
    if left and all_within((columns, 1, NARROW), (inner, SHORTEST, None), (rows, FEW + 1, None)):
        copied = lowering.inline([b], lambda b: COPY(b.transposed()).transposed())
        assert isinstance(copied, Node)
        return a, copied
    return a, b


def _is_thin_when_transposed(a: Node, b: Node) -> bool:
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    sides = (columns, 1, FEW), (inner, SHORTEST, None), (rows, SHORTEST, None)
    return as_view(a)[1].strides[-2] == 1 and all_within(*sides)


def _sum_in_order(parts: Node) -> Node:
    """An ordered reduction adds a column's elements one by one."""
    *batch, count, rows, columns = parts.shape
    parts, space = as_columns(parts, Space(math.prod(batch), count, rows * columns))
    total = REDUCE(parts, how="sum", space=space, ordered=True)
    return reshaped(sliced(total, 1, 0, rows * columns), (*batch, rows, columns))


def _in_order(lowering: Lowering, node: Node, a: Node, b: Node, *bias: Node) -> Mapped:
    """Exact mode's product. Whether its chunks get programs of their own changes no bits."""
    if _lacks_programs(node.size, inner := a.shape[-1], lowering.target, EXACT_CHUNKS_FROM):
        total: Mapped = _sum_in_order(_split(lowering, a, b, exact_chunk(inner), ordered=True))
    else:
        total = lowering.inline((a, b), lambda a, b: CHAINED_MATMUL(a, b, wide=True))
    assert isinstance(total, Node)
    return lowering.inline((total, *bias), lambda x, *bias: sum((y.wide() for y in bias), x).astype(node.dtype))


def _split(lowering: Lowering, a: Node, b: Node, chunk: int, **attrs: bool) -> Node:
    return lowering.call(SPLIT_MATMUL(a, b, chunk=chunk, **attrs), (a, b))


@lowering_rule(CHAINED_MATMUL)
def _chained_matmul(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    return lowering.call(ordered(MATMUL, node, *inputs, **node.attrs), inputs)


@lowering_rule(MATMUL)
def _matmul(lowering: Lowering, node: Node, a: Node, b: Node, bias: Node | None = None) -> Mapped:
    optional = () if bias is None else (bias,)
    if a.dtype is float64 and a.size and not lowering.target.has_float64:
        return lowering.on_host(node, (a, b, *optional))  # There, a sum of products would store each of them.
    if needs_order(node) and a.size:
        return _in_order(lowering, node, a, b, *optional)
    target = lowering.target
    a, b = _made_to_stream(lowering, a, b)
    inputs = (a, b, *optional)
    if is_reduction(node, a, b, target) or choose_impl(node, target) is None:
        return as_reduction(lowering, node, *inputs)
    if bias is not None and target.matmul_epilogues:
        return lowering.inline(inputs, lambda a, b, bias: (MATMUL(a, b, wide=True) + bias.wide()).astype(node.dtype))
    if target.gpu is None and _is_thin_when_transposed(a, b):
        return lowering.inline(inputs, lambda a, b: MATMUL(b.transposed(), a.transposed(), **node.attrs).transposed())
    if (chunk := _chunk(node.size, a.shape[-1], target)) is not None:
        return lowering.inline([_split(lowering, a, b, chunk)], lambda parts: parts.sum(-3).astype(node.dtype))
    return lowering.call(node, inputs)
