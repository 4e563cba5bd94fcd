"""Turns Ctrl-C and SIGTERM into a request to stop, which a run grants once it has saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class StopRequest:
    """While `is_patient`, a signal is only noted, but for a second Ctrl-C. Otherwise it raises `Stopped`."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.is_patient = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A scheduler and a launcher may each send SIGTERM, so its second is no sign of impatience.
        stops_now = not self.is_patient or number == self.number == signal.SIGINT
        self.number = number  # In either case, since Python drops an exception that is raised in a finalizer.
        if stops_now:
            raise Stopped(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A signal that the process ignores, as a background job does Ctrl-C, stays ignored."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        heeded = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        before = {number: signal.signal(number, self._receive) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
