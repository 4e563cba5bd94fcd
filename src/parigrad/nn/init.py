"""Fills arrays in place, from the global random stream."""

import math

from parigrad.arrays import diagonals, elementwise, factorizations, random
from parigrad.arrays.array import Array
from parigrad.core import portable
from parigrad.core.dtypes import widened
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.ops.random import ERFINV

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_",
    "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_UNIT_GAIN = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "selu": 3 / 4} | dict.fromkeys(_UNIT_GAIN, 1.0)
_FARTHEST_TAIL = 4  # In standard deviations. Beyond it, float32 has only about a thousand quantiles left.


def constant_(array: Array, val: float) -> Array:
    array[...] = val
    return array


def zeros_(array: Array) -> Array:
    return constant_(array, 0)


def ones_(array: Array) -> Array:
    return constant_(array, 1)


def normal_(array: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    array[...] = random.normal(array.shape, mean, std, dtype=array.dtype, device=array.device)
    return array


def uniform_(array: Array, a: float = 0.0, b: float = 1.0) -> Array:
    array[...] = random.uniform(array.shape, a, b, dtype=array.dtype, device=array.device)
    return array


def trunc_normal_(array: Array, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Array:
    """Normal values that lie from `a` to `b`. The bounds are absolute, not in units of `std`."""
    if not (std > 0 and a < b and max(a - mean, mean - b) <= _FARTHEST_TAIL * std):
        raise ArgumentError(
            f"trunc_normal_: cannot draw from {a} to {b} with mean={mean} and std={std}. Use a positive std and a < b, "
            f"with some of the range within {_FARTHEST_TAIL} standard deviations of the mean."
        )
    edge = 1 - 2.0**-24  # At 1 the quantile is infinite, and would land on a bound however far away that is.
    low, high = (max(-edge, min(edge, portable.erf((bound - mean) / (std * math.sqrt(2))))) for bound in (a, b))
    standard = Array(ERFINV(random.uniform(array.shape, low, high, device=array.device)._value))
    array[...] = elementwise.clip(standard.astype(widened(array.dtype)) * (std * math.sqrt(2)) + mean, a, b)
    return array


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The recommended factor on a weight's standard deviation for a nonlinearity. `param` is leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope * slope))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"no gain is known for {nonlinearity!r}. Use one of: leaky_relu, {', '.join(_GAINS)}.")
    return _GAINS[nonlinearity]


def _check_weight(array: Array) -> None:
    if array.ndim < 2:
        raise ShapeError(
            f"this initialiser needs a weight of shape [out, in, ...], not {array.shape}. Fill a bias with zeros_."
        )


def _fans(array: Array) -> dict[str, int]:
    """How many inputs reach one output, and outputs one input. An empty weight counts as 1."""
    _check_weight(array)
    outputs, inputs, *window = array.shape
    return {"fan_in": inputs * math.prod(window) or 1, "fan_out": outputs * math.prod(window) or 1}


def _xavier_std(array: Array, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(array).values()))


def _kaiming_std(array: Array, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(array)):
        raise ArgumentError(f"mode={mode!r} is unknown. Use 'fan_in' or 'fan_out'.")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def _uniform_with_std(array: Array, std: float) -> Array:
    return uniform_(array, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(array: Array, gain: float = 1.0) -> Array:
    return _uniform_with_std(array, _xavier_std(array, gain))


def xavier_normal_(array: Array, gain: float = 1.0) -> Array:
    return normal_(array, std=_xavier_std(array, gain))


def kaiming_uniform_(array: Array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Array:
    return _uniform_with_std(array, _kaiming_std(array, a, mode, nonlinearity))


def kaiming_normal_(array: Array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Array:
    return normal_(array, std=_kaiming_std(array, a, mode, nonlinearity))


def orthogonal_(array: Array, gain: float = 1.0) -> Array:
    """Flattened to a matrix after its first axis, the array gets orthonormal rows, or columns if they are fewer."""
    _check_weight(array)
    rows, columns = array.shape[0], math.prod(array.shape[1:])
    tall = random.normal((max(rows, columns), min(rows, columns)), dtype=widened(array.dtype), device=array.device)
    q, r = factorizations.qr(tall)
    q = elementwise.where(diagonals.diagonal(r) < 0, -q, q)  # QR's own choice of signs would favour some matrices.
    array[...] = (q.T if rows < columns else q).reshape(array.shape) * gain
    return array


def eye_(array: Array) -> Array:
    if array.ndim != 2:
        raise ShapeError(f"eye_ fills a matrix, not an array of shape {array.shape}. Reshape it to two axes.")
    array[...] = diagonals.eye(array.shape[0], array.shape[1], dtype=array.dtype, device=array.device)
    return array


def __dir__() -> list[str]:
    return __all__
