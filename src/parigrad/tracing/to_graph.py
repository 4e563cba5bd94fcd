"""From a Python function to its graph, as `compile` would trace it, leaving no mark on any state."""

from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.backends import current_device
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import placeholder
from parigrad.tracing.arguments import call_of
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.trace import Trace
from parigrad.tracing.traced_graph import TracedGraph


def trace_to_graph(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TracedGraph:
    """A positional argument may be an `ArrayType`, which stands for an array on the default device.

    What the function changed in Python is put back, but for an iterator that it advanced.
    """
    args = tuple([Array(placeholder(x, current_device())) if type(x) is ArrayType else x for x in args])
    call, trace = call_of(f, args, kwargs), Trace(StateFinder(follows_code=True))
    try:
        trace.run(call)
        return TracedGraph(trace)
    finally:
        trace.undo(keeps_constants=False)
        trace.finder.reads.release()
