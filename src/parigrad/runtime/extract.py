"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from parigrad.graph.closed import ClosedGraph, copy_node
from parigrad.graph.inlined import INLINED
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node, results_of
from parigrad.graph.structure import Structure, structure_of
from parigrad.ops.sources import placeholder
from parigrad.runtime.loaded_executable import watchers


class Subgraph(NamedTuple):
    """Live nodes. `pending` are those to compute, in order. `same` maps further leaves to the input that they equal.

    An output with several results stands for all of them.
    """

    inputs: Sequence[Node]
    pending: Sequence[Node]
    outputs: Sequence[Node]
    same: Mapping[Node, Node] = {}

    def structure(self) -> Structure:
        return structure_of(list(self.inputs), self.pending, self.outputs, bool(watchers))

    def closed(self, replace: Callable[[Node, Mapping[Node, Node]], Node | None] | None = None) -> ClosedGraph:
        """A copy that refers to no live node, and so keeps no buffer alive. Calls are inlined in it.

        `replace` gets a node and the copies so far, and may give what stands for it.
        """
        copies = {node: placeholder(node.type, node.device) for node in self.inputs}
        copies |= {node: copies[first] for node, first in self.same.items()}
        inlined: dict[Node, Sequence[Node]] = {}
        for node in self.pending:
            if node.op is INLINED:
                assert INLINED.decomposition is not None
                with on_behalf_of(node):
                    inlined[node] = INLINED.decomposition(*[copies[x] for x in node.inputs], **node.attrs)
            elif inlined and node.inputs and node.inputs[0] in inlined:
                copies[node] = inlined[node.inputs[0]][node.attrs["index"]]
            elif replace is not None and (replacement := replace(node, copies)) is not None:
                copies[node] = replacement
            elif node not in copies:
                copies[node] = copy_node(node, [copies.get(operand, operand) for operand in node.inputs])
        outputs: list[Node] = []
        for node in self.outputs:
            with on_behalf_of(node):
                outputs += inlined[node] if node in inlined else results_of(copies[node])
        return ClosedGraph([copies[node] for node in self.inputs], outputs)


def extracted(pending: list[Node], outputs: list[Node], moving: Collection[Node]) -> tuple[Subgraph, Structure]:
    """Its inputs are all that the pending nodes read, Python numbers too, so that a loop over those compiles once."""
    inputs: list[Node] = []
    same: dict[Node, Node] = {}
    structure = structure_of(inputs, pending, outputs, bool(watchers), same, moving)
    return Subgraph(inputs, pending, outputs, same), structure
