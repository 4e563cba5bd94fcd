"""Losses. Each is worked out in float32 or wider, and under `autocast` stays so."""

import math
from typing import Any

from parigrad.arrays import elementwise, indexing, manipulation, operands
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import wide_under_autocast
from parigrad.core.dtypes import FLOATS, INTEGERS, DType, float32, int64, is_float, promote
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape, as_axis, broadcast_shapes
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.nn.functional._activations import logsigmoid
from parigrad.nn.functional._vectors import pairwise_distance
from parigrad.ops import elementwise as _ops
from parigrad.ops import indexing as _indexing
from parigrad.ops.cross_entropy import CROSS_ENTROPY
from parigrad.ops.softmax import LOG_SOFTMAX

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "cross_entropy", "huber_loss",
    "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "nll_loss", "smooth_l1_loss", "triplet_margin_loss",
]  # fmt: skip

# PyTorch's guards: the least logarithm of a probability, and the least denominator.
_MIN_LOG, _MIN_DENOMINATOR = -100.0, 1e-12


def _reduced(losses: Node, reduction: str, count: Node | int) -> Node:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction={reduction!r} is unknown. Use 'mean', 'sum' or 'none'.")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def _result(losses: Node, reduction: str, dtype: DType) -> Array:
    return Array(_reduced(losses, reduction, losses.size).astype(wide_under_autocast(dtype)))


def _compared(name: str, prediction: Array, target: Any) -> tuple[Node, Node, DType]:
    """One may be broadcast to the other, but a column against a row is nearly always a missing `squeeze`."""
    (a, b), dtype = operands.wide_operands(prediction, target, floating=True)
    if math.prod(shape := broadcast_shapes(name, a.shape, b.shape)) > max(a.size, b.size):
        raise ShapeError(
            f"{name}: a prediction {a.shape} and a target {b.shape} broadcast to {shape}, which compares each "
            "prediction with every target. Give them the same shape, or if you mean that, use pg.broadcast_arrays."
        )
    return a, b, dtype


def _errors(name: str, prediction: Array, target: Any) -> tuple[Node, DType]:
    a, b, dtype = _compared(name, prediction, target)
    return a - b, dtype


def mse_loss(prediction: Array, target: Any, reduction: str = "mean") -> Array:
    error, dtype = _errors("mse_loss", prediction, target)
    return _result(error * error, reduction, dtype)


def l1_loss(prediction: Array, target: Any, reduction: str = "mean") -> Array:
    error, dtype = _errors("l1_loss", prediction, target)
    return _result(_ops.ABS(error), reduction, dtype)


def _rounded_off(error: Node, width: float) -> Node:
    """The error's size, with a parabola for its kink."""
    size = _ops.ABS(error)
    return _ops.WHERE(size < width, error * error * (0.5 / width), size - 0.5 * width) if width else size


def smooth_l1_loss(prediction: Array, target: Any, reduction: str = "mean", beta: float = 1.0) -> Array:
    if not beta >= 0:
        raise ArgumentError(f"smooth_l1_loss: beta must be 0 or more, not {beta}.")
    error, dtype = _errors("smooth_l1_loss", prediction, target)
    check_dtype("smooth_l1_loss", error.dtype, FLOATS)
    return _result(_rounded_off(error, float(beta)), reduction, dtype)


def huber_loss(prediction: Array, target: Any, reduction: str = "mean", delta: float = 1.0) -> Array:
    if not delta > 0:
        raise ArgumentError(f"huber_loss: delta must be above 0, not {delta}.")
    error, dtype = _errors("huber_loss", prediction, target)
    check_dtype("huber_loss", error.dtype, FLOATS)
    size, delta = _ops.ABS(error), float(delta)
    return _result(_ops.WHERE(size < delta, error * error * 0.5, (size - 0.5 * delta) * delta), reduction, dtype)


_CAST_LABELS = "Cast class numbers with .astype(pg.int64); probabilities must have the logits' shape."
_FLATTEN = "Classes are on axis 1: flatten [B, T, C] logits with .reshape(-1, C), and targets with .reshape(-1)."


