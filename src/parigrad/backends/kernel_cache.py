"""The kernels that are loaded on a device. Each stays while a segment holds it, or while it is among the latest."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

from parigrad.core.cache import LruCache


class LoadedKernel(Protocol):
    nbytes: int  # Roughly what it holds, on the host and on the device.
    # Called once the object has died, so it must not refer to it. It waits for queued work that may run the code.
    unload: Callable[[], None] | None


Key = TypeVar("Key", bound=Hashable)
Kernel = TypeVar("Kernel", bound=LoadedKernel)


class _KernelRef(weakref.ref[Kernel]):
    """Reports a kernel's death with no Python code, since that can come on any thread and at any time."""

    __slots__ = ("key", "unload")
    key: Any
    unload: Callable[[], None] | None


class KernelCache(Generic[Key, Kernel]):
    """Several keys may share one object. The dead are unloaded when the next is added, under the runtime's lock."""

    def __init__(self, max_bytes: int) -> None:
        self.latest: LruCache[int, Kernel] = LruCache(max_bytes)
        self._listings: dict[Key, _KernelRef[Kernel]] = {}
        self._dead: list[_KernelRef[Kernel]] = []

    def __len__(self) -> int:
        return len(self._listings)

    def get(self, key: Key) -> Kernel | None:
        if (listing := self._listings.get(key)) is None or (kernel := listing()) is None:
            return None
        return self.latest.get(id(kernel)) or self.latest.put(id(kernel), kernel, kernel.nbytes)

    def __setitem__(self, key: Key, kernel: Kernel) -> None:
        listing = _KernelRef(kernel, self._dead.append)
        listing.key, listing.unload = key, None if id(kernel) in self.latest else kernel.unload
        self._listings[key] = listing
        self.latest.put(id(kernel), kernel, kernel.nbytes)
        self._unload_dead()

    def _unload_dead(self) -> None:
        while self._dead:
            listing = self._dead.pop()
            if self._listings.get(listing.key) is listing:
                del self._listings[listing.key]
            if listing.unload is not None:
                listing.unload()
