"""Matrix products."""

import math

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, product_operands
from parigrad.core.dtypes import float32
from parigrad.core.errors import ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import broadcast_shapes
from parigrad.ops.matmul import MATMUL, check_inner_sizes
from parigrad.ops.registry import Node

__all__ = ["addmm", "matmul", "matrix_transpose"]


def product(a: Node, b: Node, *bias: Node, wide: bool = False) -> Node:
    """`a @ b + bias` by NumPy's rules for ranks, of operands that share a dtype."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul: cannot multiply {a.shape} by {b.shape}. Use * for a scalar.")
    check_inner_sizes(a.shape, b.shape)
    attrs = {"tf32": True} if modes.matmul_precision == "tf32" and a.dtype is float32 else {}
    if wide and a.wide() is not a:
        attrs["wide"] = True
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


def matrix_transpose(x: Array, /) -> Array:
    node = as_node(x)
    if node.ndim < 2:
        raise ShapeError(f"matrix_transpose: shape {node.shape} has fewer than two axes.")
    return Array(node.transposed())
