"""The executables of a traced graph that has run-time sizes."""

from collections.abc import Mapping

from parigrad.backends.base import Backend
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.compiler.plan import Recorded
from parigrad.core.cache import LruCache
from parigrad.core.sizes import Values
from parigrad.graph.closed import ClosedGraph
from parigrad.runtime.binding import graph_at
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.plan_cache import CachedPlan, plan_for
from parigrad.runtime.sized import SizedGraph

_MAX_FIXED = 16


class SizedPlans:
    """Whoever calls it holds the lock."""

    def __init__(
        self, graph: ClosedGraph, numbers: NumberGuard | None, updates: dict[int, int], backend: Backend
    ) -> None:
        self.numbers = numbers
        self.graph, self._backend = SizedGraph(Recorded(graph, updates, backend.target), backend), backend
        self._fixed: LruCache[Values, LoadedExecutable] = LruCache(_MAX_FIXED)

    def at(self, values: Values) -> LoadedExecutable:
        """It has a plan for just these sizes if the compiler cannot do without one."""
        return self.graph.at(values) or self._fixed.get(values) or self._fixed.put(values, self._load(values), 1)

    def _load(self, values: Values) -> LoadedExecutable:
        graph, updates, _ = self.graph.recorded
        return fixed_plan_for(self._backend, graph_at(graph, values), updates).load(replayed=True)


def fixed_plan_for(backend: Backend, graph: ClosedGraph, updates: Mapping[int, int]) -> CachedPlan:
    inputs = set(graph.inputs)
    return plan_for(
        backend, Subgraph(graph.inputs, [x for x in graph.nodes() if x not in inputs], graph.outputs), updates
    )
