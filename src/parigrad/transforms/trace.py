"""Runs a function once on placeholders, and notes all the outside state that it reads and writes."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import MISSING, Tracked, assign
from parigrad.core.devices import Device
from parigrad.core.node import ArrayType
from parigrad.core.trees import flatten
from parigrad.ops.registry import Node
from parigrad.ops.sources import placeholder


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


class Trace:
    def __init__(self) -> None:
        self.cells: dict[int, Cell] = {}
        self.seen: dict[int, tuple[Tracked, dict[str, Any]]] = {}  # The attributes read, by object.
        self.listed: set[int] = set()  # Objects whose whole set of attributes was read.
        self.assigned: dict[int, tuple[Tracked, dict[str, Any]]] = {}
        self.host_inputs: list[HostInput] = []
        self.effects: list[tuple[Callable[[Any], object], Snapshot]] = []
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stand_ins: dict[int, tuple[Array, Cell]] = {}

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

    def get_attribute(self, owner: Tracked, name: str) -> Any:
        if id(owner) in self.made:
            return object.__getattribute__(owner, name)
        actual = object.__getattribute__(owner, "__dict__")
        seen = self.seen.setdefault(id(owner), (owner, {}))[1]
        assigned = self.assigned.get(id(owner), (owner, {}))[1]
        if name == "__dict__":
            self.listed.add(id(owner))
            seen.update(actual)
            return {key: value for key, value in (actual | assigned).items() if value is not MISSING}
        if name not in assigned:
            seen[name] = actual.get(name, MISSING)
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

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node:
        self.host_inputs.append(HostInput(produce, node := placeholder(array_type, device)))
        return node

    def before_each_call(self, effect: Callable[[], object]) -> None:
        self.host_inputs.append(HostInput(effect, None))

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None:
        self.effects.append((effect, self.snapshot(tree)))
