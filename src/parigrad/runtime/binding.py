"""Gives values to the run-time sizes of a loaded plan. That only fills in numbers, and takes some microseconds."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from parigrad.backends.base import Backend
from parigrad.backends.commands import CommandList, Loop, Segment, SizedSegment
from parigrad.backends.executable import KernelTable
from parigrad.compiler.plan import Address, BoundsCheck, Plan, Recorded, Step, step_at
from parigrad.core.sizes import Assumptions, Evaluator, Values, at, evaluator, has_sizes, hint
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op, scalar_bits
from parigrad.library.loop.op import Body
from parigrad.ops.sources import CONSTANT, SIZE
from parigrad.runtime.collectives import collective_of
from parigrad.runtime.estimates import estimated_femtoseconds, rounds_at_once, split_by_time
from parigrad.runtime.loaded_executable import (
    LoadedExecutable,
    has_guarded_loop,
    launches_of,
    load_steps,
    read_guard,
    stoppable_steps,
)
from parigrad.runtime.queues import queue_of

_MANY_ROUNDS = 256


def op_at(node: Node, values: Values) -> tuple[Op, dict[str, Any]]:
    """The node's op and attributes, with plain ints."""
    attrs = at(node.attrs, values)
    if node.op is SIZE:
        return CONSTANT, {"bits": scalar_bits(attrs["value"], node.dtype)}
    if isinstance(body := attrs.get("body"), Body):
        attrs["body"] = Body(*graph_at(ClosedGraph(body.inputs, body.outputs), values), body.carries, body.slices)
    return node.op, attrs


def graph_at(graph: ClosedGraph, values: Values) -> ClosedGraph:
    """The graph of plain ints that this one stands for."""
    copies: dict[Node, Node] = {}
    for node in dict.fromkeys([*graph.inputs, *graph.nodes()]):
        op, attrs = op_at(node, values)
        inputs, shape = tuple([copies[x] for x in node.inputs]), at(node.shape, values)
        copies[node] = Node(op, inputs, attrs, shape, node.dtype, node.device, node.source, node.exact)
        copies[node].results = at(node.results, values)
    return ClosedGraph([copies[x] for x in graph.inputs], [copies[x] for x in graph.outputs])


class SizedPlan:
    """A plan with run-time sizes and one kernel for each step, loaded for wherever its assumptions hold."""

    def __init__(self, plan: Plan, backend: Backend, table: KernelTable, assumptions: Assumptions) -> None:
        self.plan, self.backend, self.queue = plan, backend, queue_of(backend)
        self.collective = next(filter(None, map(collective_of, plan.steps)), None)
        self._table, self._assumptions, self.has_guards = table, assumptions, has_guarded_loop(plan.steps)
        with Assumptions(assumptions.values).active():
            work = sum(estimated_femtoseconds(step, backend.speed) for step in plan.steps)
            launches = launches_of(plan.steps)
        if backend.max_segment_seconds < math.inf:
            with assumptions.active():  # Segments are cut to half of the limit, for the present sizes.
                bool(work <= max(2 * hint(work), int(backend.max_segment_seconds * 5e14)))
        count = stoppable_steps(plan) if self.collective is None else 0
        first = self._segments(plan.steps[:count])
        self.segments, self.stoppable = first + self._segments(plan.steps[count:]), len(first)
        # Outputs whose shapes are fixed, as most of a training step's are, need no work for each call.
        self.sized_outputs = [(n, x.dtype, len(x.shape)) for n, x in enumerate(plan.outputs) if has_sizes(x)]
        extents = [extent for n, _, _ in self.sized_outputs for extent in plan.outputs[n].shape]
        numbers = [work, launches, plan.arena_bytes, *[x.nbytes for x in plan.outputs], *extents]
        self.evaluate = evaluator(numbers, assumptions.conditions)

    def _segments(self, steps: Sequence[Step]) -> list[SizedSegment]:
        backend, segments = self.backend, []
        for (on_host, is_loop), group in itertools.groupby(steps, lambda step: (step.on_host, bool(step.body))):
            if is_loop:
                segments += [part for loop in group for part in self._loop(loop)]
            elif on_host:
                segments += [functools.partial(_host_step, backend, self.plan, step) for step in group]
            else:
                parts = self._parts(list(group))
                segments += [backend.load_sized(self.plan, part, self._table, self._assumptions) for part in parts]
        return segments

    def _parts(self, steps: list[Step]) -> list[list[Step]]:
        if (seconds := self.backend.max_segment_seconds) == math.inf:
            return [steps]
        present, rest = [step_at(step, self._assumptions.values) for step in steps], iter(steps)
        parts = split_by_time(present, self.backend.speed, seconds / 2)
        return [list(itertools.islice(rest, len(part))) for part in parts]

    def _loop(self, loop: Step) -> list[SizedSegment]:
        present = step_at(loop, self._assumptions.values)
        if has_sizes(loop.times):
            present = present._replace(times=_MANY_ROUNDS)
        rounds = rounds_at_once(present, self.backend.speed)
        with Assumptions(self._assumptions.values).active():
            parts = zip((rounds, 1), divmod(loop.times, rounds), strict=True)
        return [
            functools.partial(
                _bound_loop, self.backend, self._segments(loop.body * count), evaluator([times]), loop.guard
            )
            for count, times in parts
            if times != 0
        ]


