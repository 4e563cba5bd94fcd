"""Loads an executable anew, in a form that reports when each of its steps ran."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import MAX_TIMED_STEPS, TimedSegment
from parigrad.backends.commands import CommandList, Segment
from parigrad.compiler.plan import Step
from parigrad.runtime.estimates import split_by_time
from parigrad.runtime.loaded_executable import LoadedExecutable, load_steps

# Hears of the start and the end of each run of one step.
Listener: TypeAlias = Callable[[int, int], None]


def timed_commands(executable: LoadedExecutable, listener_for: Callable[[Step], Listener]) -> CommandList:
    """The same kernels on the same memory, so the results have the same bits."""
    plan, backend = executable.plan, executable.backend

    def reporting(timed: TimedSegment, steps: Sequence[Step]) -> Segment:
        return functools.partial(_report, timed, [listener_for(step) for step in steps])

    def load(steps: list[Step]) -> list[Segment]:
        if steps[0].on_host:
            on_host = zip(load_steps(backend, plan, steps, replayed=False), steps, strict=True)
            return [reporting(functools.partial(_time_on_host, segment), [step]) for segment, step in on_host]
        parts = split_by_time(steps, backend.speed, backend.max_segment_seconds)
        batches = [x[start : start + MAX_TIMED_STEPS] for x in parts for start in range(0, len(x), MAX_TIMED_STEPS)]
        return [reporting(backend.load_timed(plan, batch), batch) for batch in batches]

    commands = executable.load_commands(load)
    commands.seconds = executable.commands.seconds
    return commands


def _report(timed: TimedSegment, listeners: Sequence[Listener], buffers: Sequence[Buffer]) -> None:
    for listener, (start, end) in zip(listeners, timed(buffers), strict=True):
        listener(start, end)


def _time_on_host(segment: Segment, buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
    start = time.perf_counter_ns()
    segment(buffers)
    return [(start, time.perf_counter_ns())]
