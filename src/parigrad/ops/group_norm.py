"""Group norm: a layer norm of each group of channels, and then a weight and a bias for each channel.

It is one op so that the compiler can choose another form for it where the channels are stored last.
"""

import math
from collections.abc import Sequence

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import FLOAT, POSITIVE, check_dtype, check_type, misfit
from parigrad.ops.batch_norm import along_channels
from parigrad.ops.elementwise import CHAIN
from parigrad.ops.norm import NORM, NORM_BACKWARD, through_statistics
from parigrad.ops.views import sum_to


def _rows(x: Node, groups: int) -> Node:
    return x.wide().reshape((x.shape[0], groups, math.prod(x.shape[1:]) // groups))


def _group_norm(x: Node, weight: Node, bias: Node, groups: int, eps: float) -> tuple[Node, Node, Node]:
    rows = _rows(x, groups)
    unit, mean, scale = NORM.all(rows, *(rows.filled(n, rows.shape[-1:]) for n in (1, 0)), eps=eps, center=True)
    return (unit.reshape(x.shape) * along_channels(weight, x) + along_channels(bias, x)).astype(x.dtype), mean, scale


def _backward(grad: Node, x: Node, weight: Node, mean: Node, scale: Node) -> tuple[Node, Node, Node]:
    groups, factor = mean.shape[1], along_channels(weight, x)
    # The forward pass's own steps, which adding zero is among: it settles the sign of a zero.
    unit = ((_rows(x, groups) - mean) * scale + 0).reshape(x.shape)
    for_weight, for_bias = (sum_to(terms, factor.shape) for terms in (CHAIN(grad.wide(), unit), grad.wide()))
    pulled, rows = _rows(CHAIN(grad.wide(), factor), groups), _rows(x, groups)
    for_x = NORM_BACKWARD.all(pulled, rows, rows.filled(1, rows.shape[-1:]), mean, scale, center=True)[0]
    return for_x.reshape(x.shape).astype(x.dtype), for_weight.reshape(weight.shape), for_bias.reshape(weight.shape)


def _vjp(
    grads: Sequence[Node | None], outs: Sequence[Node], x: Node, weight: Node, bias: Node, groups: int, eps: float
) -> tuple[Node, ...]:
    (grad, of_mean, of_scale), (out, mean, scale) = grads, outs
    for_x, for_weight, for_bias = GROUP_NORM_BACKWARD.all(
        out.filled(0) if grad is None else grad, x, weight, mean, scale
    )
    if of_mean is not None or of_scale is not None:
        rows = through_statistics(_rows(for_x, groups), _rows(x, groups), mean, scale, of_mean, of_scale)
        for_x = rows.reshape(x.shape).astype(x.dtype)
    return for_x, for_weight.astype(weight.dtype), for_bias.astype(bias.dtype)


def _reference(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, groups: int, eps: float) -> tuple[np.ndarray, ...]:
    rows, channels = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (-1, *[1] * (x.ndim - 2))
    mean, scale = rows.mean(-1, keepdims=True), (rows.var(-1, keepdims=True) + eps) ** -0.5
    return ((rows - mean) * scale).reshape(x.shape) * weight.reshape(channels) + bias.reshape(channels), mean, scale


def _types(x: Node, weight: Node, bias: Node, groups: int, eps: float) -> list[tuple[Shape, DType]]:
    check_dtype("group_norm", x.dtype, FLOATS)
    if x.ndim < 2 or x.shape[1] % groups or not weight.shape == bias.shape == x.shape[1:2]:
        raise misfit("group_norm", (x, weight, bias), f"[N, C, ...] with C in {groups} groups, [C] and [C]")
    return [x.type, *[((x.shape[0], groups, 1), widened(x.dtype))] * 2]


def _backward_types(grad: Node, x: Node, weight: Node, mean: Node, scale: Node) -> list[tuple[Shape, DType]]:
    out, statistic, _ = _types(x, weight, weight, max(math.prod(mean.shape[1:]), 1), 0)
    for name, operand, wanted in ("grad", grad, out), ("mean", mean, statistic), ("scale", scale, statistic):
        check_type("group_norm_backward", name, operand, *wanted)
    return [out, *[(weight.shape, scale.dtype)] * 2]


GROUP_NORM_BACKWARD = define_op(
    "group_norm_backward",
    "composite",
    _backward_types,
    operands="grad x weight mean scale",
    decomposition=_backward,
    dtypes=FLOATS,
    accuracy="accumulated",
)
# x [N, C, ...], weight [C] and bias [C] give the result, and each group's mean and 1 / deviation as [N, groups, 1].
GROUP_NORM = define_op(
    "group_norm",
    "composite",
    _types,
    operands="x weight bias",
    attrs={"groups": POSITIVE, "eps": FLOAT},
    reference=_reference,
    vjp=_vjp,
    decomposition=_group_norm,
    dtypes=FLOATS,
    accuracy="accumulated",
    samples=[sample(values(2, 6, 3, 5), values(6), values(6), groups=2, eps=1e-5)],
)
