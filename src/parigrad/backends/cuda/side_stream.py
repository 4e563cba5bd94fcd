"""A second stream, on which another library works while ours goes on computing."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from parigrad.backends.cuda.context import Context, checked

_URGENT = -100  # The driver clamps it to its highest priority, so that short kernels here pass long ones there.


class SideStream:
    def __init__(self, context: Context) -> None:
        self.context = context
        apart = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        with context:
            self._stream = checked(driver.cuStreamCreateWithPriority(apart, _URGENT))
            # The same in every process, whatever CUDA_VISIBLE_DEVICES makes of the GPU's number.
            self.gpu = bytes(checked(driver.cuDeviceGetUuid(checked(driver.cuCtxGetDevice()))).bytes)
        self.address = int(self._stream)
        self._spare_events: list[Any] = []

    def branch(self) -> None:
        """What is queued here next follows all that the main stream holds now."""
        self._follow(self._stream, self._event_at_end(self.context.stream))

    def mark(self) -> Callable[[], None]:
        """Gives a call after which the main stream follows all that is queued here now."""
        return functools.partial(self._follow, self.context.stream, self._event_at_end(self._stream))

    def _event_at_end(self, stream: Any) -> Any:
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        with self.context:
            event = self._spare_events.pop() if self._spare_events else checked(driver.cuEventCreate(untimed))
            checked(driver.cuEventRecord(event, stream))
        return event

    def _follow(self, stream: Any, event: Any) -> None:
        with self.context:
            checked(driver.cuStreamWaitEvent(stream, event, 0))
        self._spare_events.append(event)  # A wait keeps the record that it was given.
