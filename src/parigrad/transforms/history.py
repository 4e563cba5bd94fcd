"""What a compiled function's traces have shown to change between its calls, and traces that allow for it."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.core.heap import collector_paused
from parigrad.core.symbols import Formulas, Symbol
from parigrad.transforms.arguments import Call
from parigrad.transforms.guards import Guards
from parigrad.transforms.replay import Replay
from parigrad.transforms.scalars import ScalarHistory
from parigrad.transforms.state.finder import PROBES, StateFinder
from parigrad.transforms.state.reads import Label, Read
from parigrad.transforms.state.values import Check, is_number
from parigrad.transforms.trace import Trace

# Watching a trace takes time, which is lost on a function that is never replayed. It is tried again now and then.
_WATCHED_MISSES, _WATCHING_PERIOD = 8, 32


class Variant(NamedTuple):
    """A trace that later calls may replay."""

    guards: Guards
    replay: Replay
    history: "History"
    nbytes: int


class History:
    def __init__(self) -> None:
        self.misses = 0  # The calls in a row that found no trace to replay.
        self.reason: str | None = None  # Why the last watched trace could not be replayed.
        self.changed: list[str] = []  # The numbers and arrays that differed from those of the trace before it.
        self.inputs: list[str] = []  # The numbers that are inputs of its plan.
        self.scalars = ScalarHistory()
        self._last: dict[Label, Check] = {}
        self._owners: list[Callable[[], Any]] = []
        self._varying: set[Label] = set()
        self._needed: set[Any] = set()  # The varying numbers that cannot be inputs.
        self._has_drawn = False

    def new_trace(self) -> Trace:
        self.misses += 1
        is_watched = self.misses <= _WATCHED_MISSES or self.misses % _WATCHING_PERIOD == 0
        return Trace(StateFinder(follows_code=True) if is_watched else StateFinder.idle("not watched"), self.scalars)

    def variant_of(self, call: Call, trace: Trace, replay: Replay) -> Variant | None:
        """From a trace that has yet to run. The variant may have a replay of its own, which does the same."""
        finder = trace.finder
        if not finder.reads.roots.get("call"):
            return None
        self.reason, self.inputs = trace.reason, []
        self._has_drawn |= bool(finder.hidden.advanced_generators())
        numbers = self._compare(finder)
        if trace.reason is not None:
            return None
        if self._has_drawn:
            finder.hidden.read_generators()
        while numbers := [read for read in numbers if read.label not in self._needed]:
            if (variant := self._with_symbols(call, trace, replay, numbers)) is not None:
                self.inputs = [read.name for read in numbers]
                return variant
            if self._needed.isdisjoint(read.label for read in numbers):
                break
        return Variant(Guards(trace, self._varying), replay, self, finder.reads.nbytes + replay.nbytes)

    def _compare(self, finder: StateFinder) -> list[Read]:
        """Notes the places whose values have changed, and gives those with numbers that have ever done so."""
        if any(owner() is None for owner in self._owners):  # Its label may now be another object's.
            self._last, self._varying, self._needed = {}, set(), set()
        self._owners = [weakref.ref(root.owner) for root in finder.reads.roots.values() if root.owner is not None]
        reads = {x.label: x for x in finder.reads if isinstance(x.value, Array) or (x.put and is_number(x.value))}
        changed = [
            label for label, x in reads.items() if label in self._last and not self._last[label].accepts(x.value)
        ]
        self._varying.update(changed)
        self.changed = [reads[label].name for label in changed]
        self._last = {label: read.check for label, read in reads.items() if read.check is not None}
        return [x for label, x in reads.items() if label in self._varying and is_number(x.value) and label[0] != PROBES]

    @collector_paused
    def _with_symbols(self, call: Call, first: Trace, replay: Replay, numbers: list[Read]) -> Variant | None:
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
            if trace.reason is None and not formulas.needed and list(trace.cells) == list(first.cells):
                own = Replay(trace)
                if own.outline() == replay.outline():
                    guards = Guards(trace, self._varying, numbers, formulas)
                    variant = Variant(guards, own, self, first.finder.reads.nbytes + own.nbytes)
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
