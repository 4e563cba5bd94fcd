"""A call that no cached trace fits: it is traced, planned, kept for later calls if it can be, and run."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from parigrad.core.errors import StateError, TraceError
from parigrad.core.trees import Stateful
from parigrad.runtime.lock import lock
from parigrad.runtime.plan_cache import CachedPlan
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.calls import finish_call, launch
from parigrad.tracing.guards import have_types
from parigrad.tracing.history import CallHistory, Variant
from parigrad.tracing.replay import LoadedPlan, OnLaunch, Replay
from parigrad.tracing.trace import Trace
from parigrad.tracing.trace_cache import TraceCache
from parigrad.tracing.traced_graph import TracedGraph


class NeedsOriginals(Exception):
    """The function did something with another library's array that ours cannot do under a trace, such as read it."""


def trace_and_run(
    call: CallArguments,
    signature: Hashable,
    cache: TraceCache,
    history: CallHistory,
    on_new_plan: Callable[[], None] = lambda: None,
    on_launch: OnLaunch | None = None,
    is_atomic: bool = False,
    general_signature: Hashable = None,
) -> tuple[Any, Replay]:
    """`history` decides how the call is traced and guarded. `general_signature` is for one with run-time sizes."""

    def share(plan: CachedPlan) -> LoadedPlan:
        assert replay is not None
        if not (is_split or cache.has_plan(plan)):
            on_new_plan()
        models = [id(leaf._identity()) for leaf in call.values if isinstance(leaf, Stateful)]
        return cache.loaded(plan, tuple(models), replay.queue.backend)

    trace, replay, is_split = history.new_trace(), None, False
    try:
        trace.run(call)
        variant = history.variant_of(call, trace, traced := TracedGraph(trace))
        prefers_general = history.prefers_general
        if is_split := bool(traced.size_reads):
            if variant is None:
                trace.compute_pieces(traced.work.outputs)
            trace.settle_reads()
            if variant is not None:
                with lock:
                    load_sized(variant, cache, lambda: None)
                    cache.put_variant(general_signature, variant)
                    # This fails only if the stages round otherwise than the trace did, and so get another count.
                    if variant.replay.run_early_stages(traced.arrays, []):
                        replay = variant.replay
                        return _run_traced(replay, trace, history, on_launch), replay
            variant = None
            traced, prefers_general = TracedGraph(trace), history.dynamic is not False
        replay = Replay(traced) if variant is None else variant.replay
        del traced
        if variant is None or variant.guards.sizes is None:
            replay.load(share, prefers_general)
        else:
            signature = general_signature
            load_sized(variant, cache, on_new_plan)
        if variant is not None:
            with lock:
                cache.put_variant(signature, variant)
        return _run_traced(replay, trace, history, on_launch), replay
    except BaseException as error:
        if isinstance(error, TraceError) and replay is None and call.has_converted and trace.finder.doubt is None:
            trace.undo(keeps_constants=False)
            raise NeedsOriginals(error) from None
        if replay is None or not replay.has_run:
            _abandon(trace, is_atomic)
        raise
    finally:
        trace.finder.reads.release()


def load_sized(variant: Variant, cache: TraceCache, on_new_plan: Callable[[], None]) -> None:
    sizes, replay = variant.guards.sizes, variant.replay
    assert sizes is not None
    replay.load_sized(lambda: sizes.values, functools.partial(cache.sized_plans, replay.queue.backend, on_new_plan))


def trace_only(call: CallArguments, history: CallHistory) -> Variant | None:
    """The variant that the call would get. Nothing runs, and no state changes but the history."""
    trace, misses = history.new_trace(must_watch=True), history.misses
    try:
        trace.run(call)
        return history.variant_of(call, trace, TracedGraph(trace))
    finally:
        trace.undo(keeps_constants=False)
        trace.finder.reads.release()
        history.misses = misses - 1


def _run_traced(replay: Replay, trace: Trace, history: CallHistory, on_launch: OnLaunch | None) -> Any:
    """The call that was traced needs no guards."""
    arrays, nodes = [x.array for x in trace.lifted.values()], [x.placeholder for x in trace.lifted.values()]
    with lock:
        if not have_types(arrays, [(node.shape, node.dtype, node.device) for node in nodes]):
            raise StateError("another thread moved or cast an array while a function was traced on it. Call it again.")
        is_in_a_loop, result = replay.is_in_a_loop(arrays, is_first=True), launch(replay, arrays, on_launch)
        outcome = replay.outcome
    if trace.reason is not None and trace.escaped and outcome is not None:
        history.must_watch = trace.finder.is_complete  # Only a watched trace can be undone.
        if outcome.has_failed() and trace.finder.is_complete:
            trace.undo(keeps_constants=True)
    finish_call(replay, result, is_in_a_loop)
    return result


def _abandon(trace: Trace, is_atomic: bool) -> None:
    """After an error, leaves no array without a value in the Python state that the function changed."""
    if trace.finder.is_complete:
        trace.undo(keeps_constants=True)
        return
    trace.reason = "it failed"  # What it changed in Python is not known, so that stands, as with the plain function.
    if is_atomic:
        trace.drop_changes()
    trace.conclude()
    trace.settle_reads()
    with contextlib.suppress(TraceError):
        Replay(TracedGraph(trace)).run_lazily([each.array for each in trace.lifted.values()])
