"""Runs one call of a compiled or captured function: on a trace that it has, or on one just made."""

import contextlib
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.errors import StateError, TraceError
from parigrad.core.trees import flatten
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.queues import lock, settle_attributes, stop_loops
from parigrad.tracing.guards import have_types
from parigrad.tracing.history import CallHistory, Variant
from parigrad.tracing.replay import Replay
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph


def run_first_match(variants: list[Variant], values: list[Any]) -> tuple[Any, Replay] | None:
    """The result of the first variant whose guards pass, which goes to the front."""
    check_lost_writes()
    if variants and (queue := variants[0].replay.queue).in_flight:
        queue.wait_for_turn()
        if variants[0].guards.follows_arrays:
            settle_attributes()
    with lock:
        for variant in variants:
            if (arrays := variant.guards.resolve(values)) is not None:
                if variant is not variants[0]:
                    variants[:] = [variant, *[other for other in variants if other is not variant]]
                variant.history.misses, replay = 0, variant.replay
                replay.was_replayed = True
                is_in_a_loop, result = replay.is_in_a_loop(arrays, is_first=False), _launch(replay, arrays)
                break
        else:
            return None
    _finish(replay, result, is_in_a_loop)
    return result, replay


def run_traced(replay: Replay, trace: Trace, history: CallHistory | None = None) -> Any:
    """The call that was traced needs no guards."""
    lifted = trace.lifted.values()
    with lock:
        arrays = [each.array for each in lifted]
        if not have_types(
            arrays, [(each.placeholder.shape, each.placeholder.dtype, each.placeholder.device) for each in lifted]
        ):
            raise StateError("another thread moved or cast an array while a function was traced on it. Call it again.")
        is_in_a_loop, result = replay.is_in_a_loop(arrays, is_first=True), _launch(replay, arrays)
        outcome = replay.outcome
    if history is not None and trace.reason is not None and trace.escaped and outcome is not None:
        history.must_watch = trace.finder.is_complete  # Only a watched trace can be undone.
        if outcome.has_failed() and trace.finder.is_complete:
            trace.undo(keeps_constants=True)
    _finish(replay, result, is_in_a_loop)
    return result


def _launch(replay: Replay, arrays: list[Array]) -> Any:
    try:
        return replay.run(arrays)
    except KeyboardInterrupt:  # It may have been put off until the work was launched.
        stop_loops()
        raise


def _finish(replay: Replay, result: Any, is_in_a_loop: bool) -> None:
    if (queue := replay.queue).in_flight and (queue.backend.runs_on_host or replay.must_be_awaited):
        queue.drain()  # So that Ctrl-C meets the call that is running, with no others queued behind it.
    if is_in_a_loop:  # Raised any later, a bad index would have cost the caller the weights that it passed.
        require_valid_indices([leaf._node for leaf in flatten(result)[0] if isinstance(leaf, Array)])


def abandon(trace: Trace) -> None:
    """After an error, leaves no array without a value in the Python state that the function changed."""
    if trace.finder.is_complete:
        trace.undo(keeps_constants=True)
        return
    trace.reason = "it failed"  # What it changed is not known, so all of it stands, as with the plain function.
    trace.conclude()
    with contextlib.suppress(TraceError):
        Replay(TracedGraph(trace)).run_lazily([each.array for each in trace.lifted.values()])
