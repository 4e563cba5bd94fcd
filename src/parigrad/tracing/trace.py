"""Runs a function once on placeholders, and notes all the outside state that it reads and writes."""

import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.devices import Device
from parigrad.core.errors import TraceError
from parigrad.core.heap import collector_paused
from parigrad.core.modes import using_mode
from parigrad.core.symbols import Symbol, later
from parigrad.core.trees import Stateful, flatten, parts_of
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER, placeholder
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.queues import lock
from parigrad.tracing.arguments import CallArguments, TracedArguments
from parigrad.tracing.context import entered
from parigrad.tracing.scalars import ScalarHistory
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.state.values import is_constant
from parigrad.tracing.tracked import MISSING, Tracked, assign, attributes_of


@dataclass(eq=False)
class LiftedArray:
    """An outside array that became an input of the graph: an argument, state that the function reached, or both."""

    array: Array
    placeholder: Node
    node: Node  # What the function sees in it by now.
    arguments: list[int] = field(default_factory=list)  # Its places among the call's leaves.
    was_used: bool = False  # Since it was last written.

    @property
    def is_written(self) -> bool:
        return self.node is not self.placeholder


class HostInput(NamedTuple):
    """A step on the host before each call. If it has a node, it gives that node's values."""

    produce: Callable[[], Any]
    node: Node | None


@dataclass(eq=False)
class NewArray:
    """A new array at each call."""

    node: Node


class SymbolicNumber(NamedTuple):
    """A Python number that each call works out anew."""

    get: Callable[[], Any]


class FlatTree(NamedTuple):
    """A pytree as it was at one moment. A leaf is a `NewArray`, a `SymbolicNumber`, a `LiftedArray`, or itself."""

    leaves: list[Any]
    structure: Hashable


class ResidualHolder(Stateful):
    """It keeps nodes of a forward pass, as a pullback does. A replay gives values to arrays, but not to nodes."""

    def move_residuals_to_arrays(self) -> None:
        raise NotImplementedError


def holder_names(attributes: dict[str, Any]) -> list[str]:
    return [name for name, value in attributes.items() if _holds_state(value)]


def _holds_state(value: Any) -> bool:
    return any(isinstance(leaf, Array | Stateful) for leaf in flatten(value)[0])


