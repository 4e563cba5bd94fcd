"""Runs a function once on placeholders, and decides whether later calls can replay what it did."""

import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.masks import flat_numbers
from parigrad.core.errors import TraceError
from parigrad.core.heap import collector_paused
from parigrad.core.modes import using_mode
from parigrad.core.sizes import Size
from parigrad.core.symbols import Symbol
from parigrad.core.trees import Stateful, flatten, parts_of
from parigrad.graph.node import ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER
from parigrad.runtime.evaluate import read
from parigrad.runtime.lock import lock
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.tracing.arguments import CallArguments, TracedArguments
from parigrad.tracing.context import context, entered
from parigrad.tracing.host_steps import foreseen
from parigrad.tracing.overlay import FlatTree, LiftedArray, NewArray, Overlay, SymbolicNumber
from parigrad.tracing.scalars import ScalarHistory
from parigrad.tracing.size_reads import SizeReads
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.state.values import is_constant
from parigrad.tracing.tracked import MISSING, Tracked


class ResidualHolder(Stateful):
    """It keeps nodes of a forward pass, as a pullback does. A replay gives values to arrays, but not to nodes."""

    def move_residuals_to_arrays(self) -> None:
        raise NotImplementedError


class Trace(Overlay):
    """Arrays and modules' attributes change only when it is run. Other Python state changes as the function goes."""

    def __init__(
        self, finder: StateFinder, scalars: ScalarHistory | None = None, refreshes_escaped: bool = False
    ) -> None:
        super().__init__(finder)
        # These four are known once it has ended.
        self.result = FlatTree([None], None)
        self.assignments: list[tuple[Tracked, str, FlatTree]] = []
        self.escaped: list[tuple[Array, Node]] = []  # Arrays that it made and left somewhere, which need values.
        self.reason: str | None = None  # Why it stands for this call alone, and cannot be replayed.
        self.scalars: dict[Node, bytes] = {}  # The inputs that stand for Python numbers, with their present bits.
        self.size_numbers: set[Node] = set()  # The constants that have changed only with the sizes.
        self.scalar_history, self._refreshes_escaped = scalars, refreshes_escaped
        self.size_reads = SizeReads()
        self._undos: list[Callable[[], None]] = []
        self._values: list[Any] = []

    @classmethod
    def between(cls, inputs: Sequence[Node], outputs: Sequence[Node]) -> "Trace":
        """The finished trace of a function that took these placeholders, and gave a tuple of these outputs."""
        trace = cls(StateFinder.idle("it has no function"))
        for number, node in enumerate(inputs):
            array = Array(node)
            trace.lifted[id(array)] = LiftedArray(array, node, node, [number])
        trace.result = FlatTree([NewArray(node) for node in outputs], flatten(tuple(outputs))[1])
        return trace

    @collector_paused
    def run(self, call: CallArguments, before_checking: Callable[[], None] = lambda: None) -> None:
        self._values = call.values
        for number, leaf in enumerate(call.values[1:]):
            if isinstance(leaf, Array):
                self._lift(leaf).arguments.append(number)
        shown, outer = TracedArguments(call), (context.scope, context.tracer)
        try:
            self.finder.begin(call.values, call.args, shown.classes())
            # Which sizes are run-time counts too, since the other sizes are constants that take turns on a line.
            shapes = *[leaf.shape for leaf in call.values if isinstance(leaf, Array)], repr([*self.shapes.values()])
            replacer = self.scalar_history and self.scalar_history.replacer(self.scalars, self.size_numbers, shapes)
            with entered(self, self), using_mode("replace_constant", replacer):
                self.result = self._flattened(result := call.values[0](*shown.args, **shown.kwargs))
        finally:
            context.scope, context.tracer = outer  # Ctrl-C can skip the exit of a `with` block.
            self.finder.end()
            before_checking()
            self._undos = shown.pass_on_changes()
        written = [call.given[n] for each in self.lifted.values() if each.is_written for n in each.arguments]
        if any(map(self.finder.reads.has_met, [*written, *shown.copied_for_arrays()])):
            raise TraceError(
                "the function reaches one of its arguments by another name too, and that argument is or holds "
                "another library's array. Convert the array with pg.asarray before the call."
            )
        self.reason = self._python_change() or self._unrepeatable_value(shown) or self.size_reads.doubt
        if self._undos and shown.is_returned(result):  # As in `state["w"] = w; return state`.
            self.result = FlatTree([shown.as_callers(result)], None)
        del shown, result
        self.conclude()
        check_lost_writes()

    def read_sizes(self, node: Node) -> list[Any]:
        if self._refreshes_escaped:  # The arrays of a capture keep their shapes.
            return flat_numbers(read(node))
        return self.size_reads.read(node, self._real_nodes(), self._foreseen_inputs)

    def _foreseen_inputs(self) -> dict[Node, np.ndarray]:
        return foreseen(self.host_inputs, [*self._referred, *self.owners()])

    def _real_nodes(self) -> dict[Node, Node]:
        return {each.placeholder: each.array._node for each in self.lifted.values()}

    def compute_pieces(self, outputs: Sequence[Node]) -> None:
        self.size_reads.compute_pieces(outputs, self._real_nodes(), self._foreseen_inputs)

    def settle_reads(self) -> None:
        """Its graph is then only the work that is left of this very call."""
        self.size_reads.settle(self._real_nodes())

    def _python_change(self) -> str | None:
        if self._undos:
            return "it changes a list, a dict or a dataclass among its arguments"
        if self.finder.is_complete:
            changed = [each.name for each, _ in self.finder.reads.changes(self._values)]
            if changed := changed + self.finder.hidden.advanced_generators():
                return f"it changes {', '.join(list(dict.fromkeys(changed))[:3])}"
        return self.finder.doubt

    def _unrepeatable_value(self, shown: TracedArguments) -> str | None:
        """A replay can make arrays and pytrees anew, but no other object, nor find the caller's own list again."""
        reads, assigned = self.finder.reads, [x for _, values in self._assigned.values() for x in values.values()]
        for leaf in (*self.result.leaves, *flatten(assigned, keeps_types=True)[0]):
            is_known = isinstance(leaf, Array | NewArray | SymbolicNumber) or type(leaf) in (Symbol, Size)
            if not (is_known or leaf is MISSING or is_constant(leaf) or reads.is_identified(leaf)):
                return f"it makes a {type(leaf).__name__}, and returns it or stores it in a module"
        for value in assigned:
            if not isinstance(value, tuple) and (parts := parts_of(value, keeps_types=True)) is not None:
                if reads.has_met(value) or shown.holds(value):
                    return f"it stores in a module a {type(value).__name__} that it did not make"
                assigned += parts.items
            elif isinstance(value, tuple):
                assigned += value
        return None

    def conclude(self) -> None:
        """Takes stock of what the function assigned, and of the arrays that outlive it."""
        new: dict[int, NewArray] = {}
        self.assignments += [
            (owner, name, self._flattened(x, new) if self.reason is None else FlatTree([x], None))
            for owner, values in self._assigned.values()
            for name, x in values.items()
        ]
        self._assigned = {}
        if self._refreshes_escaped:
            self.escaped = self._survivors()
            return
        if self._survivors():
            gc.collect(0)  # The collector was paused, so any dead cycles that hold them are young.
            for holder in self.made(ResidualHolder):
                with entered(self, self):
                    holder.move_residuals_to_arrays()
            self.escaped = self._survivors()
        if self.reason is None and self.escaped:
            # The steps on the host hold on to an optimizer that the function made and dropped.
            held = {id(x) for made in self.made(Tracked) for x in made._held()}
            self.escaped = [(array, node) for array, node in self.escaped if id(array) not in held]
            if self.escaped:
                self.reason = "it keeps the array from {}:{} for later".format(*self.escaped[0][1].source)

    def _survivors(self) -> list[tuple[Array, Node]]:
        """Those that depend on this trace's inputs. One example's value from inside a `vmap` never has any."""
        arrays = [(x, x._node) for x in self.made(Array)]
        own = {*(each.placeholder for each in self.lifted.values()), *(node for _, node in self.host_inputs)}
        foreign: set[Node] = set()
        with lock:
            for node in ancestors([node for _, node in arrays]):
                if node not in own and (node.op is PLACEHOLDER or not foreign.isdisjoint(node.inputs)):
                    foreign.add(node)
                elif not own.isdisjoint(node.inputs):
                    own.add(node)
        return [(array, node) for array, node in arrays if node in own and node not in foreign]

    def drop_changes(self) -> None:
        """Forgets the writes to arrays and attributes, and the steps on the host from the first that changes state."""
        for each in self.lifted.values():
            each.node = each.placeholder
        self._assigned, self.assignments, self.effects, self.result = {}, [], [], FlatTree([None], None)
        self.host_inputs = list(itertools.takewhile(lambda each: each.node is not None, self.host_inputs))

    def undo(self, keeps_constants: bool) -> None:
        """Puts back the Python state that the function changed, or only that which now holds more than plain values."""
        for undo in self._undos:
            undo()
        for each, now in self.finder.reads.changes(self._values):
            if not (keeps_constants and all(map(is_constant, flatten(now)[0]))):
                each.restore()
        if not keeps_constants:
            self.finder.hidden.rewind_generators()
