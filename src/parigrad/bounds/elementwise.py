"""Carries bounds through elementwise ops."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, are_same, in_float64, rounded, underflow, unit
from parigrad.core.dtypes import LOW_PRECISION_FLOATS, DType, bool_, float32, float64, is_float, widened
from parigrad.graph.op import OPS

_ELEMENTARY_UNITS = 8  # The promised 2 ULP are up to 4, and NumPy's own float64 functions take as many.
_SMALL_SLACK = 1e-3  # Within it, a slope hardly changes.
_NEED_NO_ROUNDING = {
    "copy", "where", "negative", "abs", "floor", "round", "maximum", "minimum", "copysign", "fmod", "bitcast",
    "nextafter",
}  # fmt: skip
_CORRECTLY_ROUNDED = ("add", "subtract", "multiply")
_JUMPS = {"remainder": np.floor, "fmod": np.trunc, "floor_divide": np.floor}

Function = Callable[..., np.ndarray]


def _slope_of_sigmoid(size: np.ndarray) -> np.ndarray:
    decay = np.exp(-size)
    return decay / np.square(1 + decay)


# Each falls with the distance from zero, so a range is steepest at its nearest point.
_SLOPES: dict[str, Function] = {
    "sigmoid": _slope_of_sigmoid,
    "tanh": lambda size: 4 * _slope_of_sigmoid(2 * size),
    "erf": lambda size: 1.13 * np.exp(-np.square(size)),
}


def _function(op: str, given: DType, dtype: DType, word: Any, model: ErrorModel) -> Function:
    reference = OPS[op].reference
    assert reference is not None
    if op == "cast":
        if not is_float(dtype):
            return lambda x: reference(x, dtype)
        if model.mode == "precise" or given is float32:
            return lambda x: x.astype(float64, copy=False)
        return lambda x: reference(x, dtype).astype(float64)
    if op == "bitcast":
        return lambda x: in_float64(x.astype(given).view(dtype))
    if op == "nextafter":
        return lambda a, b: np.nextafter(a.astype(dtype), b.astype(dtype)).astype(float64)
    if op == "fma" and dtype is not float64:  # The product is exact, which spares the slow reference.
        return lambda a, b, c: a * b + c
    if op == "threefry":
        return lambda *operands: reference(*operands, word=word)
    return reference


def _at_corners(f: Function, value: np.ndarray, operands: Sequence[Bounded]) -> np.ndarray:
    """How far `f` moves between the ends of its operands' ranges, which bounds it wherever it is monotonic."""
    ends = [
        [x.value] if x.radius is None else [np.where(x.radius > 0, x.value + r, x.value) for r in (-x.radius, x.radius)]
        for x in operands
    ]
    radius = np.zeros(())
    for corner in itertools.product(*ends):
        moved = f(*corner)
        distance = np.abs(moved.astype(float64, copy=False) - value)
        if not np.isfinite(distance).all():
            distance = np.where(are_same(moved, value), 0, np.where(np.isfinite(distance), distance, np.inf))
        radius = np.maximum(radius, distance)
    return radius


def _of_product(a: Bounded, b: Bounded) -> np.ndarray:
    if a.radius is None:
        return np.abs(a.value) * b.slack
    radius = np.abs(b.value) * a.radius
    return radius if b.radius is None else radius + (np.abs(a.value) + a.radius) * b.radius


def _by_formula(op: str, value: np.ndarray, a: Bounded, b: Bounded) -> np.ndarray | None:
    """For finite values. It is infinite where the formula would be far too loose."""
    if op in ("negative", "abs", "sin", "cos"):
        return a.slack
    if op in ("add", "subtract", "hypot"):
        return b.slack if a.radius is None else a.radius if b.radius is None else a.radius + b.radius
    if op in ("multiply", "chain"):
        return _of_product(a, b)
    if op == "divide":
        return (a.slack + np.abs(value) * b.slack) / np.maximum(np.abs(b.value) - b.slack, 0)
    if op == "exp":
        return np.where(a.slack < 1, value * np.expm1(a.slack), np.inf)
    if op in _SLOPES:
        return np.where(a.slack < _SMALL_SLACK, _SLOPES[op](np.maximum(np.abs(a.value) - a.slack, 0)) * a.slack, np.inf)
    return None


def _has_break(op: str, operands: Sequence[Bounded]) -> np.ndarray | bool:
    """Where a jump or a pole lies within the operands' ranges, which their ends need not show."""
    a, b = operands[0], operands[-1]
    spans_zero = (np.abs(b.value) <= b.slack) & (b.slack > 0)
    if op in _JUMPS:
        whole = _JUMPS[op](a.value / b.value)
        return spans_zero | (_at_corners(lambda x, y: _JUMPS[op](x / y), whole, operands) > 0)
    if op in ("power", "split_power"):
        return (a.slack > 0) & (np.abs(a.value) <= a.slack) & ~(operands[1].value > operands[1].slack)
    if op == "tan":
        return (a.slack > 0) & (np.abs(np.cos(a.value)) <= a.slack)
    return spans_zero if op == "divide" else False


