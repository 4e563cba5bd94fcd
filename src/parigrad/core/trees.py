"""Pytrees: nested tuples, lists, dicts and dataclasses, flattened into leaves and put together again."""

import dataclasses
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from parigrad.core.classes import instance_dict, per_class, slots_of
from parigrad.core.errors import DTypeError, ShapeError


class Stateful:
    """The protocol by which modules and optimizers join pytrees: a leaf that holds named arrays."""

    __slots__ = ()

    def _identity(self) -> object:
        """The object by which `compile` tells this one from others."""
        return self

    def _trainable(self) -> dict[str, Any]:
        """The arrays that `grad` differentiates."""
        return {}

    def _state(self) -> dict[str, Any]:
        """Every array held."""
        return {}

    def _held(self) -> list[Any]:
        """Every array that it keeps alive."""
        return list(self._state().values())


def check_state_dict(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise DTypeError(
            f"load_state_dict needs a dict of arrays, not a {type(state).__name__}. Pass what state_dict() gave, or "
            "for a file, pg.load(path)."
        )


class Record(NamedTuple):
    """How an instance is put together again, with none of its own code: first its fields, then any items of a dict."""

    kind: type
    fields: int
    items_are_fields: bool = False  # The idiom `self.__dict__ = self`.


class Parts(NamedTuple):
    """One level of a pytree."""

    kind: Any
    keys: tuple[Any, ...] | None
    items: Sequence[Any]


def _sequence_parts(tree: Any) -> Parts:
    return Parts(type(tree), None, tuple(tree))


def _dict_parts(tree: Any) -> Parts:
    entries = dict(tree.items())
    return Parts(dict, tuple(entries), tuple(entries.values()))


def _record_parts(tree: Any) -> Parts:
    own = instance_dict(tree)
    fields = {} if own is None or own is tree else dict(own)
    fields |= {name: getattr(tree, name) for name in slots_of(type(tree)) if hasattr(tree, name)}
    if isinstance(tree, defaultdict):
        fields["default_factory"] = tree.default_factory
    entries = [*fields.items(), *(_dict_base(type(tree)).items(tree) if isinstance(tree, dict) else ())]
    record = Record(type(tree), len(fields), own is tree)
    return Parts(record, tuple([key for key, _ in entries]), [item for _, item in entries])


def _dict_base(kind: type) -> Any:
    return OrderedDict if issubclass(kind, OrderedDict) else dict


@per_class
def _splitter(kind: type, keeps_types: bool) -> Callable[[Any], Parts] | None:
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return _sequence_parts
    if issubclass(kind, Stateful):
        return None
    if issubclass(kind, Mapping) and (not keeps_types or kind is dict or kind is types.MappingProxyType):
        return _dict_parts
    return _record_parts if issubclass(kind, Mapping) or dataclasses.is_dataclass(kind) else None


def parts_of(tree: Any, keeps_types: bool = False) -> Parts | None:
    """`None` for a leaf."""
    split = _splitter(type(tree), keeps_types)
    return None if split is None else split(tree)


def assembled(kind: Any, keys: tuple[Any, ...] | None, items: Sequence[Any]) -> Any:
    if keys is None:
        return kind(items) if kind is tuple or kind is list else kind(*items)
    made = {} if kind is dict else (dict if issubclass(kind.kind, dict) else object).__new__(kind.kind)
    _fill(made, kind, keys, items)
    return made


def _fill(container: Any, kind: Any, keys: tuple[Any, ...], items: Sequence[Any]) -> None:
    entries = zip(keys, items, strict=True)
    if kind is dict:
        container.update(entries)
        return
    if kind.items_are_fields:
        object.__setattr__(container, "__dict__", container)
    for number, (key, item) in enumerate(entries):
        if number >= kind.fields:
            _dict_base(kind.kind).__setitem__(container, key, item)
        elif key in slots_of(kind.kind) or (key == "default_factory" and isinstance(container, defaultdict)):
            object.__setattr__(container, key, item)
        else:
            vars(container)[key] = item


def refill(container: Any, parts: Parts) -> None:
    """Gives a list, a dict or a record other contents."""
    if parts.keys is None:
        container[:] = parts.items
        return
    if isinstance(container, dict):
        _dict_base(type(container)).clear(container)
    (instance_dict(container) or {}).clear()
    _fill(container, parts.kind, parts.keys, parts.items)


def flatten(tree: Any, keeps_types: bool = False) -> tuple[list[Any], Hashable]:
    """A pytree's leaves in order, and its structure, which is hashable. Whatever is not a container is a leaf.

    Any mapping comes back as a plain dict, unless `keeps_types` asks for its own class and fields.
    """
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves, keeps_types, ())


def _describe(tree: Any, leaves: list[Any], keeps_types: bool, above: tuple[int, ...]) -> Hashable:
    kind: Any = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tuple([_describe(item, leaves, keeps_types, above) for item in tree])
    if (split := _splitter(kind, keeps_types)) is None or id(tree) in above:  # A record may point back at its parent.
        leaves.append(tree)
        return None
    kind, keys, items = split(tree)
    above += (id(tree),)
    return kind, keys, tuple([_describe(item, leaves, keeps_types, above) for item in items])


def flatten_up_to(structure: Any, tree: Any, mismatch: str, spreads: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of a pytree that must be like `structure`, whatever the order of its dicts' keys.

    A value for which `spreads` holds stands for every leaf below its place.
    """
    if structure is None:
        return [tree]
    (_, keys, children), parts = structure, parts_of(tree)
    if spreads is not None and spreads(tree):
        items = [tree] * len(children)
    elif keys is not None and isinstance(tree, Mapping) and set(tree) == set(keys):
        items = [tree[key] for key in keys]
    elif keys is not None and parts is not None and parts.keys == keys:
        items = list(parts.items)
    elif keys is None and isinstance(tree, tuple | list) and len(tree) == len(children):
        items = list(tree)
    else:
        raise ShapeError(mismatch)
    return [
        x for child, item in zip(children, items, strict=True) for x in flatten_up_to(child, item, mismatch, spreads)
    ]


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    return next(iter(leaves)) if structure is None else _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    return assembled(kind, keys, [_build(child, leaves) for child in children])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
