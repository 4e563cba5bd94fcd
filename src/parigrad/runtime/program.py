"""A plan loaded on a device: native segments, with host steps between them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from parigrad.backends.base import Backend, Buffer, Segment
from parigrad.compiler.plan import Plan, Step
from parigrad.core.dtypes import float64, is_float
from parigrad.core.node import ArrayType
from parigrad.kernels.specs import Call
from parigrad.ops.registry import OPS
from parigrad.runtime.queues import STATE, Submission, queue_of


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

    def reserve(self) -> list[Buffer]:
        """The memory for one run. Taking it first means that running out changes nothing."""
        return [*map(self.backend.allocate, self.output_bytes), self.backend.arena(self.plan.arena_bytes)]

    def run(self, inputs: list[Buffer], memory: list[Buffer]) -> list[Buffer]:
        """Submits the work and gives the outputs. The caller holds the lock, and owns the inputs that are updated."""
        plan, backend = self.plan, self.backend
        self.queue.make_room()
        buffers, outputs = inputs + memory, memory[:-1]
        for segment in self.segments:
            segment(buffers)
        backend.counters.kernels_launched += self.launches
        sources = []
        for buffer in inputs:
            if (origin := buffer.origin) is not None and origin is not STATE:
                if origin.is_clean:
                    buffer.origin = None
                else:
                    sources.append(origin)
        for number in plan.updated:
            inputs[number].origin = STATE
        if plan.guards or sources or not backend.is_synchronous:
            fence = backend.fence(outputs.pop() if plan.guards else None, len(plan.guards))
            submission = Submission(fence, plan.guards, sources, bool(plan.updated))
            for buffer in outputs:
                buffer.origin = submission
            self.queue.submit(submission)
        return outputs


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