class _Classified:
    """Scores with their classes on axis 1, as one row for each target."""

    def __init__(self, name: str, scores: Array, target: Any, weight: Array | None, takes_shares: bool) -> None:
        node = operands.as_float(scores)
        self.name, self.target = name, operands.as_node(target, node.device)
        self.axis = axis = as_axis(min(1, node.ndim - 1), node.ndim)
        self.classes, self.dtype = node.shape[axis], promote(node.dtype, float32)
        self.kept: Shape = node.shape[:axis] + node.shape[axis + 1 :]
        if self.target.shape != (node.shape if takes_shares and is_float(self.target.dtype) else self.kept):
            cure = _CAST_LABELS if self.target.shape == self.kept else _FLATTEN
            raise ShapeError(
                f"{name}: logits {node.shape} need integer targets of shape {self.kept}, not {self.target.type}. {cure}"
            )
        self.rows = self.as_rows(node)
        scale = node.filled(1, (self.classes,)) if weight is None else operands.as_node(weight, node.device)
        self.scale = scale.astype(self.dtype)
        if scale.shape != (self.classes,):
            raise ShapeError(
                f"{name}: weight must have one value for each of {self.classes} classes, not {scale.shape}."
            )

    def as_rows(self, node: Node) -> Node:
        return manipulation.moveaxis(Array(node), self.axis, -1)._value.reshape((math.prod(self.kept), self.classes))

    def labels(self, ignore_index: int) -> tuple[Node, Node]:
        """Two columns: whether each row counts, and its class."""
        check_dtype(f"{self.name}'s target", self.target.dtype, (int64, *INTEGERS))
        labels = self.target.astype(int64).reshape((self.target.size, 1))
        counted = labels.differs(ignore_index)
        return counted, _indexing.checked(_ops.WHERE(counted, labels, 0), self.classes, wrap=False)


