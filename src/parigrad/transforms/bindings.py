"""Finds, at each call, the arrays that a trace's placeholders stand for, or finds that the trace no longer applies."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import MISSING, Tracked, attribute_changes, version_of
from parigrad.core.trees import Stateful, flatten
from parigrad.transforms.trace import Cell, Trace


def value_key(value: Any) -> Hashable:
    """Equal for two values only if a function cannot tell them apart: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    if isinstance(value, Stateful):
        return type(value), _Identity(value._identity())
    if isinstance(value, slice):
        return slice, value_key(value.start), value_key(value.stop), value_key(value.step)
    if isinstance(value, set):
        return set, frozenset(value)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@dataclass
class _Watched:
    """The attributes of one object as a trace saw them. An array among the leaves is its cell's number, or `None`."""

    owner: Tracked
    version: int
    names: list[str] | None
    attributes: dict[str, tuple[Hashable, list[Any]]]


def _attributes_of(owner: Tracked) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__")


class Bindings:
    def __init__(self, trace: Trace) -> None:
        cells = list(trace.cells.values())
        numbers = {id(cell.array): number for number, cell in enumerate(cells) if cell.reached}
        self._types = [(cell.start.shape, cell.start.dtype, cell.start.device) for cell in cells]
        self._written = [number for number, cell in enumerate(cells) if cell.now is not cell.start]
        self._arguments = [
            (number, cell.arguments, cell.reached) for number, cell in enumerate(cells) if cell.arguments
        ]
        self._changes = attribute_changes()
        self._watched: list[_Watched] = []
        self._homes: dict[int, list[tuple[Tracked, str, int]]] = {}
        for key, (owner, seen) in trace.seen.items():
            attributes = {}
            for name, value in seen.items():
                leaves, structure = flatten(value)
                attributes[name] = (
                    structure,
                    [numbers.get(id(x)) if isinstance(x, Array) else value_key(x) for x in leaves],
                )
                for place, leaf in enumerate(leaves):
                    if id(leaf) in numbers:
                        self._homes.setdefault(numbers[id(leaf)], []).append((owner, name, place))
            names = list(_attributes_of(owner)) if key in trace.listed else None
            self._watched.append(_Watched(owner, version_of(owner), names, attributes))
        # An array held in an attribute is held weakly here. If it dies once replaced, the function cannot have
        # reached it any other way, and from then on the cell follows the attribute.
        self._arrays: list[Callable[[], Any]] = [self._reference(number, cell) for number, cell in enumerate(cells)]
        self._following: set[int] = set()

    def _reference(self, number: int, cell: Cell) -> Callable[[], Any]:
        if number in self._homes:
            return weakref.ref(cell.array)
        array = cell.array if cell.reached else None
        return lambda: array

    def resolve(self, arguments: Sequence[Array]) -> list[Array] | None:
        """Each cell's array, or `None` if the function must be traced anew."""
        if self._changes != attribute_changes() and not self._attributes_hold():
            return None
        arrays = [reference() for reference in self._arrays]
        for number, places, reached in self._arguments:
            if not reached:
                arrays[number] = arguments[places[0]]
            if any(arguments[place] is not arrays[number] for place in places):
                return None
        for array, (shape, dtype, device) in zip(arrays, self._types, strict=True):
            if (
                array is None
                or (node := array._node).shape != shape
                or node.dtype is not dtype
                or node.device is not device
            ):
                return None
        if self._written and len(set(identities := list(map(id, arrays)))) < len(arrays):
            # Cells were traced as distinct arrays, which matters only where one of them is written.
            return None if any(identities.count(identities[number]) > 1 for number in self._written) else arrays
        return arrays

    def _attributes_hold(self) -> bool:
        changes = attribute_changes()
        for watched in self._watched:
            if (version := version_of(watched.owner)) != watched.version:
                if not self._object_holds(watched):
                    return False
                watched.version = version
        self._changes = changes
        return True

    def _object_holds(self, watched: _Watched) -> bool:
        actual = _attributes_of(watched.owner)
        if watched.names is not None and watched.names != list(actual):
            return False
        for name, (structure, expected) in watched.attributes.items():
            leaves, present = flatten(actual.get(name, MISSING))
            if present != structure:
                return False
            for leaf, known in zip(leaves, expected, strict=True):
                if not isinstance(leaf, Array):
                    if value_key(leaf) != known:
                        return False
                elif known is not None and not (type(known) is int and self._follow(known, leaf)):
                    return False
        return True

    def _follow(self, number: int, array: Array) -> bool:
        if (bound := self._arrays[number]()) is array:
            return True
        if bound is not None and number not in self._following:
            return False
        for owner, name, place in self._homes[number]:  # Attributes that were tied must still be.
            leaves = flatten(_attributes_of(owner).get(name))[0]
            if place >= len(leaves) or leaves[place] is not array:
                return False
        self._following.add(number)
        self._arrays[number] = weakref.ref(array)
        return True
