"""Puts off Ctrl-C over a short stretch of code that must not be left half done, or that would lose it."""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` cost ten times as much as the calls.
import _thread
import functools
import sys
import threading
import time
import traceback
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
    previous = getattr(sys, "unraisablehook", None) or sys.__unraisablehook__

    def hook(lost: Any) -> None:
        if _can_resend(lost):
            _thread.start_new_thread(_interrupt_soon, ())  # `threading` takes locks that the finalizer may hold.
        else:
            previous(lost)

    sys.unraisablehook = hook


def _can_resend(lost: Any) -> bool:
    """The handler has already run. Any but Python's own might take a second signal for a second press."""
    if lost.exc_type is not KeyboardInterrupt or _signal.getsignal(_signal.SIGINT) is not _signal.default_int_handler:
        return False
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(lost.exc_traceback))
    return any(module.partition(".")[0] in ("parigrad", "wgpu") for module in modules)


def _interrupt_soon() -> None:
    time.sleep(0.005)  # Or it would land in the hook, and be dropped there.
    if not (main := threading.main_thread()).is_alive():  # The program has ended: let its exit handlers finish.
        return
    if hasattr(_signal, "pthread_kill"):  # A real signal also ends a sleep.
        _signal.pthread_kill(main.ident, _signal.SIGINT)
    else:
        _thread.interrupt_main()
