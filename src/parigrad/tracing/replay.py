"""A traced function, ready to run again: its plan, and what to do with each result."""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.backends import backend_for, current_device
from parigrad.backends.base import Backend, Buffer
from parigrad.compiler.plan import Plan
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_, is_inexact
from parigrad.core.errors import LEFT_BEHIND, IndexingError, TraceError
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import using_mode
from parigrad.core.trees import unflatten
from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node
from parigrad.ops.elementwise import STOP_GRADIENT
from parigrad.ops.sources import DATA, PLACEHOLDER, RESULT, data
from parigrad.runtime.borrowed import finish
from parigrad.runtime.evaluate import evaluate, upload
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.plan_cache import loaded_bytes, plan_for
from parigrad.runtime.program import Program
from parigrad.runtime.queues import STATE, Outcome, Submission, lock, queue_of, running
from parigrad.tracing.trace import Cell, Computed, Fresh, Snapshot, Trace
from parigrad.tracing.tracked import MISSING, Tracked, assign, attributes_of

_RESULT_SOURCE = "<compiled call>", 0  # Finding the caller's line would be a tenth of a small call.


class _Output(NamedTuple):
    """A new array for one of the plan's results. Leaves with the same `key` get the same array."""

    number: int
    key: int


class _Outside(NamedTuple):
    """The array that a cell stands for."""

    cell: int


@dataclass(eq=False)
class Loaded:
    """A plan, and from its first run on its program. Traces that come to the same plan share one."""

    plan: Plan
    program: Program | None = None

    def nbytes(self, backend: Backend) -> int:
        """A program may keep a buffer for each result."""
        return loaded_bytes(self.plan, backend) + sum(x.nbytes for x in self.plan.outputs)


# The counts of references when nothing but an array holds its node, and nothing but the node its buffer.
_ALONE = Array(data(object(), ArrayType((), bool_), CPU))
_UNSHARED_NODE, _UNSHARED_BUFFER = getrefcount(_ALONE._node), getrefcount(_ALONE._node.buffer)


