"""A traced function, ready to run again: its plan, and what to do with each result."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.scopes import MISSING, assign, attributes_of, entered
from parigrad.backends import backend_for, current_device
from parigrad.backends.base import Buffer
from parigrad.compiler.graph import copy_node
from parigrad.compiler.plan import Plan, make_plan
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.core.errors import LEFT_BEHIND, TraceError
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import using_mode
from parigrad.core.node import ArrayType, ancestors
from parigrad.core.trees import flatten, unflatten
from parigrad.ops.registry import Node
from parigrad.ops.sources import DATA, PLACEHOLDER, RESULT, data
from parigrad.runtime.evaluate import evaluate, upload
from parigrad.runtime.extract import closed_graph, remembered, structure
from parigrad.runtime.program import Program
from parigrad.runtime.queues import STATE, Submission, lock, queue_of
from parigrad.transforms.bindings import Bindings
from parigrad.transforms.trace import Snapshot, Trace

_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_MOST_PLANS = 64
_ARRAYS = frozenset([Array])
_RESULT_SOURCE = "<compiled call>", 0  # Finding the caller's line would be a tenth of a small call.


class _Output(NamedTuple):
    number: int


# The counts of references when nothing but an array holds its node, and nothing but the node its buffer.
_ALONE = Array(data(object(), ArrayType((), bool_), CPU))
_UNSHARED_NODE, _UNSHARED_BUFFER = getrefcount(_ALONE._node), getrefcount(_ALONE._node.buffer)


class Replay:
    """With `keeps_escaped`, arrays that the function left outside are refreshed at each run, as its results are."""

    def __init__(
        self, f: Callable[..., Any], leaves: Sequence[Any], tree: Hashable, keeps_escaped: bool = False
    ) -> None:
        trace = Trace()
        numbers = iter(range(len(leaves)))
        args, kwargs = unflatten(
            tree, [trace.argument(next(numbers), x) if isinstance(x, Array) else x for x in leaves]
        )
        result = trace.run(lambda: f(*args, **kwargs))
        with entered(trace, trace):
            assigned = [
                (owner, name, trace.snapshot(value))
                for owner, values in trace.assigned.values()
                for name, value in values.items()
            ]
        self._outputs: dict[Node, _Output] = {}
        self._result = self._planned(result)
        self._assigned = [(owner, name, self._planned(value)) for owner, name, value in assigned]
        self._effects = [(effect, self._planned(value)) for effect, value in trace.effects]
        self._refills = [(refill, self._planned(value)) for refill, value in trace.refills]
        trace.assigned.clear()
        escaped = [x for x in trace.made.values() if isinstance(x, Array)] if keeps_escaped else []
        self._escaped = [(array, self._output(array._node)) for array in escaped]
        self.bindings = Bindings(trace)
        self._program: Program | None = None
        self._plan(trace)
        self.queue = queue_of(backend_for(self.device))
        self._stores = any((self._rebound, self._assigned, self._refills, self._escaped))
        self._has_state = any((self._updated, self._host, self._stores))

    def _output(self, node: Node) -> _Output:
        return self._outputs.setdefault(node, _Output(len(self._outputs)))

    def _planned(self, snapshot: Snapshot) -> Snapshot:
        return snapshot._replace(leaves=[self._output(x) if isinstance(x, Node) else x for x in snapshot.leaves])

    def _plan(self, trace: Trace) -> None:
        cells = list(trace.cells.values())
        written = {number: cell for number, cell in enumerate(cells) if cell.now is not cell.start}
        updated = {n: cell for n, cell in written.items() if cell.now.type == cell.start.type and cell.now.size}
        self._rebound = [(number, self._output(cell.now)) for number, cell in written.items() if number not in updated]
        outputs = [*self._outputs, *(cell.now for cell in updated.values())]
        self._outputs = {}
        with lock:
            nodes = ancestors([*outputs, *(cell.start for cell in updated.values())])
            evaluate([x for x in nodes if x.op is RESULT and x.buffer is None and x.inputs[0].buffer is not None])
            nodes = [node for node in nodes if not (node.results and node.buffer is not None)]
            used = set(nodes)
            self._cells = [number for number, cell in enumerate(cells) if cell.start in used]
            self._updated = list(updated)
            self._host = [(produce, node if node in used else None) for produce, node in trace.host_inputs]
            self._constants = [node for node in nodes if node.buffer is not None]
            inputs = [cells[number].start for number in self._cells]
            inputs += [node for _, node in trace.host_inputs if node is not None and node in used] + self._constants
            known = set(inputs)
            pending = [node for node in nodes if node not in known]
            self._check(pending)
            self.device = nodes[0].device if nodes else current_device()
            self.spans_devices = any(node.device is not self.device for node in nodes)
            if self.spans_devices:
                self._graph = closed_graph(inputs, pending, outputs, {})
                return
            first_update = len(outputs) - len(updated)
            slots = {number: slot for slot, number in enumerate(self._cells)}
            updates = {first_update + place: slots[number] for place, number in enumerate(updated)}
            self.plan = self._find_plan(inputs, pending, outputs, updates)

    def _find_plan(self, inputs: list[Node], pending: list[Node], outputs: list[Node], updates: dict[int, int]) -> Plan:
        return remembered(
            _plans,
            (self.device, structure(inputs, pending, outputs, {}), *updates.items()),
            lambda: make_plan(closed_graph(inputs, pending, outputs, {}), updates, backend_for(self.device).target),
            _MOST_PLANS,
        )

    @staticmethod
    def _check(pending: list[Node]) -> None:
        for node in pending:
            if node.op is PLACEHOLDER:
                file, line = node.source
                reason = node.attrs.get("unreadable", LEFT_BEHIND)
                raise TraceError(f"an array from another trace was used (see {file}:{line}). {reason}")

    def run(self, arrays: list[Array]) -> Any:
        """Runs on the arrays that `bindings` resolved. The caller holds the lock."""
        if self.spans_devices:
            with Uninterrupted(), using_mode("holds_backlog", True):
                self._store(arrays, nodes := self._record(arrays))
            evaluate(nodes)
        elif self._has_state:
            program, memory = self._prepare(arrays)
            self.queue.wait_for_room()
            with Uninterrupted():  # Counts on the host, the launch and the attributes move together or not at all.
                nodes = self._launch(program, arrays, memory)
                if self._stores:
                    self._store(arrays, nodes)
        else:
            program, memory = self._prepare(arrays)
            nodes = self._launch(program, arrays, memory)
        for effect, snapshot in self._effects:
            effect(_filled(snapshot, nodes))
        return _filled(self._result, nodes)

    def _prepare(self, arrays: list[Array]) -> tuple[Program, list[Buffer]]:
        """All that can take long or run out of memory. The memory ends with that for the host's inputs."""
        backend = self.queue.backend
        for number in self._cells:
            if arrays[number]._node.buffer is None:
                if self._program is None:  # As a new model's weights are drawn, the kernels of its step can compile.
                    backend.foresee(self.plan.steps)
                evaluate([arrays[each]._node for each in self._cells])
                break
        if self._program is None:
            self._program = Program(self.plan, backend, replayed=True)
        for number in self._updated:
            array = arrays[number]
            if (
                getrefcount(array._node) != _UNSHARED_NODE
                or getrefcount(array._node.buffer) != _UNSHARED_BUFFER
                or array._node.buffer.backend is None
            ):
                _take_own_copy(array)
        if not self._host:
            return self._program, self._program.reserve()
        staged = [backend.allocate(node.type.nbytes) for _, node in self._host if node is not None]
        return self._program, self._program.reserve() + staged

    def _launch(self, program: Program, arrays: list[Array], memory: list[Buffer]) -> list[Node]:
        backend = program.backend
        inputs = [arrays[number]._node.buffer for number in self._cells]
        if self._host:
            for produce, host_node in self._host:
                values = produce()
                if host_node is not None:
                    inputs.append(buffer := memory.pop(len(self.plan.outputs) + 1))
                    if host_node.size:
                        backend.write(buffer, 0, np.ascontiguousarray(values))
            memory[-1] = backend.arena(self.plan.arena_bytes)  # A schedule may have run plans, which can move it.
        for node in self._constants:
            inputs.append(node.buffer)
        nodes: list[Node] = []
        for buffer in program.run(inputs, memory, "wait"):
            shape, dtype = self.plan.outputs[len(nodes)]
            nodes.append(node := Node(DATA, (), {}, shape, dtype, self.device, _RESULT_SOURCE))
            node.buffer = buffer
        return nodes

    def _record(self, arrays: list[Array]) -> list[Node]:
        """A graph over several devices is made anew as lazy work, which finds its plans between the transfers."""
        inputs = [arrays[number]._node for number in self._cells]
        for produce, host_node in self._host:
            values = produce()
            if host_node is not None:
                inputs.append(upload(np.asarray(values), host_node.device))
        copies = dict(zip(self._graph.inputs, inputs + self._constants, strict=True))
        for node in self._graph.nodes():
            if node not in copies:
                with using_mode("source", node.source):
                    copies[node] = copy_node(node, [copies[operand] for operand in node.inputs])
        nodes = [copies[node] for node in self._graph.outputs]
        for number, node in zip(self._updated, nodes[len(nodes) - len(self._updated) :], strict=True):
            arrays[number]._node = node
        return nodes

    def _store(self, arrays: list[Array], nodes: list[Node]) -> None:
        for number, output in self._rebound:
            arrays[number]._node = nodes[output.number]
        for array, output in self._escaped:
            array._node = nodes[output.number]
        for owner, name, snapshot in self._assigned:
            value = _filled(snapshot, nodes)
            if attributes_of(owner).get(name, MISSING) is not value:
                assign(owner, name, value)
        for refill, snapshot in self._refills:
            refill(_filled(snapshot, nodes))


def _filled(snapshot: Snapshot, nodes: list[Node]) -> Any:
    if snapshot.structure is None:
        return Array(nodes[leaf.number]) if type(leaf := snapshot.leaves[0]) is _Output else leaf
    return unflatten(snapshot.structure, [Array(nodes[x.number]) if type(x) is _Output else x for x in snapshot.leaves])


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


@functools.cache
def _plain_call(count: int) -> Hashable:
    return flatten(((None,) * count, {}))[1]


def as_leaves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable]:
    """The arguments taken apart, with NumPy arrays turned into arrays."""
    if not kwargs and _ARRAYS.issuperset(map(type, args)):
        return list(args), _plain_call(len(args))
    leaves, tree = flatten((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        device = device_among(*leaves)
        leaves = [Array(as_node(leaf, device)) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return leaves, tree
