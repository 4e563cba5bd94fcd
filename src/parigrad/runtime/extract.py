"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

from collections.abc import Hashable, Mapping, Sequence

from parigrad.compiler.graph import Graph, copy_node
from parigrad.core.modes import ExactSource, using_mode
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.registry import Node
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
                    type(node.source) is ExactSource,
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
) -> Graph:
    """A copy that refers to no live node, and so keeps no buffer alive."""
    copies = {node: placeholder(node.type, node.device) for node in inputs}
    copies.update({node: copies[first] for node, first in same.items()})
    for node in pending:
        with using_mode("source", node.source):
            copies[node] = copy_node(node, [copies[operand] for operand in node.inputs])
    return Graph([copies[node] for node in inputs], [copies[node] for node in outputs])
