"""Reading from the device. Mapping a buffer is also the one portable way to wait for the queue."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import wgpu

from parigrad.backends.base import PATIENCE_SECONDS
from parigrad.backends.webgpu.loss import LOST, Monitor
from parigrad.backends.webgpu.passes import ComputePass
from parigrad.core.errors import DeviceError
from parigrad.core.interrupts import Uninterrupted, uninterrupted
from parigrad.core.shapes import round_up

BRIEF_SECONDS = 2e-3
_KEPT_BYTES = 4096


class Readbacks:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.device = monitor, monitor.device
        self.spare: list[Any] = []
        self._nothing = self.device.create_buffer(size=4, usage=wgpu.BufferUsage.COPY_SRC)
        self._last: Readback | None = None
        self._last_slow: Readback | None = None  # The last whose work is not known to be brief.

    def is_ready(self) -> bool:
        """Whether, after a brief wait at most, the device holds only brief work."""
        slow = self._last_slow
        return slow is None or slow.is_done() or slow.arrives_within(BRIEF_SECONDS)

    def block(self) -> None:
        if self._last is not None and not self._last.is_done():
            self._last.block()

    def block_at_most(self, seconds: float) -> None:
        if self._last is not None:
            self._last.arrives_within(seconds)

    @uninterrupted
    def prepare(
        self, source: Any | None, offset: int, nbytes: int, encoder: Any = None, encoded: ComputePass | None = None
    ) -> Callable[[], "Readback"]:
        """Gives the call that queues a copy of these bytes for the host. Without a source it only marks the queue."""
        size = max(4, round_up(nbytes, 4))
        with self.monitor:
            staging = self._staging(size)
            encoder = encoder or self.device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source or self._nothing, offset, staging, 0, size)
            return functools.partial(self._start, encoder.finish(), staging, nbytes, encoded)

    def _staging(self, size: int) -> Any:
        if size <= _KEPT_BYTES:
            with contextlib.suppress(IndexError):  # Two threads take from the list.
                return self.spare.pop()
        usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
        return self.device.create_buffer(size=max(size, _KEPT_BYTES), usage=usage)

    def _start(self, commands: Any, staging: Any, nbytes: int, encoded: ComputePass | None) -> "Readback":
        if self._last_slow is not None:
            self._last_slow.block()  # The submit would wait too, but deaf to Ctrl-C, and with locks that others need.
        with Uninterrupted(), self.monitor:
            started = time.perf_counter()
            self.monitor.submit(commands)
            self._last = readback = Readback(self, staging, nbytes, encoded, started)
            if encoded is None or not encoded.is_brief:
                self._last_slow = readback
        return readback


class Readback:
    def __init__(
        self, maker: Readbacks, staging: Any, nbytes: int, encoded: ComputePass | None, started: float
    ) -> None:
        self._maker, self._staging, self._nbytes = maker, staging, nbytes
        self._encoded, self._started = encoded, started
        self._values: list[int] | None = None
        self._is_lost = False
        self._promise: Any = staging.map_async("READ_NOSYNC")
        self._arrived: threading.Event = self._promise._thread_event

    def is_done(self) -> bool:
        if not self._arrived.is_set():
            return False
        encoded, self._encoded = self._encoded, None
        if encoded is not None and time.perf_counter() - self._started < BRIEF_SECONDS:
            encoded.is_brief = True
        return True

    @uninterrupted  # A Ctrl-C inside an event's wait can leave its lock in the wrong state.
    def arrives_within(self, seconds: float) -> bool:
        return self._arrived.wait(seconds) and self.is_done()

    def block(self) -> None:
        while not self.is_done():
            self._wait_a_while()

    @uninterrupted
    def _wait_a_while(self) -> None:
        if not self._arrived.wait(PATIENCE_SECONDS) and self._maker.monitor.is_lost():
            self._is_lost = True
            self._arrived.set()  # Nothing else may ever do so.

    def content(self) -> np.ndarray:
        """The bytes, which can be taken once."""
        self.block()
        with Uninterrupted():
            return self._take()

    def _take(self) -> np.ndarray:
        if self._is_lost:
            raise DeviceError(LOST)
        try:
            self._promise.sync_wait()
        except RuntimeError:
            raise DeviceError(LOST) from None
        content = np.empty(self._nbytes, np.uint8)
        if self._nbytes:
            self._maker.monitor.check()
            content[:] = np.frombuffer(self._staging.read_mapped(copy=False), np.uint8)[: self._nbytes]
        with self._maker.monitor:
            self._staging.unmap()
        if self._staging.size == _KEPT_BYTES:
            self._maker.spare.append(self._staging)
        else:
            self._staging.destroy()
        self._promise = self._staging = None
        return content

    def wait(self) -> Sequence[int]:
        if self._values is None:
            self.block()
            with Uninterrupted():
                self._values = self._take().view(np.int64).tolist()
        return self._values
