"""A closed graph, as the passes take and give it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from parigrad.core.modes import modes
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node


class ClosedGraph(NamedTuple):
    """`inputs` are placeholders, and no node holds a buffer."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(dict.fromkeys([*self.inputs, *self.nodes()]))}
        lines = [f"{names[node]} = input : {node.type}" for node in self.inputs]
        for node in list(names)[len(self.inputs) :]:
            attrs = {"value": np.frombuffer(node.attrs["bits"], node.dtype)[0]} if "bits" in node.attrs else node.attrs
            given = [*(names[x] for x in node.inputs), *(f"{name}={value}" for name, value in attrs.items())]
            types = ", ".join(map(str, node.results or [node.type]))
            lines.append(f"{names[node]} = {node.op.name}({', '.join(given)}) : {types}")
        return "\n".join([*lines, f"return {', '.join(names[node] for node in self.outputs)}"])


Mapped = Node | tuple[Node, ...]

# Set by the verifier, to hear of each node that `rebuild` maps, and of what it becomes.
on_replacement: ContextVar[Callable[[Node, Mapped], None] | None] = ContextVar("on_replacement", default=None)


def copy_node(node: Node, inputs: Iterable[Node]) -> Node:
    """The node's op, on other inputs of the same types."""
    fresh = Node(node.op, tuple(inputs), node.attrs, node.shape, node.dtype, node.device, node.source, node.exact)
    fresh.results = node.results
    return fresh


def substitute(
    nodes: Iterable[Node], given: Mapping[Node, Node], operands: Mapping[Node, Sequence[Node]] | None = None
) -> dict[Node, Node]:
    """Copies the nodes in this order, with the `given` replacements, and gives what each node has become.

    An operand that is neither given nor copied stays as it is. `operands` is for live nodes, which let go of their
    inputs when they are evaluated.
    """
    copies = dict(given)
    for node in nodes:
        if node not in copies:
            inputs = node.inputs if operands is None else operands[node]
            copies[node] = copy_node(node, [copies.get(operand, operand) for operand in inputs])
    return copies


def rebuild(
    graph: ClosedGraph, visit: Callable[[Node, list[Node]], Mapped], order: Sequence[Node] | None = None
) -> ClosedGraph:
    """Maps each node, given its mapped inputs. A node with several results may map to a tuple of nodes.

    New nodes keep the source line, and the place in the order, of the node that they stand for. `order` may
    give the nodes in another one.
    """
    mapped = {node: node for node in graph.inputs}
    split: dict[Node, tuple[Node, ...]] = {}
    source, exact, verify = modes.source, modes.exact, on_replacement.get()
    try:  # A scope for each node would cost as much as copying it.
        for node in order or graph.nodes():
            if split and node.inputs and node.inputs[0] in split:
                mapped[node] = split[node.inputs[0]][node.attrs["index"]]
            elif node not in mapped:
                modes.source, modes.exact = node.source, node.exact
                made = visit(node, [mapped[operand] for operand in node.inputs])
                if verify is not None:
                    verify(node, made)
                if isinstance(made, tuple):
                    split[node] = made
                else:
                    mapped[node] = made
    finally:
        modes.source, modes.exact = source, exact
    return ClosedGraph(graph.inputs, [mapped[node] for node in graph.outputs])
