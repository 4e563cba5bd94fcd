"""The work in flight on each device, the bound on it, and the waits for it."""

from __future__ import annotations

import atexit
import contextlib
import warnings
from collections import deque

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.commands import LONG_SECONDS
from parigrad.compiler.plan import first_fault
from parigrad.core.errors import DeviceError, Error, IndexingError, OutOfMemoryError
from parigrad.core.interrupts import Uninterrupted
from parigrad.runtime.faults import STATE, Submission, running
from parigrad.runtime.lock import lock

MAX_IN_FLIGHT = 10
_LIKELY_DONE = -3  # The newest of a full queue that a device which keeps up has finished.


class Queue:
    """The waits, `drain`, `synchronize`, `check` and `stop_loops` take the lock themselves, and the rest need it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.in_flight: deque[Submission] = deque()
        self.has_had_stoppable_work = False
        self._state_fault: Error | None = None
        self._bad_steps: tuple[Error, int] | None = None  # The first that is yet to be reported, and how many are.
        self._seconds = 0.0  # No less than what the work in flight is expected to take.

    def submit(self, submission: Submission) -> None:
        self._seconds += submission.seconds
        self.in_flight.append(submission)
        if self._seconds > LONG_SECONDS or not self.backend.retires_in_batches:  # Long work holds its inputs.
            self.poll()

    def poll(self) -> None:
        in_flight = self.in_flight
        is_full = len(in_flight) >= MAX_IN_FLIGHT
        if is_full and self.backend.retires_in_batches and (fence := in_flight[_LIKELY_DONE].fence) is not None:
            fence.is_done()  # If so, those before it need not ask the device.
        while in_flight and ((fence := in_flight[0].fence) is None or fence.is_done()):
            self._retire()
        self._seconds = sum([submission.seconds for submission in in_flight])

    def origin_of_copy(self, source: object) -> object:
        """For a copy that was just queued. With the source's own origin, a read would not wait for the copy."""
        if not isinstance(source, Submission):
            return source
        if source.is_clean:
            return None
        self.wait_for_room()
        self.submit(copy := Submission(self.backend.fence(None, 0), (), [source], False, 0.0))
        return copy

    def wait(self, submission: Submission) -> None:
        try:
            if (fence := submission.fence) is not None:
                fence.block()
                with lock:
                    while submission.fence is not None:
                        self._retire()
        except KeyboardInterrupt:
            stop_loops()
            raise

    def wait_for_room(self) -> None:
        while len(self.in_flight) >= MAX_IN_FLIGHT:
            with lock:
                self.poll()
                oldest = self.in_flight[0] if len(self.in_flight) >= MAX_IN_FLIGHT else None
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
        if fault is not None:
            raise fault
        self.report_bad_steps()

    def report_bad_steps(self) -> None:
        """Raises once for the steps that are known by now to have met an index out of range."""
        if self._bad_steps is not None and not running.is_saving:
            with lock:
                known, self._bad_steps = self._bad_steps, None
            if known is not None:
                others = f", and nor did {known[1] - 1} more after it" if known[1] > 1 else ""
                raise IndexingError(f"{known[0]} The step that met it changed nothing{others}.")

    def require_valid(self, buffer: Buffer) -> None:
        """Raises if the buffer comes from an index out of range or a stopped loop. It waits only if that may be so."""
        if isinstance(origin := buffer.origin, Submission) and origin.is_suspect:
            self.wait(origin)
            if origin.fault is not None:
                self.check(buffer)

    def check(self, buffer: Buffer) -> bool:
        """Waits for the submission that wrote the buffer and raises its fault, if any. False if none is known."""
        origin = buffer.origin
        if origin is STATE:
            self.synchronize()
        elif origin is not None:
            self.wait(origin)
        if self._bad_steps is not None:
            self.report_bad_steps()
        if isinstance(origin, Submission) and origin.fault is not None:
            raise type(origin.fault)(*origin.fault.args)
        return isinstance(origin, Submission)

    def stop_loops(self) -> None:
        """Returns without a wait for the device, and with all that the stopped steps changed on the host put back."""
        if stoppable := [submission for submission in list(self.in_flight) if submission.stop_flag is not None]:
            with lock, Uninterrupted():
                for submission in reversed(stoppable):  # A later step may have assigned over an earlier one.
                    submission.stop()

    def _retire(self) -> None:
        """In an order that lets it be run again if Ctrl-C lands in it."""
        submission = self.in_flight[0]
        if submission.fence is not None:
            is_stopped = submission.stop_flag is not None and submission.stop_flag.is_set
            try:
                report = submission.fence.wait()
                has_report = submission.bounds_checks and not is_stopped
                message = first_fault(submission.bounds_checks, report) if has_report else None
                fault: Error | None = None if message is None else IndexingError(message)
            except (DeviceError, OutOfMemoryError) as error:
                fault = self._state_fault = type(error)(*error.args)  # Without the frames, which hold buffers.
            for source in submission.sources:
                if source.fault is not None:
                    fault = source.fault
                    break
            if not is_stopped:
                submission.fault = fault
            bad_index = fault if isinstance(fault, IndexingError) else None
            if (outcome := submission.outcome) is not None:
                if bad_index is not None:
                    first, count = self._bad_steps or (bad_index, 0)
                    self._bad_steps = first, count + 1
                outcome.learn(has_failed=bad_index is not None)
                submission.outcome = None
            if (spared := submission.spared) is not None:
                spared.fault, spared.fence = submission.fault if bad_index is None else None, None
            if submission.updates_state and self._state_fault is None and bad_index is None:
                self._state_fault = fault
        submission.fence, submission.sources, submission.stop_flag = None, [], None
        self.in_flight.popleft()


_queues: dict[Backend, Queue] = {}


def queue_of(backend: Backend) -> Queue:
    return _queues.get(backend) or _queues.setdefault(backend, Queue(backend))


def settle_attributes() -> None:
    """Waits for the steps that have assigned to modules' attributes, which get their old values back if one fails."""
    for queue in list(_queues.values()):
        for submission in list(queue.in_flight):
            if (outcome := submission.outcome) is not None and outcome.undos:
                outcome.has_failed()


def stop_loops() -> None:
    """For whoever catches a `KeyboardInterrupt`, on all devices."""
    for queue in list(_queues.values()):
        queue.stop_loops()


@atexit.register
def _before_exit() -> None:
    for backend, queue in list(_queues.items()):
        try:
            with lock, contextlib.suppress(DeviceError):  # In a forked child the device is out of reach.
                queue.poll()
            queue.report_bad_steps()
        except IndexingError as error:
            warnings.warn(f"No result was read after this error: {error}", stacklevel=1)
        backend.before_exit(queue.stop_loops)
