"""Layer norm and RMS norm, along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, shared
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import BOOL, FLAG, FLOAT, check_dtype, check_type, misfit
from parigrad.ops.elementwise import CHAIN, MULTIPLY, SQRT, STOP_GRADIENT
from parigrad.ops.layers import define_layer, row_statistic
from parigrad.ops.views import sum_to


def _norm(
    x: Node, weight: Node, bias: Node, epsilon: Node | None = None, *, eps: float, center: bool, **_: Any
) -> tuple[Node, Node, Node]:
    wide = x.wide()
    mean = wide.row_mean() if center else wide.filled(0, row_statistic(x)[0])
    centered = wide - mean if center else wide
    scale = 1 / SQRT((centered * centered).row_mean() + (eps if epsilon is None else STOP_GRADIENT(epsilon)))
    return (centered * scale * weight.astype(wide.dtype) + bias.astype(wide.dtype)).astype(x.dtype), mean, scale


def _norm_backward(
    grad: Node, x: Node, weight: Node, mean: Node, scale: Node, center: bool, as_written: bool = False
) -> tuple[Node, ...]:
    times = CHAIN if as_written else MULTIPLY

    def normalised() -> Node:  # Made anew for each kernel that needs it, which is cheaper than storing it.
        return (x.wide() - mean if center else x.wide()) * scale

    for_weight = sum_to(times(grad.wide(), normalised()), weight.shape)
    for_bias = sum_to(grad.wide(), weight.shape)
    unit, pulled = normalised(), times(grad.wide(), weight.astype(scale.dtype))
    along = times(pulled, unit).row_mean()
    if center:
        pulled = pulled - pulled.row_mean()
    return (
        times(pulled - (CHAIN(along, unit) if as_written else unit * along), scale).astype(x.dtype),
        for_weight,
        for_bias,
    )


def through_statistics(
    for_x: Node, x: Node, mean: Node, scale: Node, of_mean: Node | None, of_scale: Node | None
) -> Node:
    """Adds what comes from the statistics' cotangents, which only derivatives of higher order have."""
    if of_mean is not None:
        for_x = for_x + (of_mean / x.shape[-1]).astype(x.dtype)
    if of_scale is not None:
        for_x = for_x - (of_scale * scale * scale * scale * (x.wide() - mean) / x.shape[-1]).astype(x.dtype)
    return for_x


def _norm_vjp(
    grads: Sequence[Node | None],
    outs: Sequence[Node],
    x: Node,
    weight: Node,
    bias: Node,
    *epsilon: Node,
    eps: float,
    **attrs: Any,
) -> tuple[Node | None, ...]:
    (grad, of_mean, of_scale), (out, mean, scale) = grads, outs
    grad = out.filled(0) if grad is None else grad
    for_x, for_weight, for_bias = NORM_BACKWARD.all(grad, x, weight, mean, scale, **attrs)
    for_x = through_statistics(for_x, x, mean, scale, of_mean if attrs["center"] else None, of_scale)
    return for_x, for_weight.astype(weight.dtype), for_bias.astype(bias.dtype), *[None for _ in epsilon]


def _norm_batch(x: Node, weight: Node, bias: Node, epsilon: Node | None = None, **attrs: Any) -> tuple[Node, ...]:
    if epsilon is not None:
        epsilon = shared(epsilon) or epsilon.reshape((x.shape[0], *[1] * (x.ndim - epsilon.ndim), *epsilon.shape[1:]))
    if (one_weight := shared(weight)) is not None and (one_bias := shared(bias)) is not None:
        return NORM.all(x, one_weight, one_bias, epsilon, **attrs)
    wide, by_example = x.wide(), (x.shape[0], *[1] * (x.ndim - 2), x.shape[-1])
    unit, mean, scale = NORM.all(wide, wide.filled(1, x.shape[-1:]), wide.filled(0, x.shape[-1:]), epsilon, **attrs)
    weight, bias = (node.astype(wide.dtype).reshape(by_example) for node in (weight, bias))
    return (unit * weight + bias).astype(x.dtype), mean, scale


def _norm_reference(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: Any = None, *, eps: float, center: bool, **_: Any
) -> tuple[Any, ...]:
    mean = x.mean(-1, keepdims=True) * center
    scale = (((x - mean) ** 2).mean(-1, keepdims=True) + (eps if epsilon is None else epsilon)) ** -0.5
    return (x - mean) * scale * weight + bias, mean, scale


def _types(x: Node, weight: Node, bias: Node, epsilon: Node | None = None, **_: Any) -> list[tuple[Shape, DType]]:
    check_dtype("norm", x.dtype, FLOATS)
    if not (x.shape and weight.shape == bias.shape == x.shape[-1:]):
        raise misfit("norm", (x, weight, bias), "x [..., N], weight [N] and bias [N]")
    if epsilon is not None:
        shape, dtype = row_statistic(x)
        check_type("norm", "epsilon", epsilon, epsilon.shape, dtype)
        if epsilon.ndim > x.ndim or any(
            a not in (1, b) for a, b in zip(epsilon.shape[::-1], shape[::-1], strict=False)
        ):
            raise misfit("norm", (x, epsilon), "x [..., N], and an epsilon that broadcasts to [..., 1]")
    return [(x.shape, x.dtype), *[row_statistic(x)] * 2]


def _backward_types(grad: Node, x: Node, weight: Node, mean: Node, scale: Node, **_: Any) -> list[Any]:
    out, statistic = _types(x, weight, weight)[:2]
    for name, operand, wanted in ("grad", grad, out), ("mean", mean, statistic), ("scale", scale, statistic):
        check_type("norm_backward", name, operand, *wanted)
    return [out, *[(weight.shape, scale.dtype)] * 2]


NORM_BACKWARD = define_layer(
    "norm_backward",
    _norm_backward,
    _backward_types,
    operands="grad x weight mean scale",
    attrs={"center": BOOL, "as_written": FLAG},
    batch=None,  # Its decomposition sums for the weight within each example.
)
# Layer norm if `center`, else RMS norm, over the last axis. Also gives each row's mean and 1 / deviation.
# `as_written`, a zero cotangent gives zero even in a row that is not finite, as it does through plain ops.
# `epsilon` takes the place of `eps` at run time, and has no derivative.
NORM = define_layer(
    "norm",
    _norm,
    _types,
    operands="x weight bias epsilon?",
    attrs={"eps": FLOAT, "center": BOOL, "as_written": FLAG},
    reference=_norm_reference,
    vjp=_norm_vjp,
    batch=_norm_batch,
    samples=[
        sample(values(*shape), values(shape[-1]), values(shape[-1]), eps=1e-5, center=center)
        for shape in ((4, 37), (2, 3, 128), (0, 8))
        for center in (True, False)
    ],
)
