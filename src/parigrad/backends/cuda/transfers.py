"""Pinned host memory, which lets uploads and bounds reports queue behind running work without a wait."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from parigrad.backends.cuda.context import NOT_READY, SUCCESS, Context, checked, poll_until
from parigrad.core.shapes import round_up

_RING_BYTES = 1 << 24
_PAGE_BYTES = 4096


def pinned(nbytes: int) -> np.ndarray:
    """Lives as long as the process."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(int(checked(driver.cuMemAllocHost(nbytes)))))


class Uploads:
    def __init__(self, context: Context) -> None:
        self._context, self._ring, self._used = context, pinned(_RING_BYTES), 0
        self._address = self._ring.ctypes.data

    def send(self, address: int, content: np.ndarray) -> None:
        """Takes a snapshot of the bytes, and queues their copy."""
        for start in range(0, content.size, _RING_BYTES):
            piece = content[start : start + _RING_BYTES]
            if self._used + piece.size > _RING_BYTES:
                self._context.synchronize()
                self._used = 0
            self._ring[self._used : self._used + piece.size] = piece
            checked(
                driver.cuMemcpyHtoDAsync(address + start, self._address + self._used, piece.size, self._context.stream)
            )
            self._used += round_up(piece.size, 256)


class Fences:
    """Makes fences, reusing the event and the pinned memory of those that were waited for."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spare: dict[int, list[tuple[Any, np.ndarray]]] = {}
        self.made = 0
        self.passed = 0  # So many are known to be done, since all lie in one stream.

    def mark(self, report_address: int, count: int) -> "EventFence":
        nbytes = round_up(8 * count + 1, _PAGE_BYTES) if count else _PAGE_BYTES
        if spare := self.spare.get(nbytes):
            event, report = spare.pop()
        else:
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
            report = pinned(nbytes).view(np.int64)
        if count:
            checked(driver.cuMemcpyDtoHAsync(report.ctypes.data, report_address, 8 * count, self.context.stream))
        checked(driver.cuEventRecord(event, self.context.stream))
        self.made += 1
        return EventFence(self, event, report, count)


class EventFence:
    def __init__(self, maker: Fences, event: Any, report: np.ndarray, count: int) -> None:
        self._maker, self._event, self._report, self._count = maker, event, report, count
        self._number = maker.made
        self._values: list[int] | None = None

    def is_done(self) -> bool:
        if self._is_known_done():
            return True
        with self._maker.context:
            return self._query()

    def _is_known_done(self) -> bool:
        return self._number <= self._maker.passed or self._values is not None

    def _query(self) -> bool:
        if (status := driver.cuEventQuery(self._event)[0]) == SUCCESS:
            self._maker.passed = max(self._maker.passed, self._number)
        return status != NOT_READY

    def block(self) -> None:
        if not self._is_known_done():
            with self._maker.context:
                poll_until(lambda: self._is_known_done() or self._query())

    def wait(self) -> Sequence[int]:
        if self._values is None:
            maker = self._maker
            if self._number > maker.passed:  # It is running, or it failed.
                with maker.context:
                    checked(driver.cuEventSynchronize(self._event))
            self._values = self._report[: self._count].tolist() if self._count else []
            maker.spare.setdefault(self._report.nbytes, []).append((self._event, self._report))
        return self._values
