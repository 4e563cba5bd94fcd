"""Finds the program for uncompiled work: one made before, or a new one."""

from collections.abc import Callable, Hashable

from parigrad.backends.base import Backend
from parigrad.compiler.plan import kernels_of, make_plan, plan_bytes
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.graph.closed import ClosedGraph
from parigrad.runtime.program import Program

_MAX_BYTES = 96 << 20  # For each device.
_MIN_KERNELS = 512  # A software driver's are large, and a loop whose kernels did not fit would compile at every step.

_programs: dict[Device, LruCache[Hashable, Program]] = {}


def program_for(backend: Backend, structure: Hashable, graph: Callable[[], ClosedGraph]) -> Program:
    """The caller holds the lock."""
    if (cache := _programs.get(backend.device)) is None:
        cache = _programs[backend.device] = LruCache(max(_MAX_BYTES, _MIN_KERNELS * backend.kernel_bytes))
    if (program := cache.get(structure)) is not None:
        return program
    plan = make_plan(graph(), {}, backend.target)
    kernels = len({step.spec for step in kernels_of(plan.steps)})
    nbytes = plan_bytes(plan) + kernels * backend.kernel_bytes
    return cache.put(structure, Program(plan, backend, replayed=False), nbytes)
