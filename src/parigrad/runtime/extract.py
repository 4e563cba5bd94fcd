"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from parigrad.graph.closed import ClosedGraph, copy_node
from parigrad.graph.inlined import INLINED
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node, results_of
from parigrad.graph.structure import Resizer, Structure, structure_of
from parigrad.ops.sources import placeholder
from parigrad.runtime.loaded_executable import watchers
from parigrad.runtime.offsets import MAX_PARTS, gatherer, looped_slices, starts_of

# On an evaluated operand these need no kernel.
KEEP_THE_BYTES = "copy", "stop_gradient", "reshape", "pairs", "from_pairs"


class Subgraph(NamedTuple):
    """Live nodes. `pending` are those to compute, in order. `same` maps further leaves to the input that they equal.

    An output with several results stands for all of them. The `looped` slices have their starts in the first input,
    at these places.
    """

    inputs: Sequence[Node]
    pending: Sequence[Node]
    outputs: Sequence[Node]
    same: Mapping[Node, Node] = {}
    looped: Mapping[Node, int] = {}

    def structure(self) -> Structure:
        return structure_of(list(self.inputs), self.pending, self.outputs, bool(watchers))

    def closed(self, sizes: Sequence[int] | None = None) -> ClosedGraph:
        """A copy that refers to no live node, and so keeps no buffer alive. Calls are inlined in it.

        `sizes` replace those of its structure.
        """
        resizer = None if sizes is None else Resizer(sizes, self.looped)
        copies = {x: placeholder(resizer.type_of(x) if resizer else x.type, x.device) for x in self.inputs}
        copies |= {node: copies[first] for node, first in self.same.items()}
        as_gather = gatherer(copies[self.inputs[0]]) if self.looped else None
        inlined: dict[Node, Sequence[Node]] = {}
        for node in self.pending:
            if inlined and node.inputs and node.inputs[0] in inlined:
                copies[node] = inlined[node.inputs[0]][node.attrs["index"]]
                continue
            inputs = [copies.get(operand, operand) for operand in node.inputs]
            if node.op is INLINED:
                assert INLINED.decomposition is not None
                with on_behalf_of(node):
                    inlined[node] = INLINED.decomposition(*inputs, **resizer.attrs_of(node) if resizer else node.attrs)
            elif node not in copies:
                copy = resizer.copy(node, inputs) if resizer else copy_node(node, inputs)
                copies[node] = as_gather(copy, self.looped[node]) if as_gather and node in self.looped else copy
        outputs: list[Node] = []
        for node in self.outputs:
            with on_behalf_of(node):
                outputs += inlined[node] if node in inlined else results_of(copies[node])
        return ClosedGraph([copies[node] for node in self.inputs], outputs)


_NONE_LOOPED: dict[Node, int] = {}


def extracted(pending: list[Node], outputs: list[Node], slices: list[Node]) -> tuple[Subgraph, Structure]:
    """Its inputs are all that the pending nodes read, Python numbers too, so that a loop over those compiles once."""
    inputs: list[Node] = []
    same: dict[Node, Node] = {}
    looped = _NONE_LOOPED
    if len(slices) > MAX_PARTS and (slices := looped_slices([node for node in slices if node.buffer is None])):
        inputs, looped = [starts_of(slices)], {node: place for place, node in enumerate(slices)}
    structure = structure_of(inputs, pending, outputs, bool(watchers), same, looped)
    return tuple.__new__(Subgraph, (inputs, pending, outputs, same, looped)), structure
