"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

from collections.abc import Hashable, Mapping, Sequence

from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.op import Node
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.sources import placeholder
from parigrad.runtime.program import watchers


def structure(
    inputs: Sequence[Node], pending: Sequence[Node], outputs: Sequence[Node], same: Mapping[Node, Node]
) -> Hashable:
    """`pending` are the nodes to compute, in order. `same` maps further leaves to the input that stands for them."""
    numbers = {node: number for number, node in enumerate([*inputs, *pending])}
    numbers.update({node: numbers[first] for node, first in same.items()})
    return (
        tuple([(node.shape, node.dtype) for node in inputs]),
        tuple(
            [
                (
                    node.op,
                    node.shape,
                    node.dtype,
                    node.source if node.op is CHECK_INDEX or watchers else None,  # An error or a fault names the line.
                    node.exact,
                    *node.attrs.items(),
                    *[numbers[operand] for operand in node.inputs],
                )
                for node in pending
            ]
        ),
        tuple([numbers[node] for node in outputs]),
    )


def closed_graph(
    inputs: Sequence[Node], pending: Sequence[Node], outputs: Sequence[Node], same: Mapping[Node, Node]
) -> ClosedGraph:
    """A copy that refers to no live node, and so keeps no buffer alive."""
    copies = {node: placeholder(node.type, node.device) for node in inputs}
    copies.update({node: copies[first] for node, first in same.items()})
    copies = substitute(pending, copies)
    return ClosedGraph([copies[node] for node in inputs], [copies[node] for node in outputs])
