"""What a finished trace amounts to: a graph, where each input comes from, and what becomes of each output."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.backends import backend_for, current_device
from parigrad.compiler.plan import Plan
from parigrad.core.errors import LEFT_BEHIND, DeviceError, TraceError
from parigrad.core.trees import unflatten
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER, RESULT
from parigrad.runtime.evaluate import evaluate, upload
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.lock import lock
from parigrad.runtime.plan_cache import plan_for
from parigrad.tracing.overlay import FlatTree, LiftedArray, NewArray, SymbolicNumber
from parigrad.tracing.scalars import settle
from parigrad.tracing.trace import Trace


class GraphInputs(NamedTuple):
    """In the graph's order: lifted arrays by number, then the host's inputs that have a node, then the constants."""

    lifted: list[int]
    host: list[tuple[Callable[[], Any], Node | None]]
    constants: list[Node]

    def nodes(self, arrays: Sequence[Array]) -> list[Node]:
        """Takes the call's steps on the host, and gives a node for each input."""
        produced = [(produce(), node) for produce, node in self.host]
        uploaded = [upload(np.asarray(values, x.dtype), x.device) for values, x in produced if x is not None]
        return [arrays[number]._node for number in self.lifted] + uploaded + self.constants


class OutputLeaf(NamedTuple):
    """A new array for one of the graph's outputs. Leaves with the same `key` get the same array."""

    number: int
    key: int


class LiftedLeaf(NamedTuple):
    number: int


class TracedGraph:
    """Lifted arrays, which are the arguments and the state, go by their numbers in `arrays`.

    One that the function wrote is `donated` if its new value can take the old one's memory, and else `rebound`. The
    donated ones' new values are the last outputs.
    """

    def __init__(self, trace: Trace) -> None:
        self.lifted = lifted = list(trace.lifted.values())
        self.arrays, self.reason, self.owners = [x.array for x in lifted], trace.reason, trace.owners()
        self.scalars, self.size_reads = trace.scalars, trace.size_reads.reads
        numbers = {each: number for number, each in enumerate(lifted)}
        outputs: dict[Node, int] = {}
        keys: dict[NewArray, int] = {}

        def output(node: Node) -> int:
            return outputs.setdefault(node, len(outputs))

        def leaf_for(x: Any) -> Any:
            if type(x) is NewArray:
                return OutputLeaf(output(x.node), keys.setdefault(x, len(keys)))
            return LiftedLeaf(numbers[x]) if type(x) is LiftedArray else x

        def numbered(tree: FlatTree) -> FlatTree:
            return tree._replace(leaves=list(map(leaf_for, tree.leaves)))

        self.result = numbered(trace.result)
        self.results = [leaf.node for leaf in trace.result.leaves if type(leaf) is NewArray]
        self.result_types = [node.type for node in self.results]
        self.assignments = [(weakref.ref(owner), name, numbered(value)) for owner, name, value in trace.assignments]
        self.effects = [(effect, numbered(value)) for effect, value in trace.effects]
        self.escaped = [(array, output(node)) for array, node in trace.escaped]
        self.has_host_effects = any(node is None for _, node in trace.host_inputs)
        written = {number: x for number, x in enumerate(lifted) if x.is_written}
        donated = {number: x for number, x in written.items() if x.node.type == x.placeholder.type and x.node.size}
        self.donated = list(donated)
        self.rebound = [(number, output(x.node)) for number, x in written.items() if number not in donated]
        with lock:
            self._extract(trace, [*outputs, *(x.node for x in donated.values())])

    def _extract(self, trace: Trace, outputs: list[Node]) -> None:
        counts = [each.node for each in self.size_reads]  # Their work is pending too, though no output may need it.
        nodes = ancestors([*outputs, *counts, *(self.lifted[number].placeholder for number in self.donated)])
        evaluate([x for x in nodes if x.op is RESULT and x.buffer is None and x.inputs[0].buffer is not None])
        nodes = [node for node in nodes if not (node.results and node.buffer is not None)]
        used = set(nodes)
        self.inputs = lifted, host, constants = GraphInputs(
            [number for number, x in enumerate(self.lifted) if x.placeholder in used],
            [
                (produce, node if node in used and node.op is PLACEHOLDER else None)
                for produce, node in trace.host_inputs
            ],
            [node for node in nodes if node.buffer is not None],
        )
        inputs = [self.lifted[number].placeholder for number in lifted]
        inputs += [node for _, node in host if node is not None] + constants
        known = set(inputs)
        pending = [node for node in nodes if node not in known]
        for node in pending:
            if node.op is PLACEHOLDER:
                file, line = node.source
                reason = node.attrs.get("unreadable", LEFT_BEHIND)
                raise TraceError(f"an array from another trace was used (see {file}:{line}). {reason}")
        self.device = nodes[0].device if nodes else current_device()
        self.spans_devices = len({node.device for node in nodes}) > 1
        self.work = Subgraph(inputs, pending, outputs)
        if trace.size_numbers:
            self.work = settle(trace.size_numbers, trace.scalars, self.work)
            constants += self.work.inputs[len(inputs) :]

    @property
    def updates(self) -> dict[int, int]:
        """From the number of an output to that of the donated input that it replaces."""
        first = len(self.work.outputs) - len(self.donated)
        slots = {number: slot for slot, number in enumerate(self.inputs.lifted)}
        return {first + place: slots[number] for place, number in enumerate(self.donated)}

    @property
    def constant_bytes(self) -> int:
        return sum(node.type.nbytes for node in self.inputs.constants)

    def closed(self) -> ClosedGraph:
        with lock:
            return self.work.closed()

    def check_one_device(self, purpose: str) -> None:
        if self.spans_devices:
            raise DeviceError(
                f"{purpose} takes the plan for one device, and this function uses several. Give each part."
            )

    def plan(self) -> Plan:
        """The one that `compile` would run."""
        with lock:
            return plan_for(backend_for(self.device), self.work, self.updates).plan


def filled(tree: FlatTree, arrays: list[Array], outputs: list[Node], made: dict[int, Array]) -> Any:
    """One of a traced graph's pytrees, for one call. `made` has the new arrays that it shares with the others."""
    if tree.structure is None:
        return _leaf(tree.leaves[0], arrays, outputs, made)
    return unflatten(tree.structure, [_leaf(leaf, arrays, outputs, made) for leaf in tree.leaves])


def _leaf(leaf: Any, arrays: list[Array], outputs: list[Node], made: dict[int, Array]) -> Any:
    if (kind := type(leaf)) is OutputLeaf:
        if leaf.key not in made:
            made[leaf.key] = Array(outputs[leaf.number])
        return made[leaf.key]
    return arrays[leaf.number] if kind is LiftedLeaf else leaf.get() if kind is SymbolicNumber else leaf
