"""What every back end provides beside memory: copies, fences, and runnable segments of a plan."""

from __future__ import annotations

import itertools
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from parigrad.backends.allocator import Buffer, CachingAllocator
from parigrad.backends.commands import CommandList, DirectLaunch, Segment, SizedSegment, StopFlag
from parigrad.backends.executable import KernelTable
from parigrad.compiler.plan import Plan, Step, plan_at, step_at
from parigrad.core.sizes import Assumptions
from parigrad.graph.node import ArrayType
from parigrad.library.target import Target

PATIENCE_SECONDS = 0.1  # A wait wakes this often, so that Ctrl-C gets through on every system.
MAX_TIMED_STEPS = 64  # In one segment: few enough that the queue of a GPU takes them all before it starts.


class Fence(Protocol):
    """A point in a device's queue."""

    def is_done(self) -> bool: ...

    def block(self) -> None:
        """Returns once it is done. It needs no lock, and Ctrl-C gets through."""

    def wait(self) -> Sequence[int]:
        """Blocks until the work before it is done, and gives the bounds report that it was made with."""


# A segment that waits for its steps, and gives the start and end of each, as `time.perf_counter_ns` counts.
TimedSegment: TypeAlias = Callable[[Sequence[Buffer]], Sequence[tuple[int, int]]]


class Speed(NamedTuple):
    """Roughly what a device does in a second."""

    flops: float
    low_precision_flops: float
    bytes: float
    launch_seconds: float = 1e-6  # The least that a step of a loop takes.


class Backend(CachingAllocator):
    """Work runs in the order given. The runtime's lock guards every method but `reads_at_once` and `catch_up`."""

    target: Target
    description: str
    driver: str
    features: Sequence[str]
    speed: Speed
    compiler_identity: str  # All that decides its object code, besides the target and our own source.
    runs_on_host = False
    copies_parts = False
    takes_sizes = False  # Whether `load` takes a step whose kernel has run-time sizes, which `Step.general` gives.
    retires_in_batches = False  # Asking a fence is costly, and one that is done answers for all before it.
    max_segment_seconds = math.inf  # By estimate. Longer runs of kernels are split into several segments.
    kernel_bytes = 1 << 16  # Roughly what a loaded kernel holds, for as long as any segment has it.

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        """Takes a snapshot of contiguous values."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        """Waits for the values. The result may share the buffer, and then keeps it alive."""

    def read_finished(self, buffer: Buffer, array_type: ArrayType) -> np.ndarray:
        """As `read`, for values that are known to be there, so that later work in the queue need not be waited for."""
        return self.read(buffer, 0, array_type)

    def reads_at_once(self, buffer: Buffer, is_finished: bool) -> bool:
        """Whether a read would now pass the work in the queue."""
        return False

    def copy_part(self, target: Buffer, to: int, source: Buffer, start: int, nbytes: int) -> None:
        """As `copy`, between any offsets in two of its own buffers, if it `copies_parts`."""
        raise NotImplementedError

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abstractmethod
    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool, table: KernelTable | None = None) -> Segment:
        """Makes the steps ready to run. `replayed` says that they will run many times on mostly the same buffers.

        A kernel that the `table` lists is taken from the disk cache. Others are generated, and added to it.
        """

    def load_sized(self, plan: Plan, steps: Sequence[Step], table: KernelTable, assumed: Assumptions) -> SizedSegment:
        """As `load`, for steps that still have their run-time sizes. The caller of the result holds the lock too.

        It gets only values that meet what is `assumed`, to which this may add.
        """
        return lambda values: self.load(plan_at(plan, values), [step_at(step, values) for step in steps], False, table)

    def before_exit(self, stop_loops: Callable[[], None]) -> None:  # noqa: B027
        """For a driver that cannot be left busy."""

    def precompile(self, steps: Iterable[Step], table: KernelTable) -> None:  # noqa: B027
        """Hears of steps that `load` will get after other work, and may start to compile them."""

    def load_timed(self, plan: Plan, steps: Sequence[Step]) -> TimedSegment:
        """For a device with no clock of its own, so each time includes the way there and back."""
        segments = [self.load(plan, [step], replayed=False) for step in steps]

        def time_when_idle() -> int:
            (fence := self.fence(None, 0)).block()
            fence.wait()
            return time.perf_counter_ns()

        def run(buffers: Sequence[Buffer]) -> list[tuple[int, int]]:
            times = [time_when_idle()]
            for segment in segments:
                segment(buffers)
                times.append(time_when_idle())
            return list(itertools.pairwise(times))

        return run

    def library_of(self, step: Step) -> str | None:
        """The vendor's library that runs the step, if one does."""
        return None

    @abstractmethod
    def fence(self, report: Buffer | None, count: int) -> Fence:
        """Marks the present end of the queue, and fetches `count` int64 values of `report` from there."""

    @abstractmethod
    def source(self, step: Step) -> str:
        """The generated code of a step, for people to read."""

    @abstractmethod
    def launch(
        self, commands: CommandList, buffers: Sequence[Buffer], is_urgent: bool, stop_flag: StopFlag | None = None
    ) -> Fence | None:
        """Gives `None` if the work is done and met no fault. `is_urgent` says that the caller has more to do."""

    def bind(
        self, commands: CommandList, buffers: Sequence[Buffer], moving: Sequence[int]
    ) -> tuple[CommandList, DirectLaunch | None]:
        """A plan of one segment, for launches whose buffers are these in all but the `moving` slots."""
        return commands, None

    def for_recurring_buffers(self, commands: CommandList) -> CommandList:
        """A plan that was not loaded as `replayed`, for many launches on buffers that take a few places in turn."""
        return commands

    def catch_up(self) -> None:  # noqa: B027 - most have nothing to wait for.
        """Waits for whatever would keep the next replay from its fastest path."""

    def wait_for_other_libraries(self) -> None:  # noqa: B027
        """Waits for what they have queued on the device, which may write to memory that is borrowed from them."""
