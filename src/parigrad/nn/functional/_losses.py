"""Losses."""

import math
from typing import Any

from parigrad.arrays import manipulation, operands
from parigrad.arrays.array import Array
from parigrad.core.dtypes import INTEGERS, float32, int64, is_float, promote
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis
from parigrad.ops import elementwise as _ops
from parigrad.ops import indexing as _indexing
from parigrad.ops import layers as _layers
from parigrad.ops.registry import Node, check_dtype

__all__ = ["cross_entropy", "mse_loss"]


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
