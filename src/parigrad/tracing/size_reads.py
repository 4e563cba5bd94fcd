"""Works out, in the middle of a trace, the values on which a shape depends, such as the count of `x[mask]`."""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from parigrad.core.errors import TraceError
from parigrad.core.modes import Source, user_source
from parigrad.graph.closed import copy_node
from parigrad.graph.op import Node
from parigrad.ops.sources import CONSTANT, DATA, PLACEHOLDER
from parigrad.runtime.evaluate import held_elsewhere, read, upload
from parigrad.runtime.lock import lock


class SizeRead(NamedTuple):
    node: Node
    values: np.ndarray
    source: Source
    turn: int  # Among all of the trace's reads, some of which may depend on none of its inputs.


class SizeReads:
    """The work behind a read runs as a copy on the call's real arrays, so the trace's own nodes stay without values."""

    def __init__(self) -> None:
        self.reads: list[SizeRead] = []
        self._copies: dict[Node, Node] = {}
        self._turns = 0

    def read(
        self, node: Node, arrays: Mapping[Node, Node], host: Callable[[], Mapping[Node, np.ndarray]]
    ) -> np.ndarray:
        """`arrays` and `host` give what the placeholders stand for."""
        self._turns += 1
        with lock:
            uses, held, follows_inputs = self._new_work(node)
        if not follows_inputs:
            return read(node)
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
        values = read(self._copies[node])
        self._copies |= {x: copy for x, reference in copies.items() if (copy := reference()) is not None}
        self.reads.append(SizeRead(node, values, user_source(), self._turns - 1))
        return values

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
                    node.op, node.buffer, node.inputs = DATA, copy.buffer, ()
        self.reads, self._copies = [], {}
