"""Tells when a device has been lost. wgpu only logs that, and aborts the process at the next submit or read."""

from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi

from parigrad.core.errors import DeviceError

LOST = (
    "webgpu: the device was lost, and its arrays with it. Drivers reset a GPU that has run out of memory or spent "
    "seconds on one kernel. Restart the program, with a smaller batch or on another device."
)


class Monitor:
    """Within a `with` block, wgpu's errors become one that says so if the device has been lost."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._target = device.create_buffer(size=4, usage=wgpu.BufferUsage.COPY_DST)
        self._empty_write = device.queue._internal, self._target._internal, 0, ffi.new("char[4]"), 0

    def is_lost(self) -> bool:
        """Tries the cheapest call that nothing else makes invalid. It comes before every submit."""
        try:
            libf.wgpuQueueWriteBuffer(*self._empty_write)
        except wgpu.GPUValidationError:
            return True
        return False

    def check(self) -> None:
        if self.is_lost():
            raise DeviceError(LOST) from None

    def submit(self, commands: Any) -> None:
        self.check()
        self.device.queue.submit([commands])

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, wgpu.GPUError):
            self.check()
