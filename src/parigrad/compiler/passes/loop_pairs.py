"""Joins two like loops that do not depend on each other, such as the directions of a recurrent layer.

A round of either leaves most of a GPU idle, and in one body their kernels run side by side.
"""

import itertools
from collections.abc import Sequence

from parigrad.graph.closed import ClosedGraph, copy_node
from parigrad.graph.node import on_behalf_of
from parigrad.graph.op import Node
from parigrad.library.collective.op import COLLECTIVE
from parigrad.library.loop.lowering import REPEAT, Repeated
from parigrad.library.loop.op import LOOP
from parigrad.library.target import Target


def _are_alike(first: Node, second: Node) -> bool:
    """Unlike ones may be a forward and a backward pass, whose arrays should not be held at once."""
    one, other = first.attrs["repeated"], second.attrs["repeated"]
    ops = [node.op for node in one.graph.nodes()]
    if one.guarded or other.guarded or LOOP in ops or COLLECTIVE in ops:
        return False
    if ops != [node.op for node in other.graph.nodes()] or len(first.inputs) != len(second.inputs):
        return False
    # Unlike `==`, a difference takes a guard either way, so a run-time size is planned as a fixed one would be.
    gaps = [x.size - y.size for x, y in zip(first.inputs, second.inputs, strict=True)]
    return not any([one.times - other.times, *gaps])


def _pairs(nodes: list[Node]) -> dict[Node, Node]:
    """It also reorders the nodes, so that the second of each pair follows the first at once."""
    pairs: dict[Node, Node] = {}
    for start, end in itertools.pairwise([place for place, node in enumerate(nodes) if node.op is REPEAT]):
        first, *between, second = nodes[start : end + 1]
        if first.op is not REPEAT or first in pairs.values():
            continue
        later = {first}
        for node in [*between, second]:
            if not later.isdisjoint(node.inputs):
                later.add(node)
        if second not in later and _are_alike(first, second):
            pairs[first] = second
            before, after = [x for x in between if x not in later], [x for x in between if x in later]
            nodes[start : end + 1] = [*before, first, second, *after]
    return pairs


def _joined(first: Node, second: Node, copies: dict[Node, Node]) -> dict[Node, tuple[Node, ...]]:
    """The results of each."""
    one, other = first.attrs["repeated"], second.attrs["repeated"]
    own, carries = one.carries, one.carries + other.carries

    def carries_first(ours: Sequence[Node], theirs: Sequence[Node]) -> list[Node]:
        return [*ours[:own], *theirs[: other.carries], *ours[own:], *theirs[other.carries :]]

    body = ClosedGraph(*map(carries_first, one.graph, other.graph))
    operands = [copies[x] for x in carries_first(first.inputs, second.inputs)]
    made = REPEAT.all(*operands, repeated=Repeated(body, carries, one.times))
    end = carries + len(first.results) - own
    return {first: (*made[:own], *made[carries:end]), second: (*made[own:carries], *made[end:])}


def pair_loops(graph: ClosedGraph, target: Target) -> ClosedGraph:
    if not target.runs_side_by_side or not (pairs := _pairs(nodes := list(graph.nodes()))):
        return graph
    copies = {node: node for node in graph.inputs}
    results: dict[Node, tuple[Node, ...]] = {}
    for node in nodes:
        with on_behalf_of(node):
            if node in pairs:
                results |= _joined(node, pairs[node], copies)
            elif node.inputs and node.inputs[0] in results:
                copies[node] = results[node.inputs[0]][node.attrs["index"]]
            elif node not in copies and node not in results:
                copies[node] = copy_node(node, [copies[x] for x in node.inputs])
    return ClosedGraph(graph.inputs, [copies[x] for x in graph.outputs])
