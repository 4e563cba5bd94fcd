"""Gives a GPU its work: at once if it can take it, else from a thread, and long work a slice at a time."""

import functools
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parigrad.backends.base import Backend, Buffer, Fence, Segment, Slices, Work
from parigrad.backends.worker import Task, Worker
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError
from parigrad.core.interrupts import resend_lost_interrupts

# Puts work in the device's own queue, and marks its end.
Issue: TypeAlias = Callable[[], Fence]


def _pass(mark: Fence) -> None:
    mark.block()  # This sleeps, where a driver's own wait would keep a core busy.
    mark.wait()


class _Handover:
    """The fence of work that the thread issues: first its job, then the mark that the job leaves on the device."""

    def __init__(self, issue: Callable[[Task], Fence | None]) -> None:
        self._mark: Fence | None = None
        self.job = Task(lambda job: setattr(self, "_mark", issue(job)))

    def is_done(self) -> bool:
        return self.job.is_done() and (self._mark is None or self._mark.is_done())

    def block(self) -> None:
        self.job.block()
        if self._mark is not None:
            self._mark.block()

    def wait(self) -> Sequence[int]:
        self.job.wait()
        return () if self._mark is None else self._mark.wait()


class ThreadedBackend(Backend):
    """While the thread has jobs, nobody else touches the device's queue, so work keeps its order."""

    slices_ahead: int  # How many the device holds behind the one that it runs.
    brief_seconds = 0.0  # A caller waits so long for its turn, since tiny plans are slower through the thread.

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._worker = Worker(device)
        self._lost_transfer: str | None = None
        resend_lost_interrupts()  # A driver's objects are released by finalizers, at any time.

    @abstractmethod
    def _write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None: ...

    @abstractmethod
    def _copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abstractmethod
    def _mark(self, report: Buffer | None, count: int) -> Fence:
        """As `fence`, in the device's own queue."""

    @abstractmethod
    def _wait_for_device(self) -> None: ...

    def _is_ready(self) -> bool:
        """Whether the device would take more work without making the caller wait."""
        return True

    def _prepared(self, segment: Segment, buffers: Sequence[Buffer], bounds_checks: int) -> Issue:
        """Does now what can be done before the segment's turn."""

        def issue() -> Fence:
            segment(buffers)
            return self._mark(buffers[-2] if bounds_checks else None, bounds_checks)

        return issue

    def _issue(self, segment: Segment, buffers: Sequence[Buffer], bounds_checks: int) -> Fence:
        """Runs a plan of one segment, while the thread is idle."""
        issue = self._prepared(segment, buffers, bounds_checks)  # While the device ends what it has.
        return issue() if self._is_ready() else self._hand_over(lambda job: issue() if job.commit() else None)

    def _queued_segments(self, work: Work) -> Sequence[Segment]:
        """What the thread runs for short work."""
        return work.segments

    def _goes_at_once(self) -> bool:
        return self._is_ready() if self._worker.is_idle() else self._worker.is_this_thread()

    def _in_turn(self, transfer: Callable[[], None]) -> None:
        def noting_failure(job: Task) -> None:
            try:
                transfer()
            except Exception as error:  # Nobody waits for this job, and later work would read what it left.
                self._lost_transfer = repr(error)

        if self._goes_at_once():
            transfer()
        else:
            self._worker.submit(Task(noting_failure))

    def _check_transfers(self) -> None:
        if self._lost_transfer is not None:
            raise DeviceError(f"{self.device}: a queued transfer failed ({self._lost_transfer}). Restart the program.")

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        if self._goes_at_once():
            self._write(buffer, offset, values)
        else:
            self._in_turn(functools.partial(self._write, buffer.lent(), offset, values.copy()))

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        if self._goes_at_once():
            self._copy(target, source, nbytes)
        else:
            self._in_turn(functools.partial(self._copy, target.lent(), source.lent(), nbytes))

    def fence(self, report: Buffer | None, count: int) -> Fence:
        if self._goes_at_once():
            return self._mark(report, count)
        return self._hand_over(lambda job: self._mark(report, count) if job.commit() else None)

    def launch(self, work: Work, buffers: Sequence[Buffer], is_urgent: bool) -> Fence | None:
        self._check_transfers()
        if not work.segments:
            return self.fence(buffers[-2] if work.bounds_checks else None, work.bounds_checks)
        is_long, has_host_steps = work.is_long, len(work.segments) > 1
        if not is_long and not has_host_steps and self._worker.is_idle(self.brief_seconds):
            return self._issue(work.segments[0], buffers, work.bounds_checks)
        if not is_long and not is_urgent and self._goes_at_once():
            for segment in work.segments[:-1]:
                segment(buffers)
            return self._prepared(work.segments[-1], buffers, work.bounds_checks)()
        slices = work.slices() if is_long else Slices(self._queued_segments(work), 0)
        feed = self._feed_and_time if is_long else self._feed
        return self._hand_over(functools.partial(feed, work, slices, [buffer.lent() for buffer in buffers]))

    def _hand_over(self, issue: Callable[[Task], Fence | None]) -> Fence:
        handover = _Handover(issue)
        self._worker.submit(handover.job)
        return handover

    def _feed(self, work: Work, slices: Slices, buffers: Sequence[Buffer], job: Task) -> Fence | None:
        """Gives the mark at the end of the work, or `None` if it was stopped."""
        self._check_transfers()
        marks: deque[Fence] = deque()
        segments, stoppable = slices
        for number, segment in enumerate(segments):
            issue = self._prepared(segment, buffers, work.bounds_checks if number == len(segments) - 1 else 0)
            if len(marks) > self.slices_ahead:
                _pass(marks.popleft())
            if job.stop_flag.value or (number == stoppable and not job.commit()):
                break
            marks.append(issue())
        last = marks.pop() if job.commit() else None
        for mark in marks:
            _pass(mark)
        return last

    def _feed_and_time(self, work: Work, slices: Slices, buffers: Sequence[Buffer], job: Task) -> Fence | None:
        self._wait_for_device()
        start = time.perf_counter()
        if (last := self._feed(work, slices, buffers, job)) is not None:
            last.block()
            work.seconds = time.perf_counter() - start
        return last

    def stop(self, fence: Fence) -> bool:
        return isinstance(fence, _Handover) and fence.job.stop()

    def finish_on_host(self) -> None:
        if not self._worker.is_this_thread():
            self._worker.drain()
