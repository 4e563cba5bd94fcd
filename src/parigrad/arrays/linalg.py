"""`pg.linalg`, the Array API's extension. Factorizations run in LAPACK on the host, and the rest on the device."""

from typing import Any

from parigrad.arrays import diagonals
from parigrad.arrays.array import Array
from parigrad.arrays.contraction import outer, tensordot, vecdot
from parigrad.arrays.factorizations import (
    check_matrices,
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from parigrad.arrays.matrix_products import matmul, matrix_transpose
from parigrad.arrays.norms import matrix_norm, norm, vector_norm
from parigrad.arrays.operands import as_node, promoted
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import as_axis, as_integer
from parigrad.ops.views import concat

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return diagonals.trace(x, offset, -2, -1, dtype)


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = promoted(x1, x2)
    rank = max(a.ndim, b.ndim)
    back = as_axis(axis, rank) - rank
    if any(x.ndim < -back or x.shape[back] != 3 for x in (a, b)):
        raise ShapeError(f"cross: cannot cross {a.shape} and {b.shape}. Give both 3 elements along axis {axis}.")
    u, v = ([x.wide().slice(back, n, 1) for n in range(3)] for x in (a, b))
    parts = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return Array(concat(parts, rank + back).astype(a.dtype))


def matrix_power(x: Array, n: int, /) -> Array:
    """By repeated squaring, of the inverse if `n` is negative."""
    square, n = Array(check_matrices("matrix_power", as_node(x), square=True)), as_integer(n, "the power")
    if n == 0:
        return Array(
            diagonals.eye(square.shape[-1], dtype=square.dtype, device=square.device)._value.broadcast_to(square.shape)
        )
    result = base = inv(square) if n < 0 else square
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
