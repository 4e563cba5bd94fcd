"""Matrix products."""

import math
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, product_operands
from parigrad.core.dtypes import float32, int32, int64
from parigrad.core.errors import ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import broadcast_shapes, ceil_div
from parigrad.ops.elementwise import WHERE
from parigrad.ops.gathered import GATHER_MM
from parigrad.ops.indexing import SCATTER, TAKE, checked
from parigrad.ops.matmul import MATMUL, check_inner_sizes
from parigrad.ops.registry import OPS, Node
from parigrad.ops.scans import cumulative
from parigrad.ops.sources import iota

__all__ = ["addmm", "gather_mm", "matmul", "matrix_transpose"]

_READING_COST = 32  # Of a right matrix, in rows multiplied by it.
_LEAST_GPU_ROWS = 64  # Of a GPU's tile, which costs the same however few are used.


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


def _tile_size(a: Node, b: Node, count: int) -> int:
    """How many left matrices that share a right one to stack, at the least cost of padding and rereading, or 1."""
    (matrices, inner, columns), rows = b.shape, a.shape[1]
    if count < 4 * matrices or not 0 < rows < _READING_COST or not 0 < matrices * _READING_COST <= inner * columns:
        return 1
    best = 1 << round(math.log2(_READING_COST * count * rows / matrices) / 2)
    return ceil_div(best if a.device.kind == "cpu" else max(best, _LEAST_GPU_ROWS), rows)


def _in_tiles(a: Node, b: Node, left: Node, right: Node, size: int) -> Node:
    """Stacks the left matrices of each right one into tiles of `size`, of which the last is padded with zeros."""
    count, matrices, (_, rows, inner), divide = left.size, b.shape[0], a.shape, OPS["floor_divide"]
    tiles = (count + matrices * (size - 1)) // size
    uses = right.reshape((1, count)).equals(iota(matrices, a.device).reshape((matrices, 1))).astype(int32)
    so_far = cumulative(uses, "sum", 1)
    padded = divide(so_far.narrow(1, count - 1, 1).astype(int64) + (size - 1), size).reshape((matrices,)) * size
    rank = TAKE(so_far.reshape((so_far.size,)), right * count + iota(count, a.device), axis=0).astype(int64) - 1
    slots = TAKE(cumulative(padded, "sum", 0, exclusive=True), right, axis=0) + rank
    sources = SCATTER(left.filled(-1, (tiles * size,)), slots, left, axis=0)
    stacked = WHERE((sources >= 0).reshape((tiles * size, 1, 1)), TAKE(a, sources.maximum(0), axis=0), 0)
    picks = SCATTER(right.filled(0, (tiles,)), divide(slots, size), right, axis=0)
    products = GATHER_MM(stacked.reshape((tiles, size * rows, inner)), b, iota(tiles, a.device), picks)
    return TAKE(products.reshape((tiles * size, rows, b.shape[2])), slots, axis=0)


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
    size = _tile_size(x, y, left.size)
    result = _in_tiles(x, y, left, right, size) if size > 1 else GATHER_MM(x, y, left, right)
    return Array(result.reshape(batch + result.shape[1:]))


def matrix_transpose(x: Array, /) -> Array:
    node = as_node(x)
    if node.ndim < 2:
        raise ShapeError(f"matrix_transpose: shape {node.shape} has fewer than two axes.")
    return Array(node.transposed())
