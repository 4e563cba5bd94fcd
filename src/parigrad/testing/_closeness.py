"""`assert_close`."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core import dtypes
from parigrad.core.dtypes import DType
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.trees import Stateful

# (rtol, atol), coarsest first. They are PyTorch's, so that tests carry over; a float8 may be one step away.
_DEFAULTS = {
    dtypes.float8_e5m2: (0.25, 2.0**-16),
    dtypes.float8_e4m3fn: (0.125, 2.0**-9),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float16: (1e-3, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.complex64: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
    dtypes.complex128: (1e-7, 1e-7),
}
_MAX_SHOWN = 8


class _Demands(NamedTuple):
    rtol: float | None
    atol: float | None
    equal_nan: bool
    check_dtype: bool


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = False,
    msg: str | None = None,
) -> None:
    """Raises `AssertionError` unless shapes agree, and `abs(actual - expected) <= atol + rtol * abs(expected)`.

    Each side is an array on any device, a NumPy array, a number or a module, or tuples, lists and dicts of them.
    A tolerance that is left out suits the less precise dtype of each pair, and is 0 for two arrays of integers.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
            raise ArgumentError(f"assert_close: {name} is {tolerance!r:.40}. Use a number of 0 or more.")
    if found := list(_differences(actual, expected, "", _Demands(rtol, atol, equal_nan, check_dtype))):
        more = [f"and {len(found) - _MAX_SHOWN} more"] if found[_MAX_SHOWN:] else []
        raise AssertionError("\n".join([*([str(msg)] if msg else []), *found[:_MAX_SHOWN], *more]))


def _differences(actual: Any, expected: Any, path: str, demands: _Demands) -> Iterator[str]:
    actual, expected = (_opened(x) for x in (actual, expected))
    where = f"at {path}: " if path else ""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for side, mine, other in (("actual", actual, expected), ("expected", expected, actual)):
            if extra := [key for key in mine if key not in other]:
                yield f"{where}only {side} has the keys {extra!r:.200}"
        for key in [key for key in actual if key in expected]:
            yield from _differences(actual[key], expected[key], f"{path}[{key!r}]", demands)
    elif isinstance(actual, tuple | list) and isinstance(expected, tuple | list):
        if len(actual) != len(expected):
            yield f"{where}actual has {len(actual)} items, and expected has {len(expected)}"
            return
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]", demands)
    elif (first := _values(actual, where)) is not None and (second := _values(expected, where)) is not None:
        are_typed = hasattr(actual, "dtype") and hasattr(expected, "dtype")  # Python's numbers fit any dtype.
        if demands.check_dtype and are_typed and first.dtype != second.dtype:
            yield f"{where}actual is {first.dtype}, and expected is {second.dtype}"
        elif difference := _array_difference(first, second, demands):
            yield where + difference
    elif type(actual) is not type(expected) or actual != expected:
        yield f"{where}actual is {actual!r:.80}, and expected is {expected!r:.80}"


def _opened(value: Any) -> Any:
    return value._state() if isinstance(value, Stateful) and not isinstance(value, Mapping) else value


def _values(value: Any, where: str) -> np.ndarray | None:
    """None for what a tree may hold beside numbers."""
    if value is None or isinstance(value, str | bytes | Mapping):
        return None
    if isinstance(value, Array):
        return value.numpy()  # What reading it raises is not a matter of types.
    try:
        values = np.asarray(value)
        return values.astype(dtypes.as_dtype(values.dtype), copy=False)
    except (TypeError, ValueError):
        if isinstance(value, tuple | list):
            return None
        raise DTypeError(
            f"assert_close: {where}cannot compare {value!r:.60}. Pass arrays, numbers or modules, or tuples, lists and "
            "dicts of them."
        ) from None


def _array_difference(actual: np.ndarray, expected: np.ndarray, demands: _Demands) -> str | None:
    if actual.shape != expected.shape:
        return f"actual has shape {actual.shape}, and expected has shape {expected.shape}"
    rtol, atol = _tolerances(actual.dtype, expected.dtype, demands)
    shape, wide = actual.shape, np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    found, wanted = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        if dtypes.is_integer(actual.dtype) and dtypes.is_integer(expected.dtype):
            distance, unequal = np.zeros(actual.size), actual != expected  # float64 cannot tell large ones apart.
            distance[unequal] = np.abs(actual[unequal].astype(object) - expected[unequal].astype(object))
        else:
            distance, unequal = np.abs(found - wanted), found != wanted
        allowed = atol + np.where(wanted == 0, 0, rtol * np.abs(wanted))
        are_nan = np.isnan(found) & np.isnan(wanted)
        is_far = unequal & ~((distance <= allowed) & np.isfinite(found) & np.isfinite(wanted))
        is_far &= ~(are_nan & demands.equal_nan)
        if not (far := np.flatnonzero(is_far)).size:
            return None
        worst = far[np.argmax(distance[far] / allowed[far] if rtol or atol else distance[far])]  # Or the first NaN.
    index = f" at {list(map(int, np.unravel_index(worst, shape)))}" if shape else ""
    apart = f", {distance[worst]:.3g} apart where {allowed[worst]:.3g} is allowed" * bool(np.isfinite(distance[worst]))
    return (
        f"{far.size:,} of {actual.size:,} values differ ({actual.dtype} against {expected.dtype}, rtol={rtol:g}, "
        f"atol={atol:g}). The worst{index} is {actual[worst]!s} for {expected[worst]!s}{apart}."
        + " To let NaN match NaN, pass equal_nan=True."
        * bool(are_nan[worst])
    )


def _tolerances(first: DType, second: DType, demands: _Demands) -> tuple[float, float]:
    rtol, atol = next((pair for dtype, pair in _DEFAULTS.items() if dtype in (first, second)), (0.0, 0.0))
    return float(rtol if demands.rtol is None else demands.rtol), float(atol if demands.atol is None else demands.atol)
