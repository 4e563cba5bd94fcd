"""Finds draws from the global random stream that a graph would otherwise store, and repeat at every run."""

import gc
from collections.abc import Iterable

from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.scopes import Tracked, attributes_of
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.core.errors import TraceError
from parigrad.core.node import ArrayType
from parigrad.core.trees import flatten
from parigrad.ops.random import RANDOM_WORDS
from parigrad.ops.registry import Node
from parigrad.ops.sources import DATA, placeholder


class DrawWatch:
    """Concerns the draws made after it was. Earlier ones, evaluated ones and the weights of modules are just values."""

    def __init__(self) -> None:
        self._first_serial = placeholder(ArrayType((), bool_), CPU).serial
        self._stream_state = random._stream.words

    def check(self, stored: list[Node]) -> None:
        if random._stream.words is self._stream_state or self._find(stored, set()) is None:
            return
        if (draw := self._find(stored, _held_by_modules())) is not None:
            file, line = draw.source
            raise TraceError(
                f"{file}:{line} draws from the global random stream, which a graph cannot do: every run would repeat "
                "that draw. For dropout, call model.eval() first. For fresh numbers, draw with "
                "key=graph.input('key', (2,), pg.uint32). To store this draw as a constant, pg.eval it first."
            )

    def _find(self, roots: Iterable[Node], skipped: set[Node]) -> Node | None:
        pending, seen = list(roots), set(skipped)
        while pending:
            node = pending.pop()
            if node in seen or node.serial < self._first_serial or not node.inputs:
                continue
            seen.add(node)
            # The stream's key is uploaded by the very call that uses it.
            if node.op is RANDOM_WORDS and node.inputs[0].op is DATA and node.inputs[0].source == node.source:
                return node
            pending += node.inputs
        return None


def _held_by_modules() -> set[Node]:
    """A graph sees nodes, not the modules that they came from. The search is slow, so it is the last resort."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), Tracked)]
    return {x._node for module in modules for x in flatten(attributes_of(module))[0] if isinstance(x, Array)}
