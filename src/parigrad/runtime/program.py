"""A plan loaded on a device: native segments, with host steps between them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from parigrad.backends.base import Backend, Buffer, Fence, Segment, Work
from parigrad.compiler.plan import Plan, Step
from parigrad.core.dtypes import float64, is_float
from parigrad.core.node import ArrayType
from parigrad.kernels.specs import Call
from parigrad.ops.registry import OPS
from parigrad.runtime.queues import STATE, Submission, queue_of

# What the caller does next: wait for the results, submit more work on them, or leave them and go on.
Intent: TypeAlias = Literal["wait", "chain", "leave"]


class Program:
    def __init__(self, plan: Plan, backend: Backend, replayed: bool) -> None:
        self.plan, self.backend, self.queue = plan, backend, queue_of(backend)
        self.launches = sum(not step.on_host for step in plan.steps)
        self.output_bytes = [array_type.nbytes for array_type in plan.outputs]
        self.segments: list[Segment] = []
        for on_host, steps in itertools.groupby(plan.steps, lambda step: step.on_host):
            if on_host:
                self.segments += [functools.partial(_run_on_host, backend, step) for step in steps]
            else:
                self.segments.append(backend.load(plan, list(steps), replayed))
        self._work = Work(self.segments, len(plan.guards))

    def reserve(self) -> list[Buffer]:
        """The memory for one run. Taking it first means that running out changes nothing."""
        return [*map(self.backend.allocate, self.output_bytes), self.backend.arena(self.plan.arena_bytes)]

    def run(self, inputs: list[Buffer], memory: list[Buffer], intent: Intent = "chain") -> list[Buffer]:
        """Submits the work and gives the outputs. The caller holds the lock, and owns the inputs that are updated."""
        plan, backend = self.plan, self.backend
        self.queue.wait_for_room()
        sources = []
        for buffer in inputs:
            if (origin := buffer.origin) is not None and origin is not STATE:
                if origin.is_clean:
                    buffer.origin = None
                else:
                    self.queue.rely_on(origin)
                    sources.append(origin)
        if sources:  # Restarting one of them takes room, and can move the arena.
            self.queue.wait_for_room()
            memory[-1] = backend.arena(plan.arena_bytes)
        fence = backend.launch(self._work, inputs + memory, intent == "leave")
        backend.counters.kernels_launched += self.launches
        for number in plan.updated:
            inputs[number].origin = STATE
        outputs = memory[: -2 if plan.guards else -1]
        if fence is not None or sources:
            submission = Submission(fence or backend.fence(None, 0), plan.guards, sources, bool(plan.updated))
            if intent == "wait" and backend.can_stop and not plan.updated:
                submission.redo = functools.partial(self._launch_again, inputs + memory[:-1])
            for buffer in outputs:
                buffer.origin = submission
            self.queue.submit(submission)
        return outputs

    def _launch_again(self, buffers: list[Buffer]) -> Fence:
        """The inputs are as they were, since a buffer that is held is never updated in place."""
        backend = self.backend
        return backend.launch(self._work, [*buffers, backend.arena(self.plan.arena_bytes)], True) or backend.fence(
            None, 0
        )


def _run_on_host(backend: Backend, step: Step, buffers: Sequence[Buffer]) -> None:
    call = step.spec
    assert isinstance(call, Call)
    *reads, written = (region.address for region in step.arguments[0])
    arrays = [
        backend.read(buffers[slot], offset, ArrayType(operand.shape, operand.dtype))
        for (slot, offset), operand in zip(reads, call.operands, strict=True)
    ]
    reference = OPS[call.op].reference
    assert reference is not None
    with np.errstate(all="ignore"):
        result = reference(*(x.astype(float64) if is_float(x.dtype) else x for x in arrays), **dict(call.attrs))
        backend.write(buffers[written.slot], written.offset, np.ascontiguousarray(result, call.results[0].dtype))
    backend.counters.host_fallbacks += 1
