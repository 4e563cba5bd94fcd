"""Keeps memory that is shared with another library from reuse while either side's queued work may read it."""

import weakref
from typing import Any

from cuda.bindings import driver

from parigrad.backends.cuda.backend import CudaBackend
from parigrad.backends.cuda.context import Context, checked

ALIGNMENT = 256  # What cuBLASLt is promised of every buffer.

_released: dict[Context, list[object]] = {}


def _context_of(backend: CudaBackend) -> Context:
    return backend._context


def stream_handle(backend: CudaBackend) -> int:
    return int(_context_of(backend).stream)


class Guarded:
    """Holds `kept` until it has itself died, and every stream of the GPU has finished what was queued by then."""

    def __init__(self, backend: CudaBackend, lock: Any, kept: object) -> None:
        weakref.finalize(self, _release, _context_of(backend), lock, kept).atexit = False


def _release(context: Context, lock: Any, kept: object) -> None:
    """It runs on any thread at any time. Where it cannot wait for the GPU, the next release does so for it."""
    (waiting := _released.setdefault(context, [])).append(kept)
    if not lock.acquire(blocking=False):  # The holder may be waiting for this thread.
        return
    try:
        with context:
            status = checked(driver.cuStreamIsCapturing(context.stream))
            if status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:  # A wait would spoil a capture.
                passed = [waiting.pop() for _ in range(len(waiting))]
                checked(driver.cuCtxSynchronize())
                passed.clear()
    finally:
        lock.release()
