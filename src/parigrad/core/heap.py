"""Hands freed memory back to the system."""

import contextlib
import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps freed pages that lie among live ones. Other C libraries lack the call."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
