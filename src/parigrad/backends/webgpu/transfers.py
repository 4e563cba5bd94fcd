"""Reading from the device. Mapping a buffer is also the one portable way to wait for the queue."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu

from parigrad.backends.base import PATIENCE_SECONDS
from parigrad.core.errors import DeviceError
from parigrad.core.interrupts import uninterrupted
from parigrad.core.shapes import round_up

_KEPT_BYTES = 4096


class Readbacks:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.spare: list[Any] = []
        self._nothing = device.create_buffer(size=4, usage=wgpu.BufferUsage.COPY_SRC)

    @uninterrupted
    def start(self, source: Any | None, offset: int, nbytes: int, encoder: Any = None) -> "Readback":
        """Queues a copy of these bytes for the host. Without a source it only marks the end of the queue."""
        size = max(4, round_up(nbytes, 4))
        if size <= _KEPT_BYTES and self.spare:
            staging = self.spare.pop()
        else:
            usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
            staging = self.device.create_buffer(size=max(size, _KEPT_BYTES), usage=usage)
        encoder = encoder or self.device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source or self._nothing, offset, staging, 0, size)
        self.device.queue.submit([encoder.finish()])
        return Readback(self, staging, nbytes)


class Readback:
    def __init__(self, maker: Readbacks, staging: Any, nbytes: int) -> None:
        self._maker, self._staging, self._nbytes = maker, staging, nbytes
        self._content: np.ndarray | None = None
        self._promise: Any = staging.map_async("READ_NOSYNC")
        self._arrived: threading.Event = self._promise._thread_event

    def is_done(self) -> bool:
        return self._arrived.is_set()

    def block(self) -> None:
        while not self._arrived.wait(PATIENCE_SECONDS):
            pass

    def content(self) -> np.ndarray:
        if self._content is None:
            self.block()
            return self._take()
        return self._content

    @uninterrupted
    def _take(self) -> np.ndarray:
        try:
            self._promise.sync_wait()
        except RuntimeError as error:
            raise DeviceError(f"webgpu: the device was lost ({error}). Restart the program.") from None
        self._content = content = np.frombuffer(self._staging.read_mapped(copy=False), np.uint8)[: self._nbytes].copy()
        self._staging.unmap()
        if self._staging.size == _KEPT_BYTES:
            self._maker.spare.append(self._staging)
        else:
            self._staging.destroy()
        self._promise = self._staging = None
        return content

    def wait(self) -> Sequence[int]:
        return self.content().view(np.int64).tolist()
