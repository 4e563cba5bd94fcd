"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from parigrad.core.errors import DTypeError


class Stateful:
    """The protocol by which modules and optimizers join trees: a leaf that holds named arrays."""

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


def check_state_dict(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise DTypeError(
            f"load_state_dict needs a dict of arrays, not a {type(state).__name__}. Pass what state_dict() gave, or "
            "for a file, pg.load(path)."
        )


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves in order, and a description of the rest. Whatever is not a container is a leaf."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(tree: Any, leaves: list[Any]) -> Hashable:
    kind: Any = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, None, tuple([_describe(item, leaves) for item in tree])
    if kind is dict or (isinstance(tree, Mapping) and not isinstance(tree, Stateful)):
        items = list(tree.items())
        return dict, tuple([key for key, _ in items]), tuple([_describe(item, leaves) for _, item in items])
    leaves.append(tree)
    return None


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    return next(iter(leaves)) if structure is None else _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind(*items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
