"""The functions of `linalg` that factor matrices. Integers and low-precision floats are factored as float32."""

from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float, wide_under_autocast
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import converted, promoted
from parigrad.core.dtypes import part_dtype
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import broadcast_shapes
from parigrad.graph.op import Node
from parigrad.library.factorizations import op as ops
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.complex import real
from parigrad.ops.elementwise import STOP_GRADIENT, WHERE


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def check_matrices(name: str, node: Node, square: bool = False) -> Node:
    if node.ndim < 2 or (square and node.shape[-1] != node.shape[-2]):
        raise ShapeError(f"{name}: cannot take shape {node.shape}. Give the shape (..., M, {'M' if square else 'N'}).")
    return node


def as_matrices(name: str, x: Array, square: bool = False) -> Node:
    return check_matrices(name, sensitive_float(x), square)


def _like(result: Node, a: Node) -> Array:
    return Array(result.astype(wide_under_autocast(a.dtype)))


def _real_like(result: Node, a: Node) -> Array:
    return Array(real(result).astype(wide_under_autocast(part_dtype(a.dtype))))


def _mirrored(a: Node, upper: bool) -> Node:
    """The Hermitian matrix that one triangle gives. Its gradient passes through whole, as in PyTorch."""
    fixed, offsets = STOP_GRADIENT(a.wide()), ops.diagonal_offsets(a)
    return WHERE(offsets >= 0 if upper else offsets <= 0, fixed, ops.adjoint(fixed)) + (a.wide() - fixed)


def _hermitian(name: str, x: Array, triangle: str) -> tuple[Node, Node]:
    if triangle not in ("L", "U"):
        raise ArgumentError(f"{name}: UPLO cannot be {triangle!r}. Use 'L' or 'U'.")
    a = as_matrices(name, x, square=True)
    return a, _mirrored(a, triangle == "U")


def solve(x1: Array, x2: Array, /) -> Array:
    """`x2` is a vector only if it has one axis. A singular matrix gives NaN."""
    a, b = promoted(x1, x2, floating=True)
    check_matrices("solve", a, square=True)
    columns = b.reshape((b.size, 1)) if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != a.shape[-1]:
        raise ShapeError(f"solve: {a.shape} does not fit the right side {b.shape}. Give that {a.shape[-1]} rows.")
    batch = broadcast_shapes("solve", a.shape[:-2], columns.shape[:-2])
    solved = ops.solve(a.wide(), columns.wide().broadcast_to(batch + columns.shape[-2:]))
    return _like(solved.reshape(solved.shape[:-1]) if b.ndim == 1 else solved, a)


def inv(x: Array, /) -> Array:
    """A singular matrix gives NaN."""
    a = as_matrices("inv", x, square=True)
    return _like(ops.inverse(a.wide()), a)


def det(x: Array, /) -> Array:
    a = as_matrices("det", x, square=True)
    return _like(ops.DET(a.wide()), a)


def slogdet(x: Array, /) -> SlogdetResult:
    a = as_matrices("slogdet", x, square=True)
    sign, logarithm = ops.unpacked(ops.SLOGDET(a.wide()), [(), ()])
    return SlogdetResult(_like(sign, a), _real_like(logarithm, a))


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """Reads only the lower triangle, or with `upper` the upper. A matrix that is not positive definite gives NaN."""
    a = as_matrices("cholesky", x, square=True)
    lower = ops.CHOLESKY(_mirrored(a, upper))
    return _like(ops.adjoint(lower) if upper else lower, a)


def eigh(x: Array, /, UPLO: str = "L") -> EigResult:
    a, whole = _hermitian("eigh", x, UPLO)
    values, vectors = ops.eigh(whole)
    return EigResult(_real_like(values, a), _like(vectors, a))


def eigvalsh(x: Array, /, UPLO: str = "L") -> Array:
    a, whole = _hermitian("eigvalsh", x, UPLO)
    return _real_like(ops.EIGVALSH(whole), a)


def eig(x: Array, /) -> EigResult:
    """Both results are complex, whatever the values."""
    return EigResult(*map(Array, ops.eig(as_matrices("eig", x, square=True).wide())))


def eigvals(x: Array, /) -> Array:
    return eig(x).eigenvalues


def qr(x: Array, /, mode: str = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"qr: the mode {mode!r} is unknown. Use 'reduced' or 'complete'.")
    a = as_matrices("qr", x)
    q, r = ops.qr(a.wide(), full=mode == "complete")
    return QRResult(_like(q, a), _like(r, a))


def svd(x: Array, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return svdvals(x)
    a = as_matrices("svd", x)
    u, s, vh = ops.svd(a.wide(), full=bool(full_matrices))
    return SVDResult(_like(u, a), _real_like(s, a), _like(vh, a))


def svdvals(x: Array, /) -> Array:
    a = as_matrices("svdvals", x)
    return _real_like(ops.SVDVALS(a.wide()), a)


def _is_negligible(singular: Node, a: Node, rtol: Any) -> Node:
    """Which of the falling singular values are at most `rtol` times the first."""
    rtol = max(a.shape[-2:]) * float(np.finfo(singular.dtype).eps) if rtol is None else rtol
    ratio = converted(rtol, singular.dtype, singular.device)
    return singular <= ratio.reshape((*ratio.shape, 1)) * singular.slice(-1, 0, min(1, singular.shape[-1]))


def matrix_rank(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    a = as_matrices("matrix_rank", x)
    return Array(~_is_negligible(ops.SVDVALS(a.wide()), a, rtol)).sum(-1)


def pinv(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    a = as_matrices("pinv", x)
    u, s, vh = ops.svd(a.wide(), full=False)
    inverted = WHERE(_is_negligible(real(s), a, rtol), 0, 1 / real(s)).astype(u.dtype)
    right = inverted.reshape((*inverted.shape, 1)) * ops.adjoint(u)
    left = ops.adjoint(vh)
    return _like(MATMUL(left.broadcast_to(right.shape[:-2] + left.shape[-2:]), right), a)


def lstsq(a: Array, b: Array, /, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The minimum-norm least-squares solution, the squared residuals, the rank and the singular values, as in JAX.

    The residuals are returned whatever the rank, so that no shape depends on the values.
    """
    matrix, wanted = promoted(a, b, floating=True)
    if matrix.ndim != 2 or wanted.ndim not in (1, 2) or wanted.shape[0] != matrix.shape[0]:
        raise ShapeError(f"lstsq: cannot fit {matrix.shape} to {wanted.shape}. Give (M, N), and (M,) or (M, K).")
    left, right = Array(matrix.wide()), Array(wanted.wide())
    if isinstance(rcond, int | float) and rcond < 0:  # As in LAPACK, which NumPy follows.
        rcond = float(np.finfo(left.dtype).eps)
    solution = Array(product(pinv(left, rtol=rcond)._value, right._value))
    residuals = (abs(Array(product(left._value, solution._value)) - right) ** 2).sum(0).reshape(-1)
    rank = matrix_rank(left, rtol=rcond)
    return _like(solution._value, matrix), _real_like(residuals._value, matrix), rank, svdvals(Array(matrix))
