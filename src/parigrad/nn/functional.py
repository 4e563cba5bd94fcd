"""Layers as functions. Names and defaults are PyTorch's, with `axis` for `dim`."""

import math
from typing import Any

from parigrad.arrays import elementwise, linear_algebra, manipulation, operands
from parigrad.arrays import random as _random
from parigrad.arrays.array import Array
from parigrad.core.dtypes import INTEGERS, float32, int64, is_float, promote
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis
from parigrad.nn._attention import attention
from parigrad.ops import elementwise as _ops
from parigrad.ops import indexing as _indexing
from parigrad.ops import layers as _layers
from parigrad.ops.registry import Node, Op, check_dtype

__all__ = [
    "attention", "cross_entropy", "dropout", "embedding", "gelu", "layer_norm", "linear", "log_softmax", "mse_loss",
    "relu", "rms_norm", "sigmoid", "silu", "softmax", "tanh",
]  # fmt: skip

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


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, with `weight` as [out, in]."""
    node, matrix, *offset = operands.product_operands(x, weight, *([] if bias is None else [bias]))
    if matrix.ndim != 2 or node.shape[-1:] != matrix.shape[1:] or any(b.shape != matrix.shape[:1] for b in offset):
        raise ShapeError(
            f"linear: input {node.shape}, weight {matrix.shape} and bias {offset[0].shape if offset else None} "
            "do not fit. They must be [..., in], [out, in] and [out]."
        )
    return Array(linear_algebra.product(node, matrix.transposed(), *offset))


def embedding(indices: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight` at `indices`. Row `padding_idx` gets no gradient."""
    table = operands.as_node(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight must be [rows, width], not {table.shape}. The indices come first.")
    index = _indexing.checked(operands.as_node(indices, table.device), table.shape[0], wrap=False)
    rows = _indexing.TAKE(table, index, axis=0)
    if padding_idx is not None:
        if not -table.shape[0] <= padding_idx < table.shape[0]:
            raise ArgumentError(f"embedding: padding_idx must be one of the {table.shape[0]} rows, not {padding_idx}.")
        is_padding = index.equals(padding_idx % table.shape[0]).reshape((*index.shape, 1))
        rows = _ops.WHERE(is_padding, _ops.STOP_GRADIENT(rows), rows)
    return Array(rows)


def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: p must be from 0 to 1, not {p}.")
    node = operands.as_float(x)
    if not training or p == 0:
        return Array(node)
    dropped = _random.bernoulli(node.shape, float(p), key=key, device=node.device)
    return Array(_ops.WHERE(dropped._value, 0, (node.wide() * (1 / (1 - p) if p < 1 else 0)).astype(node.dtype)))


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float, center: bool) -> Array:
    node = operands.as_float(x)
    as_axis(-1, node.ndim)
    affine = []
    for given, neutral in ((weight, 1), (bias, 0)):
        if isinstance(given, int | tuple):
            raise ArgumentError(f"{name} takes no shape: it normalises the last axis. Pass (x, weight, bias).")
        affine.append(node.filled(neutral, node.shape[-1:]) if given is None else operands.as_node(given, node.device))
        if affine[-1].shape != node.shape[-1:]:
            raise ShapeError(f"{name}: weight and bias must have shape {node.shape[-1:]}, not {affine[-1].shape}.")
    return Array(_layers.NORM.all(node, *affine, eps=float(eps), center=center)[0])


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("layer_norm", x, weight, bias, eps, center=True)


def rms_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("rms_norm", x, weight, bias, eps, center=False)


def _reduced(losses: Node, reduction: str, count: Node | int) -> Node:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction={reduction!r} is unknown. Use 'mean', 'sum' or 'none'.")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def mse_loss(prediction: Array, target: Any, reduction: str = "mean") -> Array:
    a, b = operands.promoted(prediction, target, floating=True)
    error = a.wide() - b.wide()
    return Array(_reduced(error * error, reduction, error.size).astype(a.dtype))


def cross_entropy(
    logits: Array,
    target: Any,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Logits [C], [N, C] or [N, C, ...], and class numbers in that shape without C. The loss is float32 or wider.

    A float target of the logits' shape holds probabilities. Those of the logits are never stored.
    """
    scores = operands.as_float(logits)
    labels = operands.as_node(target, scores.device)
    axis = as_axis(min(1, scores.ndim - 1), scores.ndim)
    classes, kept = scores.shape[axis], scores.shape[:axis] + scores.shape[axis + 1 :]
    if labels.shape != (scores.shape if is_float(labels.dtype) else kept):
        raise ShapeError(
            f"cross_entropy: logits {scores.shape} need integer targets of shape {kept}, not {labels.type}. "
            "Classes are on axis 1: flatten [B, T, C] logits with .reshape(-1, C), and targets with .reshape(-1)."
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}.")

    def as_rows(node: Node) -> Node:
        return manipulation.moveaxis(Array(node), axis, -1)._value.reshape((math.prod(kept), classes))

    rows, dtype = as_rows(scores), promote(scores.dtype, float32)
    scale = (
        rows.filled(1, (classes,)).astype(dtype)
        if weight is None
        else operands.as_node(weight, rows.device).astype(dtype)
    )
    if scale.shape != (classes,):
        raise ShapeError(f"cross_entropy: weight must have one value for each of {classes} classes, not {scale.shape}.")
    if is_float(labels.dtype):
        shares = as_rows(labels).astype(dtype) * (1 - label_smoothing) + label_smoothing / classes
        losses = -_ops.CHAIN(shares * scale, _layers.LOG_SOFTMAX(rows.wide())).sum(-1)
        return Array(_reduced(losses.reshape(kept), reduction, losses.size))
    check_dtype("cross_entropy's target", labels.dtype, (int64, *INTEGERS))
    labels = labels.astype(int64).reshape((labels.size, 1))
    counted = labels.differs(ignore_index)
    index = _indexing.checked(_ops.WHERE(counted, labels, 0), classes, wrap=False)
    losses, shares = _layers.CROSS_ENTROPY.all(rows, index)[0], counted.astype(dtype)
    if weight is not None:
        shares = shares * _indexing.TAKE(scale, index, axis=0)
        losses = losses * shares
    if label_smoothing:
        spread = (_layers.LOG_SOFTMAX(rows.wide()) * scale).row_mean()
        losses = losses * (1 - label_smoothing) - spread * label_smoothing
    return Array(_reduced(_ops.WHERE(counted, losses, 0).reshape(kept), reduction, shares.sum()))
