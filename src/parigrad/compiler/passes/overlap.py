"""Starts each collective among ranks as early as it can and awaits it as late, so that other work hides it."""

from collections import Counter, deque
from collections.abc import Collection

from parigrad.compiler.passes.describe import Launch, Stored
from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.op import Node
from parigrad.ir.specs import Call
from parigrad.library.collective.op import AWAIT, COLLECTIVE

_LIGHT = "source", "view", "elementwise"


def hoist_collectives(graph: ClosedGraph) -> ClosedGraph:
    """Moves each, with the light ops that feed it, up to the last heavy op that it needs. They keep their order."""
    nodes = graph.nodes()
    if not any(node.op is COLLECTIVE for node in nodes):
        return graph
    heavy: dict[Node, int] = {}  # The position of the last heavy op that a node needs, which may be itself.
    places, latest = {}, -1
    for position, node in enumerate(nodes):
        needed = max((heavy[operand] for operand in node.inputs), default=-1)
        heavy[node], places[node] = needed if node.op.kind in _LIGHT else position, position
        if node.op is COLLECTIVE:
            places[node] = latest = max(latest, needed)
    for node in reversed(nodes):
        for operand in node.inputs:
            places[operand] = min(places[operand], places[node])
    order = sorted(nodes, key=places.__getitem__)  # Ties keep their order, which has operands first.
    copies = substitute(order, {node: node for node in graph.inputs})
    return ClosedGraph(graph.inputs, [copies[node] for node in graph.outputs])


def _is_collective(launch: Launch) -> bool:
    return isinstance(launch.spec, Call) and launch.spec.op == COLLECTIVE.name


def await_collectives(launches: list[Launch], outside: Collection[Stored]) -> list[Launch]:
    """Adds the steps that end collectives, in the order of their starts.

    `outside` are the plan's inputs and outputs.
    """
    if not any(map(_is_collective, launches)):
        return launches
    ordered: list[Launch] = []
    running: deque[Launch] = deque()
    unready: set[Stored] = set()

    def finish_oldest() -> None:
        start = running.popleft()
        assert isinstance(start.spec, Call)
        unready.difference_update(start.outputs)
        # It reads and writes all that the collective does, which keeps that memory from other uses until then.
        touched = [*start.inputs, *start.outputs]
        ordered.append(start._replace(spec=start.spec._replace(op=AWAIT), inputs=touched, ops=(AWAIT,)))

    for launch in _in_place(launches, outside):
        while not unready.isdisjoint(launch.inputs):
            finish_oldest()
        ordered.append(launch)
        if _is_collective(launch):
            running.append(launch)
            unready.update(launch.outputs)
    while running:
        finish_oldest()
    return ordered


def _in_place(launches: list[Launch], outside: Collection[Stored]) -> list[Launch]:
    """A result takes the place of an operand that nothing else reads, so that gradients are not held twice."""
    reads = Counter(stored for launch in launches for stored in launch.inputs)
    homes: dict[Stored, Stored] = {}

    def moved(arrays: list[Stored]) -> list[Stored]:
        return [homes.get(stored, stored) for stored in arrays]

    for launch in filter(_is_collective, launches):
        assert isinstance(launch.spec, Call)
        if launch.spec.attr("collective").works_in_place:
            for old, new in zip(launch.inputs, launch.outputs, strict=True):
                if reads[old] == 1 and old not in outside and new not in outside:
                    homes[new] = homes.get(old, old)
    return [
        x._replace(inputs=moved(x.inputs), outputs=moved(x.outputs), replaceable=moved(x.replaceable)) for x in launches
    ]