class Replay:
    """The arrays that escaped from the trace are given values at each run, as its results are.

    A step is a call that changes state. One that meets an index out of range changes none.
    """

    loaded: Loaded

    def __init__(self, trace: Trace) -> None:
        cells = list(trace.cells.values())
        numbers = {cell: number for number, cell in enumerate(cells)}
        outputs: dict[Node, int] = {}
        keys: dict[Fresh, int] = {}

        def output(node: Node) -> int:
            return outputs.setdefault(node, len(outputs))

        def leaf_for(x: Any) -> Any:
            if type(x) is Fresh:
                return _Output(output(x.node), keys.setdefault(x, len(keys)))
            return _Outside(numbers[x]) if type(x) is Cell else x

        def planned(snapshot: Snapshot) -> Snapshot:
            return snapshot._replace(leaves=list(map(leaf_for, snapshot.leaves)))

        self._result = planned(trace.result)
        self._assigned = [(weakref.ref(owner), name, planned(value)) for owner, name, value in trace.assignments]
        self._effects = [(effect, planned(value)) for effect, value in trace.effects]
        self._escaped = [(array, output(node)) for array, node in trace.escaped]
        written = {number: cell for number, cell in enumerate(cells) if cell.now is not cell.start}
        updated = {n: cell for n, cell in written.items() if cell.now.type == cell.start.type and cell.now.size}
        self._rebound = [(number, output(cell.now)) for number, cell in written.items() if number not in updated]
        self._updated = list(updated)
        self.written_arguments = [(n, cell.was_used) for cell in written.values() for n in cell.arguments]
        with lock:
            self._cut_out(trace, [*outputs, *(cell.now for cell in updated.values())])
        self._only_read = [number for number in self._cells if number not in updated]
        self.queue = queue_of(backend_for(self.device))
        self._stores = any((self._rebound, self._assigned, self._escaped))
        self._has_state = any((self._updated, self._host, self._stores))
        has_effects = any(node is None for _, node in trace.host_inputs)
        self._is_step = any((self._updated, self._stores, has_effects))
        self.has_run = self.was_replayed = self._has_borrowed = False
        self.outcome: Outcome | None = None  # Of its latest run.
        results = [leaf.node for leaf in trace.result.leaves if type(leaf) is Fresh]
        types = {x.type for x in results if x.ndim and is_inexact(x.dtype)}
        self._carried = [  # The arguments that a result could replace, as weights or a recurrence's state.
            number
            for number, cell in enumerate(cells)
            if cell.arguments and number not in written and cell.start.type in types
        ]
        self._has_several_results = len(results) > 1

    def _cut_out(self, trace: Trace, outputs: list[Node]) -> None:
        cells = list(trace.cells.values())
        nodes = ancestors([*outputs, *(cells[number].start for number in self._updated)])
        evaluate([x for x in nodes if x.op is RESULT and x.buffer is None and x.inputs[0].buffer is not None])
        nodes = [node for node in nodes if not (node.results and node.buffer is not None)]
        used = set(nodes)
        self._cells = [number for number, cell in enumerate(cells) if cell.start in used]
        self._host = [(produce, node if node in used else None) for produce, node in trace.host_inputs]
        self._constants = [node for node in nodes if node.buffer is not None]
        inputs = [cells[number].start for number in self._cells]
        inputs += [node for _, node in self._host if node is not None] + self._constants
        known = set(inputs)
        pending = [node for node in nodes if node not in known]
        for node in pending:
            if node.op is PLACEHOLDER:
                file, line = node.source
                reason = node.attrs.get("unreadable", LEFT_BEHIND)
                raise TraceError(f"an array from another trace was used (see {file}:{line}). {reason}")
        self.device = nodes[0].device if nodes else current_device()
        self.spans_devices = any(node.device is not self.device for node in nodes)
        self._work: Subgraph | ClosedGraph = Subgraph(inputs, pending, outputs)

    @property
    def updates(self) -> dict[int, int]:
        """From the number of an output to that of the input that it replaces."""
        first = len(self._work.outputs) - len(self._updated)
        slots = {number: slot for slot, number in enumerate(self._cells)}
        return {first + place: slots[number] for place, number in enumerate(self._updated)}

    def graph(self) -> ClosedGraph:
        return self._work.closed() if isinstance(self._work, Subgraph) else self._work

    def outline(self) -> object:
        """Equal for two traces of one call if they do the same, whichever of their scalars come from the host."""
        assert isinstance(self._work, Subgraph)
        inputs = self._work.inputs
        others = sorted(inputs[len(self._cells) :], key=operator.attrgetter("serial"))
        trees = [self._result, *(each[-1] for each in self._assigned), *(each[-1] for each in self._effects)]
        values = [([x.get() if type(x) is Computed else x for x in leaves], shape) for leaves, shape in trees]
        work = self._work._replace(inputs=[*inputs[: len(self._cells)], *others]).structure()
        return (
            work,
            values,
            self._cells,
            self._updated,
            self._rebound,
            [(id(x()), name) for x, name, _ in self._assigned],
        )

    def load(self, share: Callable[[Plan], Loaded] = Loaded) -> None:
        """Finds the plan, and lets go of the trace's nodes."""
        with lock:
            if self.spans_devices:
                self._work = self.graph()
                return
            assert isinstance(self._work, Subgraph)
            plan = plan_for(self.queue.backend, self._work, self.updates)
            assert plan.recorded is not None
            self.loaded, self._work = share(plan), plan.recorded.graph

    @property
    def nbytes(self) -> int:
        """Of the arrays that it alone keeps."""
        return sum(node.type.nbytes for node in self._constants)

    def is_in_a_loop(self, arrays: list[Array], is_first: bool) -> bool:
        """Whether the results seem to be the next arguments, as in `loss, weights = step(weights, batch)`."""
        if not self._carried or self.spans_devices or not self.loaded.plan.bounds_checks:
            return False
        nodes = [arrays[number]._node for number in self._carried]
        makers = [x.inputs[0] if x.op is STOP_GRADIENT and x.inputs else x for x in nodes]
        return (is_first and self._has_several_results) or any(x.attrs.get("may_be_bad") for x in makers)

    def run(self, arrays: list[Array]) -> Any:
        """Runs on the arrays that its cells stand for. The caller holds the lock."""
        if self.spans_devices:
            evaluate(nodes := self.run_lazily(arrays))
        elif self._has_state:
            program, memory = self._prepare(arrays)
            self.queue.wait_for_room()
            with Uninterrupted():  # Counts on the host, the launch and the attributes move together or not at all.
                running.outcome = self.outcome = outcome = (
                    Outcome(self.queue) if self._is_step and program.plan.bounds_checks else None
                )
                nodes = self._launch(program, arrays, memory, outcome)
                if self._stores:
                    self._store(arrays, nodes, outcome)
                self.has_run = True
        else:
            program, memory = self._prepare(arrays)
            nodes = self._launch(program, arrays, memory, None)
        if self._has_borrowed:  # Its owner may refill it as soon as the call returns.
            finish(self.queue.backend)
        for effect, snapshot in self._effects:
            effect(_filled(snapshot, arrays, nodes, {}))
        return _filled(self._result, arrays, nodes, {})

    def _admit(self, arrays: list[Array], numbers: list[int]) -> None:
        """Gives these inputs buffers that the plan may read."""
        backend, self._has_borrowed = self.queue.backend, False
        for number in numbers:
            if (node := arrays[number]._node).is_unchecked and self._is_step:
                require_valid_indices([node])
            if (buffer := node.buffer) is None:
                if self.loaded.program is None:  # As a new model's weights are drawn, its step's kernels can compile.
                    backend.precompile(self.loaded.plan.steps)
                evaluate([arrays[each]._node for each in self._cells])
            elif buffer.backend is None:
                self._has_borrowed = True
        if self._has_borrowed:  # Its owner may have queued work on it.
            backend.wait_for_other_libraries()

    def _prepare(self, arrays: list[Array]) -> tuple[Program, list[Buffer]]:
        """All that can take long or run out of memory. The memory ends with that for the host's inputs."""
        backend, loaded = self.queue.backend, self.loaded
        unready = _not_writable(arrays, self._updated) if self._updated else []
        self._admit(arrays, self._only_read + unready)
        if (program := loaded.program) is None:
            program = loaded.program = Program(loaded.plan, backend, replayed=True)
        for number in unready:
            if _not_writable(arrays, [number]):
                _take_own_copy(arrays[number])
        if not self._host:
            return program, program.reserve()
        staged = [backend.allocate(node.type.nbytes) for _, node in self._host if node is not None]
        return program, program.reserve() + staged

    def _launch(
        self, program: Program, arrays: list[Array], memory: list[Buffer], outcome: Outcome | None
    ) -> list[Node]:
        backend, plan = program.backend, program.plan
        inputs = [arrays[number]._node.buffer for number in self._cells]
        if self._host:
            for produce, host_node in self._host:
                values = produce()
                if host_node is not None:
                    inputs.append(buffer := memory.pop(len(plan.outputs) + 1))
                    if host_node.size:
                        backend.write(buffer, 0, np.ascontiguousarray(values))
            memory[-1] = backend.arena(plan.arena_bytes)  # A schedule may have run plans, which can move it.
        for node in self._constants:
            inputs.append(node.buffer)
        nodes: list[Node] = []
        attrs = {"may_be_bad": bool(plan.bounds_checks)}
        for buffer in program.run(inputs, memory, "wait", outcome):
            shape, dtype = plan.outputs[len(nodes)]
            nodes.append(node := Node(DATA, (), attrs, shape, dtype, self.device, _RESULT_SOURCE))
            node.buffer, node.is_unchecked = buffer, (origin := buffer.origin) is not None and origin.is_suspect
        return nodes

    def input_nodes(self, arrays: list[Array], outcome: Outcome | None = None) -> list[Node]:
        """Takes the call's steps on the host, and gives a node for each input of the graph."""
        running.outcome = outcome
        produced = [(produce(), node) for produce, node in self._host]
        uploaded = [upload(np.asarray(values, x.dtype), x.device) for values, x in produced if x is not None]
        return [arrays[number]._node for number in self._cells] + uploaded + self._constants

    def run_lazily(self, arrays: list[Array]) -> list[Node]:
        """Changes all state, and leaves the work to whoever reads it. That finds its plans between any transfers."""
        with Uninterrupted(), using_mode("holds_backlog", True):
            graph, outcome = self.graph(), Outcome(self.queue)
            copies = dict(zip(graph.inputs, self.input_nodes(arrays, outcome), strict=True))
            copies = substitute(graph.nodes(), copies)
            nodes = [copies[node] for node in graph.outputs]
            try:
                require_valid_indices(nodes if self._is_step else ())
            except IndexingError:
                outcome.learn(has_failed=True)
                raise
            for number, node in zip(self._updated, nodes[len(nodes) - len(self._updated) :], strict=True):
                arrays[number]._node = node
            self._store(arrays, nodes)
            self.has_run = True
        return nodes

    def _store(self, arrays: list[Array], nodes: list[Node], outcome: Outcome | None = None) -> None:
        undos: list[Callable[[], None]] = []
        for number, output in self._rebound:
            undos.append(functools.partial(_rebind, arrays[number], nodes[output], arrays[number]._node))
            arrays[number]._node = nodes[output]
        for array, output in self._escaped:
            array._node = nodes[output]
        made: dict[int, Array] = {}
        for reference, name, snapshot in self._assigned:
            value = _filled(snapshot, arrays, nodes, made)
            if (owner := reference()) is not None and (old := attributes_of(owner).get(name, MISSING)) is not value:
                undos.append(functools.partial(_reassign, owner, name, value, old))
                assign(owner, name, value)
        if outcome is not None:
            for undo in undos:
                outcome.on_failure(undo)


