"""Other libraries' arrays among a compiled call's arguments: made ours for the call, and written back after it."""

import operator
import sys
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node
from parigrad.core.devices import Device
from parigrad.core.errors import DTypeError, TraceError
from parigrad.core.modes import user_source


class _Converted(Array):
    """Made from a tensor of a library other than NumPy. A method that may mean something else there is refused."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        file, line = user_source()
        raise TraceError(
            f"{file}:{line} uses .{name} of an argument that is another library's array, and that compile has made one "
            "of its own. Do that before the call, or convert the argument with pg.asarray."
        )


for _name in ("transpose", "std", "var", "max", "min", "size", "repeat", "take", "flatten", "argsort", "nonzero"):
    setattr(_Converted, _name, property(operator.methodcaller("__getattr__", _name)))


def converted(leaf: Any, device: Device) -> Any:
    try:
        return (Array if isinstance(leaf, np.ndarray) else _Converted)(as_node(leaf, device))
    except DTypeError:  # Such as an array of names, which stays a Python value.
        return leaf


def write_back(target: Any, array: Array) -> None:
    """Another library's array changes as the one that was made of it did."""
    namespace = sys.modules[type(target).__module__.partition(".")[0]]
    is_shared = not isinstance(target, np.ndarray) and hasattr(namespace, "from_dlpack")
    target[...] = namespace.from_dlpack(array.to_device("cpu")) if is_shared else array.numpy()
