"""GELU, SiLU and squared ReLU, with their derivatives."""

import math
from typing import Any

import numpy as np

from parigrad.graph.op import Node
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import BOOL, FLAG
from parigrad.ops.elementwise import CHAIN, ERF, EXP, SIGMOID, SQRT, WHERE
from parigrad.ops.layers import define_layer

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _gelu_gate(x: Node, tanh: bool) -> Node:
    if tanh:  # (1 + tanh u) / 2 is sigmoid 2u, which neither overflows nor cancels.
        return SIGMOID(x * (x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    return ERF(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu(x: Node, tanh: bool, **_: Any) -> Node:
    wide = x.wide()
    return (wide * _gelu_gate(wide, tanh)).astype(x.dtype)


def _gelu_backward(grad: Node, x: Node, tanh: bool, as_written: bool = False) -> Node:
    wide = x.wide()
    gate = _gelu_gate(wide, tanh)
    if tanh:
        bend = CHAIN(gate * (1 - gate), wide * (wide * wide * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    else:
        bend = CHAIN(EXP(wide * wide * -0.5), wide * (1 / math.sqrt(2 * math.pi)))
    slope = gate + bend + (wide - wide) if as_written else gate + bend
    return CHAIN(grad.wide(), slope).astype(x.dtype)


def _gelu_reference(x: np.ndarray, tanh: bool, **_: Any) -> np.ndarray:
    inner = np.tanh(math.sqrt(2 / math.pi) * (x + _TANH_CUBIC * x**3))
    return x * (1 + (inner if tanh else np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))) / 2


# `as_written`, the slope at an infinity is NaN, as it is through plain ops.
_GELU_ATTRS = {"tanh": BOOL, "as_written": FLAG}
GELU_BACKWARD = define_layer(
    "gelu_backward", _gelu_backward, operands="grad x", attrs=_GELU_ATTRS, allows_fast_math=True
)
GELU = define_layer(
    "gelu",
    _gelu,
    operands="x",
    attrs=_GELU_ATTRS,
    allows_fast_math=True,
    reference=_gelu_reference,
    vjp=lambda grad, out, x, **attrs: (GELU_BACKWARD(grad, x, **attrs),),
    samples=[sample(values(3, 37, low=-bound, high=bound), tanh=tanh) for tanh in (False, True) for bound in (3, 60)],
)


def _silu_backward(grad: Node, x: Node) -> Node:
    gate = SIGMOID(x.wide())
    return CHAIN(grad.wide(), gate + CHAIN(gate * (1 - gate), x.wide())).astype(x.dtype)


SILU_BACKWARD = define_layer("silu_backward", _silu_backward, operands="grad x", allows_fast_math=True)
SILU = define_layer(
    "silu",
    lambda x: (x.wide() * SIGMOID(x.wide())).astype(x.dtype),
    operands="x",
    allows_fast_math=True,
    reference=lambda x: x / (1 + np.exp(-x)),
    vjp=lambda grad, out, x: (SILU_BACKWARD(grad, x),),
    samples=[sample(values(3, 37, low=-bound, high=bound)) for bound in (3, 60)],
)


def _squared_relu(x: Node) -> Node:
    positive = WHERE(x.wide() <= 0, 0, x.wide())
    return (positive * positive).astype(x.dtype)


def _squared_relu_backward(grad: Node, out: Node) -> Node:
    """From the result, which the product that follows keeps anyway, so that the input need not be stored."""
    is_off = out.wide() <= 0
    root = SQRT(WHERE(is_off, 1, out.wide()))  # At zero it has no derivative, and takes a GPU's slow path.
    return WHERE(is_off, 0, CHAIN(grad.wide(), root * 2)).astype(out.dtype)


SQUARED_RELU_BACKWARD = define_layer(
    "squared_relu_backward", _squared_relu_backward, operands="grad out", allows_fast_math=True
)
SQUARED_RELU = define_layer(
    "squared_relu",
    _squared_relu,
    operands="x",
    reference=lambda x: np.maximum(x, 0) ** 2,
    vjp=lambda grad, out, x: (SQUARED_RELU_BACKWARD(grad, out),),
    samples=[sample(values(3, 37))],
)
