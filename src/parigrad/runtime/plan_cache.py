"""The one cache of plans, for compiled and uncompiled work alike. Behind the one in memory stands the disk."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from parigrad.backends.base import Backend
from parigrad.backends.executable import NativeExecutable
from parigrad.compiler.patterns import fix_needed_scalars
from parigrad.compiler.plan import Recorded, kernels_of, plan_bytes
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.graph.op import Node
from parigrad.graph.structure import Structure
from parigrad.runtime import offsets, stored_executables
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.loaded_executable import LoadedExecutable

_MAX_BYTES = 128 << 20  # For each device.
_MIN_KERNELS = 512  # A software driver's are large, and a loop whose kernels did not fit would compile at every step.


class CachedPlan:
    """The executable for one graph on one device. Whoever makes or loads it holds the lock."""

    def __init__(self, recorded: Recorded, backend: Backend, fixed: Mapping[int, bytes]) -> None:
        self.fixed = fixed  # The bits that it assumes of some inputs, by their places, for a pattern or for a slice.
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


_caches: dict[Device, LruCache[Hashable, CachedPlan]] = {}


def plan_for(backend: Backend, work: Subgraph, updates: Mapping[int, int]) -> CachedPlan:
    """The caller holds the lock."""
    return _find(backend, (*work.structure(), *updates.items()), work, updates, lambda node: None)[1]


def executable_for(
    backend: Backend, work: Subgraph, structure: Structure, updates: Mapping[int, int], slices: Sequence[Node] = ()
) -> LoadedExecutable:
    """For uncompiled work, whose last input has the starts of any `slices`. The caller holds the lock."""
    whole = (*structure, *updates.items()) if updates else structure
    key, cached = _find(backend, whole, work, updates, _scalar_bits, slices)
    if cached.shared is None:
        cached.shared = cached.load(replayed=False)
        _caches[backend.device].put(key, cached, cached.loaded_bytes())
    return cached.shared


def _scalar_bits(node: Node) -> bytes | None:
    """An input without a buffer is a Python number."""
    return node.attrs.get("bits") if node.buffer is None else None


def _find(
    backend: Backend,
    key: Hashable,
    work: Subgraph,
    updates: Mapping[int, int],
    bits: Callable[[Node], bytes | None],
    slices: Sequence[Node] = (),
) -> tuple[Hashable, CachedPlan]:
    """A number that differs from the one that a plan assumes is an input of the next, so it costs one more plan."""
    if (cache := _caches.get(backend.device)) is None:
        cache = _caches[backend.device] = LruCache(max(_MAX_BYTES, _MIN_KERNELS * backend.kernel_bytes))
    varying: tuple[int, ...] = ()
    while (cached := cache.get(key)) is not None:
        if not cached.fixed or not (changed := [n for n, own in cached.fixed.items() if bits(work.inputs[n]) != own]):
            return key, cached
        key, varying = (key, *changed), (*varying, *changed)
    scalars = {n: own for n, node in enumerate(work.inputs) if (own := bits(node)) and n not in varying}
    starts = scalars.pop(len(work.inputs) - 1, None) if slices else None
    views = set(offsets.same_bits_as_views(work, slices) if starts else ())
    graph, fixed = fix_needed_scalars(offsets.closed_with_gathers(work, slices, views), scalars)
    if starts and views:
        fixed[len(work.inputs) - 1] = starts
    cached = CachedPlan(Recorded(graph, updates, backend.target), backend, fixed)
    return key, cache.put(key, cached, cached.nbytes)
