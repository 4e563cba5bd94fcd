"""What every back end provides: memory, copies, and runnable segments of a plan."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from parigrad.backends.commands import CommandList, Segment, StopFlag
from parigrad.compiler.plan import Plan, Step
from parigrad.core.devices import Device
from parigrad.core.errors import OutOfMemoryError
from parigrad.core.shapes import round_up
from parigrad.graph.node import ArrayType
from parigrad.library.target import Target

PATIENCE_SECONDS = 0.1  # A wait wakes this often, so that Ctrl-C gets through on every system.
MAX_TIMED_STEPS = 64  # In one segment: few enough that the queue of a GPU takes them all before it starts.


def format_bytes(count: float) -> str:
    power = min(5, int(math.log2(count) // 10)) if count >= 1 else 0
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count:.0f} B"


@functools.lru_cache(4096)
def _size_class(nbytes: int) -> int:
    """Sizes within an eighth of each other share a class, so that ragged work reuses memory too."""
    return round_up(max(nbytes, 1), min(1 << 21, max(256, 1 << max(0, nbytes.bit_length() - 4))))


class Buffer:
    """Memory on a device. It goes back to its back end's cache when the last reference does."""

    __slots__ = ("backend", "address", "capacity", "handle", "origin", "__weakref__")

    def __init__(self, backend: Backend | None, address: int, capacity: int, handle: Any) -> None:
        self.backend = backend  # `None` for memory that is only borrowed, which is never written.
        self.address, self.capacity, self.handle = address, capacity, handle
        self.origin: Any = None  # The submission that wrote it, while that may yet report a fault.

    def lent(self) -> Buffer:
        """The memory, for a job. The buffer itself does not count as shared, and later work may reuse it."""
        return Buffer(None, self.address, self.capacity, self.handle)


class _Allocation(weakref.ref[Buffer]):
    """Reports a buffer's death with no Python code. A Ctrl-C that landed in a `__del__` would be lost."""

    __slots__ = ("memory",)
    memory: tuple[int, int, Any]  # Capacity, address and handle.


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


@dataclass
class Counters:
    kernels_launched: int = 0
    kernels_compiled: int = 0
    host_fallbacks: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0


class Backend(ABC):
    """Work runs in the order given. The runtime's lock guards every method but `reads_at_once` and `catch_up`."""

    target: Target
    description: str
    driver: str
    features: Sequence[str]
    speed: Speed
    runs_on_host = False
    retires_in_batches = False  # Asking a fence is costly, and one that is done answers for all before it.
    max_segment_seconds = math.inf  # By estimate. Longer runs of kernels are split into several segments.
    cache_limit: int  # The most bytes to keep for reuse.
    kernel_bytes = 1 << 16  # Roughly what a loaded kernel holds, for as long as any segment has it.

    def __init__(self, device: Device) -> None:
        self.device, self.counters = device, Counters()
        self._allocations: dict[int, _Allocation] = {}
        self._released: list[_Allocation] = []  # A buffer can die on any thread, and in the middle of `allocate`.
        self._cached: dict[int, list[tuple[int, Any]]] = {}
        self._cached_bytes = 0
        self._arena: Buffer | None = None

    @abstractmethod
    def reserve(self, nbytes: int) -> tuple[int, Any] | None:
        """The address of new memory and a handle for `free`, or `None` if the device is full."""

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def total_bytes(self) -> int | None:
        """`None` where the device does not tell."""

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

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abstractmethod
    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool) -> Segment:
        """Compiles the steps. `replayed` says that they will run many times on mostly the same buffers."""

    def before_exit(self, stop_loops: Callable[[], None]) -> None:  # noqa: B027
        """For a driver that cannot be left busy."""

    def precompile(self, steps: Iterable[Step]) -> None:  # noqa: B027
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
        """Gives `None` if the work is done and has no report. `is_urgent` says that the caller has more to do."""

    @abstractmethod
    def finish_on_host(self) -> None:
        """Waits for any work that this process's own threads run, or have yet to issue."""

    def catch_up(self) -> None:  # noqa: B027 - most have nothing to wait for.
        """Waits for whatever would keep the next replay from its fastest path."""

    def wait_for_other_libraries(self) -> None:  # noqa: B027
        """Waits for what they have queued on the device, which may write to memory that is borrowed from them."""

    def allocate(self, nbytes: int) -> Buffer:
        capacity = _size_class(nbytes)
        if self._released:
            self.collect()
        if spare := self._cached.get(capacity):
            self._cached_bytes -= capacity
            address, handle = spare.pop()
        else:
            address, handle = self._reserve_or_fail(capacity)
        return self._hand_out(capacity, address, handle)

    def allocate_if_free(self, nbytes: int) -> Buffer | None:
        """For use within a launch, since `allocate` may free the arena to make room."""
        memory = self.reserve(capacity := _size_class(nbytes))
        return None if memory is None else self._hand_out(capacity, *memory)

    def _hand_out(self, capacity: int, address: int, handle: Any) -> Buffer:
        self.counters.live_bytes += capacity
        if self.counters.live_bytes > self.counters.peak_bytes:
            self.counters.peak_bytes = self.counters.live_bytes
        buffer = Buffer(self, address, capacity, handle)
        allocation = _Allocation(buffer, self._released.append)
        allocation.memory = capacity, address, handle
        self._allocations[id(allocation)] = allocation
        return buffer

    def arena(self, nbytes: int) -> Buffer:
        """Working memory for one plan. Plans take turns, so all share it, and it is live only while one runs."""
        if self._arena is None or self._arena.capacity < nbytes:
            self._drop_arena()
            address, handle = self._reserve_or_fail(capacity := round_up(nbytes + 1, 1 << 20))
            self._arena = Buffer(None, address, capacity, handle)
        if self.counters.live_bytes + nbytes > self.counters.peak_bytes:
            self.counters.peak_bytes = self.counters.live_bytes + nbytes
        return self._arena

    def collect(self) -> None:
        while self._released:
            allocation = self._released.pop()
            if self._allocations.pop(id(allocation), None) is None:  # Ctrl-C came before it was recorded.
                continue
            capacity, address, handle = allocation.memory
            self.counters.live_bytes -= capacity
            self._cached.setdefault(capacity, []).append((address, handle))
            self._cached_bytes += capacity
        if self._cached_bytes > self.cache_limit:
            self._empty_cache()

    def _empty_cache(self) -> None:
        for capacity, spare in self._cached.items():
            while spare:  # One at a time, since Ctrl-C can end the wait in `free`.
                self._cached_bytes -= capacity
                self.free(spare.pop()[1])
        self._cached, self._cached_bytes = {}, 0

    def _drop_arena(self) -> None:
        arena, self._arena = self._arena, None
        if arena is not None:
            self.free(arena.handle)

    def _reserve_or_fail(self, nbytes: int) -> tuple[int, Any]:
        if (memory := self.reserve(nbytes)) is None:
            self.finish_on_host()
            gc.collect()  # Arrays in dead cycles still hold their buffers.
            self.collect()
            self._empty_cache()
            self._drop_arena()
            self.finish_on_host()  # Freeing may have had to queue.
            memory = self.reserve(nbytes)
        if memory is None:
            limit = f" of {format_bytes(total)}" if (total := self.total_bytes()) else ""
            raise OutOfMemoryError(
                f"out of memory on {self.device}: {format_bytes(nbytes)} more is needed, with "
                f"{format_bytes(self.counters.live_bytes)}{limit} held by arrays. Use a smaller batch or model."
            )
        return memory
