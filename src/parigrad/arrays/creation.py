"""Functions that make arrays."""

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.host_tables import host_table
from parigrad.arrays.operands import (
    SCALARS,
    as_node,
    asarray,
    chosen_device,
    on_host,
    wide_operands,
)
from parigrad.core import portable
from parigrad.core.devices import Device
from parigrad.core.dtypes import (
    DType,
    as_dtype,
    float32,
    float64,
    int64,
    is_integer,
    limits,
    uint64,
    widened,
)
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.modes import modes
from parigrad.core.shapes import as_integer, as_shape, ceil_div
from parigrad.core.sizes import as_number, is_sized
from parigrad.core.symbols import applied, as_size
from parigrad.graph.op import Node, constant
from parigrad.ops.elementwise import FLOOR, WHERE
from parigrad.ops.sources import iota, transfer

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "full", "full_like", "linspace", "logspace", "ones",
    "ones_like", "zeros", "zeros_like",
]  # fmt: skip

_MAX_DENOMINATOR = 1024


def restore(values: np.ndarray, device: str) -> Array:
    """Pickles call this by name, so it must stay here."""
    return asarray(values, device=device)


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Array:
    """With `copy=False`, `x` itself if nothing changes."""
    dtype, node = as_dtype(dtype), as_node(x)
    place = node.device if device is None else chosen_device(device)
    if not copy and isinstance(x, Array) and dtype is node.dtype and place is node.device:
        return x
    return Array(transfer(node.astype(dtype), place))


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    if fill_value.__class__ not in SCALARS:
        return Array(asarray(fill_value, dtype, device=device)._value.broadcast_to(as_shape(shape)))
    dtype = as_dtype(fill_value.__class__ if dtype is None else dtype)
    return Array(constant(fill_value, dtype, chosen_device(device)).broadcast_to(as_shape(shape)))


