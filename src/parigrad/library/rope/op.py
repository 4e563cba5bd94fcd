"""Rotary embedding. Its derivative is the same turn, backwards."""

from typing import Any

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import BOOL, check_widens_to
from parigrad.ops.batch_rules import folding_examples
from parigrad.ops.views import concat


def _pairs(x: Node, count: int, interleaved: bool) -> tuple[Node, Node]:
    second, step = (1, 2) if interleaved else (count, 1)
    return x.slice(3, 0, count, step).wide(), x.slice(3, second, count, step).wide()


def _rope(x: Node, cos: Node, sin: Node, interleaved: bool, backwards: bool) -> Node:
    count = cos.shape[2]
    cos, sin = (table.astype(widened(x.dtype)).reshape((*table.shape[:2], 1, count)) for table in (cos, sin))
    (a, b), sin = _pairs(x, count, interleaved), -sin if backwards else sin
    parts = [(a * cos - b * sin).astype(x.dtype), (a * sin + b * cos).astype(x.dtype)]
    if interleaved:
        parts = [concat([part.reshape((*part.shape, 1)) for part in parts], 4).reshape((*x.shape[:3], 2 * count))]
    rest = x.shape[3] - 2 * count
    return concat([*parts, x.slice(3, 2 * count, rest)] if rest else parts, 3)


def _vjp(grad: Node, out: Node, x: Node, cos: Node, sin: Node, interleaved: bool, backwards: bool) -> list[Node]:
    (a, b), (for_a, for_b) = (_pairs(node, cos.shape[2], interleaved) for node in (x, grad))
    for_sin = for_a * b - for_b * a if backwards else for_b * a - for_a * b
    return [
        ROPE(grad, cos, sin, interleaved=interleaved, backwards=not backwards),
        (for_a * a + for_b * b).sum(2).astype(cos.dtype),
        for_sin.sum(2).astype(sin.dtype),
    ]


def _reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool, backwards: bool) -> np.ndarray:
    count, out = cos.shape[2], x.copy()
    a, b = (
        (np.s_[..., : 2 * count : 2], np.s_[..., 1 : 2 * count : 2])
        if interleaved
        else (np.s_[..., :count], np.s_[..., count : 2 * count])
    )
    cos, sin = cos[:, :, None], (-sin if backwards else sin)[:, :, None]
    out[a], out[b] = x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos
    return out


def _sample(width: int, count: int, interleaved: bool) -> Any:
    table = values(2, 3, count, low=-1, high=1)
    return sample(values(2, 3, 2, width), table, table, interleaved=interleaved, backwards=False)


def _type(x: Node, cos: Node, sin: Node, interleaved: bool, backwards: bool) -> tuple[Shape, DType]:
    check_widens_to("rope", widened(x.dtype), x, cos, sin)
    fits = x.ndim == 4 and cos.shape[:-1] == x.shape[:2] and sin.shape == cos.shape
    if not (fits and 0 < 2 * cos.shape[2] <= x.shape[3]):
        raise ShapeError(
            f"rope: x {x.shape}, cos {cos.shape} and sin {sin.shape} do not fit. x must be [B,T,H,D], and both "
            "tables [T,R/2] or [B,T,R/2], with R at most D: one column for each pair."
        )
    return x.shape, x.dtype


# Turns the first 2 * N features of x [B,T,H,D] by the angles of cos and sin [B,T,N], or `backwards`.
ROPE = define_op(
    "rope",
    "composite",
    _type,
    operands="x cos sin",
    attrs={"interleaved": BOOL, "backwards": BOOL},
    reference=_reference,
    vjp=_vjp,
    decomposition=_rope,
    batch=folding_examples("rope"),
    dtypes=FLOATS,
    samples=[_sample(8, 4, interleaved=False), _sample(14, 3, interleaved=True)],
    accuracy="accumulated",
)
