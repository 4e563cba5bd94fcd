"""What kind of thing each Python value is to a trace, and how to tell later that it is still the same."""

import argparse
import dataclasses
import functools
import io
import logging
import operator
import os
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.blocks import Packed
from parigrad.core.classes import per_class
from parigrad.core.trees import Stateful

_PACKAGES = frozenset([*sys.stdlib_module_names, "parigrad", "numpy", "ml_dtypes"])
_FOLDERS = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("parigrad", "numpy"))
_STANDARD = sysconfig.get_path("stdlib") + os.sep, "<frozen "
_PLAIN = frozenset([type(None), bool, int, str, bytes, type(...)])
_VALUE_LIKE = (
    dict, list, tuple, set, types.SimpleNamespace, argparse.Namespace, functools.partial, types.MethodType,
    types.CellType, slice, deque,
)  # fmt: skip
_OPAQUE = io.IOBase, logging.Logger, threading.Thread, types.CodeType, types.FrameType, types.TracebackType, np.ufunc
_OWN_INTERNALS = tuple(f"parigrad.{name}." for name in ("core", "graph", "ops", "library", "runtime", "backends"))
_OWN_INTERNALS += ("parigrad.frontends.onnx.program",)  # Guards on each of its nodes would take milliseconds a call.


def is_standard_file(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages" not in file


@functools.lru_cache(4096)
def is_users_file(file: str) -> bool:
    """Any other package is the user's too. Ours, NumPy and the standard library keep no state that a result shows."""
    return not (file.startswith(_FOLDERS) or is_standard_file(file))


def is_users_module(name: Any) -> bool:
    """By its file where it has one, since a script may share its name with a standard module."""
    if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return is_users_file(file) and not name.startswith("ml_dtypes")
    return name == "__main__" or str(name).partition(".")[0] not in _PACKAGES


def is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users_file(value.__code__.co_filename)


def is_native_function(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, types.BuiltinFunctionType | types.MethodWrapperType) or "cython_function" in kind.__name__


def receiver_of(function: Any) -> Any:
    """The object that a function is a method of, if any."""
    receiver = getattr(function, "__self__", None)
    return None if isinstance(receiver, types.ModuleType) else receiver


def is_constant(value: Any) -> bool:
    """Whether it can never change, and any equal value would do as well."""
    kind = type(value)
    if kind in _PLAIN or kind is float or kind is complex or issubclass(kind, np.generic):
        return not issubclass(kind, np.void)  # That is a view of a structured array's row.
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    return _is_constant_kind(kind)


@per_class
def _is_constant_kind(kind: type) -> bool:
    """As a path, a dtype or a fraction, which says itself what equals it."""
    if is_users_module(kind.__module__) or issubclass(kind, (*_VALUE_LIKE, Mapping, memoryview)):
        return False
    has_value = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return has_value and not (dataclasses.is_dataclass(kind) or hasattr(kind, "__call__"))  # noqa: B004


def same_constant(value: Any, expected: Any) -> bool:
    """1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(value) is not type(expected):
        return False
    if type(value) is tuple:
        return len(value) == len(expected) and all(map(same_constant, value, expected))
    if isinstance(value, float | complex | np.generic):
        return np.asarray(value).tobytes() == np.asarray(expected).tobytes()
    return bool(value == expected)


def is_number(value: Any) -> bool:
    return type(value) is float or type(value) is int or isinstance(value, np.floating | np.integer)


@per_class
def is_foreign_array(kind: type) -> bool:
    """Another library's array, such as NumPy's or PyTorch's."""
    protocols = "__array__", "__dlpack__", "__array_interface__"
    is_other_kind = issubclass(kind, Array | Packed | Stateful | np.generic)  # `Packed` has them only to refuse.
    return not is_other_kind and any(hasattr(kind, name) for name in protocols)


def is_opaque(kind: type) -> bool:
    """Whether only its identity counts, since no result depends on what is in it."""
    return (issubclass(kind, _OPAQUE) and not is_users_module(kind.__module__)) or str(kind.__module__).startswith(
        _OWN_INTERNALS
    )


class Check(NamedTuple):
    """A value passes if it is `expected`, or if `holds(value, expected)`."""

    expected: Any
    holds: Callable[[Any, Any], bool]

    def accepts(self, value: Any) -> bool:
        try:
            return value is self.expected or self.holds(value, self.expected)
        except Exception:  # It may now be another kind of value altogether.
            return False


def _never(value: Any, expected: Any) -> bool:
    return False


def _is_referent(value: Any, reference: Callable[[], Any]) -> bool:
    return value is reference() and value is not None


def _stands_for(value: Any, expected: tuple[Any, Callable[[], Any]]) -> bool:
    return type(value) is expected[0] and value._identity() is expected[1]()


def _has_type(value: Any, expected: list[type]) -> bool:
    return type(value) is expected[0]


def _has_code(value: Any, expected: tuple[types.CodeType, dict[str, Any]]) -> bool:
    return type(value) is types.FunctionType and value.__code__ is expected[0] and value.__globals__ is expected[1]


def _has_contents(values: np.ndarray, expected: tuple[Any, ...]) -> bool:
    return (values.shape, values.dtype) == expected[:2] and expected[2].startswith(_as_bytes(values))


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """With `bytes.startswith`, they are compared at the speed of memory and with no copy."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _has_items(value: list[Any], expected: list[Any]) -> bool:
    if len(value) != len(expected):
        return False
    return all(map(operator.is_, value, expected)) or all(map(_same_item, value, expected))


def _same_item(value: Any, expected: Any) -> bool:
    return value is expected or (is_constant(expected) and same_constant(value, expected))


def _has_name(value: Any, expected: tuple[Any, str]) -> bool:
    return type(value) is expected[0] and value.__name__ == expected[1]


# For generated code: an expression for `Check.accepts`, where a call would cost more than the check itself.
INLINE_CHECKS: dict[Callable[[Any, Any], bool], str] = {
    _never: "{value} is {expected}",
    _is_referent: "{value} is {expected}() and {value} is not None",
    _has_type: "type({value}) is {expected}[0]",
}


def by_identity(value: Any) -> Check:
    """Weakly where it can, so that a trace keeps no model alive."""
    if isinstance(value, Stateful) and value._identity() is not value:
        return Check((type(value), weakref.ref(value._identity())), _stands_for)
    if isinstance(value, type | types.ModuleType) or not type(value).__weakrefoffset__:
        return Check(value, _never)
    if type(value) is types.FunctionType and not value.__closure__:
        return Check(value, _never)
    return Check(weakref.ref(value), _is_referent)


def is_identity(check: Check | None) -> bool:
    return check is not None and check.holds in (_never, _is_referent)


def by_type(value: Any) -> Check:
    return Check([type(value)], _has_type)


def by_contents(values: np.ndarray) -> Check:
    return Check((values.shape, values.dtype, _as_bytes(values).tobytes()), _has_contents)


def by_items(constants: list[Any]) -> Check:
    return Check(constants, _has_items)


def check_for(value: Any) -> Check:
    """Of the value itself. What is in it has checks of its own, so a container made anew at each call can pass."""
    if is_constant(value):
        return Check(value, same_constant)
    if is_users_function(value) and (value.__closure__ or "<" in value.__qualname__):
        return Check((value.__code__, value.__globals__), _has_code)
    if is_native_function(value):
        return Check(value, _never) if receiver_of(value) is None else Check((type(value), value.__name__), _has_name)
    is_value_like = isinstance(value, _VALUE_LIKE) or dataclasses.is_dataclass(type(value))
    is_open = not (isinstance(value, Stateful) or is_opaque(type(value)))
    return by_type(value) if is_value_like and is_open else by_identity(value)
