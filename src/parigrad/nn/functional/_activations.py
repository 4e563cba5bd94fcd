"""Activations, softmax and dropout."""

from parigrad.arrays import elementwise, manipulation, operands
from parigrad.arrays import random as _random
from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError
from parigrad.ops import elementwise as _ops
from parigrad.ops import layers as _layers
from parigrad.ops.registry import Op

__all__ = ["dropout", "gelu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "tanh"]

sigmoid, tanh = elementwise.sigmoid, elementwise.tanh


def relu(x: Array) -> Array:
    node = operands.as_node(x)
    return Array(_ops.WHERE(node <= 0, 0, node))


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate={approximate!r} is unknown. Use 'none' or 'tanh'.")
    return Array(_layers.GELU(operands.as_float(x), tanh=approximate == "tanh"))


def silu(x: Array) -> Array:
    node = operands.as_float(x)
    return Array((node.wide() * _ops.SIGMOID(node.wide())).astype(node.dtype))


def _along(op: Op, x: Array, axis: int) -> Array:
    node = operands.as_float(x)
    if node.size == 0:
        return Array(node)
    return manipulation.moveaxis(Array(op(manipulation.moveaxis(Array(node), axis, -1)._value)), -1, axis)


def softmax(x: Array, axis: int = -1) -> Array:
    return _along(_layers.SOFTMAX, x, axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return _along(_layers.LOG_SOFTMAX, x, axis)


def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: p must be from 0 to 1, not {p}.")
    node = operands.as_float(x)
    if not training or p == 0:
        return Array(node)
    dropped = _random.bernoulli(node.shape, float(p), key=key, device=node.device)
    return Array(_ops.WHERE(dropped._value, 0, (node.wide() * (1 / (1 - p) if p < 1 else 0)).astype(node.dtype)))
