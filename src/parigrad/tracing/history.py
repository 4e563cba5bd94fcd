"""What a compiled function's traces have shown to change between its calls, and traces that allow for it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.host_tables import HostTable
from parigrad.backends import backend_for
from parigrad.core.cache import LruCache
from parigrad.core.heap import collector_paused
from parigrad.core.sizes import Assumptions, Values, has_sizes
from parigrad.runtime.sized import Heat
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.guards import Guards, SizeGuard
from parigrad.tracing.replay import Replay
from parigrad.tracing.scalars import ScalarHistory, guard_symbols
from parigrad.tracing.size_history import Count, SizeGuess, SizeHistory
from parigrad.tracing.size_notes import SizeNotes
from parigrad.tracing.split_replay import SplitReplay, host_steps_for
from parigrad.tracing.stages import Stages, has_collective, split
from parigrad.tracing.stand_ins import StandInTrace, needs_no_pins, variables_in_shapes
from parigrad.tracing.state.finder import PROBES, StateFinder
from parigrad.tracing.state.reads import Label, Read
from parigrad.tracing.state.values import Check, is_number
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph

# Watching a trace takes time, which is lost on a function that is never replayed. It is tried again now and then.
_WATCHED_MISSES, _WATCHING_PERIOD = 8, 32
_MAX_FAILURES = 3  # In a row, of traces with run-time sizes.
_RECURRING_CALLS, _MAX_MIXES = 12, 32  # A variant costs as much to make as some tens of calls without one.
_NO_SIZES = SizeGuess({}, [], (), [])


class Variant(NamedTuple):
    """A trace that later calls may replay."""

    guards: Guards
    replay: Replay
    history: "CallHistory"
    state_bytes: int  # Of the arrays that it keeps, to compare with or as constants.
    plan_bytes: int = 0


class CallHistory:
    def __init__(self, dynamic: bool | None = False) -> None:
        self.dynamic = dynamic
        self.misses = 0  # The calls in a row that found no trace to replay, unless only their sizes were new.
        self.must_watch = False  # Whether a trace may have to be undone, for an index out of range.
        self.changed: list[str] = []  # What differed between the last two watched traces.
        self.inputs: list[str] = []  # The numbers that are inputs of its plan.
        self.size_notes: list[str] = []  # On the latest call that was traced with run-time sizes.
        self.wants_fixed = False  # Whether the latest trace is for sizes that deserve a plan of their own.
        self._scalars, self._sized_scalars = ScalarHistory(), ScalarHistory()
        self._sizes, self.heat, self._is_hot, self._failures = SizeHistory(), Heat(), False, 0
        self._last: dict[Label, Check] = {}
        self._owners: list[Callable[[], Any]] = []
        self._varying: set[Label] = set()
        self._needed: set[Any] = set()  # The varying numbers that cannot be symbols.
        self._has_drawn = False
        self._mixes: LruCache[tuple[int, ...], int] = LruCache(_MAX_MIXES)

    @property
    def prefers_general(self) -> bool:
        """Whether the latest trace, if it has plain sizes, should share a plan with those that have others."""
        return self._sizes.have_changed and not self.wants_fixed

    def is_hot(self, values: Values) -> bool:
        """Counts a call that a variant with run-time sizes would serve. If it is hot, the call must be traced."""
        self._is_hot = self._is_hot or self.heat.is_hot(values)
        return self._is_hot

    def new_trace(self, must_watch: bool = False) -> Trace:
        self.misses += 1
        self.wants_fixed, self._is_hot = self._is_hot or self.dynamic is False, False
        is_due = self.misses <= _WATCHED_MISSES or self.misses % _WATCHING_PERIOD == 0
        is_watched = must_watch or self.must_watch or is_due
        finder = StateFinder(follows_code=True) if is_watched else StateFinder.idle("not watched")
        # The counts that a mean divides by are constants again, as they were in the first trace.
        return Trace(finder, ScalarHistory() if self.wants_fixed and self.dynamic is not False else self._scalars)

    def variant_of(self, call: CallArguments, trace: Trace, traced: TracedGraph) -> Variant | None:
        """From a trace that has yet to run. The variant may replay another graph, which does the same."""
        finder = trace.finder
        if self._is_rare(trace.size_reads.small_counts()) or not finder.reads.roots.get("call"):
            self._sizes.note(traced.lifted, (), varies_arguments=False)
            return None
        self.inputs = []
        self._has_drawn |= bool(finder.hidden.advanced_generators())
        numbers = self._compare(finder)
        has_new_sizes = self._sizes.note(traced.lifted, list(filter(_is_integer, numbers)), self.dynamic is True)
        if trace.reason is not None:
            return None
        if has_new_sizes and not self.changed:
            self.misses -= 1
        if self._has_drawn:
            finder.hidden.read_generators()
        takes_sizes = not (self.wants_fixed or traced.spans_devices) and backend_for(traced.device).takes_sizes
        while True:
            count = len(self._needed)
            if (
                takes_sizes
                and self._failures < _MAX_FAILURES
                and (variant := self._sized(call, trace, traced, numbers))
            ):
                return variant
            if count == len(self._needed) and traced.size_reads:
                return None
            if count == len(self._needed) and (variant := self._with_symbols(call, trace, traced, numbers)):
                return variant
            if count == len(self._needed):
                nbytes = finder.reads.nbytes + traced.constant_bytes
                return Variant(Guards(trace, self._varying), Replay(traced), self, nbytes)

    def _is_rare(self, small_counts: tuple[int, ...]) -> bool:
        """Whether this mix of counts of 0 and 1 has yet to recur enough to deserve a variant."""
        if not small_counts:
            return False
        calls = self._mixes.put(small_counts, (self._mixes.get(small_counts) or 0) + 1, 1)
        if calls == _RECURRING_CALLS:
            self.misses = 0  # So that the next traces are watched.
        return calls < _RECURRING_CALLS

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
        if self.dynamic:
            self._varying.update(x.label for x in finder.reads.roots["call"].children.values() if _may_vary(x))
        self.changed = list(dict.fromkeys(read.name for read in changed))
        self._last = {label: read.check for label, read in reads.items() if read.check is not None}
        return [x for label, x in reads.items() if label in self._varying and _may_vary(x) and is_number(x.value)]

    @collector_paused
    def _with_symbols(
        self, call: CallArguments, first: Trace, plain: TracedGraph, numbers: list[Read]
    ) -> Variant | None:
        """With a symbol in the place of each number that can have one."""
        if not (symbols := [read for read in numbers if read.label not in self._needed]):
            return None
        attempt = StandInTrace(first, first.scalar_history or self._scalars, symbols, (), _NO_SIZES)
        traced = attempt.run(call, plain)
        variant = None if traced is None else self._variant(attempt, traced, symbols, [])
        del traced
        if attempt.close() and variant is not None:
            return variant
        self._needed |= attempt.needed or {read.label for read in symbols}
        return None

    @collector_paused
    def _sized(self, call: CallArguments, first: Trace, plain: TracedGraph, numbers: list[Read]) -> Variant | None:
        """As `_with_symbols`, and with run-time sizes. Each trace may show that fewer variables will do."""
        symbols = [read for read in numbers if read.label not in self._needed]
        integers = [read for read in numbers if read.label in self._needed and _is_integer(read)]
        guess, notes = self._sizes.guess(integers), SizeNotes(call, first)
        if plain.size_reads:
            guess = self._with_counts(guess or _NO_SIZES, first.size_reads.counts())
        while guess is not None and guess.is_general:
            attempt = StandInTrace(first, self._sized_scalars, symbols, integers, guess)
            traced, variant = attempt.run(call, plain), None
            self._sizes.note_pins(guess, attempt.pinned)
            notes.note_pins(attempt)
            self.size_notes = notes.lines
            narrower = self._narrower(attempt, traced)
            if narrower is None and traced is not None and _can_be_supplied(traced):
                variant = self._variant(attempt, traced, symbols, integers)
            del traced
            if attempt.close() and variant is not None:
                self._sizes.note_general(guess, attempt.pinned)
                notes.note_success(attempt)
                self._failures = 0
                return variant
            if attempt.needed - self._needed:
                self._needed |= attempt.needed
                return None
            if narrower is None:
                notes.note_failure(attempt)
                self._failures += 1
            guess = narrower
        return None

    def _with_counts(self, guess: SizeGuess, counts: list[int] | None) -> SizeGuess | None:
        """`None` if a trace would serve no other counts. It is quicker then to let each call run its own."""
        if counts is None or any(self._sizes.is_always_pinned(Count(n)) for n in range(len(counts))):
            return None
        return guess.with_counts(counts)

    def _narrower(self, attempt: StandInTrace, traced: TracedGraph | None) -> SizeGuess | None:
        guess, pinned = attempt.guess, attempt.pinned
        if (solved := guess.solved(attempt.assumptions.conditions)) is not None:
            return solved.with_values(pinned)
        least = guess.least_values()
        # If only scalars depend on it, as with `math.sqrt(n)`, each value needs a trace, but all can share a plan.
        kept = (
            {n for n in pinned if self._sizes.is_always_pinned(guess.variables[n])} if least.keys() - pinned else set()
        )
        if pinned - kept:
            return guess.with_values(pinned - kept)
        if kept and not (traced and needs_no_pins(traced, guess.values)):
            return guess.with_values(kept)
        extents = [n for n in variables_in_shapes(traced) if least[n] < 2] if traced else []
        return guess.as_extents(extents) if extents else None

    def _variant(
        self, attempt: StandInTrace, traced: TracedGraph, symbols: list[Read], integers: list[Read]
    ) -> Variant | None:
        stages = _stages(attempt, traced) if traced.size_reads else None
        if traced.size_reads and stages is None:
            attempt.failure = "the work before a count has a collective, or follows a change to state on the host"
            return None
        self.inputs, trace = [read.name for read in symbols], attempt.trace
        guess, conditions = attempt.guess, attempt.assumptions.conditions
        is_hot = self.is_hot if stages is None else lambda _: False
        sizes = SizeGuard(guess, conditions, is_hot) if guess.is_general else None
        guards = Guards(trace, self._varying, symbols, attempt.formulas, sizes, integers)
        replay = Replay(traced) if stages is None else SplitReplay(traced, stages, guards, guess, conditions)
        return Variant(guards, replay, self, trace.finder.reads.nbytes + traced.constant_bytes)


def _stages(attempt: StandInTrace, traced: TracedGraph) -> Stages | None:
    """`None` if the early ones have effects, since a call whose counts need another trace runs them again."""
    host, values = attempt.trace.host_inputs, attempt.guess.values
    with Assumptions(values).active():
        stages = split(traced.work, [x.node for x in traced.size_reads], {x for _, x in host if x}, values)
        for stage in (*stages.early, stages.last) if traced.scalars else ():
            guard_symbols(attempt.formulas, stage)
    for stage in stages.early:
        if has_collective(stage.pending) or any(node is None for _, node in host[: host_steps_for(stage, host)]):
            return None
    return stages


def _may_vary(read: Read) -> bool:
    is_input = isinstance(read.value, Array) or (read.put is not None and is_number(read.value))
    return is_input and read.label[0] != PROBES


def _can_be_supplied(traced: TracedGraph) -> bool:
    """Of the inputs from the host, only tables follow run-time sizes with their shapes."""
    return not has_sizes([x.type for produce, x in traced.inputs.host if x and type(produce) is not HostTable])


def _is_integer(read: Read) -> bool:
    """Arithmetic on narrower ones may wrap, which that on sizes does not."""
    return type(read.value) in (int, np.int64)
