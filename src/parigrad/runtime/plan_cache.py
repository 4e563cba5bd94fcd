"""The one cache of plans, for compiled and uncompiled work alike."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from parigrad.backends.base import Backend
from parigrad.compiler.lower import lower
from parigrad.compiler.plan import Plan, kernels_of, plan_bytes
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.program import Program

_MAX_BYTES = 128 << 20  # For each device.
_MIN_KERNELS = 512  # A software driver's are large, and a loop whose kernels did not fit would compile at every step.


@dataclass(eq=False)
class _CachedPlan:
    plan: Plan
    program: Program | None = None  # Uncompiled work shares one. A compiled function loads its own.


_caches: dict[Device, LruCache[Hashable, _CachedPlan]] = {}


def plan_for(backend: Backend, work: Subgraph, updates: Mapping[int, int]) -> Plan:
    """The caller holds the lock."""
    return _find(backend, (work.structure(), *updates.items()), work, updates).plan


def program_for(backend: Backend, work: Subgraph) -> Program:
    """For uncompiled work. The caller holds the lock."""
    cached = _find(backend, key := (work.structure(),), work, {})
    if cached.program is None:
        cached.program = Program(cached.plan, backend, replayed=False)
        _caches[backend.device].put(key, cached, loaded_bytes(cached.plan, backend))
    return cached.program


def loaded_bytes(plan: Plan, backend: Backend) -> int:
    """Roughly what a plan holds once its kernels are loaded."""
    return plan_bytes(plan) + len({step.spec for step in kernels_of(plan.steps)}) * backend.kernel_bytes


def _find(backend: Backend, key: Hashable, work: Subgraph, updates: Mapping[int, int]) -> _CachedPlan:
    if (cache := _caches.get(backend.device)) is None:
        cache = _caches[backend.device] = LruCache(max(_MAX_BYTES, _MIN_KERNELS * backend.kernel_bytes))
    if (cached := cache.get(key)) is None:
        plan = lower(work.closed(), backend.target, updates)
        cached = cache.put(key, _CachedPlan(plan), plan_bytes(plan))
    return cached
