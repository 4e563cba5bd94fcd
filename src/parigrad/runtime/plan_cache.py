"""The one cache of plans, for compiled and uncompiled work alike. Behind the one in memory stands the disk."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from parigrad.backends.base import Backend
from parigrad.backends.executable import NativeExecutable
from parigrad.compiler.patterns import with_numbers
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.compiler.plan import Recorded, kernels_of, plan_bytes
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.graph.structure import Structure
from parigrad.runtime import stored_executables
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.generalized import Family
from parigrad.runtime.loaded_executable import LoadedExecutable

_MAX_BYTES = 128 << 20  # For each device.
_MIN_KERNELS = 512  # A software driver's are large, and a loop whose kernels did not fit would compile at every step.
_MAX_GUARDED = 16  # Plans of one structure, for numbers on which the patterns decide otherwise.
_WORD_BYTES = 32  # In a skeleton.


class CachedPlan:
    """The executable for one graph on one device. Whoever makes or loads it holds the lock."""

    def __init__(self, recorded: Recorded, backend: Backend, numbers: NumberGuard | None) -> None:
        self.numbers = numbers
        self._backend, self._slot = backend, stored_executables.slot_for(recorded, backend)
        found = self._slot and stored_executables.recall(self._slot, recorded)
        self._stored_kernels = found and dict(found.kernels)
        self.executable = found or _lowered(recorded)
        self.plan = self.executable.plan
        self.nbytes = plan_bytes(self.plan)
        self.shared: LoadedExecutable | None = None  # For uncompiled work. A compiled function loads its own.

    def load(self, replayed: bool) -> LoadedExecutable:
        loaded = LoadedExecutable(self.executable, self._backend, replayed)
        if self._slot is not None and self.executable.kernels != self._stored_kernels:
            self._stored_kernels = dict(self.executable.kernels)
            stored_executables.store(self._slot, self.executable)
        return loaded

    def loaded_bytes(self) -> int:
        """Roughly what it holds once its kernels are loaded."""
        kernels = len({step.spec for step in kernels_of(self.plan.steps)})
        return self.nbytes + kernels * self._backend.kernel_bytes


def _lowered(recorded: Recorded) -> NativeExecutable:
    from parigrad.compiler.lower import lower  # Only now, since a warm start needs none of the passes.

    return NativeExecutable(lower(recorded.graph, recorded.target, recorded.updates))


# A plan is kept under a graph's structure, and a family under its skeleton.
_caches: dict[Device, LruCache[Hashable, Any]] = {}


def _cache_of(backend: Backend) -> LruCache[Hashable, Any]:
    if (cache := _caches.get(backend.device)) is None:
        cache = _caches[backend.device] = LruCache(max(_MAX_BYTES, _MIN_KERNELS * backend.kernel_bytes))
    return cache


def plan_for(backend: Backend, work: Subgraph, updates: Mapping[int, int]) -> CachedPlan:
    """The one for just these sizes. Here and below, the caller holds the lock."""
    return _fixed(backend, (*work.structure(), *updates.items()), work, updates)[1]


def general_executable_for(backend: Backend, work: Subgraph, updates: Mapping[int, int]) -> LoadedExecutable | None:
    """For one run of a graph of plain ints, on kernels with run-time sizes. `None` if it should use `plan_for`."""
    structure = work.structure()
    is_known = (*structure, *updates.items()) in _cache_of(backend)
    return None if is_known else _general(backend, structure, work, updates)


def executable_for(
    backend: Backend, work: Subgraph, structure: Structure, updates: Mapping[int, int]
) -> LoadedExecutable:
    """For uncompiled work."""
    cache = _caches[backend.device] if backend.device in _caches else _cache_of(backend)
    key = (*structure, *updates.items()) if updates else structure
    if (cached := cache.get(key)) is None:
        if (general := _general(backend, structure, work, updates)) is not None:
            return general
    elif cached.shared is not None and (cached.numbers is None or cached.numbers.accepts(work.inputs)):
        return cached.shared
    own_key, cached = _fixed(backend, key, work, updates)
    if cached.shared is None:
        cached.shared = cached.load(replayed=False)
        cache.put(own_key, cached, cached.loaded_bytes())
    return cached.shared


def _recorded(
    backend: Backend, work: Subgraph, updates: Mapping[int, int], sizes: Sequence[int] | None
) -> tuple[Recorded, NumberGuard | None]:
    graph, numbers = with_numbers(work.closed(sizes), work.inputs)
    return Recorded(graph, updates, backend.target), numbers


def _fixed(backend: Backend, key: Hashable, work: Subgraph, updates: Mapping[int, int]) -> tuple[Hashable, CachedPlan]:
    cache = _cache_of(backend)
    for turn in range(_MAX_GUARDED):
        if (cached := cache.get(own_key := (key, turn) if turn else key)) is None:
            break
        if cached.numbers is None or cached.numbers.accepts(work.inputs):
            return own_key, cached
    recorded, numbers = _recorded(backend, work, updates, None)
    cached = CachedPlan(recorded, backend, numbers)
    return own_key, cache.put(own_key, cached, cached.nbytes)


def _general(
    backend: Backend, structure: Structure, work: Subgraph, updates: Mapping[int, int]
) -> LoadedExecutable | None:
    """`None` for the first sizes of a skeleton, and for those that recur so much that they deserve a fixed plan."""
    skeleton, sizes = structure
    if not (sizes and backend.takes_sizes):
        return None
    cache, key = _cache_of(backend), (Family, skeleton, *updates.items())
    family: Family | None = cache.get(key)
    if family is None:
        family = Family(sizes, backend)
        cache.put(key, family, family.nbytes + _WORD_BYTES * len(skeleton))
        return None
    if family.heat.is_hot(sizes):
        return None
    if is_new := (found := family.find(sizes, work.inputs)) is None:
        family.learn(sizes, functools.partial(_recorded, backend, work, updates))
        found = family.find(sizes, work.inputs)
    executable = None
    if found is not None:
        graph, values = found
        before, executable = graph.nbytes, graph.at(values)
        is_new |= graph.nbytes != before
    if is_new:
        cache.put(key, family, family.nbytes + _WORD_BYTES * len(skeleton))
    return executable
