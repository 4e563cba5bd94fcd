"""Times compute passes on the device, with timestamp queries."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import MAX_TIMED_STEPS
from parigrad.backends.webgpu.passes import ComputePass
from parigrad.backends.webgpu.transfers import Readback, Readbacks
from parigrad.core.interrupts import uninterrupted


class QueryTimer:
    def __init__(self, device: Any, readbacks: Readbacks) -> None:
        self._device, self._readbacks = device, readbacks
        self._queries = device.create_query_set(type="timestamp", count=2 * MAX_TIMED_STEPS)
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        self._resolved = device.create_buffer(size=16 * MAX_TIMED_STEPS, usage=usage)
        # Queries count the adapter's own ticks, and wgpu-py does not wrap the call that tells their length.
        self._tick_nanoseconds: float = lib.wgpuQueueGetTimestampPeriod(device.queue._internal)

    def time(self, passes: Sequence[ComputePass], buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
        with self._readbacks.monitor:
            ticks = self._prepared(passes, buffers)().content().view(np.int64).reshape(-1, 2)
        now = time.perf_counter_ns()
        before_now = np.rint((ticks.max() - ticks) * self._tick_nanoseconds)
        return [(now - int(start), now - int(end)) for start, end in before_now]

    @uninterrupted
    def _prepared(self, passes: Sequence[ComputePass], buffers: Sequence[Buffer]) -> Callable[[], Readback]:
        encoder = self._device.create_command_encoder()
        for number, each in enumerate(passes):
            writes = {
                "query_set": self._queries,
                "beginning_of_pass_write_index": 2 * number,
                "end_of_pass_write_index": 2 * number + 1,
            }
            each.encode(encoder.begin_compute_pass(timestamp_writes=writes), buffers)
        encoder.resolve_query_set(self._queries, 0, 2 * len(passes), self._resolved, 0)
        return self._readbacks.prepare(self._resolved, 0, 16 * len(passes), encoder)
