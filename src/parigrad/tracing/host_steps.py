"""Takes a call's steps on the host as a trial, which leaves no mark on any state."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.random import Stream, current_stream, drawing_from
from parigrad.core.thread_settings import using_setting
from parigrad.graph.op import Node
from parigrad.runtime.faults import running
from parigrad.tracing.context import entered
from parigrad.tracing.tracked import Tracked


@contextlib.contextmanager
def undone(owners: Iterable[Tracked]) -> Iterator[None]:
    """A call's steps on the host draw from the random stream, and move optimizers' counts and settings."""
    saved = [(table, dict(table)) for owner in owners for table in owner._host_tables()]
    stream = Stream((0, 0))
    stream.restore(*current_stream().state().tolist())
    try:
        with drawing_from(stream), using_setting(running, "outcome", None):  # They belong to no real call.
            yield
    finally:
        for table, entries in saved:
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]


def foreseen(
    steps: Sequence[tuple[Callable[[], Any], Node | None]], owners: Iterable[Tracked] = ()
) -> dict[Node, np.ndarray]:
    """The values that these first steps of a call will give. `owners` are the optimizers that they change."""
    with entered(None, None), undone(owners):
        produced = [(node, produce()) for produce, node in steps]
    return {node: np.asarray(values, node.dtype) for node, values in produced if node is not None}
