"""Cuts the unevaluated part out of the live graph, and names its structure so that its plan can be reused."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from parigrad.graph.closed import ClosedGraph, copy_node
from parigrad.graph.inlined import INLINED
from parigrad.graph.node import on_behalf_of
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
        numbers = dict(zip([*inputs, *pending], itertools.count()))
        numbers.update({node: numbers[first] for node, first in same.items()})
        number_of = numbers.__getitem__
        steps = [
            (
                node.op,
                node.shape,
                node.dtype,
                node.source if node.op is CHECK_INDEX or watchers else None,  # An error or a fault names the line.
                node.exact,
                *node.attrs.items(),
                *map(number_of, node.inputs),
            )
            for node in pending
        ]
        return tuple([(x.shape, x.dtype) for x in inputs]), tuple(steps), tuple(map(number_of, outputs))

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
        return ClosedGraph([copies[node] for node in self.inputs], [copies[node] for node in self.outputs])
