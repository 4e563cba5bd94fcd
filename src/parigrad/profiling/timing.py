"""Loads a program anew, in a form that reports when each of its steps ran."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from parigrad.backends.base import MAX_TIMED_STEPS, Buffer, Segment, Slices, TimedSegment, Work
from parigrad.compiler.plan import Step
from parigrad.runtime.program import Program, load_steps
from parigrad.runtime.slices import cut, rounds_at_once

# Hears of the start and the end of each run of one step.
Listener: TypeAlias = Callable[[int, int], None]


def timed_work(program: Program, listener_for: Callable[[Step], Listener]) -> Work:
    """The same kernels on the same memory, so the results have the same bits."""
    plan, backend = program.plan, program.backend

    def reporting(timed: TimedSegment, steps: Sequence[Step]) -> Segment:
        return functools.partial(_report, timed, [listener_for(step) for step in steps])

    def load(steps: Sequence[Step]) -> list[Segment]:
        segments: list[Segment] = []
        for is_kernel, group in itertools.groupby(steps, lambda step: not step.on_host and not step.body):
            if is_kernel:
                while batch := list(itertools.islice(group, MAX_TIMED_STEPS)):
                    segments.append(reporting(backend.load_timed(plan, batch), batch))
                continue
            for step in group:
                if step.body:
                    times, left = divmod(step.times, rounds := rounds_at_once(step, backend.speed))
                    segments += load(step.body * rounds) * times + load(step.body * left)
                else:
                    on_host = functools.partial(_time_on_host, load_steps(backend, plan, [step], replayed=False))
                    segments.append(reporting(on_host, [step]))
        return segments

    before, after = ([segment for steps in slices for segment in load(steps)] for slices in cut(plan, backend.speed))
    slices = Slices(before + after, len(before))
    return dataclasses.replace(program.work, segments=slices.segments, slices=lambda: slices)


def _report(timed: TimedSegment, listeners: Sequence[Listener], buffers: Sequence[Buffer]) -> None:
    for listener, (start, end) in zip(listeners, timed(buffers), strict=False):  # Ctrl-C can cut the times short.
        listener(start, end)


def _time_on_host(segments: Sequence[Segment], buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
    start = time.perf_counter_ns()
    for segment in segments:
        segment(buffers)
    return [(start, time.perf_counter_ns())]
