"""A plan loaded on a device: native segments, with host steps between them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from parigrad.backends.base import LONG_SECONDS, Backend, Buffer, Fence, Segment, Slices, Work
from parigrad.compiler.plan import Plan, Step
from parigrad.core.errors import RankError
from parigrad.core.interrupts import Uninterrupted
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS
from parigrad.ir.specs import Call
from parigrad.runtime.collectives import collective_of, run_collective
from parigrad.runtime.queues import STATE, Outcome, Submission, Update, queue_of
from parigrad.runtime.slices import cut, estimated_seconds, rounds_at_once

# What the caller does next: wait for the results, submit more work on them, or leave them and go on.
Intent: TypeAlias = Literal["wait", "chain", "leave"]

# Each hears of every run beforehand, with its inputs, and may run work of its own. It may give the same work in
# another form, which then runs instead.
watchers: list[Callable[["Program", Sequence[Buffer]], Work | None]] = []


class Program:
    def __init__(self, plan: Plan, backend: Backend, replayed: bool) -> None:
        self.plan, self.backend, self.queue = plan, backend, queue_of(backend)
        self.launches = _launches(plan.steps)
        self.output_bytes = [array_type.nbytes for array_type in plan.outputs]
        self.segments = load_steps(backend, plan, plan.steps, replayed)
        self._collective = next(filter(None, map(collective_of, plan.steps)), None)
        slices = functools.cache(functools.partial(_load_slices, backend, plan))
        estimate = sum(estimated_seconds(step, backend.speed) for step in plan.steps)
        self.work = Work(self.segments, slices, len(plan.bounds_checks), bool(plan.updated), estimate)

    def reserve(self) -> list[Buffer]:
        """The memory for one run. Taking it first means that running out changes nothing."""
        backend, memory = self.backend, []
        for nbytes in self.output_bytes:
            memory.append(backend.allocate(nbytes))
        memory.append(backend.arena(self.plan.arena_bytes))
        return memory

    def run(
        self, inputs: list[Buffer], memory: list[Buffer], intent: Intent = "chain", outcome: Outcome | None = None
    ) -> list[Buffer]:
        """Submits the work and gives the outputs. The caller holds the lock, and owns the inputs that are updated."""
        plan, backend, work = self.plan, self.backend, self.work
        if watchers:
            for watcher in list(watchers):
                work = watcher(self, inputs) or work
            memory[-1] = backend.arena(plan.arena_bytes)
        self.queue.wait_for_room()
        sources, has_relied = [], False
        for buffer in inputs:
            if (origin := buffer.origin) is None or origin is STATE:
                continue
            if isinstance(origin, Update):
                self.queue.rely_on(origin)
                buffer.origin, has_relied = STATE, True
            elif origin.is_clean:
                buffer.origin = None
            else:
                self.queue.rely_on(origin)
                sources.append(origin)
        if sources or has_relied:  # Restarting one of them takes room, and can move the arena.
            self.queue.wait_for_room()
            memory[-1] = backend.arena(plan.arena_bytes)
        seconds = work.expected_seconds
        if self._collective is None:
            fence = backend.launch(work, inputs + memory, intent == "leave")
        else:  # Other ranks count on all of it, and on its running only once.
            self._collective.claim(backend)
            with Uninterrupted():
                fence = backend.launch(work, inputs + memory, intent == "leave")
        backend.counters.kernels_launched += self.launches
        outputs, state_origin = memory[: -2 if plan.bounds_checks else -1], STATE
        if fence is not None or sources:
            submission = Submission(
                fence or backend.fence(None, 0), plan.bounds_checks, sources, bool(plan.updated), seconds
            )
            # A redo holds the inputs, and so keeps their memory from reuse. The cpu can stop any plan that is awaited.
            may_stop = seconds > LONG_SECONDS or (backend.runs_on_host and intent == "wait" and not plan.updated)
            if may_stop and self._collective is None:
                submission.redo = functools.partial(self._launch_again, inputs + memory[:-1])
                state_origin = Update(submission)
            for buffer in outputs:
                buffer.origin = submission
            if outcome is not None:
                outcome.watch(submission)
            self.queue.submit(submission)
        for number in plan.updated:
            inputs[number].origin = state_origin
        return outputs

    def _launch_again(self, buffers: list[Buffer]) -> Fence:
        """The inputs are as they were, since a stopped run writes no state, and no other updates a held buffer."""
        backend = self.backend
        return backend.launch(self.work, [*buffers, backend.arena(self.plan.arena_bytes)], True) or backend.fence(
            None, 0
        )


def _launches(steps: Sequence[Step]) -> int:
    return sum(step.times * _launches(step.body) if step.body else not step.on_host for step in steps)


def load_steps(backend: Backend, plan: Plan, steps: Sequence[Step], replayed: bool) -> list[Segment]:
    segments: list[Segment] = []
    for (on_host, is_loop), group in itertools.groupby(steps, lambda step: (step.on_host, bool(step.body))):
        if on_host:
            segments += [
                functools.partial(run_collective if collective_of(x) else run_on_host, backend, x) for x in group
            ]
        elif is_loop:
            segments += [segment for step in group for segment in _load_loop(backend, plan, step, replayed)]
        else:
            segments.append(backend.load(plan, list(group), replayed))
    return segments


def _load_loop(backend: Backend, plan: Plan, loop: Step, replayed: bool) -> list[Segment]:
    """Several rounds make one segment, which runs many times."""
    rounds = rounds_at_once(loop, backend.speed)
    times, left = divmod(loop.times, rounds)
    whole = load_steps(backend, plan, loop.body * rounds, replayed)
    return whole * times + load_steps(backend, plan, loop.body * left, replayed)


def _load_slices(backend: Backend, plan: Plan) -> Slices:
    before, after = (
        [segment for steps in slices for segment in load_steps(backend, plan, steps, replayed=False)]
        for slices in cut(plan, backend.speed)
    )
    return Slices(before + after, len(before))


def run_on_host(backend: Backend, step: Step, buffers: Sequence[Buffer]) -> None:
    call = step.spec
    assert isinstance(call, Call)
    if collective_of(step):
        raise RankError("the checker cannot repeat a collective among ranks. Check one process, without a launcher.")
    *reads, written = (region.address for region in step.arguments[0])
    arrays = [
        backend.read(buffers[slot], offset, ArrayType(operand.shape, operand.dtype))
        for (slot, offset), operand in zip(reads, call.operands, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = OPS[call.op].on_host(*arrays, **dict(call.attrs))
        backend.write(buffers[written.slot], written.offset, np.ascontiguousarray(result, call.results[0].dtype))
    backend.counters.host_fallbacks += 1
