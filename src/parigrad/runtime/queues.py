"""The work in flight on each device, the bound on it, the waits for it, and the faults that it reports."""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from parigrad.backends.base import LONG_SECONDS, Backend, Buffer, Fence
from parigrad.compiler.guards import Guard, first_fault
from parigrad.core.errors import DeviceError, Error, IndexingError, OutOfMemoryError
from parigrad.core.interrupts import Uninterrupted

MOST_IN_FLIGHT = 10
_LIKELY_DONE = -3  # The newest of a full queue that a device which keeps up has finished.

# Guards evaluated nodes, back ends and queues. Threads wait for a device without it wherever they can.
lock = threading.RLock()


class Submission:
    """One run of a plan. Results inherit the fault of any result that they were computed from.

    While it has `redo`, nothing depends on it, so Ctrl-C may stop it. It then starts anew when a result is needed.
    """

    __slots__ = ("fence", "guards", "sources", "updates_state", "seconds", "fault", "redo", "is_stopped")

    def __init__(
        self,
        fence: Fence | None,
        guards: Sequence[Guard],
        sources: list[Submission],
        updates_state: bool,
        seconds: float,
    ) -> None:
        self.fence, self.guards, self.sources, self.updates_state = fence, guards, sources, updates_state
        self.seconds = seconds  # How long it is expected to take.
        self.fault: Error | None = None
        self.redo: Callable[[], Fence] | None = None
        self.is_stopped = False

    @property
    def is_clean(self) -> bool:
        return self.fence is None and self.fault is None


# The origin of state that was updated in place. It reports a fault once, and passes none on.
STATE = object()


class Update(NamedTuple):
    """In place of `STATE`, where Ctrl-C may stop the update before it begins. Whoever needs the state restarts it."""

    submission: Submission


class Queue:
    """The waits, `drain`, `synchronize`, `check` and `stop` take the lock themselves, and the rest need it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.in_flight: deque[Submission] = deque()
        self._state_fault: Error | None = None
        self._seconds = 0.0  # No less than what the work in flight is expected to take.

    def submit(self, submission: Submission) -> None:
        self._seconds += submission.seconds
        self.in_flight.append(submission)
        if self._seconds > LONG_SECONDS or not self.backend.retires_in_batches:  # Long work holds its inputs.
            self.poll()

    def poll(self) -> None:
        in_flight = self.in_flight
        is_full = len(in_flight) >= MOST_IN_FLIGHT
        if is_full and self.backend.retires_in_batches and (fence := in_flight[_LIKELY_DONE].fence) is not None:
            fence.is_done()  # If so, those before it need not ask the device.
        while in_flight and ((fence := in_flight[0].fence) is None or fence.is_done()):
            self._retire()
        self._seconds = sum([submission.seconds for submission in in_flight])

    def rely_on(self, origin: Submission | Update) -> None:
        """Makes sure that it runs to its end before whatever is submitted next."""
        submission = origin.submission if isinstance(origin, Update) else origin
        self._restart(submission)
        submission.redo = None

    def origin_of_copy(self, source: Submission) -> Submission | None:
        """For a copy that was just queued. With the source's own origin, a read would not wait for the copy."""
        if source.is_clean:
            return None
        self.wait_for_room()
        self.submit(copy := Submission(self.backend.fence(None, 0), (), [source], False, 0.0))
        return copy

    def wait(self, submission: Submission) -> None:
        try:
            while (fence := submission.fence) is not None:
                fence.block()
                with lock:
                    self._restart(submission)
                    while submission.fence is fence:
                        self._retire()
        except KeyboardInterrupt:
            self.stop()
            raise

    def wait_for_room(self) -> None:
        while len(self.in_flight) >= MOST_IN_FLIGHT:
            with lock:
                self.poll()
                oldest = self.in_flight[0] if len(self.in_flight) >= MOST_IN_FLIGHT else None
            if oldest is not None:
                self.wait(oldest)

    def wait_for_turn(self) -> None:
        """Before a compiled call, so that a loop of them keeps little work ahead for Ctrl-C to leave running."""
        if self._seconds > LONG_SECONDS:
            with lock:
                submissions = list(self.in_flight)
            ahead = 0.0
            for submission in reversed(submissions):
                if (ahead := ahead + submission.seconds) > LONG_SECONDS:
                    self.wait(submission)
                    break
        self.wait_for_room()
        self.backend.catch_up()

    def drain(self) -> None:
        """Waits for what is in flight now, and not for what other threads add meanwhile."""
        if self.in_flight:
            with lock:
                submissions = list(self.in_flight)
            for submission in submissions:
                self.wait(submission)

    def synchronize(self) -> None:
        self.drain()
        with lock:
            fault, self._state_fault = self._state_fault, None
        if isinstance(fault, IndexingError):
            raise IndexingError(f"{fault} The step that met it has updated its state as if the index were in range.")
        if fault is not None:
            raise fault

    def check(self, buffer: Buffer) -> bool:
        """Waits for the submission that wrote the buffer and raises its fault, if any. False if none is known."""
        origin = buffer.origin
        if isinstance(origin, Update):
            self.wait(origin.submission)
            self.synchronize()
        elif origin is STATE:
            self.synchronize()
        elif origin is not None:
            self.wait(origin)
            if origin.fault is not None:
                raise type(origin.fault)(*origin.fault.args)
        return isinstance(origin, Submission)

    def stop(self) -> None:
        """For Ctrl-C: stops all that can be run again."""
        with lock, Uninterrupted():
            for submission in list(self.in_flight):
                if submission.redo is not None and submission.fence is not None and self.backend.stop(submission.fence):
                    self.in_flight.remove(submission)
                    submission.is_stopped = True

    def _restart(self, submission: Submission) -> None:
        if submission.is_stopped:
            assert submission.redo is not None
            self.wait_for_room()
            with Uninterrupted():
                submission.fence, submission.is_stopped = submission.redo(), False
                self._seconds += submission.seconds
                self.in_flight.append(submission)

    def _retire(self) -> None:
        """In an order that lets it be run again if Ctrl-C lands in it."""
        submission = self.in_flight[0]
        if submission.fence is not None:
            try:
                report = submission.fence.wait()
                message = first_fault(submission.guards, report) if submission.guards else None
                fault: Error | None = None if message is None else IndexingError(message)
            except (DeviceError, OutOfMemoryError) as error:
                fault = self._state_fault = type(error)(*error.args)  # Without the frames, which hold buffers.
            for source in submission.sources:
                if source.fault is not None:
                    fault = source.fault
                    break
            submission.fault = fault
            if submission.updates_state and self._state_fault is None:
                self._state_fault = submission.fault
        submission.fence, submission.sources, submission.redo = None, [], None
        self.in_flight.popleft()


_queues: dict[Backend, Queue] = {}


def queue_of(backend: Backend) -> Queue:
    return _queues.get(backend) or _queues.setdefault(backend, Queue(backend))


@atexit.register
def _before_exit() -> None:
    for backend, queue in list(_queues.items()):
        backend.before_exit(queue.stop)


def _before_fork() -> None:
    """Leaves the child a whole state."""
    lock.acquire()
    with Uninterrupted():
        for backend in list(_queues):
            backend.finish_on_host()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