def _host_step(backend: Backend, plan: Plan, step: Step, values: Values) -> Segment:
    return load_steps(backend, plan, [step_at(step, values)], replayed=False)[0]


def _bound_loop(
    backend: Backend, body: list[SizedSegment], times: Evaluator, guard: Address | None, values: Values
) -> Loop:
    reader = None if guard is None else functools.partial(read_guard, backend, at(guard, values))
    return Loop([segment(values) for segment in body], times(values)[0], reader)


class _BoundPlan(Plan):
    """What a launch does not need is worked out only for whoever asks, such as the checker or the profiler."""

    def __init__(self, general: Plan, values: Values, outputs: tuple[ArrayType, ...], arena_bytes: int) -> None:
        vars(self).update(outputs=outputs, arena_bytes=arena_bytes, updated=general.updated)
        self._general, self._values = general, values

    @functools.cached_property
    def inputs(self) -> tuple[ArrayType, ...]:
        return at(self._general.inputs, self._values)

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple([step_at(step, self._values) for step in self._general.steps])

    @functools.cached_property
    def bounds_checks(self) -> tuple[BoundsCheck, ...]:
        values = self._values
        return tuple(
            [x if type(x.size) is int else BoundsCheck(at(x.size, values), *x[1:]) for x in self._general.bounds_checks]
        )

    @functools.cached_property
    def recorded(self) -> Recorded | None:
        recorded = self._general.recorded
        return recorded and recorded._replace(graph=graph_at(recorded.graph, self._values))


class BoundExecutable(LoadedExecutable):
    """`numbers` are what the plan's `evaluate` gave for these values."""

    def __init__(self, sized: SizedPlan, values: Values, numbers: tuple[int, ...]) -> None:
        plan, end = sized.plan, 3 + len(sized.plan.outputs)
        work, self.launches, arena_bytes, *self.output_bytes = numbers[:end]
        outputs = list(plan.outputs)
        for place, dtype, rank in sized.sized_outputs:
            outputs[place] = tuple.__new__(ArrayType, (numbers[end : (end := end + rank)], dtype))
        self.plan = _BoundPlan(plan, values, tuple(outputs), arena_bytes)
        self.backend, self.queue, self._collective = sized.backend, sized.queue, sized.collective
        segments, seconds = [segment(values) for segment in sized.segments], work * 1e-15
        self.commands = CommandList(
            segments, len(plan.bounds_checks), sized.stoppable, seconds, seconds, sized.has_guards
        )
        self.has_stoppable_loop = sized.stoppable > 0
