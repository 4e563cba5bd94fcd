"""Activations, softmax, norms and cross-entropy: composites that the compiler fuses into row kernels.

Each computes in float32 or wider and rounds once. Their derivatives are composites too, which recompute what is
cheap from the layer's input, so that the forward pass stores nothing of the input's size for them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, int32, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, check_dtype, define_op, shared
from parigrad.graph.samples import integers, sample, values
from parigrad.ops.batch_rules import folding_examples, unchanged
from parigrad.ops.elementwise import CHAIN, ERF, EXP, LOG, SIGMOID, SQRT, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import take_along_axis
from parigrad.ops.sources import positions
from parigrad.ops.views import sum_to

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _float_like_first(x: Node, *_: Node, **attrs: Any) -> tuple[Shape, DType]:
    check_dtype("this layer", x.dtype, FLOATS)
    return x.shape, x.dtype


def _define(name: str, decomposition: Callable[..., Any], type_rule: Any = _float_like_first, **rules: Any) -> Op:
    rules.setdefault("batch", unchanged(name))
    return define_op(
        name, "composite", type_rule, decomposition=decomposition, dtypes=FLOATS, accuracy="accumulated", **rules
    )


def _row_statistic(x: Node) -> tuple[Shape, DType]:
    return (*x.shape[:-1], 1), widened(x.dtype)


def _gelu_gate(x: Node, tanh: bool) -> Node:
    if tanh:  # (1 + tanh u) / 2 is sigmoid 2u, which neither overflows nor cancels.
        return SIGMOID(x * (x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    return ERF(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu(x: Node, tanh: bool) -> Node:
    wide = x.wide()
    return (wide * _gelu_gate(wide, tanh)).astype(x.dtype)


def _gelu_backward(grad: Node, x: Node, tanh: bool) -> Node:
    wide = x.wide()
    gate = _gelu_gate(wide, tanh)
    if tanh:
        bend = CHAIN(gate * (1 - gate), wide * (wide * wide * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    else:
        bend = CHAIN(EXP(wide * wide * -0.5), wide * (1 / math.sqrt(2 * math.pi)))
    return CHAIN(grad.wide(), gate + bend).astype(x.dtype)


def _gelu_reference(x: np.ndarray, tanh: bool) -> np.ndarray:
    inner = np.tanh(math.sqrt(2 / math.pi) * (x + _TANH_CUBIC * x**3))
    return x * (1 + (inner if tanh else np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))) / 2


GELU_BACKWARD = _define("gelu_backward", _gelu_backward)
GELU = _define(
    "gelu",
    _gelu,
    reference=_gelu_reference,
    vjp=lambda grad, out, x, tanh: (GELU_BACKWARD(grad, x, tanh=tanh),),
    samples=[sample(values(3, 37, low=-bound, high=bound), tanh=tanh) for tanh in (False, True) for bound in (3, 60)],
)


def _shift(x: Node) -> Node:
    """Each row's maximum, which keeps `exp` from overflowing and cancels out of every result."""
    return STOP_GRADIENT(x).max(-1, keepdims=True)


def _softmax(x: Node) -> Node:
    wide = x.wide()
    weights = EXP(wide - _shift(wide))
    return (weights * (1 / weights.sum(-1, keepdims=True))).astype(x.dtype)


def _softmax_vjp(grad: Node, out: Node, x: Node) -> tuple[Node]:
    grad, out = grad.wide(), out.wide()
    return ((out * (grad - (grad * out).sum(-1, keepdims=True))).astype(x.dtype),)


def _log_softmax(x: Node) -> Node:
    shifted = x.wide() - _shift(x.wide())
    return (shifted - LOG(EXP(shifted).sum(-1, keepdims=True))).astype(x.dtype)


