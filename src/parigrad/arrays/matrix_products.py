"""Matrix products."""

import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, product_operands
from parigrad.arrays.writes import view_of
from parigrad.core.dtypes import float32
from parigrad.core.errors import ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import broadcast_shapes
from parigrad.graph.op import Node
from parigrad.library.gathered_matmul.op import gathered_product
from parigrad.library.matmul.op import MATMUL, check_inner_sizes
from parigrad.ops.indexing import checked
from parigrad.ops.sources import iota

__all__ = ["addmm", "gather_mm", "matmul", "matrix_transpose"]


def product(a: Node, b: Node, *bias: Node, wide: bool = False) -> Node:
    """`a @ b + bias` by NumPy's rules for ranks, of operands that share a dtype."""
    if not a.shape or not b.shape:
        raise ShapeError(f"matmul: cannot multiply {a.shape} by {b.shape}. Use * for a scalar.")
    check_inner_sizes(a.shape, b.shape)
    attrs = {"tf32": True} if modes.matmul_precision == "tf32" and a.dtype is float32 else {}
    if wide and a.wide() is not a:
        attrs["wide"] = True
    if len(a.shape) == 2 == len(b.shape):
        return MATMUL(a, b, *bias, **attrs)
    if b.ndim <= 2:  # Leading axes join the rows: one large product is faster than many.
        rows = a.reshape((math.prod(a.shape[:-1]), a.shape[-1]))
        return MATMUL(rows, b if b.ndim == 2 else b.reshape((b.size, 1)), *bias, **attrs).reshape(
            a.shape[:-1] + b.shape[1:]
        )
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    left = a.reshape((1, a.size)) if a.ndim == 1 else a
    result = MATMUL(left.broadcast_to(batch + left.shape[-2:]), b.broadcast_to(batch + b.shape[-2:]), *bias, **attrs)
    return result.reshape(batch + a.shape[-2:-1] + b.shape[-1:])


def matmul(x1: Array, x2: Array, /) -> Array:
    return Array(product(*product_operands(x1, x2)))


def addmm(c: Array, a: Array, b: Array, /, *, alpha: float = 1, beta: float = 1) -> Array:
    """`alpha * (a @ b) + beta * c`, rounded once. As in BLAS, a `beta` of 0 ignores `c`, even its NaNs."""
    offset, left, right = product_operands(c, a, b)
    if type(alpha) is type(beta) is int and alpha == beta == 1 and right.ndim > 1 and offset.shape == right.shape[-1:]:
        return Array(product(left, right, offset))
    total = Array(product(left, right, wide=True))
    shape = broadcast_shapes("addmm", total.shape, offset.shape)
    result = total * alpha
    if isinstance(beta, Array) or beta != 0:
        result = result + Array(offset.wide()) * beta
    node = as_node(result).broadcast_to(shape)
    return Array(node.astype(left.dtype) if node.dtype is total.dtype else node)


def _stack_and_picks(x: Node, indices: Any) -> tuple[Node, Node]:
    count = math.prod(x.shape[:-2])
    picks = (
        iota(count, x.device).reshape(x.shape[:-2]) if indices is None else checked(as_node(indices, x.device), count)
    )
    return x.reshape((count, *x.shape[-2:])), picks


def gather_mm(
    a: Array, b: Array, lhs_indices: Any = None, rhs_indices: Any = None, *, sorted_indices: bool = False
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]`, without copying the matrices.

    The indices count through all leading axes, broadcast against each other, and default to every matrix in order.
    Rows that share a matrix of `b` are multiplied together in any order, so the hint `sorted_indices` changes nothing.
    """
    x, y = product_operands(a, b)
    if min(x.ndim, y.ndim) < 2:
        raise ShapeError(f"gather_mm: cannot multiply {x.shape} by {y.shape}. Give each operand two axes or more.")
    check_inner_sizes(x.shape, y.shape)
    (x, left), (y, right) = _stack_and_picks(x, lhs_indices), _stack_and_picks(y, rhs_indices)
    batch = broadcast_shapes("gather_mm", left.shape, right.shape)
    left, right = (picks.broadcast_to(batch).reshape((math.prod(batch),)) for picks in (left, right))
    result = gathered_product(x, y, left, right)
    return Array(result.reshape(batch + result.shape[1:]))


def matrix_transpose(x: Array, /) -> Array:
    node = as_node(x)
    if node.ndim < 2:
        raise ShapeError(f"matrix_transpose: shape {node.shape} has fewer than two axes.")
    return view_of(Array(node.transposed()), x)
