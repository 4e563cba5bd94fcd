"""Starts each exchange among ranks as early as it can and awaits it as late, so that other work hides it."""

from collections import Counter, deque
from collections.abc import Collection

from parigrad.compiler.describe import Launch, Stored
from parigrad.compiler.graph import Graph, copy_node
from parigrad.core.modes import using_mode
from parigrad.kernels.specs import Call
from parigrad.ops.exchange import AWAIT, EXCHANGE
from parigrad.ops.registry import Node

_LIGHT = "source", "view", "elementwise"


def hoist_exchanges(graph: Graph) -> Graph:
    """Moves each, with the light ops that feed it, up to the last heavy op that it needs. They keep their order."""
    nodes = graph.nodes()
    if not any(node.op is EXCHANGE for node in nodes):
        return graph
    heavy: dict[Node, int] = {}  # The position of the last heavy op that a node needs, which may be itself.
    places, latest = {}, -1
    for position, node in enumerate(nodes):
        needed = max((heavy[operand] for operand in node.inputs), default=-1)
        heavy[node], places[node] = needed if node.op.kind in _LIGHT else position, position
        if node.op is EXCHANGE:
            places[node] = latest = max(latest, needed)
    for node in reversed(nodes):
        for operand in node.inputs:
            places[operand] = min(places[operand], places[node])
    copies = {node: node for node in graph.inputs}
    for node in sorted(nodes, key=places.__getitem__):  # Ties keep their order, which has operands first.
        if node not in copies:
            with using_mode("source", node.source):
                copies[node] = copy_node(node, [copies[operand] for operand in node.inputs])
    return Graph(graph.inputs, [copies[node] for node in graph.outputs])


def _is_exchange(launch: Launch) -> bool:
    return isinstance(launch.spec, Call) and launch.spec.op == EXCHANGE.name


def await_exchanges(launches: list[Launch], outside: Collection[Stored]) -> list[Launch]:
    """Adds the steps that end exchanges, in the order of their starts. `outside` are the plan's inputs and outputs."""
    if not any(map(_is_exchange, launches)):
        return launches
    ordered: list[Launch] = []
    running: deque[Launch] = deque()
    unready: set[Stored] = set()

    def finish_oldest() -> None:
        start = running.popleft()
        assert isinstance(start.spec, Call)
        unready.difference_update(start.outputs)
        # It reads and writes all that the exchange does, which keeps that memory from other uses until then.
        touched = [*start.inputs, *start.outputs]
        ordered.append(start._replace(spec=start.spec._replace(op=AWAIT), inputs=touched, ops=(AWAIT,)))

    for launch in _in_place(launches, outside):
        while not unready.isdisjoint(launch.inputs):
            finish_oldest()
        ordered.append(launch)
        if _is_exchange(launch):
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

    for launch in filter(_is_exchange, launches):
        assert isinstance(launch.spec, Call)
        if launch.spec.attr("collective").works_in_place:
            for old, new in zip(launch.inputs, launch.outputs, strict=True):
                if reads[old] == 1 and old not in outside and new not in outside:
                    homes[new] = homes.get(old, old)
    return [
        x._replace(inputs=moved(x.inputs), outputs=moved(x.outputs), replaceable=moved(x.replaceable)) for x in launches
    ]
