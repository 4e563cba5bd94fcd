"""Drops the results of loops that nothing reads, with the work and the operands that only they needed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from parigrad.graph.closed import ClosedGraph, Mapped, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.library.loop.op import LOOP, Body
from parigrad.ops.sources import RESULT, placeholder

_Live: TypeAlias = tuple[list[int], list[int]]  # The numbers of a loop's inputs, and of its outputs, that are needed.


def _needs(nodes: Sequence[Node], outputs: Sequence[Node]) -> tuple[set[Node], dict[Node, _Live]]:
    """The nodes that the outputs need, and what they need of each loop."""
    needed, read, live = set(outputs), defaultdict(set), {}
    for node in reversed(nodes):
        if node in needed:
            if node.op is RESULT:
                read[node.inputs[0]].add(node.attrs["index"])
            elif node.op is LOOP:
                body = node.attrs["body"]
                live[node] = _live(body, read[node] | {body.carries - 1} if node.attrs.get("guarded") else read[node])
            needed.update([node.inputs[number] for number in live[node][0]] if node in live else node.inputs)
    return needed, live


def _live(body: Body, read: set[int]) -> _Live:
    while True:
        needed = _needs(body.nodes, [body.outputs[number] for number in read])[0]
        carried = {number for number in range(body.carries) if body.inputs[number] in needed}
        if carried <= read:
            kept = [n for n, node in enumerate(body.inputs) if (n in read if n < body.carries else node in needed)]
            return kept, sorted(read)
        read = read | carried


def _pruned(node: Node, inputs: Sequence[Node], kept: list[int], made: list[int]) -> tuple[Node, ...]:
    body: Body = node.attrs["body"]
    carries = sum(number < body.carries for number in kept)
    slices = sum(number < body.carries + body.slices for number in kept) - carries
    step = prune_loops(ClosedGraph(body.inputs, [body.outputs[n] for n in made]))
    smaller = Body([step.inputs[n] for n in kept], step.outputs, carries, slices)
    results = dict(zip(made, LOOP.all(*(inputs[n] for n in kept), **node.attrs | {"body": smaller}), strict=True))
    # Nothing that is kept reads the others.
    return tuple(results.get(number) or placeholder(x, node.device) for number, x in enumerate(node.results))


def prune_loops(graph: ClosedGraph) -> ClosedGraph:
    nodes = graph.nodes()
    if all(node.op is not LOOP for node in nodes):
        return graph
    live = _needs(nodes, graph.outputs)[1]

    def visit(node: Node, inputs: list[Node]) -> Mapped:
        return _pruned(node, inputs, *live[node]) if node in live else copy_node(node, inputs)

    return rebuild(graph, visit)