def zeros(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    return zeros(shape, dtype, device=device)


def full_like(x: Array, /, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Array:
    like = as_node(x)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype, device=device or like.device)


def zeros_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Array, /, dtype: Any = None, *, device: str | None = None) -> Array:
    return zeros_like(x, dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: str | None = None
) -> Array:
    given = map(as_size, (0, start, step) if stop is None else (start, stop, step))
    bounds = [x.item() if isinstance(x, np.generic) else x.__index__() if isinstance(x, Array) else x for x in given]
    if not all(isinstance(x, int | float) for x in bounds):
        raise DTypeError(f"arange: the bounds must be Python numbers, not {bounds}.")
    start, stop, step = bounds
    if step == 0 or not all(is_sized(x) or abs(x) <= sys.float_info.max for x in bounds):
        raise ArgumentError(
            f"arange: cannot step from {start} to {stop} by {step}. Use finite bounds and a nonzero step."
        )
    whole, place = all(isinstance(x, int) for x in bounds), chosen_device(device)
    dtype = as_dtype(dtype) if dtype is not None else int64 if whole else float32
    steps = -((start - stop) // step) if whole else _float_steps(start, stop, step)
    (count,) = as_shape(math.ceil(min(max(steps, 0), 2**62)))
    fits_integers = is_integer(dtype) or (whole and all(-(2**63) < x < 2**63 for x in (start, stop)))
    first: Any = start if is_sized(start) else int(start)
    if fits_integers and start == first and step == int(step):
        values = _whole_steps(first, int(step), count, uint64 if dtype is uint64 else int64, place)
    elif widened(dtype) is float32:
        values = _float32_steps(float(start), float(step), count, place)
    else:
        values = iota(count, place).astype(float64) * step + start
    return Array(values.astype(dtype))


def _float_steps(start: float, stop: Any, step: float) -> float:
    """How many there are. For a run-time `stop` it is a formula, for as long as floats round to the same count."""
    steps = (stop - start) / step
    if is_sized(stop) and {type(start), type(step)} <= {int, float}:
        first, stride = (Fraction(x).limit_denominator(_MAX_DENOMINATOR) for x in (start, step))
        if stride > 0:
            span = (stop * first.denominator - first.numerator) * stride.denominator
            count = ceil_div(span, first.denominator * stride.numerator)
            if applied(math.ceil, steps) == as_number(count):
                return count
    return steps


def _whole_steps(start: int, step: int, count: int, dtype: DType, device: Device) -> Node:
    values, (least, most) = iota(count, device).astype(dtype), limits(dtype)
    if count and not all(least <= end <= most for end in (start, start + (count - 1) * step)):
        raise ArgumentError(f"arange: {count} steps of {step} from {start} leave {dtype}. Use a float dtype.")
    if not count or (start, step) == (0, 1):
        return values
    return values * int((step - least) % 2**64 + least) + start  # A step that does not fit wraps to the same sums.


def _float32_steps(start: float, step: float, count: int, device: Device) -> Node:
    """In 62-bit fixed point, since float32 would round twice and some devices have no float64.

    Steps are counted from the value nearest to zero, so that the error in one stays small beside every value.
    """
    if count < 2:
        return constant(start, float32, device).broadcast_to((count,))
    parts = applied(_in_fixed_point, as_number(count), start, step)
    nearest, anchor, fixed_step, fixed_anchor, *scale = (applied(operator.getitem, parts, n) for n in range(6))
    steps = iota(count, device) - nearest
    return WHERE(steps.equals(0), anchor, (steps * fixed_step + fixed_anchor).astype(float32) * scale[0] * scale[1])


def _in_fixed_point(count: int, start: float, step: float) -> tuple[int, float, int, int, float, float]:
    """The place and value nearest to zero, the step and that value as integers, and two factors that scale them."""
    nearest = round(min(max(-start / step, 0), count - 1))
    anchor = start + nearest * step
    exponent = math.frexp(max(abs(start), abs(start + (count - 1) * step)))[1] - 61
    scale = 2.0 ** min(max(exponent // 2, -126), 127), 2.0 ** min(max(exponent - exponent // 2, -126), 127)
    return nearest, anchor, round(math.ldexp(step, -exponent)), round(math.ldexp(anchor, -exponent)), *scale


def _spaced(
    name: str,
    ends: tuple[Any, Any],
    num: int,
    endpoint: bool,
    dtype: Any,
    device: str | None,
    then: Callable[..., np.ndarray] = np.asarray,
    *operands: Any,
) -> Array:
    if as_integer(num, f"{name}'s count") < 0:
        raise ArgumentError(f"{name}: cannot make {num} values. Ask for 0 or more.")
    if not all(isinstance(x, int | float | complex | np.number) for x in ends):
        raise DTypeError(f"{name}: the bounds must be Python numbers, not {ends[0]!r} and {ends[1]!r}.")

    def table(start: Any, stop: Any, count: int, *operands: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = then(np.linspace(start * 1.0, stop * 1.0, count, endpoint=endpoint), *operands)
        return _rounded(values, dtype)

    shape = as_shape(num)
    return Array(host_table(table, *ends, *shape, *operands, device=chosen_device(device), shape=shape))


def _rounded(values: np.ndarray, dtype: Any) -> np.ndarray:
    dtype = as_dtype((complex if values.dtype.kind == "c" else float) if dtype is None else dtype)
    if dtype.kind == "b" or (values.dtype.kind == "c" and dtype.kind != "c"):
        raise ArgumentError(f"cannot space these values in {dtype}. Use a number dtype of their kind.")
    return on_host(np.floor(values) if is_integer(dtype) else values, dtype)


def linspace(
    start: complex | Array,
    stop: complex | Array,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    if isinstance(start, Array) or isinstance(stop, Array):
        (first, last), common = wide_operands(start, stop, floating=True)
        shares = linspace(0, 1, num, dtype=first.dtype, device=first.device, endpoint=endpoint)._value
        shares = shares.reshape(shares.shape + (1,) * max(first.ndim, last.ndim))
        values, dtype = first * (1 - shares) + last * shares, common if dtype is None else as_dtype(dtype)
        return astype(Array(FLOOR(values) if is_integer(dtype) else values), dtype, device=device)
    return _spaced("linspace", (start, stop), num, endpoint, dtype, device)


def logspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    *,
    base: float = 10.0,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    is_exact = modes.exact

    def powers(exponents: np.ndarray, base: float) -> np.ndarray:
        if not is_exact:
            return base**exponents
        if np.iscomplexobj(exponents) or np.iscomplexobj(base):
            raise ArgumentError("logspace: in exact mode it takes real numbers. Use base ** pg.linspace(...).")
        return np.array([portable.power(base, x) for x in exponents], np.float64)

    return _spaced("logspace", (start, stop), num, endpoint, dtype, device, powers, base)
