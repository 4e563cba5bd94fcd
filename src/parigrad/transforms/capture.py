"""`capture`."""

from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.errors import DTypeError, TraceError
from parigrad.core.trees import Stateful, flatten
from parigrad.tracing.arguments import call_of
from parigrad.tracing.calls import run_first_match, run_traced
from parigrad.tracing.guards import Guards
from parigrad.tracing.history import CallHistory, Variant
from parigrad.tracing.replay import Replay
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph
from parigrad.transforms.pullbacks import CapturedPullbacks, Pullback

_MAX_VARIANTS = 8


class Capture(Stateful):
    """The device work of one call. `result` is what the function returned.

    It follows the modules and optimizers that the function used, and no other Python state.
    """

    def __init__(self, f: Callable[[], Any]) -> None:
        if not callable(f):
            raise DTypeError(f"capture needs a function, not a {type(f).__name__}. Wrap the work, as in lambda: f(x).")
        if active.scope is not None:
            raise TraceError("capture cannot run inside compile or grad. Call the function directly there.")
        self._function = f
        self._variants: list[Variant] = []
        self._inputs: list[Array] = []  # Guards hold them only weakly.
        self._pullbacks = CapturedPullbacks()
        self.result = self._run()

    def _traced(self) -> Any:
        result, trace = self._function(), active.tracer
        assert isinstance(trace, Trace)
        trace.after_each_call(self._pullbacks.keep(trace.made(Pullback)), None)
        return result

    def _run(self) -> Any:
        if (ran := run_first_match(self._variants, [])) is not None:
            return ran[0]
        trace = Trace(StateFinder(follows_code=False), refreshes_escaped=True)
        try:
            trace.run(call_of(self._traced, (), {}))
            (replay := Replay(TracedGraph(trace))).load()
            self._inputs = [each.array for each in trace.lifted.values()]
            self._variants[:] = [Variant(Guards(trace, ()), replay, CallHistory(), 0), *self._variants][:_MAX_VARIANTS]
            return run_traced(replay, trace)
        finally:
            trace.finder.reads.release()

    def replay(self) -> None:
        """Redoes the work on its inputs' present values, and refreshes the arrays in `result`."""
        (held, structure), (fresh, fresh_structure) = flatten(self.result), flatten(result := self._run())
        if structure != fresh_structure:
            self.result = result
            return
        for old, new in zip(held, fresh, strict=True):
            if isinstance(old, Array) and isinstance(new, Array):
                old._node = new._node


def capture(f: Callable[[], Any]) -> Capture:
    """Runs `f()` once, keeping its device work for `replay`."""
    return Capture(f)
