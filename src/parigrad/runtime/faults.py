"""What can go wrong with a run after its launch, and how that reaches its results and the host's counts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Fence
from parigrad.backends.commands import StopFlag
from parigrad.compiler.plan import BoundsCheck
from parigrad.core.errors import Error, StateError
from parigrad.core.thread_settings import using_setting
from parigrad.runtime.lost_writes import check_lost_writes

_STOPPED = (
    "this array has no values: it comes from a call that was interrupted by Ctrl-C in the middle of a loop. "
    "That call changed no state. Make it again."
)

# The origin of state that was updated in place. It reports a fault once, and passes none on.
STATE = object()


class Submission:
    """One run of a plan. Results inherit the fault of any result that they were computed from."""

    __slots__ = (
        "fence", "bounds_checks", "sources", "updates_state", "seconds", "stop_flag", "fault", "may_stop", "is_suspect",
        "outcome", "spared",
    )  # fmt: skip

    def __init__(
        self,
        fence: Fence | None,
        bounds_checks: Sequence[BoundsCheck],
        sources: list[Submission],
        updates_state: bool,
        seconds: float,
        stop_flag: StopFlag | None = None,
    ) -> None:
        self.fence, self.bounds_checks, self.sources, self.updates_state = fence, bounds_checks, sources, updates_state
        self.seconds = seconds  # How long it is expected to take.
        self.fault: Error | None = None
        self.stop_flag, self.may_stop = stop_flag, stop_flag is not None  # The second also if a source may.
        self.is_suspect: bool = bool(bounds_checks) or self.may_stop  # Its results may turn out to have no values.
        for source in sources:
            if source.is_suspect:
                self.is_suspect, self.may_stop = True, self.may_stop or source.may_stop
        self.outcome: Outcome | None = None
        self.spared: Submission | None = None

    def spare(self, buffers: Iterable[Buffer]) -> None:
        """Gives results that depend on no index an origin which ends with this one, and fails only with the device."""
        self.spared = Submission(self.fence, (), [], False, 0.0)
        for buffer in buffers:
            buffer.origin = self.spared

    @property
    def is_clean(self) -> bool:
        return self.fence is None and self.fault is None

    def stop(self) -> None:
        """Fails at once if its loop has yet to end, though the device may still run some rounds."""
        if self.stop_flag is not None and self.stop_flag.set():
            self.fault = StateError(_STOPPED)
            if self.outcome is not None:
                self.outcome.was_stopped = True
                self.outcome.learn(has_failed=True)
                self.outcome = None


class _Waiter(Protocol):
    def wait(self, submission: Submission) -> None: ...


class Outcome:
    """Whether a compiled step met an index out of range or was stopped, and so left its arrays as they were."""

    def __init__(self, queue: _Waiter) -> None:
        self._queue, self._has_failed, self.was_stopped = queue, False, False
        self._submission: Submission | None = None
        self.undos: list[Callable[[], None]] = []  # For what the host changed in the meantime.

    @property
    def is_known(self) -> bool:
        return self._submission is None

    def has_failed(self) -> bool:
        """Waits for the step."""
        if (submission := self._submission) is not None:
            self._queue.wait(submission)
        return self._has_failed

    def on_failure(self, undo: Callable[[], None]) -> None:
        """The caller holds the lock."""
        if not self.is_known:
            self.undos.append(undo)
        elif self._has_failed:
            undo()

    def watch(self, submission: Submission) -> None:
        self._submission, submission.outcome = submission, self

    def learn(self, has_failed: bool) -> None:
        for undo in self.undos if has_failed else ():
            undo()
        self._has_failed, self._submission, self.undos = has_failed, None, []


class _Running(threading.local):
    outcome: Outcome | None = None  # Of this thread's latest compiled call with state, if it is a step that can fail.
    is_saving = False


running = _Running()


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Within the block, reads leave a step's bad index for a later one to report, so that it cannot cost a file.

    A lost write may be missing from that file, so it is reported once the file is whole.
    """
    with using_setting(running, "is_saving", True):
        yield
    if not running.is_saving:
        check_lost_writes()
