"""A traced function, ready to run again: its plan, and what to do with each result."""

import copy
import functools
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import numpy as np

from parigrad.arrays.array import Array
from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import StopFlag
from parigrad.compiler.plan import Plan
from parigrad.core.dtypes import is_inexact
from parigrad.core.errors import IndexingError
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import using_mode
from parigrad.core.sizes import Assumptions, Values, at
from parigrad.graph.closed import ClosedGraph, substitute
from parigrad.graph.op import Node
from parigrad.ops.elementwise import STOP_GRADIENT
from parigrad.ops.sources import DATA
from parigrad.runtime.borrowed import finish
from parigrad.runtime.evaluate import evaluate
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.faults import Outcome, running
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.lock import lock
from parigrad.runtime.plan_cache import CachedPlan, general_executable_for, plan_for
from parigrad.runtime.queues import queue_of
from parigrad.tracing.donation import not_writable, take_own_copy
from parigrad.tracing.sized_plans import SizedPlans, fixed_plan_for
from parigrad.tracing.traced_graph import LiftedLeaf, TracedGraph, filled
from parigrad.tracing.tracked import MISSING, Tracked, assign, attributes_of

RESULT_SOURCE = "<compiled call>", 0  # Finding the caller's line would be a tenth of a small call.

# Hears of a step's result as the step is launched, with Ctrl-C held back, so that its own state moves with the step's.
OnLaunch: TypeAlias = Callable[[Any, Outcome | None], None]


class LoadedPlan:
    """A plan, and from its first run on its executable. Traces that come to the same plan share one."""

    def __init__(self, cached: CachedPlan) -> None:
        self.cached, self.plan = cached, cached.plan
        self.executable: LoadedExecutable | None = None

    def nbytes(self) -> int:
        """An executable may keep a buffer for each result."""
        return self.cached.loaded_bytes() + sum(x.nbytes for x in self.plan.outputs)


class _GeneralPlan:
    """Stands for a `LoadedPlan`, at the sizes of the present call."""

    def __init__(self, bind: Callable[[], LoadedExecutable]) -> None:
        self._bind = bind

    @property
    def executable(self) -> LoadedExecutable:
        return self._bind()

    @property
    def plan(self) -> Plan:
        return self.executable.plan

    def nbytes(self) -> int:
        """The plan itself is shared, and bounded by whoever keeps it."""
        return 0


