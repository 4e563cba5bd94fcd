"""Tells when a device has been lost. wgpu only logs that, and aborts the process at the next submit or read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import wgpu

from parigrad.core.errors import DeviceError

LOST = (
    "webgpu: the device was lost, and its arrays with it. Drivers reset a GPU that has run out of memory or spent "
    "seconds on one kernel. Restart the program, with a smaller batch or on another device."
)


def is_lost(device: Any) -> bool:
    """Tries the cheapest call that nothing else makes invalid."""
    try:
        device.create_bind_group_layout(entries=[])
    except wgpu.GPUValidationError:
        return True
    return False


def check_not_lost(device: Any) -> None:
    if is_lost(device):
        raise DeviceError(LOST) from None


@contextmanager
def reporting_loss(device: Any) -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError:
        check_not_lost(device)
        raise


def submit(device: Any, commands: Any) -> None:
    check_not_lost(device)
    device.queue.submit([commands])
