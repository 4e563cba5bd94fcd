"""Puts off Ctrl-C over a short stretch of code that must not be left half done, or that would lose it."""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` cost ten times as much as the calls.
import _thread
import functools
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Uninterrupted:
    """A Ctrl-C that comes within the `with` block takes effect at its end."""

    __slots__ = ("_handler", "_caught")

    def __enter__(self) -> None:
        self._caught = False
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._catch)
            except ValueError:  # Not the main thread, which is the only one that is interrupted.
                self._handler = None

    def _catch(self, number: int, frame: FrameType | None) -> None:
        # Not the frame: its locals can be exported views of wgpu's, which crash CPython's collector in a cycle.
        self._caught = True

    def __exit__(self, *error: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(_signal.SIGINT, sys._getframe(1))


def uninterrupted(f: Callable[P, T]) -> Callable[P, T]:
    """Covers the end of the function's locals too: Python drops a Ctrl-C that lands in a finalizer."""

    @functools.wraps(f)
    def whole(*args: P.args, **kwargs: P.kwargs) -> T:
        with Uninterrupted():
            return f(*args, **kwargs)

    return whole


@functools.cache
def resend_lost_interrupts() -> None:
    """From now on, a Ctrl-C that Python drops in a finalizer of ours or of wgpu's comes again a moment later."""
    previous = sys.unraisablehook

    def hook(lost: Any) -> None:
        package = str(getattr(lost.object, "__module__", "")).partition(".")[0]
        if lost.exc_type is KeyboardInterrupt and package in ("parigrad", "wgpu"):
            _thread.start_new_thread(_interrupt_soon, ())  # `threading` takes locks that the finalizer may hold.
        else:
            previous(lost)

    sys.unraisablehook = hook


def _interrupt_soon() -> None:
    time.sleep(0.005)  # Or it would land in the hook, and be dropped there.
    if hasattr(_signal, "pthread_kill"):  # A real signal also ends a sleep.
        _signal.pthread_kill(threading.main_thread().ident, _signal.SIGINT)
    else:
        _thread.interrupt_main()