class Trace:
    """Arrays and modules' attributes change only when it is run. Other Python state changes as the function goes."""

    def __init__(
        self, finder: StateFinder, scalars: ScalarHistory | None = None, refreshes_escaped: bool = False
    ) -> None:
        self.finder = finder
        self.lifted: dict[int, LiftedArray] = {}
        self.host_inputs: list[HostInput] = []
        self.effects: list[tuple[Callable[[Any], object], FlatTree]] = []
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # These four are known once it has ended.
        self.result = FlatTree([None], None)
        self.assignments: list[tuple[Tracked, str, FlatTree]] = []
        self.escaped: list[tuple[Array, Node]] = []  # Arrays that it made and left somewhere, which need values.
        self.reason: str | None = None  # Why it stands for this call alone, and cannot be replayed.
        self._scalars, self._refreshes_escaped = scalars, refreshes_escaped
        self._assigned: dict[int, tuple[Tracked, dict[str, Any]]] = {}
        self._undos: list[Callable[[], None]] = []
        self._referred: list[Tracked] = []  # They last until this call has run, even if the function drops them.
        self._values: list[Any] = []

    @collector_paused
    def run(self, call: CallArguments, before_checking: Callable[[], None] = lambda: None) -> None:
        self._values = call.values
        for number, leaf in enumerate(call.values[1:]):
            if isinstance(leaf, Array):
                self._lift(leaf).arguments.append(number)
        shown = TracedArguments(call)
        try:
            self.finder.begin(call.values, call.args, shown.classes())
            with entered(self, self), using_mode("replace_constant", self._scalars and self._scalars.replacer()):
                self.result = self._flattened(result := call.values[0](*shown.args, **shown.kwargs))
        finally:
            self.finder.end()
            before_checking()
            self._undos = shown.pass_on_changes()
        written = [call.given[n] for each in self.lifted.values() if each.is_written for n in each.arguments]
        if any(map(self.finder.reads.has_met, [*written, *shown.copied_for_arrays()])):
            raise TraceError(
                "the function reaches one of its arguments by another name too, and that argument is or holds "
                "another library's array. Convert the array with pg.asarray before the call."
            )
        self.reason = self._python_change() or self._unrepeatable_value(shown)
        if self._undos and shown.is_returned(result):  # As in `state["w"] = w; return state`.
            self.result = FlatTree([shown.as_callers(result)], None)
        del shown, result
        self.conclude()
        check_lost_writes()

    def _python_change(self) -> str | None:
        if self._undos:
            return "it changes a list, a dict or a dataclass among its arguments"
        if self.finder.is_complete:
            changed = [read.name for read, _ in self.finder.reads.changes(self._values)]
            if changed := changed + self.finder.hidden.advanced_generators():
                return f"it changes {', '.join(list(dict.fromkeys(changed))[:3])}"
        return self.finder.doubt

    def _unrepeatable_value(self, shown: TracedArguments) -> str | None:
        """A replay can make arrays and trees anew, but no other object, nor find the caller's own list again."""
        reads, assigned = self.finder.reads, [x for _, values in self._assigned.values() for x in values.values()]
        for leaf in (*self.result.leaves, *flatten(assigned, keeps_types=True)[0]):
            is_known = isinstance(leaf, Array | NewArray | SymbolicNumber) or type(leaf) is Symbol or leaf is MISSING
            if not (is_known or is_constant(leaf) or reads.is_identified(leaf)):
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
        fresh: dict[int, NewArray] = {}
        self.assignments += [
            (owner, name, self._flattened(x, fresh) if self.reason is None else FlatTree([x], None))
            for owner, values in self._assigned.values()
            for name, x in values.items()
        ]
        self._assigned = {}
        if self._refreshes_escaped:
            self.escaped = self._survivors()
            return
        if self._survivors():
            gc.collect(0)  # The collector was paused, so any dead cycles that hold them are young.
            for holder in [x for x in self.made.values() if isinstance(x, ResidualHolder)]:
                with entered(self, self):
                    holder.move_residuals_to_arrays()
            self.escaped = self._survivors()
        if self.reason is None and self.escaped:
            # The steps on the host hold on to an optimizer that the function made and dropped.
            held = {id(x) for made in self.made.values() if isinstance(made, Tracked) for x in made._held()}
            self.escaped = [(array, node) for array, node in self.escaped if id(array) not in held]
            if self.escaped:
                self.reason = "it keeps the array from {}:{} for later".format(*self.escaped[0][1].source)

    def _survivors(self) -> list[tuple[Array, Node]]:
        """Those that depend on this trace's inputs. One example's value from inside a `vmap` never has any."""
        arrays = [(x, self.read(x)) for x in self.made.values() if isinstance(x, Array)]
        own = {*(each.placeholder for each in self.lifted.values()), *(node for _, node in self.host_inputs)}
        foreign: set[Node] = set()
        with lock:
            for node in ancestors([node for _, node in arrays]):
                if node not in own and (node.op is PLACEHOLDER or not foreign.isdisjoint(node.inputs)):
                    foreign.add(node)
                elif not own.isdisjoint(node.inputs):
                    own.add(node)
        return [(array, node) for array, node in arrays if node in own and node not in foreign]

    def undo(self, keeps_constants: bool) -> None:
        """Puts back the Python state that the function changed, or only that which now holds more than plain values."""
        for undo in self._undos:
            undo()
        for read, now in self.finder.reads.changes(self._values):
            if not (keeps_constants and all(map(is_constant, flatten(now)[0]))):
                read.restore()
        if not keeps_constants:
            self.finder.hidden.rewind_generators()

    def _flattened(self, tree: Any, fresh: dict[int, NewArray] | None = None) -> FlatTree:
        """With `fresh`, arrays keep their identities: an outside one stays itself, and one met twice is one."""
        leaves, structure = flatten(tree, keeps_types=True)
        for number, leaf in enumerate(leaves):
            if type(leaf) is Symbol:
                leaves[number] = SymbolicNumber(later(leaf))
            elif isinstance(leaf, Array) and fresh is None:
                leaves[number] = NewArray(leaf._value)
            elif isinstance(leaf, Array) and fresh is not None:
                leaves[number] = self._outside(leaf) or fresh.setdefault(id(leaf), NewArray(leaf._node))
        return FlatTree(leaves, structure)

    def _lift(self, array: Array) -> LiftedArray:
        if id(array) not in self.lifted:
            node = placeholder(array._node.type, array._node.device)
            self.lifted[id(array)] = LiftedArray(array, node, node)
        return self.lifted[id(array)]

    def _outside(self, array: Array) -> LiftedArray | None:
        return None if id(array) in self.made else self._lift(array)

    def reference(self, owner: Tracked) -> Callable[[], Any]:
        self._referred.append(owner)
        return (lambda: owner) if id(owner) in self.made else weakref.ref(owner)

    def owners(self) -> list[Tracked]:
        """The modules and optimizers from outside that the function used."""
        return [root.owner for root in self.finder.reads.roots.values() if root.owner is not None]

    def adopt(self, made: Any) -> None:
        self.made[id(made)] = made

    def read(self, array: Array) -> Node:
        if (each := self._outside(array)) is None:
            return array._node
        each.was_used = True
        return each.node

    def write(self, array: Array, node: Node) -> None:
        if (each := self._outside(array)) is None:
            array._node = node
        else:
            each.node, each.was_used = node, False

    def _list(self, owner: Tracked, names_in: Callable[[dict[str, Any]], list[str]]) -> dict[str, Any]:
        self.finder.listing(owner, names_in)
        merged = attributes_of(owner) | self.assigned_to(owner)
        present = {name: value for name, value in merged.items() if value is not MISSING}
        return {name: self.get_attribute(owner, name) for name in names_in(present)}

    def get_holders(self, owner: Tracked) -> dict[str, Any]:
        return dict(attributes_of(owner)) if id(owner) in self.made else self._list(owner, holder_names)

    def get_attribute(self, owner: Tracked, name: str) -> Any:
        if id(owner) in self.made:
            return object.__getattribute__(owner, name)
        assigned = self.assigned_to(owner)
        if name == "__dict__":
            listed = self._list(owner, list)
            return listed if assigned else attributes_of(owner)  # A write to the real one is found as any other is.
        if name not in assigned:
            self.finder.attribute(owner, name, sys._getframe(2))
            return object.__getattribute__(owner, name)
        if assigned[name] is MISSING:
            raise AttributeError(name)
        return assigned[name]

    def set_attribute(self, owner: Tracked, name: str, value: Any) -> None:
        if id(owner) in self.made:
            assign(owner, name, value)
        elif isinstance(value, Array) and attributes_of(owner).get(name) is value:
            self.finder.attribute(owner, name)
            self.assigned_to(owner).pop(name, None)  # `self.x += 1` ends by assigning the array that is already there.
        else:
            self._assigned.setdefault(id(owner), (owner, {}))[1][name] = value

    def assigned_to(self, owner: Tracked) -> dict[str, Any]:
        return self._assigned[id(owner)][1] if id(owner) in self._assigned else {}

    def depend_on(self, probe: Callable[[], object]) -> None:
        self.finder.probe(probe)

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node:
        self.host_inputs.append(HostInput(produce, node := placeholder(array_type, device)))
        return node

    def before_each_call(self, effect: Callable[[], object]) -> None:
        self.host_inputs.append(HostInput(effect, None))

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None:
        self.effects.append((effect, self._flattened(tree)))
