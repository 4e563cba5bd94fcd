"""The work in flight on each device, the bound on it, and the faults that it reports."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Sequence

from parigrad.backends.base import Backend, Buffer, Fence
from parigrad.compiler.guards import Guard, first_fault
from parigrad.core.errors import IndexingError

MOST_IN_FLIGHT = 10

# Guards evaluated nodes, back ends and queues. Holding it over a fork leaves the child a whole state.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Submission:
    """One run of a plan. Results inherit the fault of any result that they were computed from."""

    __slots__ = ("fence", "guards", "sources", "updates_state", "fault")

    def __init__(self, fence: Fence, guards: Sequence[Guard], sources: list[Submission], updates_state: bool) -> None:
        self.fence: Fence | None = fence
        self.guards, self.sources, self.updates_state = guards, sources, updates_state
        self.fault: str | None = None

    @property
    def is_clean(self) -> bool:
        return self.fence is None and self.fault is None


# The origin of state that was updated in place. It reports a fault once, and passes none on.
STATE = object()


class Queue:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.in_flight: deque[Submission] = deque()
        self._state_fault: str | None = None

    def make_room(self) -> None:
        while len(self.in_flight) >= MOST_IN_FLIGHT:
            self._retire()

    def submit(self, submission: Submission) -> None:
        self.in_flight.append(submission)
        self.poll()

    def poll(self) -> None:
        while self.in_flight and (fence := self.in_flight[0].fence) is not None and fence.is_done():
            self._retire()

    def drain(self) -> None:
        while self.in_flight:
            self._retire()

    def synchronize(self) -> None:
        self.drain()
        fault, self._state_fault = self._state_fault, None
        if fault is not None:
            raise IndexingError(f"{fault} The step that met it has updated its state as if the index were in range.")

    def check(self, buffer: Buffer) -> bool:
        """Waits for the submission that wrote the buffer and raises its fault, if any. False if none is known."""
        origin = buffer.origin
        if origin is STATE:
            self.synchronize()
        elif origin is not None:
            while origin.fence is not None:
                self._retire()
            if origin.fault is not None:
                raise IndexingError(origin.fault)
        return isinstance(origin, Submission)

    def _retire(self) -> None:
        submission = self.in_flight[0]
        assert submission.fence is not None
        own = first_fault(submission.guards, submission.fence.wait())
        self.in_flight.popleft()
        submission.fault = next((source.fault for source in submission.sources if source.fault), own)
        submission.fence, submission.sources = None, []
        if submission.updates_state and self._state_fault is None:
            self._state_fault = submission.fault


_queues: dict[Backend, Queue] = {}


def queue_of(backend: Backend) -> Queue:
    return _queues.get(backend) or _queues.setdefault(backend, Queue(backend))
