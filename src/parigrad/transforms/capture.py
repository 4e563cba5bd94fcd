"""`capture`: a compiled call with no arguments, whose only guards are on modules and optimizers."""

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.errors import DTypeError, TraceError
from parigrad.core.trees import Stateful, flatten
from parigrad.tracing.arguments import CallArguments, call_of
from parigrad.tracing.cache_miss import trace_and_run
from parigrad.tracing.calls import run_first_match
from parigrad.tracing.fast_path.source import MISS
from parigrad.tracing.fast_path.table import FastCalls
from parigrad.tracing.guards import Guards
from parigrad.tracing.history import CallHistory, Variant
from parigrad.tracing.replay import Replay
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.trace import Trace
from parigrad.tracing.trace_cache import TraceCache
from parigrad.tracing.traced_graph import TracedGraph
from parigrad.transforms.pullbacks import Pullback


class _AlwaysReplayed(CallHistory):
    """It looks into no Python code, and keeps each trace whatever the function did."""

    def new_trace(self, must_watch: bool = False) -> Trace:
        return Trace(StateFinder(follows_code=False), refreshes_escaped=True)

    def variant_of(self, call: CallArguments, trace: Trace, traced: TracedGraph) -> Variant:
        self._inputs = traced.arrays  # Guards hold them only weakly.
        return Variant(Guards(trace, ()), Replay(traced), self, 0)


class Capture(Stateful):
    """The device work of one call. `result` is what the function returned.

    It follows the modules and optimizers that the function used, and no other Python state.
    """

    def __init__(self, f: Callable[[], Any]) -> None:
        if not callable(f):
            raise DTypeError(f"capture needs a function, not a {type(f).__name__}. Wrap the work, as in lambda: f(x).")
        if active.scope is not None:
            raise TraceError("capture cannot run inside compile or grad. Call the function directly there.")
        self._function, self._cache, self._history = f, TraceCache(), _AlwaysReplayed()
        self._fast = FastCalls()
        # Of each pullback from any of its traces: its place among those of that trace, and their count.
        self._pullbacks: weakref.WeakKeyDictionary[Pullback, tuple[int, int]] = weakref.WeakKeyDictionary()
        self.result = self._run()

    def _traced(self) -> Any:
        result, trace = self._function(), active.tracer
        assert isinstance(trace, Trace)
        trace.after_each_call(_follow_pullbacks(self._pullbacks, trace.made(Pullback)), None)
        return result

    def _run(self) -> Any:
        for fast_call in self._fast.by_arguments:
            if (result := fast_call((), {})) is not MISS:
                return result
        if (match := run_first_match(self._cache.latest[1], [])) is not None:
            self._fast.note_replay(match[1], call_of(self._function, (), {}), is_plain=True)
            return match[0]
        try:
            return trace_and_run(call_of(self._traced, (), {}), (), self._cache, self._history)[0]
        finally:
            self._fast.withdraw(self._cache.variants.values())

    def replay(self) -> None:
        """Redoes the work on its inputs' present values, and refreshes the arrays in `result`."""
        (held, structure), (fresh, fresh_structure) = flatten(self.result), flatten(result := self._run())
        if structure != fresh_structure:
            self.result = result
            return
        for old, new in zip(held, fresh, strict=True):
            if isinstance(old, Array) and isinstance(new, Array):
                old._node = new._node


def _follow_pullbacks(places: MutableMapping[Pullback, tuple[int, int]], made: list[Pullback]) -> Callable[[Any], None]:
    """Gives what points the pullbacks of all traces at the residuals of this one, which made these, once it has run."""
    for number, pullback in enumerate(made):
        pullback.move_residuals_to_arrays()
        pullback.is_captured, places[pullback] = True, (number, len(made))
    backwards = [pullback.backward for pullback in made]

    def point(_: Any) -> None:
        for pullback, (number, count) in places.items():
            pullback.backward = backwards[number] if count == len(backwards) else None

    return point


def capture(f: Callable[[], Any]) -> Capture:
    """Runs `f()` once, keeping its device work for `replay`."""
    return Capture(f)
