"""Redoes at each call what a traced function did to the lists and dicts in attributes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import Tracked, assign, attributes_of
from parigrad.core.trees import flatten, map_leaves


@dataclass(eq=False)
class Place:
    """An attribute, and the keys that lead into it. A trace still applies when equal objects take these places."""

    owner: Tracked
    name: str
    keys: tuple[Any, ...] = ()

    def child(self, key: Any) -> "Place":
        return Place(self.owner, self.name, (*self.keys, key))

    def address(self) -> tuple[Any, ...]:
        return id(self.owner), self.name, self.keys

    def occupant(self) -> Any:
        value = attributes_of(self.owner)[self.name]
        for key in self.keys:
            value = value[key]
        return value


@dataclass(eq=False)
class _Itself:
    """Hides an array from the trace, which would give back a new one with its value."""

    array: Array


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _identities(container: Any) -> list[Any]:
    return [(key, id(item)) for key, item in _entries(container)]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


class Edits:
    """New contents for containers, and new containers for attributes."""

    def __init__(self) -> None:
        self.refilled: list[Place] = []
        self.assigned: list[Place] = []
        self.sources: list[Place] = []
        self._found: dict[Place, Any] = {}

    def find(self) -> None:
        """Runs before the call, which may assign to the attributes that the places start from."""
        self._found = {place: place.occupant() for place in (*self.refilled, *self.sources)}

    def apply(self, values: tuple[list[Any], list[Any]]) -> None:
        found, self._found = self._found, {}
        contents, assigned = map_leaves(
            lambda x: found[x] if type(x) is Place else x.array if type(x) is _Itself else x, values
        )
        for place, items in zip(self.refilled, contents, strict=True):
            _refill(found[place], items)
        for place, value in zip(self.assigned, assigned, strict=True):
            assign(place.owner, place.name, value)


class Containers:
    """The attributes that a trace read, as they were before it."""

    def __init__(self) -> None:
        self.occupants: dict[tuple[Any, ...], Any] = {}
        self.homes: dict[int, Place] = {}
        self.copies: dict[int, tuple[Any, Any]] = {}

    def note(self, place: Place, value: Any) -> None:
        if not isinstance(value, Array | list | tuple | dict):
            return
        self.occupants[place.address()] = value
        self.homes.setdefault(id(value), place)
        if isinstance(value, list | dict):
            self.copies.setdefault(id(value), (value, value.copy()))
        if not isinstance(value, Array):
            for key, item in _entries(self.copies.get(id(value), (value, value))[1]):
                self.note(place.child(key), item)

    def _changed(self) -> list[tuple[Any, Any]]:
        return [(now, before) for now, before in self.copies.values() if _identities(now) != _identities(before)]

    def undo(self) -> None:
        for container, before in self._changed():
            _refill(container, before)

    def edits(
        self, assigned: list[tuple[Place, Any]], is_new: Callable[[Array], bool]
    ) -> tuple[Edits, tuple[list[Any], list[Any]]]:
        """Gives the values for `Edits.apply` too. In them, whatever must keep its identity is replaced by its place.

        Of the assigned attributes, it takes on those that were given a container.
        """
        edits, changed = Edits(), [now for now, _ in self._changed()]
        stored = flatten([[list(_entries(x)) for x in changed], [value for _, value in assigned]])[0]
        marker = _Marker(self, edits.sources, is_new, any(isinstance(x, Array) and is_new(x) for x in stored))
        held = [(place, value) for place, value in assigned if isinstance(value, list | tuple | dict)]
        edits.refilled = [self.homes[id(container)] for container in changed]
        edits.assigned = [place for place, _ in held]
        return edits, (
            list(map(marker.contents, changed, edits.refilled)),
            [marker.marked(value, place, marker.stores_arrays) for place, value in held],
        )


@dataclass
class _Marker:
    """Copies a tree, with a place for each part that was there before the trace. It lists those in `sources`."""

    known: Containers
    sources: list[Place]
    is_new: Callable[[Array], bool]
    stores_arrays: bool

    def marked(self, value: Any, place: Place, slides: bool) -> Any:
        home = self.known.homes.get(id(value))
        stays = self.known.occupants.get(place.address()) is value
        if home is not None and (stays or not slides):
            self.sources.append(place if stays else home)
            return self.sources[-1]
        if isinstance(value, Array):
            return value if home is not None or self.is_new(value) else _Itself(value)
        if isinstance(value, dict) or type(value) in (list, tuple):
            return self.contents(value, place)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*self.contents(value, place))
        return value

    def contents(self, container: Any, place: Place) -> Any:
        # In a sliding window, arrays that moved along as themselves would need a new trace at every call.
        before = self.known.occupants.get(place.address(), container)
        before = self.known.copies.get(id(before), (before, before))[1]
        slides = self.stores_arrays and isinstance(before, list | tuple | dict) and len(before) == len(container)
        items = {key: self.marked(item, place.child(key), slides) for key, item in _entries(container)}
        return items if isinstance(container, dict) else (tuple if type(container) is tuple else list)(items.values())
