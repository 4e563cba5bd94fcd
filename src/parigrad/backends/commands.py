"""A plan in the form that a back end launches: a list of segments and loops, and the flag that stops the loops."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from parigrad.backends.allocator import Buffer

# Longer work is issued by a thread, so that its caller stays free, and its loops can be stopped.
LONG_SECONDS = 0.25

# Runs some steps of a plan, given the buffers of the plan's inputs, its outputs and its arena.
Segment: TypeAlias = Callable[[Sequence["Buffer"]], None]
# Steps with run-time sizes. From the variables' values it gives their segment, which later calls leave as it is.
SizedSegment: TypeAlias = Callable[[tuple[int, ...]], Segment]


@dataclass(frozen=True)
class Loop:
    """A segment that repeats others. Its body may hold several rounds of the plan's loop."""

    body: Sequence[Segment]
    times: int
    guard: Callable[[Sequence[Buffer]], bool] | None = None  # Waits for the device, and says whether a round runs.

    def rounds(self, buffers: Sequence[Buffer]) -> Iterable[int]:
        if (guard := self.guard) is None:
            return range(self.times)
        return itertools.takewhile(lambda _: guard(buffers), range(self.times))

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        for _ in self.rounds(buffers):
            for segment in self.body:
                segment(buffers)


def unrolled(segments: Sequence[Segment], buffers: Sequence[Buffer]) -> Iterator[Segment]:
    """If a loop has a guard, each segment must be issued before the next is asked for."""
    for segment in segments:
        if isinstance(segment, Loop):
            for _ in segment.rounds(buffers):
                yield from unrolled(segment.body, buffers)
        else:
            yield segment


class DirectLaunch(NamedTuple):
    """A launch that is over when it returns, and runs no Python. It is for use only while `is_possible()`."""

    is_possible: Callable[[], bool]
    addresses: MutableSequence[int]  # Of the buffers that move, which the caller fills in first.
    run: Callable[[], None]


class StopFlag:
    """Polled by one launch until it commits to finishing. So whoever sets it knows at once what the launch will do."""

    def __init__(self) -> None:
        self.is_set = self._is_committed = False
        self._lock = threading.Lock()

    def set(self) -> bool:
        """False if it is too late."""
        with self._lock:
            self.is_set = not self._is_committed
            return self.is_set

    def commit(self) -> bool:
        """False if the launch has been stopped."""
        with self._lock:
            self._is_committed = not self.is_set
            return self._is_committed


@dataclass
class CommandList:
    """A whole plan. Its last output, if `bounds_checks` is not 0, is a report of as many values."""

    segments: Sequence[Segment]
    bounds_checks: int = 0
    stoppable: int = 0  # So many of the first segments end in a loop, and write no state.
    estimate: float = 0.0
    seconds: float = math.inf  # How long it last took, where the back end knows.
    has_guards: bool = False  # Then a run may take far longer than the last, so no time replaces the estimate.

    @property
    def expected_seconds(self) -> float:
        return self.estimate if self.seconds == math.inf else self.seconds

    def polling(self, stop_flag: StopFlag | None, buffers: Sequence[Buffer]) -> Iterator[Segment]:
        """The segments to run, round by round. It ends early, before any write to state, once the flag is set."""
        if stop_flag is None:
            yield from unrolled(self.segments, buffers)
            return
        for segment in unrolled(self.segments[: self.stoppable], buffers):
            if stop_flag.is_set:
                return
            yield segment
        if stop_flag.commit():
            yield from unrolled(self.segments[self.stoppable :], buffers)
