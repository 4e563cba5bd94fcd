"""Pads large products of 16-bit floats, such as one with a vocabulary of 50,257, so that all their rows are aligned.

cuBLASLt is about six times slower on rows that do not start at multiples of 16 bytes.
"""

import functools

from parigrad.core.dtypes import HALF_FLOATS
from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.library.matmul.common import all_within
from parigrad.library.matmul.op import MATMUL
from parigrad.library.target import CUBLAS, Target
from parigrad.ops.views import PERMUTE, pad

_UNIT = 8
_SHORTEST_SIDE, _LEAST_WORK = 128, 1 << 30  # With less to reuse, the copies would cost what they save.


def _is_transposed(x: Node) -> bool:
    return x.op is PERMUTE and x.attrs["axes"] == (1, 0)


def _padding(node: Node) -> tuple[int, ...]:
    """For the rows, the inner axis and the columns. Only an axis that is contiguous in some array needs any."""
    if node.op is not MATMUL or node.exact or node.ndim != 2 or node.inputs[0].dtype not in HALF_FLOATS:
        return ()
    a, b = node.inputs[:2]
    sides, is_contiguous = (*a.shape, b.shape[1]), (_is_transposed(a), _is_transposed(b) or not _is_transposed(a), True)
    missing = [-side % _UNIT if matters else 0 for side, matters in zip(sides, is_contiguous, strict=True)]
    if all(type(n) is int and n == 0 for n in missing):
        return ()
    is_large = all_within(*((side, _SHORTEST_SIDE, None) for side in sides), (node.size * sides[1], _LEAST_WORK, None))
    return tuple(missing) if is_large and any(missing) else ()


def align_products(graph: ClosedGraph, target: Target) -> ClosedGraph:
    if CUBLAS not in target.libraries or not any(map(_padding, graph.nodes())):
        return graph

    @functools.cache  # Both products of a backward pass read the same gradient.
    def padded(x: Node, *counts: int) -> Node:
        if _is_transposed(x):
            return padded(x.inputs[0], *counts[::-1]).transposed()
        for axis, count in enumerate(counts):
            x = pad(x, axis, 0, count)
        return x

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not (padding := _padding(node)):
            return copy_node(node, inputs)
        (rows, inner, columns), (a, b, *bias) = padding, inputs
        operands = padded(a, rows, inner), padded(b, inner, columns), *(padded(x, columns) for x in bias)
        return MATMUL(*operands, **node.attrs).slice(0, 0, node.shape[0]).slice(1, 0, node.shape[1])

    return rebuild(graph, visit)