def _of_floats(op: str, f: Function, value: np.ndarray, operands: Sequence[Bounded]) -> np.ndarray:
    a, b = operands[0], operands[-1]
    radius = _by_formula(op, value, a, b)
    if radius is not None and np.isfinite(radius.sum() + value.sum()):
        return radius
    if op in ("equal", "not_equal"):
        cornered = 1.0 * ((np.abs(a.value - b.value) <= a.slack + b.slack) & (a.slack + b.slack > 0))
    elif op == "cast" and value.dtype is bool_:
        cornered = 1.0 * ((np.abs(a.value) <= a.slack) & (a.slack > 0))
    else:
        cornered = _at_corners(f, value, operands)
    if radius is not None:
        cornered = np.where(np.isfinite(radius) & np.isfinite(value), radius, cornered)
    is_undecided = _has_break(op, operands) if op in (*_JUMPS, "power", "split_power", "tan", "divide") else False
    for operand in operands:
        is_undecided = is_undecided | (operand.slack == np.inf)
    return np.where(is_undecided, 1.0 if value.dtype is bool_ else np.inf, cornered)


def _of_choice(condition: Bounded, a: Bounded, b: Bounded) -> np.ndarray:
    radius = np.where(condition.value, a.slack, b.slack)
    if condition.radius is None or not condition.radius.any():
        return radius
    gap = np.where(are_same(a.value, b.value), 0, np.abs(a.value.astype(float64) - b.value)) + a.slack + b.slack
    return np.where(condition.radius > 0, np.where(gap == gap, gap, np.inf), radius)


def _of_integers(op: str, dtype: DType, operands: Sequence[Bounded]) -> np.ndarray:
    """An integer is in doubt only after a comparison or a cast of floats that could have gone either way."""
    doubt = sum((x.slack for x in operands), np.zeros(()))
    if dtype is bool_:
        return 1.0 * (doubt > 0)
    if op == "cast" and (is_float(dtype) or operands[0].value.dtype is bool_):
        return doubt
    return np.where(doubt > 0, np.inf, 0)


def _correctly_rounded(x: Bounded, dtype: DType, model: ErrorModel) -> Bounded:
    """Sums of low-precision floats are often ties, which the least slack would leave open both ways."""
    if dtype in LOW_PRECISION_FLOATS:
        if model.flushes:
            x = x.loosened((np.abs(x.value) + x.slack > 0) * underflow(float32, model))
        return rounded(x, dtype, model, 0)
    value, radius = result = rounded(x, dtype, model)
    if dtype is not float32 or x.radius is not None or radius is None:
        return result
    is_exact = (x.value.astype(float32) == x.value) & (np.abs(x.value) >= underflow(float32, model))
    return Bounded(value, np.where(is_exact, 0, radius))


def apply(
    op: str, operands: Sequence[Bounded], dtype: DType, model: ErrorModel, given: DType | None = None, word: Any = None
) -> Bounded:
    """`given` is the dtype of the last operand, if it is not the result's."""
    given = dtype if given is None else given
    f = _function(op, given, dtype, word, model)
    is_float_cast = op == "cast" and is_float(given) and is_float(dtype)
    if op == "copy" or (is_float_cast and dtype.itemsize > given.itemsize):
        return operands[0]
    value, radius = np.asarray(f(*(x.value for x in operands))), None
    if any(x.radius is not None for x in operands):
        if op == "where":
            radius = _of_choice(*operands)
        elif is_float_cast:
            radius, value = operands[0].radius, operands[0].value
        elif is_float(given) and op != "bitcast":
            radius = _of_floats(op, f, value, operands)
        else:
            radius = _of_integers(op, dtype, operands)
    if op in _NEED_NO_ROUNDING:
        return Bounded(value, radius)
    if op == "cast":
        is_exact = given is float32 or (radius is None and not model.flushes)
        return rounded(Bounded(value, radius), dtype, model, 0 if is_exact else 1)
    if op in _CORRECTLY_ROUNDED and model.has_bounds:
        return _correctly_rounded(Bounded(value, radius), dtype, model)
    if word == "fast_math" and op != "sqrt" and model.has_bounds:
        # Its argument is rounded in another base, and subnormals are lost.
        size = value if radius is None else value + radius
        more = size * (2 * unit(float32) * np.abs(operands[0].value).clip(max=128)) + (size > 0) * 2.0**-126
        radius = Bounded(value, radius).loosened(np.where(np.isfinite(value), more, 0)).radius
    if op == "logaddexp" and model.has_bounds:  # Its promise is in ULP of the larger of two terms, which can cancel.
        larger = np.maximum(operands[0].value, operands[1].value)
        lost = np.maximum(-larger, value - larger) - np.abs(value)
        more = np.where(lost > 0, lost, 0) * (_ELEMENTARY_UNITS * unit(widened(dtype)))
        radius = Bounded(value, radius).loosened(more).radius
    is_approximate = OPS[op].accuracy == "elementary" or op == "floor_divide" or word == "fast_math"
    return rounded(Bounded(value, radius), dtype, model, _ELEMENTARY_UNITS if is_approximate else 1)
