"""What one compiled function keeps between its calls, bounded in bytes."""

import itertools
from collections.abc import Callable, Hashable

from parigrad.backends.base import Backend
from parigrad.compiler.patterns import with_numbers
from parigrad.core.cache import LruCache
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.plan_cache import CachedPlan
from parigrad.tracing.history import CallHistory, Variant
from parigrad.tracing.replay import LoadedPlan
from parigrad.tracing.sized_plans import SizedPlans

_MIN_BYTES, _DEVICE_SHARE = 1 << 30, 8  # It may hold that much, or that part of its device's memory.
_MAX_IDLE_BYTES = 64 << 20
_MAX_ENTRIES = 64  # Of signatures, of the variants of each, and of executables. Each counts as that part at least.


class TraceCache:
    """Those who change it hold the runtime's lock."""

    def __init__(self) -> None:
        self.variants: LruCache[Hashable, list[Variant]] = LruCache(_MIN_BYTES)
        self.latest: tuple[Hashable, list[Variant]] = None, []  # Comparing a signature is quicker than finding it.
        self.histories: LruCache[Hashable, CallHistory] = LruCache(_MIN_BYTES)
        self._executables: LruCache[Hashable, LoadedPlan] = LruCache(_MIN_BYTES)
        self.sized: LruCache[Hashable, SizedPlans] = LruCache(_MAX_ENTRIES)

    def put_history(self, key: Hashable, history: CallHistory) -> None:
        self.histories.put(key, history, _MIN_BYTES // _MAX_ENTRIES)

    def put_variant(self, signature: Hashable, new: Variant) -> None:
        """The new one comes first among the signature's variants, and stays however large it is."""
        for variants in self.variants.values():
            variants[:] = [variant for variant in variants if not variant.guards.is_obsolete]
        backend, older = new.replay.queue.backend, _without_idle(self.variants.get(signature) or [])
        if not new.replay.spans_devices:
            new = new._replace(plan_bytes=new.replay.loaded.nbytes())
        limit = self.variants.max_bytes = _limit(backend)
        totals = list(itertools.accumulate(x.state_bytes + x.plan_bytes for x in [new, *older[: _MAX_ENTRIES - 1]]))
        count = max(1, sum(total <= limit for total in totals))
        kept = [new, *older][:count]
        self.latest = signature, self.variants.put(signature, kept, max(totals[count - 1], limit // _MAX_ENTRIES))

    def has_plan(self, plan: CachedPlan) -> bool:
        return any(loaded.cached is plan for loaded in self._executables.values())

    def loaded(self, plan: CachedPlan, models: Hashable, backend: Backend) -> LoadedPlan:
        """An executable has its state's addresses built in, so each set of models among the arguments has its own."""
        if (loaded := self._executables.get(key := (id(plan), models))) is None:
            loaded, self._executables.max_bytes = LoadedPlan(plan), _limit(backend)
            self._executables.put(key, loaded, max(loaded.nbytes(), self._executables.max_bytes // _MAX_ENTRIES))
        return loaded

    def sized_plans(
        self, backend: Backend, on_new: Callable[[], None], work: Subgraph, updates: dict[int, int]
    ) -> SizedPlans:
        key: Hashable = backend.device, *work.structure(), *updates.items()
        while (plans := self.sized.get(key)) is not None and plans.numbers and not plans.numbers.accepts(work.inputs):
            key = (key,)
        if plans is None:
            on_new()
            plans = self.sized.put(key, SizedPlans(*with_numbers(work.closed(), work.inputs), updates, backend), 1)
        return plans


def _without_idle(variants: list[Variant]) -> list[Variant]:
    """Each may hold a copy of a NumPy array that has changed since, and never will be as it was."""
    idle = itertools.accumulate(0 if each.replay.was_replayed else each.state_bytes for each in variants)
    pairs = zip(variants, idle, strict=True)
    return [each for each, nbytes in pairs if each.replay.was_replayed or nbytes <= _MAX_IDLE_BYTES]


def _limit(backend: Backend) -> int:
    return max(_MIN_BYTES, (backend.total_bytes() or 0) // _DEVICE_SHARE)
