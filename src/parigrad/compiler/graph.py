"""A closed graph, as the passes take and give it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from parigrad.core.modes import modes
from parigrad.core.node import ancestors
from parigrad.ops.registry import Node
from parigrad.ops.sources import RESULT


class Graph(NamedTuple):
    """`inputs` are placeholders, and no node holds a buffer."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)


Mapped = Node | tuple[Node, ...]

# Set by the verifier, to hear of each node that `rebuild` maps, and of what it becomes.
on_replacement: ContextVar[Callable[[Node, Mapped], None] | None] = ContextVar("on_replacement", default=None)


def copy_node(node: Node, inputs: Sequence[Node]) -> Node:
    fresh = Node(node.op, tuple(inputs), node.attrs, node.shape, node.dtype, node.device)
    fresh.results = node.results
    return fresh


def rebuild(graph: Graph, visit: Callable[[Node, list[Node]], Mapped], order: Sequence[Node] | None = None) -> Graph:
    """Maps each node, given its mapped inputs. A node with several results may map to a tuple of nodes.

    New nodes keep the source line, and the place in the order, of the node that they stand for. `order` may
    give the nodes in another one.
    """
    mapped = {node: node for node in graph.inputs}
    split: dict[Node, tuple[Node, ...]] = {}
    source, verify = modes.source, on_replacement.get()
    try:  # A scope for each node would cost as much as copying it.
        for node in order or graph.nodes():
            if node.op is RESULT and node.inputs[0] in split:
                mapped[node] = split[node.inputs[0]][node.attrs["index"]]
            elif node not in mapped:
                modes.source = node.source
                made = visit(node, [mapped[operand] for operand in node.inputs])
                if verify is not None:
                    verify(node, made)
                if isinstance(made, tuple):
                    split[node] = made
                else:
                    mapped[node] = made
    finally:
        modes.source = source
    return Graph(graph.inputs, [mapped[node] for node in graph.outputs])
