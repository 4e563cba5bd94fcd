"""Finds draws from the global random stream that a graph would otherwise store, and repeat at every run."""

from parigrad.arrays.array import Array
from parigrad.arrays.random import is_stream_key
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.core.errors import TraceError
from parigrad.core.trees import flatten
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ops.sources import placeholder
from parigrad.tracing.tracked import AssignmentLog, attributes_of


class DrawWatch:
    """Concerns the draws made after it was. Earlier ones, evaluated ones and the weights of modules are just values."""

    def __init__(self) -> None:
        self._first_serial = placeholder(ArrayType((), bool_), CPU).serial
        self._modules: AssignmentLog | None = AssignmentLog()  # Keeps even a layer that is made and used in one line.

    def release_modules(self) -> None:
        self._modules = None

    def check(self, stored: list[Node]) -> None:
        modules = list(self._modules.owners.values()) if self._modules else []
        held = flatten([attributes_of(module) for module in modules])[0]
        pending, seen = list(stored), {x._node for x in held if isinstance(x, Array)}
        while pending:
            node = pending.pop()
            if node in seen or node.serial < self._first_serial:
                continue
            if any(map(is_stream_key, node.inputs)):
                file, line = node.source
                raise TraceError(
                    f"{file}:{line} draws from the global random stream, which a graph cannot do: every run would "
                    "repeat that draw. For dropout, call model.eval() first. For fresh numbers, draw with "
                    "key=graph.input('key', (2,), pg.uint32). To store this draw as a constant, pg.eval it first."
                )
            seen.add(node)
            pending += node.inputs
