"""Hands freed memory back to the system, and holds off the cycle collector."""

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def trim_heap() -> None:
    """glibc keeps freed pages that lie among live ones. Other C libraries lack the call."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def collector_paused(f: Callable[P, T]) -> Callable[P, T]:
    """For work that builds a large graph, which the collector would walk again and again while it grows."""

    @functools.wraps(f)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        collects = gc.isenabled()
        try:  # Not a context manager, whose exit Ctrl-C can skip.
            gc.disable()
            return f(*args, **kwargs)
        finally:
            if collects:
                gc.enable()

    return paused
