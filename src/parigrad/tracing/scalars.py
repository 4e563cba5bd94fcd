"""Makes the Python numbers that change between calls into inputs of the plan, so that they compile nothing."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parigrad.arrays.scopes import host_input
from parigrad.compiler.patterns import anchors_among, with_numbers
from parigrad.compiler.patterns.guards import NumberGuard
from parigrad.core.dtypes import DType
from parigrad.core.symbols import Formulas, Symbol, applied, later
from parigrad.graph.op import Node, scalar_bits
from parigrad.ops.sources import DATA, number_bits
from parigrad.runtime.evaluate import upload, upload_buffer
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.lock import lock


@dataclass
class ScalarHistory:
    """The constants of a function's traces. Each is known by its line, its dtype and its turn among those there."""

    firsts: dict[Hashable, bytes] = field(default_factory=dict)
    varying: set[Hashable] = field(default_factory=set)
    lasts: dict[Hashable, tuple[Hashable, bytes]] = field(default_factory=dict)  # With the arguments' shapes.
    free: set[Hashable] = field(default_factory=set)  # Those that have changed while the shapes stayed.

    def replacer(self, made: dict[Node, bytes], of_sizes: set[Node], shapes: Hashable) -> Callable[[Node, Any], Node]:
        """For one trace. It gives what to use for a constant node, which was made from this Python value.

        `made` gains the bits of each input that it gives in place of one. Equal numbers share an input, since equal
        constants would be one, and that decides what is common work. What has changed only with these `shapes` of the
        arguments goes to `of_sizes`, and is a constant until the trace ends, as a run-time size would be.
        """
        turns: Counter[Hashable] = Counter()
        inputs: dict[Hashable, Node] = {}

        def replace(node: Node, value: Any) -> Node:
            turns[line := (node.source, node.exact, node.dtype)] += 1
            key, bits, is_symbol = (line, turns[line]), node.attrs["bits"], type(value) is Symbol
            last_shapes, last_bits = self.lasts.get(key, (shapes, bits))
            self.lasts[key] = shapes, bits
            if last_bits != bits and last_shapes == shapes:
                self.free.add(key)
            if not is_symbol and self.firsts.setdefault(key, bits) == bits and key not in self.varying:
                return node
            self.varying.add(key)
            if not is_symbol and key not in self.free:
                of_sizes.add(node)
                return node
            array = applied(_as_array, value, node.dtype)
            # A symbol shares only with those that follow the same variables, since others are equal by chance.
            kind = bits, node.dtype, node.device, node.exact, value.inputs if is_symbol else None
            if (given := inputs.get(kind)) is not None:
                if "symbol" in given.attrs:
                    array.formulas.step(_are_same, array, given.attrs["symbol"]())
                return given
            if type(array) is Symbol:
                given = host_input(later(array), node.type, node.device)
                # It makes a symbol anew, since none may outlive the trace.
                anew = functools.partial(Symbol, array.value, array.formulas, array.slot, array.inputs)
                given.attrs = {"bits": bits, "symbol": anew}
            else:
                given = upload(array, node.device)
                given.attrs = {"bits": bits}
            inputs[kind], made[given] = given, bits
            return given

        return replace


def settle(of_sizes: set[Node], made: dict[Node, bytes], work: Subgraph) -> Subgraph:
    """Makes inputs of these constants, which come last among the work's.

    Equal ones share an input only where a pattern may look for common work, since most are equal by chance.
    """
    inputs: dict[Hashable, Node] = {}
    shares = bool(anchors_among(work.pending))
    firsts = {
        x: inputs.setdefault((x.attrs["bits"], x.dtype, x.device) if shares else x, x)
        for x in work.pending
        if x in of_sizes
    }
    for node in inputs.values():
        made[node] = node.attrs["bits"]
        node.op, node.buffer = DATA, upload_buffer(np.frombuffer(made[node], node.dtype), node.device)
    pending = [x for x in work.pending if x not in firsts]
    for node in pending if len(inputs) < len(firsts) else ():
        node.inputs = tuple([firsts.get(x, x) for x in node.inputs])
    # An output stays a constant of its own, since no two outputs may be one node.
    own = [x for x in work.outputs if firsts.get(x, x) is not x]
    return Subgraph([*work.inputs, *inputs.values()], [*dict.fromkeys(own), *pending], work.outputs)


def guard_symbols(formulas: Formulas, work: Subgraph) -> None:
    """A replay looks for no plan, so the trace's own formulas must check the numbers that its plan assumes."""
    with lock:
        if not anchors_among(work.pending) or (guard := with_numbers(work.closed(), work.inputs)[1]) is None:
            return
    nodes = [work.inputs[place] for place in guard.places]
    values = [node.attrs["symbol"]() if "symbol" in node.attrs else number_bits(node) for node in nodes]
    if Symbol in map(type, values):
        formulas.require(functools.partial(_are_accepted, guard), *values)


def _are_accepted(guard: NumberGuard, *values: Any) -> bool:
    return guard.accepts_bits([x.tobytes() if type(x) is np.ndarray else x for x in values])


def _are_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.tobytes() == b.tobytes()


def _as_array(value: Any, dtype: DType) -> np.ndarray:
    return np.frombuffer(scalar_bits(value, dtype), dtype).reshape(())
