"""Makes one graph with run-time sizes out of graphs that differ only in their sizes, so that new ones need no plan.

Which sizes vary, and how they depend on each other, is a guess. A graph runs on the general one only if that gives
just this graph for some values, so a wrong guess costs time and nothing else.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from parigrad.backends.base import Backend
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.compiler.plan import Recorded
from parigrad.core.errors import Error
from parigrad.core.heap import collector_paused
from parigrad.core.sizes import Assumptions, Evaluator, SizeMap, Values, evaluator, inferred
from parigrad.graph.op import Node
from parigrad.runtime import sized
from parigrad.runtime.sized import MAX_VARIANTS, Heat, SizedGraph

_MAX_SAMPLES = 32
_MAX_FAILURES = 3
_BYTES_PER_SIZE = 64  # In a sample or in a guess.

_Sample: TypeAlias = tuple[int, ...]
_Builder: TypeAlias = Callable[[Sequence[int]], tuple[Recorded, NumberGuard | None]]  # The graph at hand, resized.


class _GeneralGraph(NamedTuple):
    guess: SizeMap
    guards: Evaluator
    numbers: NumberGuard | None
    graph: SizedGraph


class Family:
    """The graphs that have one skeleton. Whoever calls it holds the lock."""

    def __init__(self, sizes: _Sample, backend: Backend) -> None:
        self.heat = Heat()
        self._backend = backend
        self._samples = [sizes]  # Those that no guess foresaw.
        self._graphs: list[_GeneralGraph] = []
        self._failures = 0

    @property
    def nbytes(self) -> int:
        count = len(self._samples[0]) * (len(self._samples) + len(self._graphs))
        return _BYTES_PER_SIZE * count + sum([general.graph.nbytes for general in self._graphs])

    def find(self, sizes: _Sample, inputs: Sequence[Node]) -> tuple[SizedGraph, Values] | None:
        """The oldest that fits, since it has the fewest variables, and so the fastest kernels."""
        for guess, guards, numbers, graph in self._graphs:
            fits = (values := guess.values_of(sizes)) is not None and guards(values) is not None
            if fits and (numbers is None or numbers.accepts(inputs)):
                return graph, values  # type: ignore[return-value]
        return None

    @collector_paused
    def learn(self, sizes: _Sample, build: _Builder) -> None:
        """From sizes that no graph fits. If none does afterwards, they need a fixed plan."""
        if self._failures >= _MAX_FAILURES or len(self._graphs) >= MAX_VARIANTS:
            return
        fitting = [x.guess for x in self._graphs if x.guess.values_of(sizes) is not None]
        if (guess := fitting[0] if fitting else self._guessed(sizes)) is None:
            return
        try:
            with (assumptions := Assumptions(guess.values_of(sizes) or ())).active():
                recorded, numbers = build(guess.sizes)
        except Exception as error:  # A rule may be the user's. If the graph is at fault, its fixed plan will say so.
            if sized.on_failure is not None and not isinstance(error, Error):
                sized.on_failure(error)
            self._failures += 1
            return
        self._failures += bool(assumptions.conditions.pinned())
        guards = evaluator((), assumptions.conditions)
        self._graphs.append(_GeneralGraph(guess, guards, numbers, SizedGraph(recorded, self._backend)))

    def _guessed(self, sizes: _Sample) -> SizeMap | None:
        """Sizes of 0 and 1 stay constants, since they need other kernels."""
        small = _small_ones(sizes)
        others = [sample for sample in self._samples if sample != sizes]
        self._samples = [*others[1 - _MAX_SAMPLES :], sizes]
        alike = [sample for sample in others if _small_ones(sample) == small]
        return inferred([*alike, sizes]) if alike else None


def _small_ones(sizes: _Sample) -> list[int]:
    return [min(size, 2) for size in sizes]
