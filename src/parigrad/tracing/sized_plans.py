"""The executables of a traced graph that has run-time sizes."""

from parigrad.backends.base import Backend
from parigrad.compiler.plan import Recorded
from parigrad.core.cache import LruCache
from parigrad.core.sizes import Values
from parigrad.graph.closed import ClosedGraph
from parigrad.runtime.binding import graph_at
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.plan_cache import plan_for
from parigrad.runtime.sized import SizedGraph

_MAX_FIXED = 16


class SizedPlans:
    """Whoever calls it holds the lock."""

    def __init__(self, graph: ClosedGraph, updates: dict[int, int], backend: Backend) -> None:
        self.graph, self._backend = SizedGraph(Recorded(graph, updates, backend.target), backend), backend
        self._fixed: LruCache[Values, LoadedExecutable] = LruCache(_MAX_FIXED)

    def at(self, values: Values) -> LoadedExecutable:
        """It has a plan for just these sizes if the compiler cannot do without one."""
        return self.graph.at(values) or self._fixed.get(values) or self._fixed.put(values, self._load(values), 1)

    def _load(self, values: Values) -> LoadedExecutable:
        graph = graph_at(self.graph.recorded.graph, values)
        inputs = set(graph.inputs)
        work = Subgraph(graph.inputs, [node for node in graph.nodes() if node not in inputs], graph.outputs)
        return plan_for(self._backend, work, self.graph.recorded.updates).load(replayed=True)
