"""The containers of a model's results, taken apart and put together again with none of their own code."""

import enum
import operator
import types
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import torch

from parigrad.core.trees import Parts, Record, assembled, parts_of

_NOT_CONTAINERS = (
    type, enum.Enum, types.FunctionType, types.ModuleType, torch.Tensor, torch.nn.Module, torch.SymInt, torch.SymFloat,
    torch.SymBool,
)  # fmt: skip


def _parts(value: Any) -> Parts | None:
    if isinstance(value, torch.Size):
        return Parts(tuple, None, tuple(value))
    if hasattr(kind := type(value), "n_sequence_fields"):  # What `torch.max` and its kin return.
        return Parts(namedtuple(kind.__name__, kind.__match_args__), None, tuple(value))
    if (parts := parts_of(value, keeps_types=True)) is not None:
        return parts
    if isinstance(value, _NOT_CONTAINERS) or not (fields := getattr(value, "__dict__", None)):
        return None
    return Parts(Record(type(value), len(fields)), tuple(fields), list(fields.values()))


def replaced(value: Any, kinds: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy in which each leaf of these kinds is replaced. It looks into any object, such as a KV cache."""
    if isinstance(value, kinds):
        return replacement(value)
    if (parts := _parts(value)) is None:
        return value
    items = [replaced(item, kinds, replacement) for item in parts.items]
    if not isinstance(value, list | dict | tuple) and all(map(operator.is_, items, parts.items)):
        return value
    return assembled(parts.kind, parts.keys, items)
