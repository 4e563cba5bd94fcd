"""Traces a call as `compile` would, and leaves no mark on any state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from parigrad.compiler.plan import Plan
from parigrad.core.errors import DeviceError
from parigrad.tracing.arguments import CallArguments, call_of
from parigrad.tracing.replay import Replay
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.trace import Trace


@contextlib.contextmanager
def rehearsed(call: CallArguments) -> Iterator[Trace]:
    """What the function changed in Python is put back afterwards, but for an iterator that it advanced."""
    trace = Trace(StateFinder(follows_code=True))
    try:
        trace.run(call)
        yield trace
    finally:
        trace.undo(keeps_constants=False)
        trace.finder.reads.release()


def on_one_device(trace: Trace, purpose: str) -> Replay:
    if (replay := Replay(trace)).spans_devices:
        raise DeviceError(f"{purpose} takes the plan for one device, and this function uses several. Give each part.")
    return replay


def plan_of(f: Callable[..., Any], *args: Any) -> Plan:
    with rehearsed(call_of(f, args, {})) as trace:
        (replay := on_one_device(trace, "plan_of")).load()
        return replay.loaded.plan