def _log_softmax_reference(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _log_softmax_vjp(grad: Node, out: Node, x: Node) -> tuple[Node]:
    return ((grad.wide() - EXP(out.wide()) * grad.wide().sum(-1, keepdims=True)).astype(x.dtype),)


_ROWS = [sample(values(4, 37)), sample(values(2, 3, 128, low=-90, high=90)), sample(values(0, 5)), sample(values(1))]
SOFTMAX = _define(
    "softmax", _softmax, reference=lambda x: np.exp(_log_softmax_reference(x)), vjp=_softmax_vjp, samples=_ROWS
)
LOG_SOFTMAX = _define(
    "log_softmax", _log_softmax, reference=_log_softmax_reference, vjp=_log_softmax_vjp, samples=_ROWS
)


def _norm(x: Node, weight: Node, bias: Node, eps: float, center: bool) -> tuple[Node, Node, Node]:
    wide = x.wide()
    mean = wide.row_mean() if center else wide.filled(0, _row_statistic(x)[0])
    centered = wide - mean if center else wide
    scale = 1 / SQRT((centered * centered).row_mean() + eps)
    return (centered * scale * weight.astype(wide.dtype) + bias.astype(wide.dtype)).astype(x.dtype), mean, scale


def _norm_backward(grad: Node, x: Node, weight: Node, mean: Node, scale: Node, center: bool) -> tuple[Node, ...]:
    def normalised() -> Node:  # Made anew for each kernel that needs it, which is cheaper than storing it.
        return (x.wide() - mean if center else x.wide()) * scale

    for_weight = sum_to(grad.wide() * normalised(), weight.shape)
    for_bias = sum_to(grad.wide(), weight.shape)
    unit, pulled = normalised(), grad.wide() * weight.astype(scale.dtype)
    along = (pulled * unit).row_mean()
    if center:
        pulled = pulled - pulled.row_mean()
    return ((pulled - unit * along) * scale).astype(x.dtype), for_weight, for_bias


def _norm_vjp(
    grads: Sequence[Node | None], outs: Sequence[Node], x: Node, weight: Node, bias: Node, eps: float, center: bool
) -> tuple[Node, ...]:
    (grad, of_mean, of_scale), (out, mean, scale) = grads, outs
    grad = out.filled(0) if grad is None else grad
    for_x, for_weight, for_bias = NORM_BACKWARD.all(grad, x, weight, mean, scale, center=center)
    # The statistics have cotangents only in derivatives of higher order.
    if of_mean is not None and center:
        for_x = for_x + (of_mean / x.shape[-1]).astype(x.dtype)
    if of_scale is not None:
        for_x = for_x - (of_scale * scale * scale * scale * (x.wide() - mean) / x.shape[-1]).astype(x.dtype)
    return for_x, for_weight.astype(weight.dtype), for_bias.astype(bias.dtype)


def _norm_batch(x: Node, weight: Node, bias: Node, **attrs: Any) -> tuple[Node, ...]:
    if (one_weight := shared(weight)) is not None and (one_bias := shared(bias)) is not None:
        return NORM.all(x, one_weight, one_bias, **attrs)
    wide, by_example = x.wide(), (x.shape[0], *[1] * (x.ndim - 2), x.shape[-1])
    unit, mean, scale = NORM.all(wide, wide.filled(1, x.shape[-1:]), wide.filled(0, x.shape[-1:]), **attrs)
    weight, bias = (node.astype(wide.dtype).reshape(by_example) for node in (weight, bias))
    return (unit * weight + bias).astype(x.dtype), mean, scale


def _norm_reference(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, center: bool) -> tuple[Any, ...]:
    mean = x.mean(-1, keepdims=True) * center
    scale = (((x - mean) ** 2).mean(-1, keepdims=True) + eps) ** -0.5
    return (x - mean) * scale * weight + bias, mean, scale


NORM_BACKWARD = _define(
    "norm_backward",
    _norm_backward,
    lambda grad, x, weight, mean, scale, center: [x.type, *[(weight.shape, scale.dtype)] * 2],
    batch=None,  # Its decomposition sums for the weight within each example.
)
# Layer norm if `center`, else RMS norm, over the last axis. Also gives each row's mean and 1 / deviation.
NORM = _define(
    "norm",
    _norm,
    lambda x, weight, bias, eps, center: [_float_like_first(x), _row_statistic(x), _row_statistic(x)],
    reference=_norm_reference,
    vjp=_norm_vjp,
    batch=_norm_batch,
    samples=[
        sample(values(*shape), values(shape[-1]), values(shape[-1]), eps=1e-5, center=center)
        for shape in ((4, 37), (2, 3, 128), (0, 8))
        for center in (True, False)
    ],
)


def _cross_entropy(logits: Node, target: Node) -> tuple[Node, Node, Node]:
    wide = logits.wide()
    shift = _shift(wide)
    logsumexp = LOG(EXP(wide - shift).sum(-1, keepdims=True))
    # The shift and the log stay apart: their sum would round away the loss when logits are large.
    return logsumexp - (take_along_axis(wide, target, 1) - shift), shift, logsumexp


def _is_target(logits: Node, target: Node) -> Node:
    return positions(logits.shape, 1, logits.device, int32).equals(target.astype(int32))


def _cross_entropy_backward(logits: Node, target: Node, shift: Node, logsumexp: Node, soft: Node, hard: Node) -> Node:
    chosen = _is_target(logits, target)
    spread = CHAIN(soft, EXP(logits.wide() - shift - logsumexp))
    return WHERE(chosen, spread - hard, spread).astype(logits.dtype)


def _cross_entropy_both_ways(logits: Node, target: Node, soft: Node, hard: Node) -> tuple[Node, ...]:
    _, shift, logsumexp = _cross_entropy(logits, target)
    gradient = _cross_entropy_backward(logits, target, shift, logsumexp, soft, hard)
    # A sum finds the target's logit, since a gather would keep the gradient from taking the logits' place.
    picked = WHERE(_is_target(logits, target), logits.wide() - shift, 0).sum(-1, keepdims=True)
    return logsumexp - picked, shift, logsumexp, gradient


def _cross_entropy_vjp(
    grads: Sequence[Node | None], outs: Sequence[Node], logits: Node, target: Node
) -> tuple[Node, None]:
    hard = outs[0].filled(0) if grads[0] is None else grads[0]
    soft = hard if grads[2] is None else hard + grads[2]
    return CROSS_ENTROPY_BACKWARD(logits, target, STOP_GRADIENT(outs[1]), outs[2], soft, hard), None


def _cross_entropy_reference(logits: np.ndarray, target: np.ndarray) -> tuple[np.ndarray]:
    return (-np.take_along_axis(_log_softmax_reference(logits), target, 1),)


CROSS_ENTROPY_BACKWARD = _define(
    "cross_entropy_backward", _cross_entropy_backward, batch=folding_examples("cross_entropy_backward")
)
# Logits [N, C] and valid targets [N, 1] give each row's loss, then two statistics for the derivative, all [N, 1].
CROSS_ENTROPY = _define(
    "cross_entropy",
    _cross_entropy,
    lambda logits, target: [_row_statistic(logits)] * 3,
    reference=_cross_entropy_reference,
    vjp=_cross_entropy_vjp,
    batch=folding_examples("cross_entropy"),
    samples=[
        sample(values(rows, classes, low=-bound, high=bound), integers((rows, 1), 0, classes))
        for rows, classes, bound in ((5, 37, 2), (3, 256, 90), (0, 4, 2))
    ],
)
# The results of both, which only the compiler asks for.
CROSS_ENTROPY_BOTH_WAYS = Op(
    "cross_entropy_both_ways",
    "composite",
    lambda logits, *_: [*[_row_statistic(logits)] * 3, logits.type],
    decomposition=_cross_entropy_both_ways,
)
