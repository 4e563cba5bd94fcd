"""The names that modules have given their parameters, by which an optimizer tells whose a gradient is."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

_MAX_NAMINGS_OF_AN_ARRAY = 32


class Naming:
    """One module's parameters by name. It holds them weakly, and outlives a module as brief as `model[1:]`."""

    def __init__(self, arrays: Mapping[str, Any], text: str) -> None:
        self.references = {name: weakref.ref(array) for name, array in arrays.items()}
        self.text = text  # The names, joined.

    def arrays(self) -> dict[str, Any]:
        """With `None` for one that has been freed."""
        return {name: reference() for name, reference in self.references.items()}


# By an array's id: the reference that removes the entry, and the array's namings by their text and its name there.
_known: dict[int, tuple[weakref.ref[Any], dict[tuple[str, str], Naming]]] = {}


def _namings_of(array: Any) -> dict[tuple[str, str], Naming]:
    if (key := id(array)) not in _known:
        forget = _known.pop
        _known[key] = weakref.ref(array, lambda _: forget(key, None)), {}
    return _known[key][1]


def named(arrays: dict[str, Any]) -> dict[str, Any]:
    """Notes a module's parameters. Gives them back, under the very strings that it gave for them the last time."""
    if not arrays:
        return arrays
    text, (first_name, first) = "\0".join(arrays), next(iter(arrays.items()))
    naming = _namings_of(first).get((text, first_name))
    if naming is None or any(naming.references[name]() is not array for name, array in arrays.items()):
        naming = Naming(arrays, text)
    for name, array in arrays.items():
        namings = _namings_of(array)
        namings[naming.text, name] = naming
        if len(namings) > _MAX_NAMINGS_OF_AN_ARRAY:
            namings.pop(next(iter(namings)), None)
    return naming.arrays()


def namings_with(arrays: Iterable[Any]) -> list[Naming]:
    """Those that hold any of the arrays."""
    return list(dict.fromkeys(x for array in arrays if id(array) in _known for x in [*_known[id(array)][1].values()]))
