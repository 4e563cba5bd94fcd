"""Runs a function once on placeholders, and notes all the outside state that it reads and writes."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import MISSING, Tracked, assign, attributes_of, entered
from parigrad.core.devices import Device
from parigrad.core.node import ArrayType
from parigrad.core.trees import Stateful, flatten
from parigrad.ops.registry import Node
from parigrad.ops.sources import placeholder
from parigrad.transforms.containers import Containers, Place
from parigrad.transforms.keys import Key, value_key


@dataclass(eq=False)
class Cell:
    """An outside array as the function sees it: an argument, state that it reached by itself, or both."""

    array: Array
    start: Node
    now: Node
    arguments: list[int] = field(default_factory=list)
    reached: bool = False


class HostInput(NamedTuple):
    """A step on the host before each call. If it has a node, it gives that node's values."""

    produce: Callable[[], Any]
    node: Node | None


class Snapshot(NamedTuple):
    """A tree as it was at one moment, with a node in place of each array."""

    leaves: list[Any]
    structure: Hashable


def mutable_containers(value: Any) -> Iterator[list[Any] | dict[Any, Any]]:
    """The lists and dicts in a tree, which can change with no attribute being set."""
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from mutable_containers(item)


def holder_names(attributes: dict[str, Any]) -> list[str]:
    return [name for name, value in attributes.items() if _holds_state(value)]


def _holds_state(value: Any) -> bool:
    return any(isinstance(leaf, Array | Stateful) for leaf in flatten(value)[0])


class Trace:
    def __init__(self) -> None:
        self.cells: dict[int, Cell] = {}
        self.seen: dict[int, tuple[Tracked, dict[str, Any]]] = {}  # The attributes read, by object.
        # For an object whose attributes were listed, how, and the names that this gave.
        self.listed: dict[int, tuple[Callable[[dict[str, Any]], list[str]], list[str]]] = {}
        self.probes: list[tuple[Callable[[], object], Key]] = []
        self.assigned: dict[int, tuple[Tracked, dict[str, Any]]] = {}
        self.host_inputs: list[HostInput] = []
        self.effects: list[tuple[Callable[[Any], object], Snapshot]] = []
        self.refills: list[tuple[Callable[[Any], object], Snapshot]] = []  # The effects that change state.
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stand_ins: dict[int, tuple[Array, Cell]] = {}
        self._containers = Containers()

    def run(self, f: Callable[[], Any]) -> Snapshot:
        """Gives what `f` returned. What it put in the lists and dicts of attributes is put there at each call."""
        with entered(self, self):
            try:
                result = self.snapshot(f())
                self._plan_edits()
                return result
            finally:
                self._containers.undo()
                self._containers = Containers()

    def _plan_edits(self) -> None:
        assigned = [(Place(owner, name), x) for owner, values in self.assigned.values() for name, x in values.items()]
        edits, values = self._containers.edits(assigned, lambda x: id(x) in self.made or id(x) in self._stand_ins)
        for place in edits.assigned:
            del self.assigned[id(place.owner)][1][place.name]
        if edits.refilled or edits.assigned:
            self.before_each_call(edits.find)
            self.refills.append((edits.apply, self.snapshot(values)))

    def argument(self, number: int, array: Array) -> Array:
        """A stand-in, so that the same array reached another way can be told from the argument."""
        cell = self._cell(array)
        cell.arguments.append(number)
        stand_in = Array(cell.start)
        self._stand_ins[id(stand_in)] = stand_in, cell
        return stand_in

    def snapshot(self, tree: Any) -> Snapshot:
        leaves, structure = flatten(tree)
        return Snapshot([leaf._value if isinstance(leaf, Array) else leaf for leaf in leaves], structure)

    def _cell(self, array: Array) -> Cell:
        if id(array) not in self.cells:
            start = placeholder(array._node.type, array._node.device)
            self.cells[id(array)] = Cell(array, start, start)
        return self.cells[id(array)]

    def _outside(self, array: Array) -> Cell | None:
        if id(array) in self._stand_ins:
            return self._stand_ins[id(array)][1]
        if id(array) in self.made:
            return None
        cell = self._cell(array)
        cell.reached = True
        return cell

    def original(self, array: Array) -> Array:
        return self._stand_ins[id(array)][1].array if id(array) in self._stand_ins else array

    def adopt(self, made: Any) -> None:
        self.made[id(made)] = made

    def read(self, array: Array) -> Node:
        cell = self._outside(array)
        return array._node if cell is None else cell.now

    def write(self, array: Array, node: Node) -> None:
        if (cell := self._outside(array)) is None:
            array._node = node
        else:
            cell.now = node

    def _see(self, owner: Tracked, name: str) -> None:
        seen = self.seen.setdefault(id(owner), (owner, {}))[1]
        if name not in seen:
            seen[name] = attributes_of(owner).get(name, MISSING)
            self._containers.note(Place(owner, name), seen[name])

    def _list(self, owner: Tracked, names_in: Callable[[dict[str, Any]], list[str]]) -> dict[str, Any]:
        actual = attributes_of(owner)
        self.seen.setdefault(id(owner), (owner, {}))
        if names_in is list or id(owner) not in self.listed:
            self.listed[id(owner)] = names_in, names_in(actual)
        assigned = self.assigned.get(id(owner), (owner, {}))[1]
        present = {name: value for name, value in (actual | assigned).items() if value is not MISSING}
        return {name: self.get_attribute(owner, name) for name in names_in(present)}

    def get_holders(self, owner: Tracked) -> dict[str, Any]:
        return dict(attributes_of(owner)) if id(owner) in self.made else self._list(owner, holder_names)

    def get_attribute(self, owner: Tracked, name: str) -> Any:
        if id(owner) in self.made:
            return object.__getattribute__(owner, name)
        if name == "__dict__":
            return self._list(owner, list)
        assigned = self.assigned.get(id(owner), (owner, {}))[1]
        if name not in assigned:
            self._see(owner, name)
            return object.__getattribute__(owner, name)
        if assigned[name] is MISSING:
            raise AttributeError(name)
        return assigned[name]

    def set_attribute(self, owner: Tracked, name: str, value: Any) -> None:
        if id(owner) in self.made:
            assign(owner, name, value)
            return
        assigned = self.assigned.setdefault(id(owner), (owner, {}))[1]
        if isinstance(value, Array) and self.seen.get(id(owner), (owner, {}))[1].get(name) is value:
            assigned.pop(name, None)  # `self.x += 1` ends by assigning the array that is already there.
        else:
            assigned[name] = value

    def assigned_to(self, owner: Tracked) -> dict[str, Any]:
        return self.assigned.get(id(owner), (owner, {}))[1]

    def depend_on(self, probe: Callable[[], object]) -> None:
        with entered(None, None):
            self.probes.append((probe, value_key(probe())))

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node:
        self.host_inputs.append(HostInput(produce, node := placeholder(array_type, device)))
        return node

    def before_each_call(self, effect: Callable[[], object]) -> None:
        self.host_inputs.append(HostInput(effect, None))

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None:
        self.effects.append((effect, self.snapshot(tree)))