def _rebind(array: Array, present: Node, earlier: Node) -> None:
    if array._node is present:
        array._node = earlier


def _reassign(owner: Tracked, name: str, present: Any, earlier: Any) -> None:
    if attributes_of(owner).get(name, MISSING) is present:
        assign(owner, name, earlier)


def _filled(snapshot: Snapshot, arrays: list[Array], nodes: list[Node], made: dict[int, Array]) -> Any:
    if snapshot.structure is None:
        return _leaf(snapshot.leaves[0], arrays, nodes, made)
    return unflatten(snapshot.structure, [_leaf(leaf, arrays, nodes, made) for leaf in snapshot.leaves])


def _leaf(leaf: Any, arrays: list[Array], nodes: list[Node], made: dict[int, Array]) -> Any:
    if (kind := type(leaf)) is _Output:
        if leaf.key not in made:
            made[leaf.key] = Array(nodes[leaf.number])
        return made[leaf.key]
    return arrays[leaf.cell] if kind is _Outside else leaf.get() if kind is Computed else leaf


def _not_writable(arrays: list[Array], numbers: list[int]) -> list[int]:
    """Those without a checked buffer of their own."""
    return [
        number
        for number in numbers
        if getrefcount((array := arrays[number])._node) != _UNSHARED_NODE
        or getrefcount(array._node.buffer) != _UNSHARED_BUFFER
        or array._node.buffer.backend is None
        or array._node.is_unchecked
    ]


def _take_own_copy(array: Array) -> None:
    node = array._node
    backend = backend_for(node.device)
    queue = queue_of(backend)
    if (origin := node.buffer.origin) is not None and origin is not STATE:
        queue.rely_on(origin)
    buffer = backend.allocate(node.type.nbytes)
    backend.copy(buffer, node.buffer, node.type.nbytes)
    buffer.origin = queue.origin_of_copy(origin) if isinstance(origin, Submission) else origin
    array._node = data(buffer, node.type, node.device)
