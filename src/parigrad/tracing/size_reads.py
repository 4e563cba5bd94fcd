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
from parigrad.graph.node import next_serial, serial_of
from parigrad.graph.op import Node
from parigrad.ops.sources import CONSTANT, DATA, PLACEHOLDER
from parigrad.runtime.evaluate import evaluate, held_elsewhere, read, upload
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.lock import lock
from parigrad.tracing.stages import has_collective, pieces

_FEW_READS = 2
_MAX_COUNTS = 256  # In one read, since each becomes a variable.
_HostValues: TypeAlias = Callable[[], Mapping[Node, np.ndarray]]


class SizeRead(NamedTuple):
    node: Node
    values: list[Any]
    source: Source
    turn: int  # Among all of the trace's reads, some of which may depend on none of its inputs.
    serial: int  # Nodes with higher ones were made after it.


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
            uses, meets_copies = self._uses(node)
            held = held_elsewhere(uses)
        if not (meets_copies or any(x.op is PLACEHOLDER for x in uses)):
            return flat_numbers(read(node))
        try:
            self.compute_pieces([node, *held], arrays, host)
            copies = self._copied(self._pending(node), [node, *held], arrays, host)
            values = flat_numbers(read(self._copies[node]))
        except TraceError:  # Any call would meet it.
            raise
        except Exception:
            self.doubt = "it goes on after an error in the work behind a size"
            raise
        self._keep(copies)
        self.reads.append(SizeRead(node, values, user_source(), self._turns - 1, next_serial()))
        return list(values)

    def _uses(self, *roots: Node) -> tuple[dict[Node, int], bool]:
        """The nodes that have no copy yet, each with its uses among them; and whether they read any that has one."""
        uses: dict[Node, int] = {}
        found, meets_copies = list(roots), False
        for node in found:
            if node in self._copies:
                meets_copies = True
            elif node in uses:
                uses[node] += 1
            elif node.buffer is None and node.op is not CONSTANT:
                uses[node] = 1
                found += node.inputs
        return uses, meets_copies

    def _copied(
        self, nodes: list[Node], held: list[Node], arrays: Mapping[Node, Node], host: _HostValues
    ) -> dict[Node, weakref.ref[Node]]:
        """Only the `held` ones are kept alive, so that the others can be fused away."""
        given = {x: arrays.get(x) for x in nodes if x.op is PLACEHOLDER}
        produced = host() if None in given.values() else {}
        for x, real in given.items():
            if real is None:
                if x not in produced:
                    raise TraceError("it depends on a placeholder of another transform.")
                real = upload(produced[x], x.device)
                real.attrs = {"bits": x.attrs["bits"]} if "bits" in x.attrs else {}
            self._copies[x] = real
        copies: dict[Node, Node] = {}
        for node in (x for x in nodes if x not in given):
            copies[node] = copy_node(node, [copies.get(x) or self._copies.get(x, x) for x in node.inputs])
        self._copies |= {node: copies[node] for node in held if node in copies}
        return {node: weakref.ref(copy) for node, copy in copies.items()}

    def _keep(self, copies: dict[Node, weakref.ref[Node]]) -> None:
        self._copies |= {x: copy for x, reference in copies.items() if (copy := reference()) is not None}

    def small_counts(self) -> tuple[int, ...]:
        """Which counts are 0, 1 or more. It is empty if none is small, or if they are too few to mix in many ways."""
        pattern = tuple([int(x.values[0]) if x.values in ([0], [1]) else 2 for x in self.reads])
        return pattern if len(pattern) > _FEW_READS and min(pattern) < 2 else ()

    def compute_pieces(self, outputs: Sequence[Node], arrays: Mapping[Node, Node], host: _HostValues) -> None:
        """If some counts are 0 or 1, runs all but the last piece of the work behind these nodes.

        Such a size needs a plan of its own, so one plan for many counts would be made anew for each mix of them.
        """
        if not self.small_counts() or has_collective(work := self._pending(*outputs)):
            return
        for roots in pieces(work, outputs, [each.serial for each in self.reads]):
            copies = self._copied(self._pending(*roots), roots, arrays, host)
            evaluate(results := [self._copies.get(node, node) for node in roots])
            require_valid_indices(results)
            self._keep(copies)

    def _pending(self, *roots: Node) -> list[Node]:
        with lock:
            return sorted(self._uses(*roots)[0], key=serial_of)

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
        self.reads.append(SizeRead(node.reshape(shape), values, user_source(), self._turns - 1, next_serial()))
        return list(values)
