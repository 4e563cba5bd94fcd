"""What a compiled function's traces have shown to change between its calls, and traces that allow for it."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.core.heap import collector_paused
from parigrad.core.symbols import Formulas, Symbol
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.guards import Guards
from parigrad.tracing.replay import Replay
from parigrad.tracing.scalars import ScalarHistory
from parigrad.tracing.state.finder import PROBES, StateFinder
from parigrad.tracing.state.reads import Label, Read
from parigrad.tracing.state.values import Check, is_number
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph

# Watching a trace takes time, which is lost on a function that is never replayed. It is tried again now and then.
_WATCHED_MISSES, _WATCHING_PERIOD = 8, 32


class Variant(NamedTuple):
    """A trace that later calls may replay."""

    guards: Guards
    replay: Replay
    history: "CallHistory"
    state_bytes: int  # Of the arrays that it keeps, to compare with or as constants.
    plan_bytes: int = 0


class CallHistory:
    def __init__(self) -> None:
        self.misses = 0  # The calls in a row that found no trace to replay.
        self.must_watch = False  # Whether a trace may have to be undone, for an index out of range.
        self.changed: list[str] = []  # What differed between the last two watched traces.
        self.inputs: list[str] = []  # The numbers that are inputs of its plan.
        self.scalars = ScalarHistory()
        self._last: dict[Label, Check] = {}
        self._owners: list[Callable[[], Any]] = []
        self._varying: set[Label] = set()
        self._needed: set[Any] = set()  # The varying numbers that cannot be inputs.
        self._has_drawn = False

    def new_trace(self) -> Trace:
        self.misses += 1
        is_watched = self.must_watch or self.misses <= _WATCHED_MISSES or self.misses % _WATCHING_PERIOD == 0
        return Trace(StateFinder(follows_code=True) if is_watched else StateFinder.idle("not watched"), self.scalars)

    def variant_of(self, call: CallArguments, trace: Trace, traced: TracedGraph) -> Variant | None:
        """From a trace that has yet to run. The variant may replay another graph, which does the same."""
        finder = trace.finder
        if not finder.reads.roots.get("call"):
            return None
        self.inputs = []
        self._has_drawn |= bool(finder.hidden.advanced_generators())
        numbers = self._compare(finder)
        if trace.reason is not None:
            return None
        if self._has_drawn:
            finder.hidden.read_generators()
        while numbers := [read for read in numbers if read.label not in self._needed]:
            if (variant := self._with_symbols(call, trace, traced, numbers)) is not None:
                self.inputs = [read.name for read in numbers]
                return variant
            if self._needed.isdisjoint(read.label for read in numbers):
                break
        return Variant(Guards(trace, self._varying), Replay(traced), self, finder.reads.nbytes + traced.constant_bytes)

    def _compare(self, finder: StateFinder) -> list[Read]:
        """Notes the places whose values have changed, and gives those with numbers that have ever done so."""
        if any(owner() is None for owner in self._owners):  # Its label may now be another object's.
            self._last, self._varying, self._needed = {}, set(), set()
        self._owners = [weakref.ref(root.owner) for root in finder.reads.roots.values() if root.owner is not None]
        reads = {read.label: read for read in finder.reads if read.check is not None}
        changed = [
            read for label, read in reads.items() if label in self._last and not self._last[label].accepts(read.value)
        ]
        self._varying.update(read.label for read in changed if _may_vary(read))
        self.changed = list(dict.fromkeys(read.name for read in changed))
        self._last = {label: read.check for label, read in reads.items() if read.check is not None}
        return [x for label, x in reads.items() if label in self._varying and _may_vary(x) and is_number(x.value)]

    @collector_paused
    def _with_symbols(
        self, call: CallArguments, first: Trace, traced: TracedGraph, numbers: list[Read]
    ) -> Variant | None:
        """Runs the function again, which changed nothing the first time, with a symbol in each number's place.

        A symbol cannot pass for a number in every way. So the trace counts only if it does what the first one did.
        """
        formulas, lifted = Formulas(), len(self.scalars.varying)
        trace, variant = Trace(first.finder, self.scalars), None
        with contextlib.suppress(Exception):
            try:
                for read in numbers:
                    read.put(formulas.symbol(read.value, frozenset([read.label])))  # type: ignore[misc]
                trace.run(call, lambda: _take_back(numbers, formulas))
            finally:
                _take_back(numbers, formulas)
            if trace.reason is None and not formulas.needed and list(trace.lifted) == list(first.lifted):
                own = TracedGraph(trace)
                if own.outline() == traced.outline():
                    guards = Guards(trace, self._varying, numbers, formulas)
                    variant = Variant(guards, Replay(own), self, first.finder.reads.nbytes + own.constant_bytes)
        if variant is None:
            trace.undo(keeps_constants=True)
        del trace
        if formulas.symbols:
            gc.collect(1)
        if variant is not None and not formulas.symbols:  # One that lives on would keep this call's value.
            return variant
        if formulas.needed or len(self.scalars.varying) == lifted:  # Else the first trace still had it as a constant.
            self._needed |= formulas.needed or {read.label for read in numbers}
        return None


def _may_vary(read: Read) -> bool:
    is_input = isinstance(read.value, Array) or (read.put is not None and is_number(read.value))
    return is_input and read.label[0] != PROBES


def _take_back(numbers: list[Read], formulas: Formulas) -> None:
    """A place that was assigned to meanwhile keeps what it was given."""
    if formulas.thread is not None:
        formulas.thread = None
        for read in numbers:
            assert read.parent is not None and read.put is not None
            if type(now := read.get(read.parent.value)) is Symbol and now.slot < len(numbers):
                read.put(now.value)
            else:
                formulas.needed.add(read.label)
