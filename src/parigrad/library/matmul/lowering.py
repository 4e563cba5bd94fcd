"""A matmul becomes a call, a batch of shorter products if its inner axis is long (split-K), or a reduction."""

import math
from types import SimpleNamespace

from parigrad.core.dtypes import float64, is_float
from parigrad.core.shapes import ceil_div, round_up
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, Op, define_variant, named_operands
from parigrad.library.impl import choose_impl, needs_order
from parigrad.library.lowered import LONGEST_LONE_ROW, as_view
from parigrad.library.lowering import Lowering, chunk_length, lowering_rule, ordered
from parigrad.library.matmul.cpu_thin import is_thin, thin_template
from parigrad.library.matmul.op import MATMUL, matmul_composed
from parigrad.library.target import Target
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import TAKE

# A matmul whose every result is one chain of fused multiply-adds, in the order of the inner axis.
CHAINED_MATMUL = define_variant("chained_matmul", MATMUL)

_ENOUGH_RESULTS = 1 << 22
_SHORTEST_PART, LONGEST_PART = 512, 1 << 16
_ENOUGH_CPU_RESULTS, _FEW_CPU_RESULTS = 1 << 18, 1 << 12
_SHORTEST_CPU_PART = 4096
_MAX_CPU_PARTS = 256
_LONGEST_COLUMN = 512
_TINY, _MANY_MATRICES = 8, 256  # A GPU's tile would be nearly empty.


def _parts_for_gpu(results: int, inner: int) -> int:
    return max(min(_ENOUGH_RESULTS // results, inner // _SHORTEST_PART), ceil_div(inner, LONGEST_PART))


def _product_parts(results: int, inner: int, target: Target) -> int:
    """Into how many parts to cut a matmul's inner axis, so that there are enough results to fill the device.

    It does not depend on the number of threads, because it orders sums.
    """
    if target.splits_products:
        return _parts_for_gpu(results, inner)
    if target.gpu is None and results <= _FEW_CPU_RESULTS:
        return min(_ENOUGH_CPU_RESULTS // results, inner // _SHORTEST_CPU_PART, _MAX_CPU_PARTS)
    return 1


def _split_product(a: Node, b: Node, chunk: int, multiply: Op = MATMUL) -> Node:
    """A batch of shorter products, summed."""
    *batch, rows, inner = a.shape
    parts, left = divmod(inner, chunk)
    lefts = a.transposed().slice(-2, 0, parts * chunk).reshape((*batch, parts, chunk, rows)).transposed()
    rights = b.slice(-2, 0, parts * chunk).reshape((*batch, parts, chunk, b.shape[-1]))
    total = multiply(lefts, rights, wide=True).sum(-3)
    if left:
        total += multiply(a.slice(-1, parts * chunk, left), b.slice(-2, parts * chunk, left), wide=True)
    return total


def is_reduction(node: Node, a: Node, b: Node, target: Target) -> bool:
    """Whether there is too little to reuse for a template to pay."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if target.gpu is None:
        streams = thin_template(as_view(a)[1], as_view(b)[1]) is not None
        return not is_float(a.dtype) or (min(rows, inner, columns) <= 1 and not streams)
    is_tiny = max(rows, inner, columns) <= _TINY and math.prod(node.shape[:-2]) >= _MANY_MATRICES
    return is_tiny or min(rows, inner, columns) <= 1


def as_reduction(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    """A fused product and sum, along whichever axis is contiguous."""
    a, b = inputs[:2]
    inner, is_column = a.shape[-1], b.shape[-1] == 1
    inner_last = as_view(a)[1].strides[-1] == 1 if is_column else as_view(b)[1].strides[-2] == 1
    # A long sum is cut into chunks. Were there a remainder, two kernels would read the products, and so store them.
    most = LONGEST_LONE_ROW if inner_last or is_column else _LONGEST_COLUMN
    left = inner % most if inner > most and inner % chunk_length(inner, most) else 0

    def part(start: int, length: int, given: SimpleNamespace) -> Node:
        a, b = given.a.slice(-1, start, length), given.b.slice(-2, start, length)
        if node.op is not MATMUL:
            a = TAKE(a, given.left, axis=0)
            b = TAKE(b.transposed(), given.right, axis=0).transposed() if inner_last else TAKE(b, given.right, axis=0)
        return matmul_composed(a, b, wide=True, inner_last=inner_last)

    def define(*operands: Node) -> Node:
        given = named_operands(node, operands)
        terms = [part(inner - left, left, given)] if left else []
        if node.op is MATMUL and given.bias is not None:
            terms.append(given.bias.wide())
        return sum(terms, part(0, inner - left, given)).astype(node.dtype)

    return lowering.inline(inputs, define)


def _made_to_stream(lowering: Lowering, a: Node, b: Node) -> tuple[Node, Node]:
    """If the large operand of a thin product runs along K, the small one is copied to do so too."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if lowering.target.gpu is not None or not is_thin(rows, inner, columns):
        return a, b
    left, right = as_view(a)[1].strides[-1] == 1, as_view(b)[1].strides[-2] == 1
    if rows < columns and right and not left:
        return COPY(a), b
    if rows > columns and left and not right:
        copied = lowering.inline([b], lambda b: COPY(b.transposed()).transposed())
        assert isinstance(copied, Node)
        return a, copied
    return a, b


def _in_order(a: Node, b: Node, bias: Node | None = None) -> Node:
    """Exact mode's product, wide. Its chunks suit a GPU, and cost a processor little."""
    inner = a.shape[-1]
    if (parts := _parts_for_gpu(math.prod(a.shape[:-1]) * b.shape[-1], inner)) > 2:
        total = _split_product(a, b, round_up(ceil_div(inner, parts), _SHORTEST_PART), CHAINED_MATMUL)
    else:
        total = CHAINED_MATMUL(a, b, wide=True)
    return total if bias is None else total + bias.wide()


@lowering_rule(CHAINED_MATMUL)
def _chained_matmul(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    return lowering.call(ordered(MATMUL, node, *inputs, **node.attrs), inputs)


@lowering_rule(MATMUL)
def _matmul(lowering: Lowering, node: Node, a: Node, b: Node, bias: Node | None = None) -> Mapped:
    optional = () if bias is None else (bias,)
    if a.dtype is float64 and a.size and not lowering.target.has_float64:
        return lowering.on_host(node, (a, b, *optional))  # There, a sum of products would store each of them.
    if needs_order(node) and a.size:
        return lowering.inline((a, b, *optional), lambda *operands: _in_order(*operands).astype(node.dtype))
    (rows, inner), columns, target = a.shape[-2:], b.shape[-1], lowering.target
    a, b = _made_to_stream(lowering, a, b)
    inputs = (a, b, *optional)
    if is_reduction(node, a, b, target) or choose_impl(node, target) is None:
        return as_reduction(lowering, node, *inputs)
    if bias is not None and target.matmul_epilogues:
        return lowering.inline(inputs, lambda a, b, bias: (MATMUL(a, b, wide=True) + bias.wide()).astype(node.dtype))
    if (parts := _product_parts(node.size, inner, target)) > 2:
        chunk = chunk_length(inner, ceil_div(inner, parts))
        return lowering.inline(inputs, lambda a, b: _split_product(a, b, chunk).astype(node.dtype))
    if target.gpu is None and is_thin(rows, inner, columns) and rows > columns and as_view(a)[1].strides[-2] == 1:
        return lowering.inline(inputs, lambda a, b: MATMUL(b.transposed(), a.transposed(), **node.attrs).transposed())
    return lowering.call(node, inputs)
