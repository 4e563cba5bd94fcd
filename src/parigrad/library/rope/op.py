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


def _rope(
    x: Node, cos: Node, sin: Node, second_cos: Node | None, second_sin: Node | None, interleaved: bool, backwards: bool
) -> Node:
    count = cos.shape[2]

    def by_head(cos: Node, sin: Node) -> tuple[Node, Node]:
        cos, sin = (table.astype(widened(x.dtype)).reshape((*table.shape[:2], 1, count)) for table in (cos, sin))
        return cos, -sin if backwards else sin

    cos, sin = by_head(cos, sin)
    second_cos, second_sin = by_head(second_cos, second_sin) if second_cos and second_sin else (cos, sin)
    a, b = _pairs(x, count, interleaved)
    parts = [(a * cos - b * sin).astype(x.dtype), (a * second_sin + b * second_cos).astype(x.dtype)]
    if interleaved:
        parts = [concat([part.reshape((*part.shape, 1)) for part in parts], 4).reshape((*x.shape[:3], 2 * count))]
    rest = x.shape[3] - 2 * count
    return concat([*parts, x.slice(3, 2 * count, rest)] if rest else parts, 3)


def _vjp(grad: Node, out: Node, x: Node, *tables: Node, interleaved: bool, backwards: bool) -> list[Node | None]:
    cos, sin, second_cos, second_sin = tables
    (a, b), (for_a, for_b) = (_pairs(node, cos.shape[2], interleaved) for node in (x, grad))
    if second_cos is None:
        slopes = [for_a * a + for_b * b, for_a * b - for_b * a if backwards else for_b * a - for_a * b]
        transposed = [cos, sin]
    else:
        sign = -1 if backwards else 1
        slopes = [for_a * a, for_a * b * -sign, for_b * b, for_b * a * sign]
        transposed = [cos, second_sin, second_cos, sin]
    for_tables = [slope.sum(2).astype(table.dtype) for slope, table in zip(slopes, tables, strict=False)]
    return [ROPE(grad, *transposed, interleaved=interleaved, backwards=not backwards), *for_tables, None, None][:5]


def pair_columns(count: int, interleaved: bool) -> tuple[Any, Any]:
    """NumPy's indices of the first feature of each pair, and of the second."""
    if interleaved:
        return np.s_[..., : 2 * count : 2], np.s_[..., 1 : 2 * count : 2]
    return np.s_[..., :count], np.s_[..., count : 2 * count]


def _reference(
    x: np.ndarray, cos: Any, sin: Any, second_cos: Any, second_sin: Any, interleaved: bool, backwards: bool
) -> np.ndarray:
    (a, b), out, sign = pair_columns(cos.shape[2], interleaved), x.copy(), -1 if backwards else 1
    tables = (cos, sin, cos, sin) if second_cos is None else (cos, sin, second_cos, second_sin)
    cos, sin, second_cos, second_sin = (table[:, :, None] for table in tables)
    out[a], out[b] = x[a] * cos - x[b] * sin * sign, x[a] * second_sin * sign + x[b] * second_cos
    return out


def _sample(width: int, count: int, interleaved: bool, tables: int = 2) -> Any:
    table = values(2, 3, count, low=-1, high=1)
    return sample(values(2, 3, 2, width), *[table] * tables, interleaved=interleaved, backwards=tables > 2)


def _type(x: Node, cos: Node, sin: Node, *second: Node, interleaved: bool, backwards: bool) -> tuple[Shape, DType]:
    check_widens_to("rope", widened(x.dtype), x, cos, sin, *filter(None, second))
    if any(second) and not all(table and table.shape == cos.shape for table in second):
        raise ShapeError(f"rope: give both second_cos and second_sin, each in the shape of cos, {cos.shape}.")
    fits = x.ndim == 4 and cos.shape[:-1] == x.shape[:2] and sin.shape == cos.shape
    if not (fits and 0 < 2 * cos.shape[2] <= x.shape[3]):
        raise ShapeError(
            f"rope: x {x.shape}, cos {cos.shape} and sin {sin.shape} do not fit. x must be [B,T,H,D], and both "
            "tables [T,R/2] or [B,T,R/2], with R at most D: one column for each pair."
        )
    return x.shape, x.dtype


# Turns the first 2 * N features of x [B,T,H,D] by the angles of cos and sin [B,T,N], or `backwards`. The second feature
# of each pair may have tables of its own, as it has where they are written as wide as x.
ROPE = define_op(
    "rope",
    "composite",
    _type,
    operands="x cos sin second_cos? second_sin?",
    attrs={"interleaved": BOOL, "backwards": BOOL},
    reference=_reference,
    vjp=_vjp,
    decomposition=_rope,
    batch=folding_examples("rope"),
    dtypes=FLOATS,
    samples=[_sample(8, 4, interleaved=False), _sample(14, 3, interleaved=True), _sample(12, 6, False, tables=4)],
    accuracy="accumulated",
)
