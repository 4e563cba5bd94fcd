"""Gives a GPU its work: at once if it can take it, and otherwise from a thread, a few segments ahead."""

import functools
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend, Fence
from parigrad.backends.commands import LONG_SECONDS, CommandList, Loop, Segment, StopFlag, unrolled
from parigrad.backends.worker import Task, Worker
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError
from parigrad.core.interrupts import resend_lost_interrupts

# Puts work in the device's own queue, and marks its end.
Issue: TypeAlias = Callable[[], Fence]


def sleep_until(mark: Fence) -> None:
    mark.block()  # This sleeps, where a driver's own wait would keep a core busy.
    mark.wait()


class _Handover:
    """The fence of work that the thread issues: first its job, then the mark that the job leaves on the device."""

    def __init__(self, issue: Issue) -> None:
        self._mark: Fence | None = None
        self.job = Task(lambda: setattr(self, "_mark", issue()))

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

    segments_ahead: int  # How many the device holds behind the one that it runs.
    brief_seconds = 0.0  # A caller waits so long for its turn, since tiny plans are slower through the thread.

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._worker = Worker(device)
        self._failure: str | None = None  # After which the device's memory cannot be trusted.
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
        return issue() if self._is_ready() else self._hand_over(issue)

    def _for_thread(self, segment: Segment) -> Segment:
        """The form in which the thread runs it."""
        return segment

    def _goes_at_once(self) -> bool:
        return self._is_ready() if self._worker.is_idle() else self._worker.is_this_thread()

    def _in_turn(self, transfer: Callable[[], None]) -> None:
        def noting_failure() -> None:
            try:
                transfer()
            except Exception as error:  # Nobody waits for this job, and later work would read what it left.
                self._failure = f"a queued transfer failed ({error!r}). Restart the program."

        if self._goes_at_once():
            transfer()
        else:
            self._worker.submit(Task(noting_failure))

    def _check_failure(self) -> None:
        if self._failure is not None:
            raise DeviceError(f"{self.device}: {self._failure}")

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
        return self._hand_over(lambda: self._mark(report, count))

    def launch(
        self, commands: CommandList, buffers: Sequence[Buffer], is_urgent: bool, stop_flag: StopFlag | None = None
    ) -> Fence | None:
        self._check_failure()
        segments, bounds_checks = commands.segments, commands.bounds_checks
        if not segments:
            return self.fence(buffers[-2] if bounds_checks else None, bounds_checks)
        if commands.has_guards:  # Reading a guard waits for the device, and no run's time tells the next one's.
            run = self._run_queued
        elif stop_flag is not None or commands.expected_seconds > LONG_SECONDS:
            run = self._run_and_time
        elif len(segments) == 1 and self._worker.is_idle(self.brief_seconds):
            return self._issue(segments[0], buffers, bounds_checks)
        elif not is_urgent and self._goes_at_once():
            *first, last = unrolled(segments, buffers)
            for segment in first:
                segment(buffers)
            return self._prepared(last, buffers, bounds_checks)()
        else:
            run = self._run_queued
        return self._hand_over(functools.partial(run, commands, [buffer.lent() for buffer in buffers], stop_flag))

    def _hand_over(self, issue: Issue) -> Fence:
        handover = _Handover(issue)
        self._worker.submit(handover.job)
        return handover

    def _run_queued(self, commands: CommandList, buffers: Sequence[Buffer], stop_flag: StopFlag | None) -> Fence:
        """Keeps few segments on the device, which cannot take back the rounds of a loop once it has them."""
        marks: deque[Fence] = deque()
        last, bounds_checks = commands.segments[-1], commands.bounds_checks
        for segment in commands.polling(stop_flag, buffers):
            self._check_failure()
            issue = self._prepared(self._for_thread(segment), buffers, bounds_checks if segment is last else 0)
            if len(marks) > self.segments_ahead:
                sleep_until(marks.popleft())
            marks.append(issue())
        if not marks or (bounds_checks and isinstance(last, Loop)):
            marks.append(self._mark(buffers[-2] if bounds_checks else None, bounds_checks))
        while len(marks) > 1:
            sleep_until(marks.popleft())
        return marks[0]

    def _run_and_time(self, commands: CommandList, buffers: Sequence[Buffer], stop_flag: StopFlag | None) -> Fence:
        """An estimate may be far too high, and work that proves short goes the quick way from then on."""
        self._wait_for_device()
        start = time.perf_counter()
        (mark := self._run_queued(commands, buffers, stop_flag)).block()
        if stop_flag is None or not stop_flag.is_set:
            commands.seconds = time.perf_counter() - start
        return mark

    def finish_on_host(self) -> None:
        if not self._worker.is_this_thread():
            self._worker.drain()
