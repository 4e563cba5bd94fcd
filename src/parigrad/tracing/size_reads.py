"""Works out, in the middle of a trace, the values on which a shape depends, such as the count of `x[mask]`."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parigrad.arrays.masks import flat_numbers
from parigrad.core.errors import TraceError
from parigrad.core.modes import Source, user_source
from parigrad.core.sizes import is_sized
from parigrad.graph.closed import copy_node
from parigrad.graph.op import Node
from parigrad.ops.sources import CONSTANT, DATA, PLACEHOLDER
from parigrad.runtime.evaluate import held_elsewhere, read, upload
from parigrad.runtime.lock import lock

_MAX_COUNTS = 256  # In one read, since each becomes a variable.
_HostValues: TypeAlias = Callable[[], Mapping[Node, np.ndarray]]


class SizeRead(NamedTuple):
    node: Node
    values: list[Any]
    source: Source
    turn: int  # Among all of the trace's reads, some of which may depend on none of its inputs.


class SizeReads:
    """The work behind a read runs as a copy on the call's real arrays, so the trace's own nodes stay without values."""

    def __init__(self) -> None:
        self.reads: list[SizeRead] = []
        self.doubt: str | None = None  # Why the trace cannot be replayed.
        self._copies: dict[Node, Node] = {}
        self._turns = 0

    def counts(self) -> list[int] | None:
        """All that was read, if run-time sizes can stand for it."""
        if all(x.node.dtype.kind in "biu" and 0 < len(x.values) <= _MAX_COUNTS for x in self.reads):
            return [int(value) for x in self.reads for value in x.values]
        return None

    def read(self, node: Node, arrays: Mapping[Node, Node], host: _HostValues) -> list[Any]:
        """`arrays` and `host` give what the placeholders stand for."""
        self._turns += 1
        with lock:
            uses, held, follows_inputs = self._new_work(node)
        if not follows_inputs:
            return flat_numbers(read(node))
        given = {x: arrays.get(x) for x in uses if x.op is PLACEHOLDER}
        produced = host() if None in given.values() else {}
        for x, real in given.items():
            if real is None:
                if x not in produced:
                    raise TraceError("it depends on a placeholder of another transform.")
                real = upload(produced[x], x.device)
                real.attrs = {"bits": x.attrs["bits"]} if "bits" in x.attrs else {}
            self._copies[x] = real
        copies = self._copied([x for x in uses if x not in given], [node, *held])
        try:
            values = flat_numbers(read(self._copies[node]))
        except Exception:
            self.doubt = "it goes on after an error in the work behind a size"
            raise
        self._copies |= {x: copy for x, reference in copies.items() if (copy := reference()) is not None}
        self.reads.append(SizeRead(node, values, user_source(), self._turns - 1))
        return list(values)

    def _new_work(self, root: Node) -> tuple[list[Node], list[Node], bool]:
        """The nodes that have no copy yet, in order; those that later work may use; and whether it needs an input."""
        uses, meets_copies = self._uses(root)
        nodes, held = held_elsewhere(uses)
        return nodes, held, meets_copies or any(node.op is PLACEHOLDER for node in nodes)

    def _uses(self, root: Node) -> tuple[dict[Node, int], bool]:
        uses: dict[Node, int] = {}
        found, meets_copies = [root], False
        for node in found:
            if node in self._copies:
                meets_copies = True
            elif node in uses:
                uses[node] += 1
            elif node.buffer is None and node.op is not CONSTANT:
                uses[node] = 1
                found += node.inputs
        return uses, meets_copies

    def _copied(self, nodes: list[Node], held: list[Node]) -> dict[Node, weakref.ref[Node]]:
        """Only the `held` ones are kept alive, so that the others can be fused away."""
        copies: dict[Node, Node] = {}
        for node in nodes:
            copies[node] = copy_node(node, [copies.get(x) or self._copies.get(x, x) for x in node.inputs])
        self._copies |= {node: copies[node] for node in held if node in copies}
        return {node: weakref.ref(copy) for node, copy in copies.items()}

    def settle(self, lifted: Mapping[Node, Node]) -> None:
        """Makes constants of the nodes that have been computed, so that the rest of the call goes on from them."""
        with lock:
            for node, copy in self._copies.items():
                if copy.buffer is not None and node not in lifted:
                    node.op, node.buffer, node.inputs = DATA if node.op is PLACEHOLDER else node.op, copy.buffer, ()
        self.reads, self._copies = [], {}


class RepeatedReads(SizeReads):
    """For another trace of the same call, which runs nothing. It gets these `counts` for what the `first` one read."""

    def __init__(self, first: SizeReads, counts: Sequence[int]) -> None:
        super().__init__()
        remaining = iter(counts)
        self._answers = {
            x.turn: [size if is_sized(size := next(remaining)) else value for value in x.values] for x in first.reads
        }

    def read(self, node: Node, arrays: Mapping[Node, Node], host: _HostValues) -> list[Any]:
        self._turns += 1
        if (values := self._answers.get(self._turns - 1)) is None:
            return flat_numbers(read(node))
        shape = tuple(map(operator.index, node.shape))  # The number of variables is fixed.
        self.reads.append(SizeRead(node.reshape(shape), values, user_source(), self._turns - 1))
        return list(values)
