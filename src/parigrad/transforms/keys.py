"""Snapshots of Python values, equal only if a traced function could not tell the values apart."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import types
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.trees import Stateful

Key: TypeAlias = tuple[object, ...]

_PLAIN = frozenset([type(None), bool, int, str, bytes])


class _Identity:
    """Keeps its value alive, so that no other can take its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def value_key(value: Any) -> Key:
    """1, 1.0 and True differ, as do 0.0 and -0.0. An object is its fields, however deep.

    Arrays, modules and optimizers count by identity, since a trace follows what is in them, and so do functions.
    """
    return _key(value, {})


def _key(value: Any, met: dict[int, tuple[int, object]]) -> Key:
    kind: type = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, Stateful):
        return kind, _Identity(value._identity())
    if isinstance(value, Array | type | types.FunctionType | types.ModuleType):
        return kind, _Identity(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return kind, value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(value_key, value))
    if id(value) in met:  # Objects may form cycles.
        return (met[id(value)][0],)
    met[id(value)] = len(met), value
    return kind, *_parts(value, met)


def _parts(value: Any, met: dict[int, tuple[int, object]]) -> list[object]:
    if isinstance(value, Mapping):
        return [_key(part, met) for item in value.items() for part in item]
    if isinstance(value, tuple | list | deque):
        return [_key(item, met) for item in value]
    if isinstance(value, slice):
        return [_key([value.start, value.stop, value.step], met)]
    if isinstance(value, functools.partial):
        return [_key([value.func, value.args, value.keywords], met)]
    if isinstance(value, types.MethodType):
        return [_key([value.__func__, value.__self__], met)]
    if isinstance(value, bytearray | np.ndarray):
        return [_key(list(value), met)]
    fields = _fields(value)
    if "__wrapped__" in fields:  # A function behind a decorator, whose own fields are its caches.
        return [_Identity(value)]
    if dataclasses.is_dataclass(value) or (fields and value.__hash__ is None):
        return [_key(fields, met)]
    if type(value).__eq__ is not object.__eq__:
        with contextlib.suppress(TypeError):
            hash(value)
            return [value]  # It says itself what equals it, as a path or a dtype does.
    return [_Identity(value), _key(fields, met)]


def _fields(value: Any) -> dict[str, Any]:
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member) and hasattr(value, name)
    ]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}
