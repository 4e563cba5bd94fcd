"""Functions on pytrees, as in `jax.tree`: `None` has no leaves, and a dict's leaves come in the order of its keys."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.trees import Parts, assembled, parts_of

__all__ = ["flatten", "leaves", "map", "unflatten"]

IsLeaf = Callable[[Any], bool] | None


@dataclasses.dataclass(frozen=True)
class TreeDef:
    """A pytree without its leaves."""

    kind: Any  # `None` for a leaf.
    keys: tuple[Any, ...] | None = None
    children: tuple["TreeDef", ...] = ()

    @property
    def num_leaves(self) -> int:
        return 1 if self.kind is None else sum(child.num_leaves for child in self.children)


def _parts(tree: Any) -> Parts | None:
    if tree is None:
        return Parts(type(None), None, ())
    if (parts := parts_of(tree)) is not None and parts.kind is dict:
        with contextlib.suppress(TypeError):  # Keys that have no order keep their own.
            keys = tuple(sorted(tree))
            return Parts(dict, keys, [tree[key] for key in keys])
    return parts


def _describe(tree: Any, found: list[Any], is_leaf: IsLeaf) -> TreeDef:
    if (is_leaf is not None and is_leaf(tree)) or (parts := _parts(tree)) is None:
        found.append(tree)
        return TreeDef(None)
    return TreeDef(parts.kind, parts.keys, tuple(_describe(item, found, is_leaf) for item in parts.items))


def _build(treedef: TreeDef, values: Iterator[Any]) -> Any:
    if treedef.kind is None:
        return next(values)
    if treedef.kind is type(None):
        return None
    return assembled(treedef.kind, treedef.keys, [_build(child, values) for child in treedef.children])


def _outline(kind: Any, keys: tuple[Any, ...] | None, count: int) -> str:
    if kind is type(None):
        return "None"
    return f"a {getattr(kind, 'kind', kind).__name__} of {count if keys is None else list(keys)}"


def _up_to(treedef: TreeDef, tree: Any, path: str) -> Iterator[Any]:
    """What `tree` has at the place of each leaf."""
    if treedef.kind is None:
        yield tree
        return
    parts, count = _parts(tree), len(treedef.children)
    if parts is None or (parts.kind, {*(parts.keys or ())}, len(parts.items)) != (
        treedef.kind,
        {*(treedef.keys or ())},
        count,
    ):
        found = f"a {type(tree).__name__}" if parts is None else _outline(parts.kind, parts.keys, len(parts.items))
        raise ShapeError(
            f"tree.map: at tree{path}, the first pytree has {_outline(treedef.kind, treedef.keys, count)} and another "
            f"has {found}. Give them the same structure."
        )
    items = dict(zip(parts.keys or range(count), parts.items, strict=True))
    for key, child in zip(treedef.keys or range(count), treedef.children, strict=True):
        yield from _up_to(child, items[key], f"{path}[{key!r}]")


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """The leaves of a pytree, and its structure, which can be compared and hashed."""
    found: list[Any] = []
    return found, _describe(tree, found, is_leaf)


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """The pytree that has these leaves, and a structure that `flatten` gave."""
    if not isinstance(treedef, TreeDef):
        raise DTypeError(f"tree.unflatten takes the structure first, not a {type(treedef).__name__}.")
    if len(values := list(leaves)) != treedef.num_leaves:
        raise ArgumentError(f"tree.unflatten: the structure has {treedef.num_leaves} leaves, but got {len(values)}.")
    return _build(treedef, iter(values))


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of a pytree. `is_leaf` may say that a container, or `None`, is one."""
    return flatten(tree, is_leaf)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A pytree like `tree`, of `f` applied to each leaf and to what the other pytrees have in its place."""
    if not callable(f):
        raise DTypeError(f"tree.map takes the function first, not a {type(f).__name__}.")
    found, treedef = flatten(tree, is_leaf)
    others = [list(_up_to(treedef, other, "")) for other in rest]
    return _build(treedef, iter([f(*values) for values in zip(found, *others, strict=True)]))


def __dir__() -> list[str]:
    return __all__