class Replay:
    """The arrays that escaped from the trace are given values at each run, as its results are.

    A step is a call that changes state. One that meets an index out of range, or is stopped, changes none.
    """

    loaded: LoadedPlan
    is_split = False  # Whether `run_early_stages` must come before each run.

    def __init__(self, traced: TracedGraph) -> None:
        """It keeps none of the lifted arrays, which each call supplies."""
        self.inputs = self._lifted, self._host, self._constants = traced.inputs
        self._host_bytes = [node.type.nbytes for _, node in self._host if node is not None]
        self._values: Callable[[], Values] = tuple  # Of its run-time sizes, in each call.
        self.result, self._assigned, self._effects = traced.result, traced.assignments, traced.effects
        self.updated, self._rebound, self._escaped = traced.donated, traced.rebound, traced.escaped
        self.device, self.spans_devices, self.updates = traced.device, traced.spans_devices, traced.updates
        self._work: Subgraph | ClosedGraph | None = traced.work
        self.is_general = False  # Whether it runs on kernels with run-time sizes.
        self.written_arguments = [(n, x.was_used) for x in traced.lifted if x.is_written for n in x.arguments]
        self._only_read = sorted(set(self._lifted).difference(self.updated))
        self.queue = queue_of(backend_for(self.device))
        self._stores = any((self._rebound, self._assigned, self._escaped))
        self._has_state = any((self.updated, self._host, self._stores))
        self._is_step = any((self.updated, self._stores, traced.has_host_effects))
        self.has_run = self.was_replayed = self._has_borrowed = False
        self.outcome: Outcome | None = None  # Of its latest run.
        types = {x for x in traced.result_types if x.shape and is_inexact(x.dtype)}
        self._carried = [  # The arguments that a result could replace, as weights or a recurrence's state.
            number
            for number, x in enumerate(traced.lifted)
            if x.arguments and not x.is_written and x.placeholder.type in types
        ]
        self.must_be_awaited = False  # Stopped after it had returned, its latest run would lose those arguments.
        self._has_several_results = len(traced.result_types) > 1

    def graph(self) -> ClosedGraph:
        if self._work is None:
            assert self.loaded.plan.recorded is not None
            return self.loaded.plan.recorded.graph
        return self._work.closed() if isinstance(self._work, Subgraph) else self._work

    def load(self, share: Callable[[CachedPlan], LoadedPlan] = LoadedPlan, prefers_general: bool = False) -> None:
        """Finds the plan, and lets go of the trace's nodes. A general plan serves other sizes too."""
        with lock:
            if self.spans_devices:
                self._work = self.graph()
                return
            assert isinstance(self._work, Subgraph)
            if prefers_general and (bound := general_executable_for(self.queue.backend, self._work, self.updates)):
                self.loaded, self._work, self.is_general = _GeneralPlan(lambda: bound), None, True  # type: ignore[assignment]
                return
            cached = plan_for(self.queue.backend, self._work, self.updates)
            assert cached.plan.recorded is not None
            self.loaded, self._work = share(cached), cached.plan.recorded.graph

    def fix_plan(self) -> None:
        """In place of a general plan for a graph of plain sizes, finds the one for just these."""
        with lock:
            if self.is_general:
                self.loaded = LoadedPlan(fixed_plan_for(self.queue.backend, self.graph(), self.updates))
                self.is_general = False

    def load_sized(self, values: Callable[[], Values], share: Callable[[Subgraph, dict[int, int]], SizedPlans]) -> None:
        """As `load`, for a graph with run-time sizes, whose variables have these `values` in each call."""
        with lock:
            assert isinstance(self._work, Subgraph)
            self._values = values
            with Assumptions(values()).active():
                plans = share(self._work, self.updates)
            self.loaded, self._work, self.is_general = _GeneralPlan(lambda: plans.at(values())), None, True  # type: ignore[assignment]
            plans.at(values())  # So that an error in planning comes before the call has changed anything.

    @property
    def has_work_on_host(self) -> bool:
        """Beyond launching the plan and making its result."""
        return any((self._host, self._stores, self._effects))

    def named_arrays(self) -> set[int]:
        """The lifted arrays of which a run needs more than the buffer."""
        trees = [self.result, *(each[-1] for each in self._assigned), *(each[-1] for each in self._effects)]
        leaves = {leaf.number for tree in trees for leaf in tree.leaves if type(leaf) is LiftedLeaf}
        return leaves.union(self._carried, (number for number, _ in self._rebound))

    def without(self, pinned: Container[int], loaded: Any) -> "Replay":
        """A copy for a stand-in of its `LoadedPlan`, which has these lifted arrays and the constants built in."""
        rest, lists = copy.copy(self), (self._lifted, self.updated, self._only_read)
        rest._lifted, rest.updated, rest._only_read = ([n for n in each if n not in pinned] for each in lists)
        rest._constants, rest.loaded = [], loaded
        return rest

    def run_early_stages(self, arrays: list[Array], seen: list[int]) -> bool:
        return True

    def is_in_a_loop(self, arrays: list[Array], is_first: bool) -> bool:
        """Whether the results seem to be the next arguments, as in `loss, weights = step(weights, batch)`."""
        if not self._carried or self.spans_devices or not self.loaded.plan.bounds_checks:
            return False
        nodes = [arrays[number]._node for number in self._carried]
        makers = [x.inputs[0] if x.op is STOP_GRADIENT and x.inputs else x for x in nodes]
        return (is_first and self._has_several_results) or any(x.attrs.get("may_be_bad") for x in makers)

    def run(self, arrays: list[Array], on_launch: OnLaunch | None = None) -> Any:
        """Runs on this call's lifted arrays. The caller holds the lock."""
        if self.spans_devices:
            evaluate(nodes := self.run_lazily(arrays, on_launch))
        elif self._has_state:
            executable, memory = self._prepare(arrays)
            self.queue.wait_for_room()
            stop_flag = self._stop_flag(executable) if executable.has_stoppable_loop else None
            with Uninterrupted():  # Counts on the host, the launch and the attributes move together or not at all.
                running.outcome = self.outcome = outcome = (
                    Outcome(self.queue) if self._is_step and (executable.plan.bounds_checks or stop_flag) else None
                )
                nodes = self._launch(executable, arrays, memory, outcome, stop_flag)
                if self._stores:
                    self._store(arrays, nodes, outcome)
                self.has_run = True
                if on_launch is not None:
                    on_launch(filled(self.result, arrays, nodes, {}), outcome)
        else:
            executable, memory = self._prepare(arrays)
            stop_flag = self._stop_flag(executable) if executable.has_stoppable_loop else None
            nodes = self._launch(executable, arrays, memory, None, stop_flag)
        if self._has_borrowed:  # Its owner may refill it as soon as the call returns.
            finish(self.queue.backend)
        for effect, tree in self._effects:
            effect(filled(tree, arrays, nodes, {}))
        return filled(self.result, arrays, nodes, {})

    def _stop_flag(self, executable: LoadedExecutable) -> StopFlag | None:
        """An array that escaped from the trace has no earlier value to go back to."""
        stop_flag = None if self._escaped else executable.new_stop_flag()
        self.must_be_awaited = stop_flag is not None and bool(self._carried)
        return stop_flag

    def _admit(self, arrays: list[Array], numbers: list[int]) -> None:
        """Gives these inputs buffers that the plan may read."""
        backend, self._has_borrowed = self.queue.backend, False
        for number in numbers:
            if (node := arrays[number]._node).is_unchecked and self._is_step:
                require_valid_indices([node])
            if (buffer := node.buffer) is None:
                if (
                    self.loaded.executable is None
                ):  # As a new model's weights are drawn, its step's kernels can compile.
                    backend.precompile(self.loaded.plan.steps, self.loaded.cached.executable.kernels)
                evaluate([arrays[each]._node for each in self._lifted])
            elif buffer.backend is None:
                self._has_borrowed = True
        if self._has_borrowed:  # Its owner may have queued work on it.
            backend.wait_for_other_libraries()

    def _prepare(self, arrays: list[Array]) -> tuple[LoadedExecutable, list[Buffer]]:
        """All that can take long or run out of memory. The memory ends with that for the host's inputs."""
        backend, loaded = self.queue.backend, self.loaded
        unready = not_writable(arrays, self.updated) if self.updated else []
        self._admit(arrays, self._only_read + unready)
        if (executable := loaded.executable) is None:
            executable = loaded.executable = loaded.cached.load(replayed=True)
        for number in unready:
            if not_writable(arrays, [number]):
                take_own_copy(arrays[number])
        if not self._host:
            return executable, executable.reserve()
        staged = [backend.allocate(n if type(n) is int else at(n, self._values())) for n in self._host_bytes]
        return executable, executable.reserve() + staged

    def _launch(
        self,
        executable: LoadedExecutable,
        arrays: list[Array],
        memory: list[Buffer],
        outcome: Outcome | None,
        stop_flag: StopFlag | None,
    ) -> list[Node]:
        backend, plan = executable.backend, executable.plan
        inputs = [arrays[number]._node.buffer for number in self._lifted]
        if self._host:
            for produce, host_node in self._host:
                values = produce()
                if host_node is not None:
                    inputs.append(buffer := memory.pop(len(plan.outputs) + 1))
                    if (values := np.ascontiguousarray(values)).size:
                        backend.write(buffer, 0, values)
            memory[-1] = backend.arena(plan.arena_bytes)  # A schedule may have run plans, which can move it.
        for node in self._constants:
            inputs.append(node.buffer)
        nodes: list[Node] = []
        attrs = {"may_be_bad": bool(plan.bounds_checks)}
        for buffer in executable.run(inputs, memory, "wait", outcome, stop_flag):
            shape, dtype = plan.outputs[len(nodes)]
            nodes.append(node := Node(DATA, (), attrs, shape, dtype, self.device, RESULT_SOURCE))
            node.buffer, node.is_unchecked = buffer, (origin := buffer.origin) is not None and origin.is_suspect
        return nodes

    def run_lazily(self, arrays: list[Array], on_launch: OnLaunch | None = None) -> list[Node]:
        """Changes all state, and leaves the work to whoever reads it. That finds its plans between any transfers."""
        with Uninterrupted(), using_mode("holds_backlog", True):
            graph, outcome = self.graph(), Outcome(self.queue)
            running.outcome = outcome
            copies = dict(zip(graph.inputs, self.inputs.nodes(arrays), strict=True))
            copies = substitute(graph.nodes(), copies)
            nodes = [copies[node] for node in graph.outputs]
            try:
                require_valid_indices(nodes if self._is_step else ())
            except IndexingError:
                outcome.learn(has_failed=True)
                raise
            for number, node in zip(self.updated, nodes[len(nodes) - len(self.updated) :], strict=True):
                arrays[number]._node = node
            self._store(arrays, nodes)
            self.has_run = True
            if on_launch is not None:
                on_launch(filled(self.result, arrays, nodes, {}), outcome)
        return nodes

    def _store(self, arrays: list[Array], nodes: list[Node], outcome: Outcome | None = None) -> None:
        undos: list[Callable[[], None]] = []
        for number, output in self._rebound:
            undos.append(functools.partial(_rebind, arrays[number], nodes[output], arrays[number]._node))
            arrays[number]._node = nodes[output]
        for array, output in self._escaped:
            array._node = nodes[output]
        made: dict[int, Array] = {}
        for reference, name, tree in self._assigned:
            value = filled(tree, arrays, nodes, made)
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
