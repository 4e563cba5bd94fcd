"""Finds, at each call, the arrays that a trace's placeholders stand for, or finds that the trace no longer applies."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import MISSING, Tracked, attribute_changes, attributes_of, version_of
from parigrad.core.trees import flatten
from parigrad.transforms.keys import value_key
from parigrad.transforms.trace import Trace, mutable_containers


@dataclass
class _Watched:
    """The attributes of one object as a trace saw them. An array among the leaves is its cell's number, or `None`."""

    owner: Tracked
    listed: tuple[Callable[[dict[str, Any]], list[str]], list[str]] | None
    attributes: dict[str, tuple[Hashable, list[Any]]]
    version: int | None = None  # At which they last held. Another thread may have changed them during the trace.


class Bindings:
    def __init__(self, trace: Trace) -> None:
        cells = list(trace.cells.values())
        numbers = {id(cell.array): number for number, cell in enumerate(cells) if cell.reached}
        self._types = [(n, cell.start.shape, cell.start.dtype, cell.start.device) for n, cell in enumerate(cells)]
        # Cells are traced as distinct arrays. That matters to a write, and to the gradient of a tied parameter.
        self._distinct = [number for number, cell in enumerate(cells) if cell.reached or cell.now is not cell.start]
        self._arguments = [
            (number, cell.arguments, cell.reached) for number, cell in enumerate(cells) if cell.arguments
        ]
        self._probes = trace.probes
        self._changes: int | None = None
        self._watched: list[_Watched] = []
        self._mutable: list[tuple[_Watched, str]] = []  # Attributes with lists or dicts, checked at every call.
        self._homes: dict[int, list[tuple[Tracked, str, int]]] = {}
        for key, (owner, seen) in trace.seen.items():
            watched = _Watched(owner, trace.listed.get(key), {})
            self._watched.append(watched)
            for name, value in seen.items():
                leaves, structure = flatten(value)
                expected = [numbers.get(id(x)) if isinstance(x, Array) else value_key(x) for x in leaves]
                watched.attributes[name] = structure, expected
                if next(mutable_containers(value), None) is not None:
                    self._mutable.append((watched, name))
                for place, leaf in enumerate(leaves):
                    if id(leaf) in numbers:
                        self._homes.setdefault(numbers[id(leaf)], []).append((owner, name, place))
        # An array held in an attribute is held weakly here. If it dies once replaced, the function cannot have
        # reached it any other way, and from then on the cell follows the attribute.
        self._weak = {number: weakref.ref(cells[number].array) for number in self._homes}
        self._held: list[Any] = [
            cell.array if cell.reached and number not in self._homes else None for number, cell in enumerate(cells)
        ]
        self._following: set[int] = set()

    def resolve(self, arguments: Sequence[Array]) -> list[Array] | None:
        """Each cell's array, or `None` if the function must be traced anew."""
        if self._changes != attribute_changes() and not self._attributes_hold():
            return None
        for watched, name in self._mutable:
            if not self._attribute_holds(watched, name):
                return None
        for probe, key in self._probes:
            if value_key(probe()) != key:
                return None
        arrays = self._held.copy()
        for number, reference in self._weak.items():
            arrays[number] = reference()
        for number, places, reached in self._arguments:
            if not reached:
                arrays[number] = arguments[places[0]]
            for place in places:
                if arguments[place] is not arrays[number]:
                    return None
        for number, shape, dtype, device in self._types:
            if (
                (array := arrays[number]) is None
                or (node := array._node).shape != shape
                or node.dtype is not dtype
                or node.device is not device
            ):
                return None
        # Only arguments and followed attributes can be other arrays than those that were traced.
        if self._distinct and (self._arguments or self._following) and not self._are_distinct(arrays):
            return None
        return arrays

    def _are_distinct(self, arrays: list[Array]) -> bool:
        if len(set(map(id, arrays))) == len(arrays):
            return True
        uses = Counter(map(id, arrays))
        return all(uses[id(arrays[number])] == 1 for number in self._distinct)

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
        if watched.listed is not None:
            names_in, names = watched.listed
            if names_in(attributes_of(watched.owner)) != names:
                return False
        return all(self._attribute_holds(watched, name) for name in watched.attributes)

    def _attribute_holds(self, watched: _Watched, name: str) -> bool:
        structure, expected = watched.attributes[name]
        leaves, present = flatten(attributes_of(watched.owner).get(name, MISSING))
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
        if (bound := self._weak[number]()) is array:
            return True
        if bound is not None and number not in self._following:
            return False
        for owner, name, place in self._homes[number]:  # Attributes that were tied must still be.
            leaves = flatten(attributes_of(owner).get(name))[0]
            if place >= len(leaves) or leaves[place] is not array:
                return False
        self._following.add(number)
        self._weak[number] = weakref.ref(array)
        return True
