"""An executable that is loaded on a device: native segments, with loops and host steps between them."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.commands import LONG_SECONDS, CommandList, Loop, Segment, StopFlag
from parigrad.backends.executable import KernelTable, NativeExecutable
from parigrad.compiler.plan import Address, Plan, Step
from parigrad.core.dtypes import int32
from parigrad.core.errors import RankError
from parigrad.core.interrupts import Uninterrupted
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS
from parigrad.ir.specs import Call
from parigrad.runtime.collectives import collective_of, run_collective
from parigrad.runtime.estimates import estimated_seconds, rounds_at_once, split_by_time
from parigrad.runtime.faults import STATE, Outcome, Submission
from parigrad.runtime.queues import queue_of

_GUARD = ArrayType((1,), int32)

# What the caller does next: wait for the results, submit more work on them, or leave them and go on.
Intent: TypeAlias = Literal["wait", "chain", "leave"]

# Gives the segments for consecutive steps, which are all kernels or all host steps.
Loader: TypeAlias = Callable[[list[Step]], list[Segment]]

# Each hears of every run beforehand, with its inputs, and may run work of its own. It may give the same work in
# another form, which then runs instead.
watchers: list[Callable[["LoadedExecutable", Sequence[Buffer]], CommandList | None]] = []


class LoadedExecutable:
    def __init__(self, executable: NativeExecutable, backend: Backend, replayed: bool) -> None:
        plan, table = executable.plan, executable.kernels
        self.plan, self.backend, self.queue = plan, backend, queue_of(backend)
        self.launches = launches_of(plan.steps)
        self.output_bytes = [array_type.nbytes for array_type in plan.outputs]
        self._collective = next(filter(None, map(collective_of, plan.steps)), None)
        self.commands = self.load_commands(functools.partial(load_steps, backend, plan, replayed=replayed, table=table))
        self.has_stoppable_loop = self.commands.stoppable > 0

    def load_commands(self, load: Loader) -> CommandList:
        plan, speed = self.plan, self.backend.speed
        count = stoppable_steps(plan) if self._collective is None else 0  # Other ranks count on all of it.
        first, rest = self._segments(plan.steps[:count], load), self._segments(plan.steps[count:], load)
        estimate = sum(estimated_seconds(step, speed) for step in plan.steps)
        return CommandList(
            first + rest, len(plan.bounds_checks), len(first), estimate, has_guards=has_guarded_loop(plan.steps)
        )

    def _segments(self, steps: Sequence[Step], load: Loader) -> list[Segment]:
        segments: list[Segment] = []
        for (_, is_loop), group in itertools.groupby(steps, lambda step: (step.on_host, bool(step.body))):
            if not is_loop:
                segments += load(list(group))
                continue
            for loop in group:
                times, left = divmod(loop.times, rounds := rounds_at_once(loop, self.backend.speed))
                guard = None if loop.guard is None else functools.partial(read_guard, self.backend, loop.guard)
                segments.append(Loop(self._segments(loop.body * rounds, load), times, guard))
                segments += self._segments(loop.body * left, load)
        return segments

    def new_stop_flag(self) -> StopFlag | None:
        """If it `has_stoppable_loop`. Short work is not worth stopping, and other threads never hear of Ctrl-C."""
        if self.commands.expected_seconds <= LONG_SECONDS or threading.current_thread() is not threading.main_thread():
            return None
        self.queue.has_had_stoppable_work = True
        return StopFlag()

    def reserve(self) -> list[Buffer]:
        """The memory for one run. Taking it first means that running out changes nothing."""
        backend, memory = self.backend, []
        for nbytes in self.output_bytes:
            memory.append(backend.allocate(nbytes))
        memory.append(backend.arena(self.plan.arena_bytes))
        return memory

    def run(
        self,
        inputs: list[Buffer],
        memory: list[Buffer],
        intent: Intent = "chain",
        outcome: Outcome | None = None,
        stop_flag: StopFlag | None = None,
        index_free: Sequence[int] = (),
    ) -> list[Buffer]:
        """Submits the work and gives the outputs. The caller holds the lock, and owns the inputs that are updated.

        `index_free` numbers the outputs that stay valid if the plan, or the work before it, meets a bad index.
        """
        commands = self.commands
        if watchers:
            for watcher in list(watchers):
                commands = watcher(self, inputs) or commands
            memory[-1] = self.backend.arena(self.plan.arena_bytes)
        outputs = self.submit(commands, inputs + memory, inputs, memory, intent, outcome, stop_flag, index_free)
        for number in self.plan.updated:
            inputs[number].origin = STATE
        return outputs

    def submit(
        self,
        commands: CommandList,
        buffers: list[Buffer],
        inputs: list[Buffer],
        memory: list[Buffer],
        intent: Intent,
        outcome: Outcome | None,
        stop_flag: StopFlag | None,
        index_free: Sequence[int],
    ) -> list[Buffer]:
        """`buffers` has one for each slot. `inputs` need have only those whose faults the outputs may inherit."""
        plan, backend = self.plan, self.backend
        if self.queue.in_flight:
            self.queue.wait_for_room()
        sources = []
        for buffer in inputs:
            if (origin := buffer.origin) is None or origin is STATE:
                continue
            if origin.is_clean:
                buffer.origin = None
            else:
                sources.append(origin)
        try:
            if self._collective is None:
                fence = backend.launch(commands, buffers, intent == "leave", stop_flag)
            else:
                self._collective.claim(backend)
                with Uninterrupted():
                    fence = backend.launch(commands, buffers, intent == "leave")
            backend.counters.kernels_launched += self.launches
            outputs = memory[: -2 if plan.bounds_checks else -1]
            if fence is not None or sources:
                checks = () if fence is None else plan.bounds_checks  # Without a fence, they have all passed.
                fence, seconds = fence or backend.fence(None, 0), commands.expected_seconds
                submission = Submission(fence, checks, sources, bool(plan.updated), seconds, stop_flag)
                for buffer in outputs:
                    buffer.origin = submission
                if index_free and submission.is_suspect:
                    submission.spare([outputs[number] for number in index_free])
                if outcome is not None:
                    outcome.watch(submission)
                self.queue.submit(submission)
        except KeyboardInterrupt:
            if stop_flag is not None:  # The queue may not know of the launch yet, and nobody will get its results.
                stop_flag.set()
            raise
        return outputs


def launches_of(steps: Sequence[Step]) -> int:
    """The body of a guarded loop counts once."""
    return sum((1 if x.guarded else x.times) * launches_of(x.body) if x.body else not x.on_host for x in steps)


def has_guarded_loop(steps: Sequence[Step]) -> bool:
    return any(step.guarded or has_guarded_loop(step.body) for step in steps if step.body)


def read_guard(backend: Backend, address: Address, buffers: Sequence[Buffer]) -> bool:
    slot, offset = address
    return bool(backend.read(buffers[slot], offset, _GUARD)[0])


def stoppable_steps(plan: Plan) -> int:
    """How many steps there are up to the end of the last loop that precedes every write to state."""
    count, updated = 0, set(plan.updated)
    for number, step in enumerate(plan.steps, 1):
        if any(region.address.slot in updated for regions in step.arguments for region in regions[step.input_count :]):
            break
        if step.body:
            count = number
    return count


def load_steps(
    backend: Backend, plan: Plan, steps: list[Step], replayed: bool, table: KernelTable | None = None
) -> list[Segment]:
    """The usual `Loader`."""
    if steps[0].on_host:
        return [functools.partial(run_collective if collective_of(x) else run_on_host, backend, x) for x in steps]
    parts = split_by_time(steps, backend.speed, backend.max_segment_seconds)
    return [backend.load(plan, part, replayed, table) for part in parts]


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
