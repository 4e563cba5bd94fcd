"""A kernel that reads Python's performance counter, and steps that run it between those of a plan."""

import ctypes
import itertools
import sys
from collections.abc import Sequence

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import Segment
from parigrad.compiler.plan import Address, Plan, Region, Step

# Both need no GIL, and write nanoseconds through their first argument. The older takes a second, which may be null.
_COUNTER = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounterWithInfo"

# Its arguments point at the counter's address, and at the place for the time.
SOURCE = """
define void @tick(ptr %arguments, i64 %task, ptr %scratch) nounwind {
  %counter.at = load ptr, ptr %arguments
  %counter = load ptr, ptr %counter.at
  %time.at = getelementptr ptr, ptr %arguments, i64 1
  %time = load ptr, ptr %time.at
  %status = call i32 %counter(ptr %time, ptr null)
  ret void
}
"""


class Ticks:
    """`steps` has a tick before, between and after the given ones. They write to a slot after the plan's own."""

    def __init__(self, plan: Plan, steps: Sequence[Step]) -> None:
        self._words = words = np.zeros(len(steps) + 2, np.int64)
        words[0] = ctypes.cast(getattr(ctypes.pythonapi, _COUNTER), ctypes.c_void_p).value or 0
        self._buffer = Buffer(None, words.ctypes.data, words.nbytes, words)
        counter, *times = (Region(Address(len(plan.inputs) + len(plan.outputs), 8 * n), 8) for n in range(len(words)))
        first, *ticks = (steps[0]._replace(arguments=((counter, time),)) for time in times)
        self.steps = [first, *itertools.chain.from_iterable(zip(steps, ticks, strict=True))]

    def around(self, segment: Segment, buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
        segment([*buffers[:-1], self._buffer, buffers[-1]])
        return list(itertools.pairwise(self._words[1:].tolist()))
