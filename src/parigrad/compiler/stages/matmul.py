"""A matmul becomes a call, several calls if its inner axis is long, or a reduction."""

from parigrad.compiler.graph import Mapped
from parigrad.compiler.lowered import as_view
from parigrad.compiler.stages.base import Lowering, chunk_length, stage
from parigrad.core.shapes import ceil_div
from parigrad.ops.matmul import MATMUL, matmul_composed
from parigrad.ops.registry import Node

_ENOUGH_RESULTS = 1 << 22
_SHORTEST_PART, _LONGEST_PART = 512, 1 << 16


def _product_parts(results: int, inner: int) -> int:
    """Into how many parts to cut a matmul's inner axis, so that there are enough results to fill a GPU."""
    return max(min(_ENOUGH_RESULTS // results, inner // _SHORTEST_PART), ceil_div(inner, _LONGEST_PART))


def _split_product(a: Node, b: Node, chunk: int) -> Node:
    """A batch of shorter products, summed."""
    *batch, rows, inner = a.shape
    parts, left = divmod(inner, chunk)
    lefts = a.transposed().narrow(-2, 0, parts * chunk).reshape((*batch, parts, chunk, rows)).transposed()
    rights = b.narrow(-2, 0, parts * chunk).reshape((*batch, parts, chunk, b.shape[-1]))
    total = MATMUL(lefts, rights, wide=True).sum(-3)
    if left:
        total += MATMUL(a.narrow(-1, parts * chunk, left), b.narrow(-2, parts * chunk, left), wide=True)
    return total


@stage(MATMUL)
def _matmul(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    a, b, *bias = inputs
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if min(rows, inner, columns) <= 1 or not lowering.target.claims(node):
        # With nothing to reuse, this is a reduction; let it run along whichever axis is contiguous.
        inner_last = as_view(a)[1].strides[-1] == 1 if columns == 1 else as_view(b)[1].strides[-2] == 1
        return lowering.inline(inputs, lambda *nodes: matmul_composed(*nodes, **node.attrs, inner_last=inner_last))
    if bias and lowering.target.matmul_epilogues:
        return lowering.inline(inputs, lambda a, b, bias: (MATMUL(a, b, wide=True) + bias.wide()).astype(node.dtype))
    if lowering.target.splits_products and (parts := _product_parts(node.size, inner)) > 2:
        chunk = chunk_length(inner, ceil_div(inner, parts))
        return lowering.inline(inputs, lambda a, b: _split_product(a, b, chunk).astype(node.dtype))
    return lowering.call(node, inputs)
