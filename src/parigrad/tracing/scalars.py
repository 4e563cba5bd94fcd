"""Makes the Python numbers that change between calls into inputs of the plan, so that they compile nothing."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from parigrad.arrays.scopes import host_input
from parigrad.compiler.patterns import anchors_among, fix_needed_scalars
from parigrad.core.dtypes import DType
from parigrad.core.symbols import Symbol, applied, later
from parigrad.graph.op import Node, scalar_bits
from parigrad.ops.sources import DATA
from parigrad.runtime.evaluate import upload, upload_buffer
from parigrad.runtime.extract import Subgraph

# The scalars that follow sizes: constants, or inputs for symbols, with the variables that those depend on.
SizeNumbers: TypeAlias = dict[Node, frozenset[Hashable]]


@dataclass
class ScalarHistory:
    """The constants of a function's traces. Each is known by its line, its dtype and its turn among those there."""

    firsts: dict[Hashable, bytes] = field(default_factory=dict)
    varying: set[Hashable] = field(default_factory=set)
    lasts: dict[Hashable, tuple[Hashable, bytes]] = field(default_factory=dict)  # With the arguments' shapes.
    free: set[Hashable] = field(default_factory=set)  # Those that have changed while the shapes stayed.

    def replacer(self, made: dict[Node, bytes], of_sizes: SizeNumbers, shapes: Hashable) -> Callable[[Node, Any], Node]:
        """For one trace. It gives what to use for a constant node, which was made from this Python value.

        `made` gains the bits of each input that it gives in place of one, and `of_sizes` what has changed only with
        these `shapes` of the arguments.
        """
        turns: Counter[Hashable] = Counter()

        def replace(node: Node, value: Any) -> Node:
            turns[line := (node.source, node.exact, node.dtype)] += 1
            key, bits = (line, turns[line]), node.attrs["bits"]
            last_shapes, last_bits = self.lasts.get(key, (shapes, bits))
            self.lasts[key] = shapes, bits
            if last_bits != bits and last_shapes == shapes:
                self.free.add(key)
            if type(value) is Symbol:
                node = host_input(later(applied(_as_array, value, node.dtype)), node.type, node.device)
                if all(type(x) is int for x in value.inputs):
                    of_sizes[node] = value.inputs
            elif self.firsts.setdefault(key, bits) == bits and key not in self.varying:
                return node
            elif key not in self.free:
                self.varying.add(key)
                of_sizes[node] = frozenset()
                return node
            else:
                node = upload(_as_array(value, node.dtype), node.device)
            self.varying.add(key)
            made[node] = bits
            return node

        return replace


def settle(of_sizes: SizeNumbers, made: dict[Node, bytes], work: Subgraph) -> tuple[Subgraph, set[Hashable]]:
    """Makes inputs of the constants among these, but for those that a pattern needs, as it would in a first trace.

    Gives the work with them last among its inputs, and the variables of the symbols that a pattern needs.
    """
    constants = [x for x in work.pending if x in of_sizes]
    inputs, pending = [*work.inputs, *constants], [x for x in work.pending if x not in of_sizes]
    needed: set[Node] = set()
    if anchors_among(pending):
        known = made | {x: x.attrs["bits"] for x in constants}
        bits = {place: known[x] for place, x in enumerate(inputs) if x in of_sizes and x in known}
        needed = {inputs[n] for n in fix_needed_scalars(Subgraph(inputs, pending, work.outputs).closed(), bits)[1]}
    if constants := [x for x in constants if x not in needed]:
        for node in constants:
            made[node] = node.attrs["bits"]
            node.buffer = upload_buffer(np.frombuffer(made[node], node.dtype), node.device)
            node.op, node.attrs = DATA, {}
        work = Subgraph([*work.inputs, *constants], [x for x in work.pending if x.buffer is None], work.outputs)
    return work, {variable for node in needed for variable in of_sizes[node]}


def _as_array(value: Any, dtype: DType) -> np.ndarray:
    return np.frombuffer(scalar_bits(value, dtype), dtype).reshape(())
