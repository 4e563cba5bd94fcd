"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.op import Node
from parigrad.ops.indexing import CHECK_INDEX
from parigrad.ops.sources import placeholder
from parigrad.runtime.loaded_executable import watchers


class Subgraph(NamedTuple):
    """Live nodes. `pending` are those to compute, in order. `same` maps further leaves to the input that they equal."""

    inputs: Sequence[Node]
    pending: Sequence[Node]
    outputs: Sequence[Node]
    same: Mapping[Node, Node] = {}

    def structure(self) -> Hashable:
        inputs, pending, outputs, same = self
        numbers = {node: number for number, node in enumerate([*inputs, *pending])}
        numbers.update({node: numbers[first] for node, first in same.items()})
        steps = [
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
        return tuple([(x.shape, x.dtype) for x in inputs]), tuple(steps), tuple([numbers[x] for x in outputs])

    def closed(self) -> ClosedGraph:
        """A copy that refers to no live node, and so keeps no buffer alive."""
        copies = {node: placeholder(node.type, node.device) for node in self.inputs}
        copies = substitute(self.pending, copies | {node: copies[first] for node, first in self.same.items()})
        return ClosedGraph([copies[node] for node in self.inputs], [copies[node] for node in self.outputs])
