"""What NumPy's functions and ufuncs do when they are given an array."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError, DeviceError, TraceError
from parigrad.core.trees import flatten, map_leaves

_NAMESPACES = {"numpy": "parigrad", "numpy.linalg": "parigrad.linalg", "numpy.fft": "parigrad.fft"}
_OTHER_MEANING = ("put_along_axis", "save")  # NumPy's writes in place, and NumPy's has another format.


class _Inside(threading.local):
    numpy = False  # NumPy's own code counts on getting its own arrays from the functions that it calls.


_inside = _Inside()


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    namespace = sys.modules["parigrad"]
    if method == "__call__" and not kwargs and ufunc.__name__ in namespace.__all__:
        return getattr(namespace, ufunc.__name__)(*inputs)
    if any(isinstance(x, Array) for x in (inputs[:1] if method == "at" else kwargs.get("out", ()))):
        raise ArgumentError(f"{ufunc.__name__}: NumPy cannot write to an Array. Assign the result, or use x.at.")
    return _on_values(getattr(ufunc, method), inputs, kwargs)


def call_function(function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Our namesake, if it takes these arguments. Otherwise NumPy's own code, which reads the values."""
    if not all(issubclass(kind, Array | np.ndarray) for kind in types):
        return NotImplemented
    ours = None if _inside.numpy else _namesake(function)
    if ours is None:
        return _in_numpy(function, args, kwargs)
    if not _are_plain(types, (args, kwargs)):
        return _on_values(function, args, kwargs)
    refusal = None
    for positional, named in _spellings(function, args, kwargs):
        try:
            return ours(*positional, **named)
        except DeviceError:
            raise
        except (TypeError, ValueError) as error:
            refusal = refusal or error.with_traceback(None)
    try:
        return _on_values(function, args, kwargs)
    except TraceError as error:
        raise TraceError(f"pg.{function.__name__} refused ({refusal}), and NumPy cannot stand in: {error}") from None


@functools.cache
def _namesake(function: Any) -> Callable[..., Any] | None:
    if function.__module__ not in _NAMESPACES or function.__name__ in _OTHER_MEANING:
        return None
    namespace = sys.modules[_NAMESPACES[function.__module__]]
    return getattr(namespace, function.__name__) if function.__name__ in namespace.__all__ else None


def _are_plain(types: Collection[type], arguments: Any) -> bool:
    """Our functions would drop the mask of a masked array, and refuse arrays on several devices."""
    if any(kind is not np.ndarray and issubclass(kind, np.ndarray) for kind in types):
        return False
    return len({leaf.device for leaf in flatten(arguments)[0] if isinstance(leaf, Array)}) < 2


def _spellings(
    function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[tuple[tuple[Any, ...], Mapping[str, Any]]]:
    """The call as it was made, and then with each count of its arguments by position, and no idle defaults.

    Our parameters are in NumPy's order, but the first ones have other names, and the last ones are keywords.
    """
    yield args, kwargs
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):  # Older releases give no signature for a function that is written in C.
        return
    parameters = bound.signature.parameters
    if any(parameters[name].kind is inspect.Parameter.VAR_POSITIONAL for name in bound.arguments):
        return
    for count in range(len(bound.args), 0, -1):
        rest = list(bound.arguments.items())[count:]
        yield bound.args[:count], {name: value for name, value in rest if value is not parameters[name].default}


def _on_values(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = map_leaves(lambda x: np.asarray(x) if isinstance(x, Array) else x, (args, kwargs))
    return _in_numpy(function, args, kwargs)


def _in_numpy(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """NumPy reads only the arrays whose values it needs, so `np.iscomplexobj(x)` works under any transform."""
    previous, _inside.numpy = _inside.numpy, True
    try:
        return getattr(function, "_implementation", function)(*args, **kwargs)  # With `like=` there is none.
    finally:
        _inside.numpy = previous
