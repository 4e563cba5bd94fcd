"""Computes elementwise values again where they are read much later, if what they come from takes less memory.

The backward pass of `x * sigmoid(x)` reads the sigmoid and the widened `x`. Both would be stored as float32, though the
`bfloat16` that they come from would do.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from parigrad.graph.closed import ClosedGraph, copy_node, rebuild
from parigrad.graph.op import Node
from parigrad.library.lowered import VIEW, is_free
from parigrad.ops.elementwise import COPY
from parigrad.ops.random import THREEFRY

_MAX_OPS = 32  # For one group of values.
_ENDS_A_STAGE = "composite", "opaque"  # The kinds of op that are calls.


def _is_cheap(node: Node) -> bool:
    """A copy is there because its values must be in memory."""
    if node.op is VIEW:
        return node.attrs["layout"].is_whole(node.inputs[0].size)
    return node.op.kind == "elementwise" and node.op is not COPY and node.op is not THREEFRY


def _costs_nothing(node: Node) -> bool:
    """Whoever reads it reads its operand instead."""
    return is_free(node) and _is_cheap(node)


def _stage_of_each(nodes: Iterable[Node]) -> dict[Node, int]:
    """How many calls come before it. No kernel is fused across one."""
    stages, calls = {}, 0
    for node in nodes:
        calls += node.op.kind in _ENDS_A_STAGE
        stages[node] = calls
    return stages


class _Lifetimes:
    def __init__(self, graph: ClosedGraph) -> None:
        nodes = graph.nodes()
        self.stages, self.places = _stage_of_each(nodes), {node: place for place, node in enumerate(nodes)}
        self.stored = {*graph.inputs, *graph.outputs}
        self.repeated: dict[int, set[Node]] = defaultdict(set)  # By the stage that computes them again.
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.wanted: dict[tuple[int, int, int], list[Node]] = defaultdict(list)  # By both stages, and a size.
        for node in nodes:
            for x in node.inputs:
                self.readers[x].append(node)
                if _is_cheap(x) and _is_cheap(node) and self.stages[x] + 1 < self.stages[node]:
                    self.wanted[self.stages[node], self.stages[x], x.size].append(x)

    def is_stored_anyway(self, node: Node, late: int) -> bool:
        """Even if the elementwise ops of that stage did not read it."""
        if node.op is VIEW and not _is_cheap(node):
            return self.is_stored_anyway(node.inputs[0], late)
        return node in self.stored or any(
            self.is_stored_anyway(x, late) if _costs_nothing(x) else self._needs_memory(node, x, late)
            for x in self.readers[node]
        )

    def _needs_memory(self, node: Node, reader: Node, late: int) -> bool:
        own, theirs = self.stages[node], self.stages[reader]
        if not _is_cheap(reader):
            return theirs != own
        return theirs not in (own, own + 1, late) and node not in self.repeated[theirs]

    def traffic(self, nodes: Iterable[Node], late: int) -> int:
        """Bytes for each element: a read, and a write if nothing else needs one. A broadcast costs next to nothing."""
        return sum(
            x.dtype.itemsize * (2 - self.is_stored_anyway(x, late))
            for x in nodes
            if not (is_free(x) and (x.op is not VIEW or x.attrs["layout"].repeats))
        )

    def choose(self, wanted: Iterable[Node], late: int) -> None:
        """Goes back one op at a time from what that stage reads, and stops where the least would be stored."""

        def sources(nodes: Iterable[Node]) -> Iterable[Node]:
            for node in nodes:
                while _costs_nothing(node):
                    repeated.append(node)
                    node = node.inputs[0]
                yield node

        repeated: list[Node] = []
        stored = set(sources(wanted))
        least, count, best, size = self.traffic(stored, late), 0, stored, next(iter(stored)).size
        for _ in range(_MAX_OPS):
            choices = [x for x in stored if _is_cheap(x) and x.size == size and not self.is_stored_anyway(x, late)]
            if not choices:
                break
            repeated.append(last := max(choices, key=self.places.__getitem__))
            stored = stored - {last} | set(sources(last.inputs))
            if (traffic := self.traffic(stored, late)) < least:
                least, count, best = traffic, len(repeated), stored
        self.repeated[late].update(repeated[:count])
        self.stored |= best


def rematerialize(graph: ClosedGraph) -> ClosedGraph:
    lifetimes = _Lifetimes(graph)
    for (late, *_), wanted in reversed(lifetimes.wanted.items()):
        lifetimes.choose(wanted, late)
    return _with_copies(graph, lifetimes.stages, lifetimes.repeated) if any(lifetimes.repeated.values()) else graph


def _with_copies(graph: ClosedGraph, stages: Mapping[Node, int], repeated: Mapping[int, set[Node]]) -> ClosedGraph:
    """The elementwise ops of each stage get copies of their own."""
    made: dict[Node, Node] = {x: x for x in graph.inputs}
    copies: dict[tuple[Node, int], Node] = {}

    def operand(node: Node, stage: int) -> Node:
        if node not in repeated.get(stage, ()):
            return made[node]
        if (node, stage) not in copies:
            copies[node, stage] = copy_node(node, [operand(x, stage) for x in node.inputs])
        return copies[node, stage]

    def visit(node: Node, inputs: list[Node]) -> Node:
        made[node] = copy_node(node, [operand(x, stages[node]) for x in node.inputs] if _is_cheap(node) else inputs)
        return made[node]

    return rebuild(graph, visit)
