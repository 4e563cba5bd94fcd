"""The product of each row with its expert's matrix, and the sums of outer products that are its derivative."""

import numpy as np

from parigrad.core.dtypes import FLOATS, DType, int64
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op
from parigrad.graph.samples import integers, sample, values
from parigrad.graph.schema import check_dtype, check_products, check_same_dtype, integer, misfit
from parigrad.library.gathered_matmul.op import gathered_product
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.elementwise import WHERE
from parigrad.ops.sources import iota


def _product_type(x: Node, weights: Node, experts: Node) -> tuple[Shape, DType]:
    check_dtype("grouped_matmul", x.dtype, FLOATS)
    check_same_dtype("grouped_matmul", x, weights)
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[1] or experts.shape != x.shape[:1]:
        raise ShapeError(
            f"grouped_matmul: x {x.shape}, weights {weights.shape} and experts {experts.shape} do not fit. "
            "They must be [M, K], [E, K, N] and [M]."
        )
    check_dtype("grouped_matmul's experts", experts.dtype, (int64,))
    return (x.shape[0], weights.shape[2]), x.dtype


def _product_decomposition(x: Node, weights: Node, experts: Node) -> Node:
    rows, inner = x.shape
    products = gathered_product(x.reshape((rows, 1, inner)), weights, iota(rows, x.device), experts)
    return products.reshape((rows, weights.shape[2]))


# Row i is x[i] @ weights[experts[i]]. It trusts its indices: pass them through `checked`.
GROUPED_MATMUL: Op = define_op(
    "grouped_matmul",
    "composite",
    _product_type,
    operands="x weights experts",
    check=lambda x, weights, experts: check_products("grouped_matmul", *x.shape, weights.shape[2]),
    trusted_indices=lambda x, weights, experts: {"experts": weights.shape[0]},
    reference=lambda x, weights, experts: np.einsum("mk,mkn->mn", x, weights[experts]),
    vjp=lambda grad, out, x, weights, experts: (
        GROUPED_MATMUL(grad, weights.transposed(), experts),
        GROUPED_OUTER(x, grad, experts, count=weights.shape[0]),
        None,
    ),
    decomposition=_product_decomposition,
    dtypes=FLOATS,
    samples=[sample(values(7, 5), values(3, 5, 6), integers((7,), 0, 3))],
    accuracy="accumulated",
)


def _outer_type(x: Node, y: Node, experts: Node, count: int) -> tuple[Shape, DType]:
    check_dtype("grouped_outer", x.dtype, FLOATS)
    check_same_dtype("grouped_outer", x, y)
    if not (x.ndim == y.ndim == 2 and x.shape[:1] == y.shape[:1] == experts.shape):
        raise misfit("grouped_outer", (x, y, experts), "[M, K], [M, N] and [M]")
    check_dtype("grouped_outer's experts", experts.dtype, (int64,))
    return (count, x.shape[1], y.shape[1]), x.dtype


def outer_composed(x: Node, y: Node, experts: Node, count: int) -> Node:
    is_member = experts.reshape((experts.size, 1)).equals(iota(count, x.device).reshape((count, 1, 1)))
    return MATMUL(WHERE(is_member, x, 0).transposed(), WHERE(is_member, y, 0))


# Matrix e of `count` is the sum of outer(x[i], y[i]) over the rows i whose expert is e.
GROUPED_OUTER: Op = define_op(
    "grouped_outer",
    "composite",
    _outer_type,
    operands="x y experts",
    attrs={"count": integer(0, (1 << 31) - 2)},  # Its kernels sort the experts as int32.
    check=lambda x, y, experts, count: check_products("grouped_outer", count, *x.shape, y.shape[1]),
    trusted_indices=lambda x, y, experts, count: {"experts": count},
    reference=lambda x, y, experts, count: np.stack([x[experts == e].T @ y[experts == e] for e in range(count)]),
    vjp=lambda grad, out, x, y, experts, count: (
        GROUPED_MATMUL(y, grad.transposed(), experts),
        GROUPED_MATMUL(x, grad, experts),
        None,
    ),
    decomposition=outer_composed,
    dtypes=FLOATS,
    samples=[sample(values(11, 19), values(11, 6), integers((11,), 0, 3), count=4)],
    accuracy="accumulated",
)
