"""A call that no cached trace fits: it is traced, planned, kept for later calls if it can be, and run."""

from collections.abc import Callable, Hashable
from typing import Any

from parigrad.compiler.plan import Plan
from parigrad.core.errors import TraceError
from parigrad.core.trees import Stateful
from parigrad.runtime.queues import lock
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.calls import abandon, run_traced
from parigrad.tracing.history import CallHistory
from parigrad.tracing.replay import Loaded, Replay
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
) -> tuple[Any, Replay]:
    """`history` decides how the call is traced and guarded."""

    def share(plan: Plan) -> Loaded:
        assert replay is not None
        if not cache.has_plan(plan):
            on_new_plan()
        models = [id(leaf._identity()) for leaf in call.values if isinstance(leaf, Stateful)]
        return cache.loaded(plan, tuple(models), replay.queue.backend)

    trace, replay = history.new_trace(), None
    try:
        trace.run(call)
        variant = history.variant_of(call, trace, traced := TracedGraph(trace))
        replay = Replay(traced) if variant is None else variant.replay
        del traced
        replay.load(share)
        if variant is not None:
            with lock:
                cache.put_variant(signature, variant)
        return run_traced(replay, trace, history), replay
    except BaseException as error:
        if isinstance(error, TraceError) and replay is None and call.has_converted and trace.finder.doubt is None:
            trace.undo(keeps_constants=False)
            raise NeedsOriginals(error) from None
        if replay is None or not replay.has_run:
            abandon(trace)
        raise
    finally:
        trace.finder.reads.release()
