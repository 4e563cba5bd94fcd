"""Has each executable run in its timed form, and adds up the times in bounded memory."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Sequence

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.commands import CommandList
from parigrad.compiler.plan import Step
from parigrad.core.sources import with_part
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Fused, Spec
from parigrad.parity.naming import line_of, op_names
from parigrad.profiling.costs import flops, moved_bytes
from parigrad.profiling.kernels import KernelProfile, TimedLaunch
from parigrad.profiling.timing import Listener, timed_commands
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of

MAX_KERNELS = 10_000
MAX_LAUNCHES = 100_000
# Between launches of one device. A viewer drops a slice that rounding makes overlap the one before.
_GAP_NANOSECONDS = 2


@dataclasses.dataclass
class _Totals:
    calls: int = 0
    nanoseconds: int = 0
    bytes: int = 0
    flops: int = 0


class Recorder:
    """Executables are loaded under the runtime's lock. Their steps report from one thread at a time for each device."""

    def __init__(self) -> None:
        self._timed: weakref.WeakKeyDictionary[LoadedExecutable, CommandList] = weakref.WeakKeyDictionary()
        self._totals: dict[KernelProfile, _Totals] = {}
        self._launches: deque[TimedLaunch] = deque(maxlen=MAX_LAUNCHES)
        self._ends: dict[Backend, int] = {}  # When the last launch on each ended.

    def __call__(self, executable: LoadedExecutable, inputs: Sequence[Buffer]) -> CommandList:
        if (commands := self._timed.get(executable)) is None:
            backend, listeners = executable.backend, dict[int, Listener]()  # A loop lists each of its steps many times.
            self._ends.setdefault(backend, 0)

            def listener_for(step: Step) -> Listener:
                return listeners.get(id(step)) or listeners.setdefault(id(step), self._listener(backend, step))

            commands = self._timed[executable] = timed_commands(executable, listener_for)
        return commands

    def _listener(self, backend: Backend, step: Step) -> Listener:
        runs_in, device = "host" if step.on_host else backend.library_of(step) or "kernel", str(backend.device)
        file, line, part = with_part(line_of(step))
        part = "" if line else part  # Equal layers on one line add up.
        kernel = KernelProfile(op_names(step.spec), _shapes(step.spec), file, line, device, runs_in, part=part)
        if kernel not in self._totals and len(self._totals) >= MAX_KERNELS:
            kernel = KernelProfile(("others",), "", "<unknown>", 0, device, runs_in)
        totals, nbytes, count = self._totals.setdefault(kernel, _Totals()), moved_bytes(step), flops(step)
        launches, ends = self._launches, self._ends

        def listener(start: int, end: int) -> None:
            nanoseconds = max(end - start, 0)
            totals.calls += 1
            totals.nanoseconds += nanoseconds
            totals.bytes += nbytes
            totals.flops += count
            start = max(start, ends[backend] + _GAP_NANOSECONDS)
            ends[backend] = start + nanoseconds
            launches.append(TimedLaunch(kernel, start, nanoseconds, nbytes, count))

        return listener

    def kernels(self) -> list[KernelProfile]:
        self._wait()
        kernels = [
            dataclasses.replace(kernel, calls=x.calls, seconds=x.nanoseconds / 1e9, bytes=x.bytes, flops=x.flops)
            for kernel, x in self._totals.copy().items()
            if x.calls
        ]
        return sorted(kernels, key=lambda kernel: -kernel.seconds)

    def launches(self) -> list[TimedLaunch]:
        self._wait()
        return list(self._launches)

    def _wait(self) -> None:
        with lock:
            queues = [queue_of(backend) for backend in self._ends]
        for queue in queues:
            queue.drain()


def _shapes(spec: Spec) -> str:
    """A fused kernel knows its arrays only as flat ones, or as rows to reduce."""
    if not isinstance(spec, Fused):
        return " ".join(str(ArrayType(operand.shape, operand.dtype)) for operand in spec.operands[:2])
    return str(ArrayType(spec.space[:3] if spec.space else (spec.size,), spec.terms[spec.outputs[0]].dtype))
