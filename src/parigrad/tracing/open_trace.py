"""A trace with no function around it: the program asks for inputs, computes with them, and then names the outputs.

The program's other work goes on meanwhile, and the trace may never be closed. So it cannot cover the thread with an
overlay. Its ops are ordinary lazy ones, and whatever they read besides its inputs becomes a constant.
"""

import weakref
from collections.abc import Sequence

from parigrad.arrays.array import Array
from parigrad.arrays.random import is_stream_key
from parigrad.backends import current_device
from parigrad.core.errors import TraceError
from parigrad.core.sizes import has_sizes
from parigrad.core.sources import source_text
from parigrad.core.trees import flatten
from parigrad.graph.node import ArrayType, ancestors, next_serial
from parigrad.graph.op import Node
from parigrad.ops.elementwise import COPY, STOP_GRADIENT
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER, TRANSFER, placeholder
from parigrad.runtime.evaluate import evaluate
from parigrad.runtime.lock import lock
from parigrad.tracing.context import open_traces
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph
from parigrad.tracing.tracked import Tracked, attributes_of

_UNREADABLE = (
    "It is a placeholder of graph {!r}, and has no value. Use it in that graph alone, with plain functions and not "
    "compiled ones, and give the results to set_outputs."
)


class OpenTrace:
    def __init__(self, name: str) -> None:
        self.inputs: list[Node] = []
        self.modules: dict[int, Tracked] = {}  # Those set up meanwhile, even one that is made and used in one line.
        self._unreadable, self._start = _UNREADABLE.format(name), next_serial()
        open_traces.append(weakref.ref(self, _forget))

    def input(self, array_type: ArrayType) -> Array:
        self.inputs.append(node := placeholder(array_type, current_device()))
        node.attrs["unreadable"] = self._unreadable
        return Array(node)

    def graph_of(self, outputs: Sequence[Node]) -> TracedGraph:
        """Work on arrays alone is done now, so that the graph holds its results as constants."""
        with lock:  # Evaluation on another thread would take nodes' inputs away.
            constants, sized = _foldable(outputs)
            self._check_draws(constants + sized)
            evaluate(constants)
            return TracedGraph(Trace.between(self.inputs, outputs))

    def close(self) -> None:
        self.modules = {}
        _forget(weakref.ref(self))

    def _check_draws(self, constants: list[Node]) -> None:
        """Draws from before the trace, evaluated ones and the weights of modules are values like any other."""
        held = flatten([attributes_of(module) for module in list(self.modules.values())])[0]
        pending, seen = list(constants), {x._node for x in held if isinstance(x, Array)}
        while pending:
            node = pending.pop()
            if node in seen or node.serial < self._start:
                continue
            if any(map(is_stream_key, node.inputs)):
                place = source_text(node.source)
                raise TraceError(
                    f"{place} draws from the global random stream, which a graph cannot do: every run would "
                    "repeat that draw. For dropout, call model.eval() first. For fresh numbers, draw with "
                    "key=graph.input('key', (2,), pg.uint32). To store this draw as a constant, pg.eval it first."
                )
            seen.add(node)
            pending += node.inputs


def _forget(reference: weakref.ref[OpenTrace]) -> None:
    if reference in open_traces:
        open_traces.remove(reference)


def depends_on_open_trace(node: Node) -> bool:
    """Then it will never have a value, and must not be written to state that outlives the trace."""
    inputs = open_traces and {x for each in open_traces.copy() if (trace := each()) for x in trace.inputs}
    return bool(inputs) and not set(ancestors([node])).isdisjoint(inputs)


def _foldable(outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The last nodes that come from arrays and from no placeholder or named size, and those that have such sizes."""
    nodes = ancestors(outputs)
    sized = [node for node in nodes if has_sizes((node.shape, node.results, node.attrs))]
    varying = set(sized)
    valued: set[Node] = set()
    for node in nodes:
        if node.op is PLACEHOLDER or node in varying or not varying.isdisjoint(node.inputs):
            varying.add(node)
        elif node.op not in (CONSTANT, IOTA) and (node.buffer is not None or not valued.isdisjoint(node.inputs)):
            valued.add(node)
    needed, constants = set(outputs), []
    for node in reversed(nodes):
        if node in needed:
            # Views stay ops, so that a tied or broadcast weight is held once.
            if node in valued and not (node.op.kind == "view" or node.op in (COPY, STOP_GRADIENT, TRANSFER)):
                constants.append(node)
            else:
                needed.update(node.inputs)
    return constants[::-1], sized
