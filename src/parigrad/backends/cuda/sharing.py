"""Keeps memory that is shared with another library from reuse while either side's queued work may read it."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver

from parigrad.backends.cuda.context import Context, checked

ALIGNMENT = 256  # What cuBLASLt is promised of every buffer.

_released: list[object] = []


def keep_until_idle(context: Context, lock: AbstractContextManager[Any], watched: object, kept: object) -> None:
    """Holds `kept` until `watched` has died and every stream of the GPU has finished what it had queued by then."""
    weakref.finalize(watched, _release, context, lock, kept).atexit = False


def _release(context: Context, lock: AbstractContextManager[Any], kept: object) -> None:
    with lock:
        context.enter()
        status = checked(driver.cuStreamIsCapturing(context.stream))
        if status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            passed = [_released.pop() for _ in range(len(_released))]
            checked(driver.cuCtxSynchronize())
            passed.clear()
        else:  # The garbage collector broke into the capture of a graph, which a wait would spoil.
            _released.append(kept)