def cross_entropy(
    logits: Array,
    target: Any,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """Takes logits [C], [N, C] or [N, C, ...], and class indices in that shape without C.

    A float target of the logits' shape holds class probabilities instead. The softmax of the logits is never stored.
    The loss is float32 or wider.
    """
    given = _Classified("cross_entropy", logits, target, weight, takes_shares=True)
    rows, scale, kept = given.rows, given.scale, given.kept
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if is_float(given.target.dtype):
        shares = given.as_rows(given.target).astype(given.dtype)
        shares = shares * (1 - label_smoothing) + label_smoothing / max(given.classes, 1)
        losses = -_ops.CHAIN(shares * scale, LOG_SOFTMAX(rows.wide())).sum(-1)
        return Array(_reduced(losses.reshape(kept), reduction, losses.size))
    counted, index = given.labels(ignore_index)
    losses, shares = CROSS_ENTROPY.all(rows, index)[0], counted.astype(given.dtype)
    if weight is not None:
        shares = shares * _indexing.TAKE(scale, index, axis=0)
        losses = losses * shares
    if label_smoothing:
        spread = (LOG_SOFTMAX(rows.wide()) * scale).row_mean()
        losses = losses * (1 - label_smoothing) - spread * label_smoothing
    return Array(_reduced(_ops.WHERE(counted, losses, 0).reshape(kept), reduction, shares.sum()))


def nll_loss(
    log_probabilities: Array,
    target: Any,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` of scores that `log_softmax` has already normalised. The loss is float32 or wider."""
    given = _Classified("nll_loss", log_probabilities, target, weight, takes_shares=False)
    counted, index = given.labels(ignore_index)
    shares = counted.astype(given.dtype)
    if weight is not None:
        shares = shares * _indexing.TAKE(given.scale, index, axis=0)
    losses = -indexing.take_along_axis(Array(given.rows), Array(index), 1)._value.wide() * shares
    return Array(_reduced(_ops.WHERE(counted, losses, 0).reshape(given.kept), reduction, shares.sum()))


def _paired(name: str, prediction: Array, target: Any) -> tuple[Node, Node, DType]:
    (a, b), dtype = operands.wide_operands(prediction, target, floating=True)
    if a.shape != b.shape:
        raise ShapeError(f"{name}: the prediction is {a.shape} and the target {b.shape}. Give them the same shape.")
    return a, b, dtype


def _weighted(name: str, losses: Node, weight: Array | None) -> Node:
    if weight is None:
        return losses
    scale = operands.converted(weight, losses.dtype, losses.device)
    if broadcast_shapes(name, losses.shape, scale.shape) != losses.shape:
        raise ShapeError(f"{name}: a weight must broadcast to the target's shape {losses.shape}, unlike {scale.shape}.")
    return losses * scale


def binary_cross_entropy(
    probabilities: Array, target: Any, weight: Array | None = None, *, reduction: str = "mean"
) -> Array:
    """Logarithms are clamped at -100, and a probability outside 0 to 1 gives NaN.

    `binary_cross_entropy_with_logits` is more accurate.
    """
    name = "binary_cross_entropy"
    p, y, dtype = _paired(name, probabilities, target)
    fixed = _ops.STOP_GRADIENT(p)
    saturated = fixed * (1 - fixed) < _MIN_DENOMINATOR
    q = _ops.WHERE(saturated, fixed, p)
    losses = (y - 1) * _ops.LOG1P(-q).maximum(_MIN_LOG) - y * _ops.LOG(q).maximum(_MIN_LOG)
    # Zero in value. It gives a saturated prediction a steep, finite slope, where the stopped logarithm has none.
    slope = _ops.WHERE(saturated, (p - fixed) * (fixed - y) / _MIN_DENOMINATOR, 0)
    return _result(_weighted(name, losses + slope, weight), reduction, dtype)


def binary_cross_entropy_with_logits(
    logits: Array, target: Any, weight: Array | None = None, *, reduction: str = "mean", pos_weight: Array | None = None
) -> Array:
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _paired(name, logits, target)
    log_yes, log_no = (logsigmoid(Array(side))._value for side in (x, -x))
    losses = _ops.CHAIN(y - 1, log_no) - _ops.CHAIN(_weighted(name, y, pos_weight), log_yes)
    return _result(_weighted(name, losses, weight), reduction, dtype)


def kl_div(log_probabilities: Array, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Array:
    """`target * (log(target) - log_probabilities)`, or 0 where the target is. "batchmean" gives the true divergence."""
    a, y, dtype = _compared("kl_div", log_probabilities, target)
    shares, logs = (_ops.EXP(y), y) if log_target else (y, _ops.LOG(_ops.WHERE(y.equals(0), 1, y)))
    losses = _ops.CHAIN(shares, logs - a)
    if reduction == "batchmean":
        return _result(losses.sum() / (a.shape[0] if a.ndim else 1), "none", dtype)
    return _result(losses, reduction, dtype)


def _hinge(x: Node) -> Node:
    return elementwise.clip(Array(x), 0)._value


def margin_ranking_loss(x1: Array, x2: Array, target: Any, margin: float = 0.0, *, reduction: str = "mean") -> Array:
    """A target of 1 wants `x1` above `x2` by `margin`, and -1 wants it below."""
    (a, b, sign), dtype = operands.wide_operands(x1, x2, target, floating=True)
    if not a.ndim == b.ndim == sign.ndim:
        raise ShapeError(f"margin_ranking_loss: got {a.shape}, {b.shape} and {sign.shape}. Give all the same shape.")
    return _result(_hinge((b - a) * sign + float(margin)), reduction, dtype)


def cosine_embedding_loss(x1: Array, x2: Array, target: Any, margin: float = 0.0, *, reduction: str = "mean") -> Array:
    """A target of 1 wants two rows to point the same way, and -1 wants their cosine below `margin`."""
    (a, b), dtype = operands.wide_operands(x1, x2, floating=True)
    sign = operands.as_node(target, a.device)
    if not a.ndim == b.ndim == sign.ndim + 1:
        raise ShapeError(
            f"cosine_embedding_loss: got {a.shape}, {b.shape} and {sign.shape}. They must be [N, D], [N, D] and [N]."
        )
    length_a, length_b = (_ops.SQRT((v * v).sum(-1) + _MIN_DENOMINATOR) for v in (a, b))
    cosine, sign = (a * b).sum(-1) / (length_a * length_b), sign.astype(a.dtype)
    losses = _ops.WHERE(sign.equals(1), 1 - cosine, _ops.WHERE(sign.equals(-1), _hinge(cosine - float(margin)), 0))
    return _result(losses, reduction, dtype)


def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Array:
    """Penalises a `negative` that is not at least `margin` farther from `anchor` than `positive` is.

    With `swap`, the negative's distance is to `anchor` or to `positive`, whichever is nearer.
    """
    nodes, dtype = operands.wide_operands(anchor, positive, negative, floating=True)
    if len({node.ndim for node in nodes}) > 1:
        raise ShapeError(f"triplet_margin_loss: got {[node.shape for node in nodes]}. Give all the same shape.")
    anchor, positive, negative = map(Array, nodes)
    near, far = (pairwise_distance(anchor, other, p, eps)._value for other in (positive, negative))
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps)._value)
    return _result(_hinge(near - far + float(margin)), reduction, dtype)
