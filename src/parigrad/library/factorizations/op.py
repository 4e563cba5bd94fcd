"""Factorizations of stacks of matrices, which LAPACK does in a counted host step.

A host step has one result, so an op with several factors lays them end to end along its last axis.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import COMPLEXES, DType, complex_dtype, float32, float64, is_complex, part_dtype
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import Draw, sample, values
from parigrad.graph.schema import BOOL, check_dtype, check_same_dtype, misfit
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.complex import complex_of, conj, imag, real
from parigrad.ops.elementwise import WHERE
from parigrad.ops.sources import positions
from parigrad.ops.views import SPLIT

FACTORIZATIONS: list[Op] = []
_DTYPES = (float32, float64, *COMPLEXES)


def _or_nan(compute: Callable[..., np.ndarray], *matrices: np.ndarray) -> np.ndarray:
    """NaN for each matrix that is not finite or that LAPACK refuses. A host step must not raise."""
    first, *others = matrices
    good = np.array(np.isfinite(first).all((-2, -1)))
    if good.all():
        try:
            return compute(*matrices)
        except np.linalg.LinAlgError:
            pass
    result = np.array(compute(np.broadcast_to(np.eye(*first.shape[-2:], dtype=first.dtype), first.shape), *others))
    result[...] = np.nan
    for place in np.ndindex(good.shape):
        if good[place]:
            with contextlib.suppress(np.linalg.LinAlgError):
                result[place] = compute(*(x[place] for x in matrices))
    return result


def _define(
    name: str,
    type_rule: Callable[..., Any],
    compute: Callable[..., np.ndarray],
    is_square: bool = True,
    operands: str = "a",
    **rules: Any,
) -> Op:
    def no_derivative(*_: Any, **__: Any) -> Any:
        raise ArgumentError(f"linalg.{name} has no derivative. Pass its input through pg.stop_gradient.")

    def checked_type(a: Node, *right: Node, **attrs: Any) -> Any:
        if modes.exact:
            raise ArgumentError(
                f"linalg.{name} is not possible in exact mode: LAPACK computes it, and its bits differ between "
                "machines. Call it outside pg.exact()."
            )
        check_dtype(f"linalg.{name}", a.dtype, _DTYPES)
        if a.ndim < 2 or (is_square and a.shape[-1] != a.shape[-2]):
            raise ShapeError(f"linalg.{name}: {a.shape} is not a stack of {'square ' * is_square}matrices.")
        return type_rule(a, *right, **attrs)

    op: Op = define_op(
        name,
        "opaque",
        checked_type,
        operands=operands,
        reference=lambda *matrices, **attrs: _or_nan(functools.partial(compute, **attrs), *matrices),
        dtypes=_DTYPES,
        accuracy="accumulated",
        **{"vjp": no_derivative, "batch": lambda a, **attrs: op(a, **attrs)} | rules,
    )
    FACTORIZATIONS.append(op)
    return op


def _well_conditioned(*shape: int) -> Draw:
    def draw(generator: np.random.Generator, dtype: DType) -> np.ndarray:
        return (values(*shape)(generator, dtype) / 10 + np.eye(shape[-1])).astype(dtype)

    return draw


_SQUARES = [sample(_well_conditioned(3, 3)), sample(_well_conditioned(2, 4, 4))]


def adjoint(a: Node) -> Node:
    return conj(a.transposed())


def diagonal_offsets(a: Node) -> Node:
    """For each element of a matrix, its column less its row."""
    return positions(a.shape, -1, a.device) - positions(a.shape, -2, a.device)


def _identities(like: Node) -> Node:
    return diagonal_offsets(like).equals(0).astype(like.dtype).broadcast_to(like.shape)


def inverse(a: Node) -> Node:
    return SOLVE(a, _identities(a))


def solve(a: Node, b: Node) -> Node:
    """One matrix is factored once, however many right sides there are."""
    if a.ndim > 2 or b.ndim == 2:
        return SOLVE(a.broadcast_to(b.shape[:-2] + a.shape[-2:]), b)
    rank = b.ndim
    columns = b.permute(rank - 2, *range(rank - 2), rank - 1)
    solved = SOLVE(a, columns.reshape((a.shape[0], math.prod(columns.shape[1:]))))
    return solved.reshape(columns.shape).permute(*range(1, rank - 1), 0, rank - 1)


def _solve_vjp(grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    for_b = SOLVE(a.transposed(), grad)
    return -MATMUL(for_b, out.transposed()), for_b


def _solve_type(a: Node, b: Node) -> tuple[Shape, DType]:
    check_same_dtype("linalg.solve", a, b)
    if b.shape[:-1] != a.shape[:-1]:
        raise misfit("linalg.solve", (a, b), "[..., N, N] and [..., N, K]")
    return b.shape, b.dtype


SOLVE: Op = _define(
    "solve",
    _solve_type,
    np.linalg.solve,
    operands="a b",
    vjp=_solve_vjp,
    batch=lambda a, b: solve(shared(a) or a, b),
    samples=[sample(_well_conditioned(3, 3), values(3, 2)), sample(_well_conditioned(2, 4, 4), values(2, 4, 1))],
)


def _scaled(factors: Node, matrices: Node) -> Node:
    return factors.reshape((*factors.shape, 1, 1)) * matrices


def _cofactors(a: np.ndarray) -> np.ndarray:
    """From the singular values, which serve a singular matrix too."""
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (np.linalg.det(u) * np.linalg.det(vh))[..., None, None] * np.conj((u * others[..., None, :]) @ vh)


def _cofactors_vjp(grad: Node, out: Node, a: Node) -> tuple[Node]:
    turned = inverse(a).transposed()
    return (_scaled((grad * out).sum((-2, -1)), turned) - MATMUL(MATMUL(turned, grad.transposed()), out),)


COFACTORS = _define("cofactors", lambda a: a.type, _cofactors, vjp=_cofactors_vjp, samples=_SQUARES)
DET = _define(
    "det",
    lambda a: (a.shape[:-2], a.dtype),
    np.linalg.det,
    vjp=lambda grad, out, a: (_scaled(grad, COFACTORS(a)),),
    samples=_SQUARES,
)


def _packed(factors: Sequence[np.ndarray], batch: Shape) -> np.ndarray:
    return np.concatenate([x.reshape((*batch, math.prod(x.shape[len(batch) :]))) for x in factors], -1)


def unpacked(packed: Node, shapes: Sequence[Shape]) -> list[Node]:
    parts = SPLIT.all(packed, axis=packed.ndim - 1, sizes=tuple(map(math.prod, shapes)))
    return [part.reshape(packed.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True)]


def _slogdet_vjp(grad: Node, out: Node, a: Node) -> tuple[Node]:
    (for_sign, weight), (sign, _) = unpacked(grad, [(), ()]), unpacked(out, [(), ()])
    if is_complex(a.dtype):
        weight = complex_of(real(weight), imag(for_sign * sign))
    return (_scaled(weight, inverse(a).transposed()),)


# The sign, then the logarithm of the magnitude.
SLOGDET = _define(
    "slogdet",
    lambda a: ((*a.shape[:-2], 2), a.dtype),
    lambda a: np.stack(np.linalg.slogdet(a), -1),
    vjp=_slogdet_vjp,
    samples=_SQUARES,
)


def _hermitian_part(a: np.ndarray) -> np.ndarray:
    return a / 2 + a.mT.conj() / 2


def _cholesky_vjp(grad: Node, out: Node, a: Node) -> tuple[Node]:
    offsets, product, inverted = diagonal_offsets(a), MATMUL(adjoint(out), conj(grad)), inverse(out)
    lower = WHERE(offsets < 0, product, WHERE(offsets.equals(0), product * 0.5, 0))
    whole = MATMUL(MATMUL(adjoint(inverted), lower), inverted)
    return (conj(whole + adjoint(whole)) * 0.5,)


# This op and those for Hermitian eigenvalues factor the Hermitian part, so that their gradients are Hermitian.
CHOLESKY = _define(
    "cholesky", lambda a: a.type, lambda a: np.linalg.cholesky(_hermitian_part(a)), vjp=_cholesky_vjp, samples=_SQUARES
)


def _define_packed(
    name: str, shapes: Callable[..., list[Shape]], compute: Callable[..., Any], cases: list[dict[str, Any]],
    result_dtype: Callable[[DType], DType] = lambda dtype: dtype,
) -> Callable[..., list[Node]]:  # fmt: skip
    """Gives the function from matrices to their factors, whose shapes follow from `shapes(rows, columns)`."""
    op = _define(
        name,
        lambda a, **attrs: (
            (*a.shape[:-2], sum(map(math.prod, shapes(*a.shape[-2:], **attrs)))),
            result_dtype(a.dtype),
        ),
        lambda a, **attrs: _packed(compute(a, **attrs), a.shape[:-2]),
        is_square=not cases[0],
        attrs=dict.fromkeys(cases[0], BOOL),
        samples=[sample(values(2, 4, 3 if attrs else 4), smooth=False, **attrs) for attrs in cases],
    )

    def factors(a: Node, **attrs: Any) -> list[Node]:
        packed = op(a, **attrs)
        parts = unpacked(packed, shapes(*a.shape[-2:], **attrs))
        # A host step takes no empty operand. The only factor that is not then empty too is a full basis.
        return parts if a.size else [_identities(part) if part.size else part.filled(0) for part in parts]

    return factors


def _qr_shapes(rows: int, columns: int, full: bool) -> list[Shape]:
    inner = rows if full else min(rows, columns)
    return [(rows, inner), (inner, columns)]


def _svd_shapes(rows: int, columns: int, full: bool) -> list[Shape]:
    inner = min(rows, columns)
    return [(rows, rows if full else inner), (inner,), (columns if full else inner, columns)]


def _eigen_shapes(rows: int, columns: int) -> list[Shape]:
    return [(rows,), (rows, rows)]


def _complex_eig(a: np.ndarray) -> list[np.ndarray]:
    return [x.astype(np.complex128) for x in np.linalg.eig(a)]


_BOTH_SIZES = [{"full": False}, {"full": True}]
qr = _define_packed("qr", _qr_shapes, lambda a, full: np.linalg.qr(a, "complete" if full else "reduced"), _BOTH_SIZES)
svd = _define_packed("svd", _svd_shapes, lambda a, full: np.linalg.svd(a, full), _BOTH_SIZES)
eigh = _define_packed("eigh", _eigen_shapes, lambda a: np.linalg.eigh(_hermitian_part(a)), [{}])
eig = _define_packed("eig", _eigen_shapes, _complex_eig, [{}], complex_dtype)


def _weighted_outer_products(left: Node, weights: Node, right: Node) -> Node:
    return conj(MATMUL(left * weights.astype(left.dtype).reshape((*weights.shape[:-1], 1, weights.shape[-1])), right))


def _svdvals_vjp(grad: Node, out: Node, a: Node) -> tuple[Node]:
    u, _, vh = svd(a, full=False)
    return (_weighted_outer_products(u, grad, vh),)


def _eigvalsh_vjp(grad: Node, out: Node, a: Node) -> tuple[Node]:
    _, vectors = eigh(a)
    return (_weighted_outer_products(vectors, grad, adjoint(vectors)),)


# Their derivatives have none in turn, which is what `smooth` would ask.
SVDVALS = _define(
    "svdvals",
    lambda a: ((*a.shape[:-2], min(a.shape[-2:])), part_dtype(a.dtype)),
    np.linalg.svdvals,
    is_square=False,
    vjp=_svdvals_vjp,
    samples=[sample(values(2, 4, 3), smooth=False)],
)
EIGVALSH = _define(
    "eigvalsh",
    lambda a: (a.shape[:-1], part_dtype(a.dtype)),
    lambda a: np.linalg.eigvalsh(_hermitian_part(a)),
    vjp=_eigvalsh_vjp,
    samples=[sample(values(2, 4, 4), smooth=False)],
)
