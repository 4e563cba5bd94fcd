"""Activations, softmax and dropout.

Each rounds once in a low-precision float, and has PyTorch's gradient at its kinks.
"""

from collections.abc import Callable

from parigrad.arrays import elementwise, manipulation, operands
from parigrad.arrays import random as _random
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, as_axis
from parigrad.core.symbols import applied
from parigrad.graph.op import Node, Op
from parigrad.ops import elementwise as _ops
from parigrad.ops.activations import GELU, SILU
from parigrad.ops.dropout import survivor_mask
from parigrad.ops.softmax import LOG_SOFTMAX, SOFTMAX

__all__ = [
    "celu", "dropout", "dropout1d", "dropout2d", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh",
    "leaky_relu", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax",
    "softplus", "softsign", "tanh",
]  # fmt: skip

# The values at which SELU keeps a mean of 0 and a variance of 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

sigmoid, tanh = elementwise.sigmoid, elementwise.tanh


def relu(x: Array) -> Array:
    node = operands.as_node(x)
    zeros = node.filled(0)
    return Array(_ops.WHERE(node <= zeros, zeros, node))


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate={approximate!r} is unknown. Use 'none' or 'tanh'.")
    return Array(GELU(operands.as_float(x), tanh=approximate == "tanh"))


def silu(x: Array) -> Array:
    return Array(SILU(operands.as_float(x)))


def _widened(x: Array, formula: Callable[[Node], Node]) -> Array:
    node = operands.as_float(x)
    return Array(formula(node.wide()).astype(node.dtype))


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return _widened(x, lambda v: _ops.WHERE(v > 0, v, v * applied(float, negative_slope)))


def prelu(x: Array, weight: Array) -> Array:
    """`leaky_relu` with a slope that is learned: one for all, or one for each channel on axis 1."""
    node, slope = operands.promoted(x, weight, floating=True)
    channels = node.shape[1] if node.ndim > 1 else 1
    if slope.shape not in ((), (1,), (channels,)):
        raise ShapeError(f"prelu: input {node.shape} needs a weight of shape (1,) or ({channels},), not {slope.shape}.")
    slope = slope.reshape((slope.size, *[1] * (node.ndim - 2)) if node.ndim else ())
    return Array(_ops.WHERE(node > 0, node, node * slope))


def _clamped(x: Node, low: float, high: float) -> Node:
    """Unlike `clip`, it has no gradient at the bounds themselves."""
    return _ops.WHERE(x <= low, low, _ops.WHERE(x >= high, high, x))


def hardtanh(x: Array, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    if not min_val <= max_val:
        raise ArgumentError(f"hardtanh: min_val={min_val} is above max_val={max_val}. Swap them.")
    return _widened(x, lambda v: _clamped(v, float(min_val), float(max_val)))


def relu6(x: Array) -> Array:
    return hardtanh(x, 0, 6)


def hardsigmoid(x: Array) -> Array:
    return _widened(x, lambda v: (_clamped(v, -3, 3) + 3) / 6)


def hardswish(x: Array) -> Array:
    return _widened(x, lambda v: _ops.WHERE(v <= -3, 0, _ops.WHERE(v >= 3, v, v * (v + 3) / 6)))


def _exponential_unit(x: Node, alpha: float, width: float = 1.0) -> Node:
    below = elementwise.expm1(Array(_ops.WHERE(x > 0, 0, x) / width))._value
    return _ops.WHERE(x > 0, x, below * alpha)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return _widened(x, lambda v: _exponential_unit(v, float(alpha)))


def celu(x: Array, alpha: float = 1.0) -> Array:
    if alpha == 0:
        raise ArgumentError("celu: alpha must not be 0, since it divides the input. Use relu.")
    return _widened(x, lambda v: _exponential_unit(v, float(alpha), float(alpha)))


def selu(x: Array) -> Array:
    return _widened(x, lambda v: _exponential_unit(v, _SELU_ALPHA) * _SELU_SCALE)


def _softplus(x: Node) -> Node:
    """`log(1 + exp(x))`. Both branches are that very function, so derivatives of every order hold at 0 too."""
    positive = x > 0
    return _ops.WHERE(positive, x, 0) + _ops.LOG1P(_ops.EXP(_ops.WHERE(positive, -x, x)))


def softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ArgumentError("softplus: beta must not be 0, since it divides the result. The default is 1.")
    beta, threshold = float(beta), float(threshold)
    return _widened(
        Array(sensitive_float(x)), lambda v: _ops.WHERE(v * beta > threshold, v, _softplus(v * beta) / beta)
    )


def logsigmoid(x: Array) -> Array:
    return _widened(x, lambda v: -_softplus(-v))


def mish(x: Array) -> Array:
    return _widened(x, lambda v: _ops.CHAIN(_ops.TANH(_softplus(v)), v))  # 0, not NaN, at minus infinity.


def softsign(x: Array) -> Array:
    def formula(v: Node) -> Node:
        size = 1 + _ops.ABS(v)
        # Far from 0 the quotient's derivative would cancel to nothing, and its value be NaN at an infinity.
        return _ops.WHERE(size > 2, _ops.WHERE(v > 0, 1 - 1 / size, 1 / size - 1), v / size)

    return _widened(x, formula)


def glu(x: Array, axis: int = -1) -> Array:
    """The first half along `axis`, times the sigmoid of the second."""
    node = operands.as_float(x)
    axis = as_axis(axis, node.ndim)
    half, odd = divmod(node.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu: cannot halve axis {axis} of {node.shape}. Give that axis an even size.")
    return _widened(x, lambda v: v.slice(axis, 0, half) * _ops.SIGMOID(v.slice(axis, half, half)))


def _along(op: Op, x: Array, axis: int) -> Array:
    node = sensitive_float(x)
    if node.size == 0:
        return Array(node)
    if type(axis) is int and axis == -1 and node.shape:
        return Array(op(node))
    return manipulation.moveaxis(Array(op(manipulation.moveaxis(Array(node), axis, -1)._value)), -1, axis)


def softmax(x: Array, axis: int = -1) -> Array:
    return _along(SOFTMAX, x, axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return _along(LOG_SOFTMAX, x, axis)


def _dropped(node: Node, draws: Shape, p: float, training: bool, key: Array | None) -> Array:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: p must be from 0 to 1, not {p}.")
    if not training or p == 0:
        return Array(node)
    kept = survivor_mask(_random.key_to_draw_with(key, node.device), draws, applied(float, p))
    return Array(_ops.WHERE(kept, (node.wide() * (1 / (1 - p) if p < 1 else 0)).astype(node.dtype), 0))


def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    node = operands.as_float(x)
    return _dropped(node, node.shape, p, training, key)


def _dropped_channels(x: Array, rank: int, p: float, training: bool, key: Array | None) -> Array:
    node = operands.as_float(x)
    return _dropped(node, node.shape[:-rank] + (1,) * rank, p, training, key)


def dropout1d(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    """Drops whole channels of [N, C, L] or [C, L]."""
    if x.ndim not in (2, 3):
        raise ShapeError(f"dropout1d: the input must be [N, C, L] or [C, L], not {x.shape}. For images use dropout2d.")
    return _dropped_channels(x, 1, p, training, key)


def dropout2d(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    """Drops whole channels of [N, C, H, W]. As in PyTorch, three axes are read as [N, C, L]."""
    if x.ndim not in (3, 4):
        raise ShapeError(f"dropout2d: the input must be [N, C, H, W], not {x.shape}. For single values use dropout.")
    return _dropped_channels(x, x.ndim - 2, p, training, key)
