"""Arithmetic, comparisons, casts and activations."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from parigrad.arrays import elementwise as ew
from parigrad.arrays.array import Array
from parigrad.arrays.data_types import finfo
from parigrad.core import sizes
from parigrad.core.dtypes import DType, float32, float64, is_float, is_integer, widened
from parigrad.core.errors import TraceError
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import FromShapes, Value, are_constants, as_array, as_scalar, can_fold, folded
from parigrad.nn import functional as F


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        return function(x).astype(x.dtype)

    return apply


for _name in "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Sigmoid Sign Sin Sinh Tan Tanh".split():  # noqa: SIM905
    rule(_name)(_unary(getattr(ew, _name.lower())))
for _name, _function in {
    "BitwiseNot": ew.bitwise_invert,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Relu": lambda x: F.relu(x) if is_float(x.dtype) else ew.maximum(x, 0),
    "Softplus": lambda x: ew.logaddexp(x, 0),
    "Softsign": F.softsign,
}.items():
    rule(_name)(_unary(_function))


def _folding(name: str, on_sizes: Callable[..., Any] | None = None, function: Any = None) -> Callable[..., Value]:
    """`function` takes the namespace first. Without it, the op is the one that NumPy and we have under this name."""
    on_host, on_device = (functools.partial(function, xp) if function else getattr(xp, name) for xp in (np, ew))

    def apply(*inputs: Value) -> Value:
        if can_fold(*inputs):
            with contextlib.suppress(TraceError):  # A `Graph`'s named size has no value for arithmetic on floats.
                return folded(on_host, on_sizes, *inputs)
        return on_device(*map(as_array, inputs))

    return apply


def _chained(binary: Callable[..., Value]) -> Callable[..., Value]:
    def apply(*inputs: Value) -> Value:
        return functools.reduce(binary, inputs)

    return apply


def _quotient(xp: Any, a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    return xp.floor_divide(a - xp.fmod(a, b), b) if is_integer(a.dtype) else xp.divide(a, b)


def _size_quotient(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


# Only ops that round correctly fold, so that a result is the same on the host as on a device.
_add, _remainder = _folding("add", operator.add), _folding("remainder", operator.mod)
_fmod = _folding("fmod", lambda a, b: a - _size_quotient(a, b) * b)
_maximum, _minimum = _folding("maximum", sizes.maximum), _folding("minimum", sizes.minimum)
for _name, _function in {
    "Abs": _folding("abs", abs),
    "Add": _add,
    "And": _folding("logical_and"),
    "BitwiseAnd": _folding("bitwise_and"),
    "BitwiseOr": _folding("bitwise_or"),
    "BitwiseXor": _folding("bitwise_xor"),
    "Ceil": _folding("ceil"),
    "Div": _folding("divide", _size_quotient, _quotient),
    "Equal": _folding("equal", operator.eq),
    "Floor": _folding("floor"),
    "Greater": _folding("greater", operator.gt),
    "GreaterOrEqual": _folding("greater_equal", operator.ge),
    "IsNaN": _folding("isnan"),
    "Less": _folding("less", operator.lt),
    "LessOrEqual": _folding("less_equal", operator.le),
    "Max": _chained(_maximum),
    "Min": _chained(_minimum),
    "Mul": _folding("multiply", operator.mul),
    "Neg": _folding("negative", operator.neg),
    "Not": _folding("logical_not"),
    "Or": _folding("logical_or"),
    "Reciprocal": _folding("reciprocal"),
    "Round": _folding("rint"),
    "Sqrt": _folding("sqrt"),
    "Sub": _folding("subtract", operator.sub),
    "Sum": _chained(_add),
    "Where": _folding("where", lambda condition, a, b: a if condition else b),
    "Xor": _folding("logical_xor"),
}.items():
    rule(_name)(_function)


@rule("Mod")
def mod(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    return (_fmod if fmod else _remainder)(a, b)


@rule("Mean")
def mean(*inputs: Array) -> Array:
    return functools.reduce(ew.add, inputs) / len(inputs)


@rule("Clip")
def clip(x: Value, least: Value = None, most: Value = None) -> Value:
    x = x if least is None else _maximum(x, least)
    return x if most is None else _minimum(x, most)


@rule("Pow")
def power(x: Value, exponent: Value) -> Array:
    """The result has the base's dtype, whatever the exponent's."""
    x = as_array(x)
    if is_float(x.dtype) and are_constants(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        return x ** as_scalar(exponent)
    if is_integer(x.dtype) and is_float(exponent.dtype):
        x_wide = x.astype(float64)
    else:
        x_wide = x.astype(widened(x.dtype)) if is_float(x.dtype) else x
    exponent = as_array(exponent)
    return ew.pow(x_wide, exponent.astype(x_wide.dtype) if is_integer(exponent.dtype) else exponent).astype(x.dtype)


@rule("BitShift")
def bit_shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return (ew.bitwise_left_shift if direction == "LEFT" else ew.bitwise_right_shift)(x, count)


@rule("IsInf")
def is_inf(x: Array, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Array:
    return (ew.isneginf(x) & bool(detect_negative)) | (ew.isposinf(x) & bool(detect_positive))


# `round_mode` applies only to float8e8m0, which is refused as a dtype.
RoundMode = Literal["up", "down", "nearest"]


@rule("Cast")
def cast(x: Value, *, to: DType, saturate: Flag = 1, round_mode: RoundMode = "up") -> Value:
    if x.dtype == to:
        return x
    if is_float(to) and to.itemsize == 1:
        x, most = as_array(x), float(finfo(to).max)
        x = x if x.dtype == float64 else x.astype(float32)
        return (ew.clip(x, -most, most) if saturate else x).astype(to)
    if not can_fold(x):
        return as_array(x).astype(to)
    if type(x) is FromShapes and to.itemsize >= 4 and all(isinstance(n, int) for n in x.items):
        most = 2**24 if is_float(to) else 2**31 - 1
        if x.dtype.kind != "b" and all(n >= 0 and n <= most for n in x.items):  # The cast changes no value.
            return FromShapes(x.items, x.shape, to)
    with contextlib.suppress(TraceError):
        return folded(operator.methodcaller("astype", to), None, x)
    return as_array(x).astype(to)


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: Flag = 1, round_mode: RoundMode = "up") -> Value:
    return cast(x, to=like.dtype, saturate=saturate)


@rule("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return F.celu(x, alpha)


@rule("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return F.elu(x, alpha)


@rule("Selu")
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * F.elu(x, alpha)


@rule("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return F.leaky_relu(x, alpha)


@rule("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return F.gelu(x, approximate)
