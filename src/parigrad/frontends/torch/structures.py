"""The containers of a model's arguments and results, taken apart and put together again with none of their own code."""

import enum
import types
from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from parigrad.arrays.array import Array
from parigrad.core.errors import DTypeError
from parigrad.core.trees import Parts, Record, Stateful, assembled, parts_of

_NOT_CONTAINERS = (
    type, enum.Enum, types.FunctionType, types.ModuleType, torch.Tensor, torch.nn.Module, torch.SymInt, torch.SymFloat,
    torch.SymBool, Stateful, Array,
)  # fmt: skip


def opened(value: Any) -> Parts | None:
    if isinstance(value, torch.Size):
        return Parts(tuple, None, tuple(value))
    if hasattr(kind := type(value), "n_sequence_fields"):  # What `torch.max` and its kin return.
        return Parts(namedtuple(kind.__name__, kind.__match_args__), None, tuple(value))
    if (parts := parts_of(value, keeps_types=True)) is not None:
        return parts
    if isinstance(value, _NOT_CONTAINERS) or not (fields := getattr(value, "__dict__", None)):
        return None
    if type(value).__new__ is not object.__new__:  # Its fields may not be all that it holds.
        return None
    return Parts(Record(type(value), len(fields)), tuple(fields), list(fields.values()))


def taken_apart(value: Any) -> tuple[list[Any], Hashable, list[Any]]:
    """As `trees.flatten`, but it looks into any object, such as a KV cache. It also lists the mutable containers."""
    leaves: list[Any] = []
    containers: list[Any] = []

    def describe(value: Any, above: tuple[int, ...]) -> Hashable:
        if (parts := opened(value)) is None:
            leaves.append(value)
            return None
        if id(value) in above:
            raise DTypeError(f"a converted model cannot take a {type(value).__name__} that holds itself. Pass arrays.")
        if not isinstance(value, tuple):
            containers.append(value)
        return parts.kind, parts.keys, tuple(describe(item, (*above, id(value))) for item in parts.items)

    return leaves, describe(value, ()), containers


def replaced(value: Any, kinds: Any, replacement: Callable[[Any], Any], by_id: Mapping[int, Any] | None = None) -> Any:
    """A copy in which each leaf of these kinds is replaced, as is each object whose id is in `by_id`."""
    if isinstance(value, kinds):
        return replacement(value)
    if by_id and id(value) in by_id:
        return by_id[id(value)]
    if (parts := opened(value)) is None:
        return value
    return assembled(parts.kind, parts.keys, [replaced(item, kinds, replacement, by_id) for item in parts.items])
