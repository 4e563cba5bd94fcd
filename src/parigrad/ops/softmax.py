"""Softmax and its logarithm, along the last axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLAG, check_axis, check_dtype
from parigrad.ops.elementwise import CHAIN, EXP, LOG, STOP_GRADIENT
from parigrad.ops.layers import define_layer


def row_shift(x: Node) -> Node:
    """Each row's maximum, which keeps `exp` from overflowing and cancels out of every result."""
    return STOP_GRADIENT(x).max(-1, keepdims=True)


def _softmax(x: Node, **_: Any) -> Node:
    wide = x.wide()
    weights = EXP(wide - row_shift(wide))
    return (weights * (1 / weights.sum(-1, keepdims=True))).astype(x.dtype)


def _softmax_vjp(grad: Node, out: Node, x: Node, as_written: bool = False) -> tuple[Node]:
    grad, out = grad.wide(), out.wide()
    if as_written:
        return (CHAIN(grad - CHAIN(grad, out).sum(-1, keepdims=True), out).astype(x.dtype),)
    return ((out * (grad - (grad * out).sum(-1, keepdims=True))).astype(x.dtype),)


def _log_softmax(x: Node, **_: Any) -> Node:
    shifted = x.wide() - row_shift(x.wide())
    return (shifted - LOG(EXP(shifted).sum(-1, keepdims=True))).astype(x.dtype)


def _log_softmax_reference(x: np.ndarray, **_: Any) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _log_softmax_vjp(grad: Node, out: Node, x: Node, as_written: bool = False) -> tuple[Node]:
    weights, total = EXP(out.wide()), grad.wide().sum(-1, keepdims=True)
    return ((grad.wide() - (CHAIN(total, weights) if as_written else weights * total)).astype(x.dtype),)


def _define_softmax(name: str, decomposition: Callable[..., Any], **rules: Any) -> Op:
    """`as_written`, a zero cotangent gives zero even in a row that is not finite, as it does through plain ops."""

    def type_rule(x: Node, **_: Any) -> tuple[Shape, DType]:
        check_dtype(name, x.dtype, FLOATS)
        check_axis(name, x, max(x.ndim - 1, 0))
        return x.shape, x.dtype

    rows = [sample(values(4, 37)), sample(values(2, 3, 128, low=-90, high=90)), sample(values(0, 5)), sample(values(1))]
    return define_layer(
        name,
        decomposition,
        type_rule,
        operands="x",
        attrs={"as_written": FLAG},
        samples=rows,
        allows_fast_math=True,
        **rules,
    )


SOFTMAX = _define_softmax(
    "softmax", _softmax, reference=lambda x, **_: np.exp(_log_softmax_reference(x)), vjp=_softmax_vjp
)
LOG_SOFTMAX = _define_softmax("log_softmax", _log_softmax, reference=_log_softmax_reference, vjp=_log_softmax_vjp)
