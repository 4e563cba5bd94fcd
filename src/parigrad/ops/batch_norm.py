"""Batch norm in training: two passes over the activations forwards, and two backwards."""

import math
from collections.abc import Sequence

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLOAT, check_dtype, check_type, misfit
from parigrad.ops.elementwise import SQRT


def along_channels(values: Node, x: Node) -> Node:
    """One value for each channel, shaped to broadcast against `x` [N, C, ...], in the dtype that `x` computes in."""
    return values.astype(widened(x.dtype)).reshape((values.size, *[1] * (x.ndim - 2)))


def _count(x: Node) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _plane_sums(x: Node) -> Node:
    return x.sum(tuple(range(2, x.ndim)), keepdims=True)


def _moments(x: Node) -> tuple[Node, Node]:
    """Each plane is summed about its own mean while it is at hand, so memory is read once and nothing cancels."""
    area = math.prod(x.shape[2:])
    if area <= 1:
        mean = _plane_sums(x).sum(0) / _count(x)
        return mean, _plane_sums((x - mean) * (x - mean)).sum(0) / _count(x)
    means = _plane_sums(x) / area
    within = x - means
    mean = means.sum(0) / x.shape[0]
    between = means - mean
    return mean, (_plane_sums(within * within) / area + between * between).sum(0) / x.shape[0]


def rescaled(x: Node, mean: Node, variance: Node, weight: Node, bias: Node, eps: float) -> Node:
    """Normalises by statistics that are given."""
    mean, variance, weight, bias = (along_channels(node, x) for node in (mean, variance, weight, bias))
    return ((x.wide() - mean) * (weight / SQRT(variance + eps)) + bias).astype(x.dtype)


def _batch_norm(x: Node, weight: Node, bias: Node, eps: float) -> tuple[Node, Node, Node]:
    mean, variance = _moments(x.wide())
    return rescaled(x, mean, variance, weight, bias, eps), mean.reshape(weight.shape), variance.reshape(weight.shape)


def _backward(grad: Node, x: Node, weight: Node, mean: Node, variance: Node, eps: float) -> tuple[Node, Node, Node]:
    def centered() -> Node:  # Made anew for each kernel that needs it, which is cheaper than storing it.
        return x.wide() - along_channels(mean, x)

    scale = 1 / SQRT(along_channels(variance, x) + eps)
    for_bias = _plane_sums(grad.wide()).sum(0)
    for_weight = _plane_sums(grad.wide() * centered()).sum(0) * scale
    pulled = grad.wide() - for_bias / _count(x) - centered() * (for_weight * scale / _count(x))
    for_x = pulled * (along_channels(weight, x) * scale)
    return for_x.astype(x.dtype), for_weight.reshape(weight.shape), for_bias.reshape(weight.shape)


def _vjp(
    grads: Sequence[Node | None], outs: Sequence[Node], x: Node, weight: Node, bias: Node, eps: float
) -> tuple[Node, ...]:
    (grad, of_mean, of_variance), (out, mean, variance) = grads, outs
    grad = out.filled(0) if grad is None else grad
    for_x, for_weight, for_bias = BATCH_NORM_BACKWARD.all(grad, x, weight, mean, variance, eps=eps)
    # The statistics have cotangents only in derivatives of higher order.
    if of_mean is not None:
        for_x = for_x + (along_channels(of_mean, x) / _count(x)).astype(x.dtype)
    if of_variance is not None:
        slope = along_channels(of_variance, x) * 2 / _count(x)
        for_x = for_x + (slope * (x.wide() - along_channels(mean, x))).astype(x.dtype)
    return for_x, for_weight.astype(weight.dtype), for_bias.astype(bias.dtype)


def _reference(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> tuple[np.ndarray, ...]:
    last = np.moveaxis(x, 1, -1)
    rows = last.reshape(-1, x.shape[1])
    mean, variance = rows.mean(0), rows.var(0)
    return np.moveaxis((last - mean) / np.sqrt(variance + eps) * weight + bias, -1, 1), mean, variance


def _types(x: Node, *vectors: Node, eps: float) -> list[tuple[Shape, DType]]:
    check_dtype("batch_norm", x.dtype, FLOATS)
    if x.ndim < 2 or any(vector.shape != x.shape[1:2] for vector in vectors):
        raise misfit("batch_norm", (x, *vectors), "[N, C, ...] for the input, and [C] for the others")
    return [x.type, *[(x.shape[1:2], widened(x.dtype))] * 2]


def _backward_types(grad: Node, x: Node, *vectors: Node, eps: float) -> list[tuple[Shape, DType]]:
    check_type("batch_norm_backward", "grad", grad, x.shape, x.dtype)
    return _types(x, *vectors, eps=eps)


BATCH_NORM_BACKWARD = define_op(
    "batch_norm_backward",
    "composite",
    _backward_types,
    operands="grad x weight mean variance",
    attrs={"eps": FLOAT},
    decomposition=_backward,
    dtypes=FLOATS,
    accuracy="accumulated",
)
# x [N, C, ...], weight [C] and bias [C] give the result, and each channel's mean and biased variance.
BATCH_NORM = define_op(
    "batch_norm",
    "composite",
    _types,
    operands="x weight bias",
    attrs={"eps": FLOAT},
    reference=_reference,
    vjp=_vjp,
    decomposition=_batch_norm,
    dtypes=FLOATS,
    accuracy="accumulated",
    samples=[sample(values(*shape), values(3), values(3), eps=1e-5) for shape in ((9, 3), (2, 3, 4, 5))],
)
