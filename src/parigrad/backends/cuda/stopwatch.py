"""Times launches on the GPU, with an event between each and the next."""

import itertools
import time
from collections.abc import Sequence

from cuda.bindings import driver

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import MAX_TIMED_STEPS
from parigrad.backends.commands import Segment
from parigrad.backends.cuda.compiler import compile_source
from parigrad.backends.cuda.context import Context, checked
from parigrad.backends.cuda.segments import GeneratedKernel
from parigrad.backends.cuda.transfers import pinned
from parigrad.backends.executable import KernelCode

# Holds the stream until the host has queued every launch, or a short kernel's time would be that of Python's launch.
# It gives up after about 0.1 s, since a launch that loads a library's code can wait for the GPU to be idle.
_GATE = """
extern "C" __global__ void gate(const volatile unsigned char* is_open) {
  const long long start = clock64();
  while (!*is_open && clock64() - start < 200000000LL) {}
}
"""


class EventTimer:
    def __init__(self, context: Context) -> None:
        self._context, self._is_open = context, pinned(64)  # The GPU reads pinned memory at the host's address.
        code = KernelCode("", "gate", programs=1, threads=1, shared_memory_bytes=0)
        cubin = compile_source(_GATE, context.architecture)
        self._gate = GeneratedKernel(context, code, cubin, width=1, sets=1, is_dependent_launch=False)
        timing = driver.CUevent_flags.CU_EVENT_DEFAULT.value
        self._events = [checked(driver.cuEventCreate(timing)) for _ in range(MAX_TIMED_STEPS + 1)]

    def time(self, launches: Sequence[Segment], buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
        context, (first, *events) = self._context, self._events[: len(launches) + 1]
        with context:
            self._is_open[0] = 0
            try:
                self._gate.launch([self._is_open.ctypes.data])
                checked(driver.cuEventRecord(first, context.stream))
                for launch, event in zip(launches, events, strict=True):
                    launch(buffers)
                    checked(driver.cuEventRecord(event, context.stream))
            finally:
                self._is_open[0] = 1
            context.synchronize()
            now = time.perf_counter_ns()
            ticks = [0, *(round(1e6 * checked(driver.cuEventElapsedTime(first, event))) for event in events)]
        return list(itertools.pairwise(now - ticks[-1] + tick for tick in ticks))
