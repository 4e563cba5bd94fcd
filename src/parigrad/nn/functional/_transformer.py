"""Rotary embedding and gated feed-forward blocks."""

import functools
from collections.abc import Callable

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, as_node, device_among
from parigrad.core.dtypes import is_float, widened
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.library.rope.op import ROPE
from parigrad.nn.functional._activations import gelu, relu, sigmoid, silu, tanh
from parigrad.nn.functional._dense import linear

__all__ = ["linear_act", "rope", "swiglu"]

Activation = Callable[[Array], Array]
_ACTIVATIONS: dict[str, Activation] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "silu": silu,
    "sigmoid": sigmoid,
    "tanh": tanh,
}


def as_activation(caller: str, activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ArgumentError(
            f"{caller}: activation={activation!r} is unknown. Pass a function, or one of {[*_ACTIVATIONS]}."
        )
    return _ACTIVATIONS[activation]


def linear_act(x: Array, weight: Array, bias: Array | None, activation: str | Activation | None) -> Array:
    """`activation(linear(x, weight, bias))`, for a function or its name, such as "relu", "gelu" or "silu"."""
    out = linear(x, weight, bias)
    return out if activation is None else as_activation("linear_act", activation)(out)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    """`linear(silu(linear(x, gate)) * linear(x, up), down)`, with the weights as [out, in]."""
    gates, ups = linear(x, gate), linear(x, up)
    if gates.shape != ups.shape:
        raise ShapeError(f"swiglu: gate {gate.shape} and up {up.shape} must both be [hidden, in].")
    return linear(silu(gates) * ups, down)


def rope(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Rotary position embedding: rotates the first R features of each head of `x` [B,T,H,D].

    `cos` and `sin` are [T,R/2] or [B,T,R/2]. Feature j pairs with j + R/2, or if `interleaved`, 2j with 2j + 1. The
    result has the dtype of `x`.
    """
    device = device_among(x, cos, sin)
    node, *tables = (as_float(Array(as_node(value, device))) for value in (x, cos, sin))
    wide, shape = widened(node.dtype), tables[0].shape
    tables = [x.astype(wide) if is_float(x.dtype) and widened(x.dtype) is not wide else x for x in tables]
    fitting = [node.shape[1:2]] if len(shape) == 2 else [(1, *node.shape[1:2]), node.shape[:2]]
    broadcasts = node.ndim == 4 and shape[:-1] in fitting
    if broadcasts and tables[1].shape == shape and 2 * shape[-1] <= node.shape[3]:  # The op refuses any others.
        if shape[-1] == 0:
            return Array(node)
        tables = [table.broadcast_to((*node.shape[:2], shape[-1])) for table in tables]
    return Array(ROPE(node, *tables, interleaved=bool(interleaved), backwards=False))
