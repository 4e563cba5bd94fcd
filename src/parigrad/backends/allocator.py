"""Buffers, and the caching allocator that keeps their memory for reuse."""

from __future__ import annotations

import functools
import gc
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from parigrad.core.devices import Device
from parigrad.core.errors import OutOfMemoryError
from parigrad.core.shapes import round_up
from parigrad.core.text import format_bytes


@functools.lru_cache(4096)
def _size_class(nbytes: int) -> int:
    """Sizes within an eighth of each other share a class, so that ragged work reuses memory too."""
    return round_up(max(nbytes, 1), min(1 << 21, max(256, 1 << max(0, nbytes.bit_length() - 4))))


class Buffer:
    """Memory on a device. It goes back to its back end's cache when the last reference does."""

    __slots__ = ("backend", "address", "capacity", "handle", "origin", "__weakref__")

    def __init__(self, backend: CachingAllocator | None, address: int, capacity: int, handle: Any) -> None:
        self.backend = backend  # `None` for memory that is only borrowed, which no array writes.
        self.address, self.capacity, self.handle = address, capacity, handle
        self.origin: Any = None  # The submission that wrote it, while that may yet report a fault.

    def lent(self) -> Buffer:
        """The memory, for a job. The buffer itself does not count as shared, and later work may reuse it."""
        return Buffer(None, self.address, self.capacity, self.handle)


class _Allocation(weakref.ref[Buffer]):
    """Reports a buffer's death with no Python code. A Ctrl-C that landed in a `__del__` would be lost."""

    __slots__ = ("memory",)
    __hash__ = object.__hash__  # Not the buffer's, which may be dead by the time that it is asked for.
    memory: tuple[int, int, Any]  # Capacity, address and handle.


@dataclass
class Counters:
    kernels_launched: int = 0
    kernels_compiled: int = 0
    host_fallbacks: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0


class CachingAllocator(ABC):
    """A back end derives from it. Work runs in order, so memory may be reused as soon as its buffer has died."""

    cache_limit: int  # The most bytes to keep for reuse.

    def __init__(self, device: Device) -> None:
        self.device, self.counters = device, Counters()
        self._allocations: set[_Allocation] = set()
        self._released: list[_Allocation] = []  # A buffer can die on any thread, and in the middle of `allocate`.
        self._on_release = self._released.append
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
    def finish_on_host(self) -> None:
        """Waits for any work that this process's own threads run, or have yet to issue."""

    def allocate(self, nbytes: int) -> Buffer:
        capacity = _size_class(nbytes)
        if released := self._released:
            if (oldest := released[0]) in self._allocations and oldest.memory[0] == capacity and len(released) < 8:
                del released[0]  # As in a loop, one round's memory goes straight to the next.
                self._allocations.remove(oldest)
                return self._track(oldest.memory)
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
        return self._track((capacity, address, handle))

    def _track(self, memory: tuple[int, int, Any]) -> Buffer:
        buffer = Buffer(self, memory[1], memory[0], memory[2])
        allocation = _Allocation(buffer, self._on_release)
        allocation.memory = memory
        self._allocations.add(allocation)
        return buffer

    def arena(self, nbytes: int) -> Buffer:
        """Working memory for one plan. Plans take turns, so all share it, and it is live only while one runs."""
        if self._arena is None or self._arena.capacity < nbytes:
            self._drop_arena()
            address, handle = self._reserve_or_fail(capacity := round_up(nbytes + 1, 1 << 20))
            self._arena = Buffer(None, address, capacity, handle)
        if self.counters.live_bytes + nbytes > self.counters.peak_bytes:
            self.collect()  # `allocate` may have left buffers that have died.
            self.counters.peak_bytes = max(self.counters.peak_bytes, self.counters.live_bytes + nbytes)
        return self._arena

    def collect(self) -> None:
        while self._released:
            allocation = self._released.pop()
            if allocation not in self._allocations:  # Ctrl-C came before it was recorded.
                continue
            self._allocations.remove(allocation)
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
