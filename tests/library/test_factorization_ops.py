"""The factorizations against their definitions. The host step runs their reference, so that is no oracle for them."""

import itertools
import math

import numpy as np
import pytest
from op_table import TOLERANCES, cases

import parigrad as pg
from parigrad.library.factorizations.op import FACTORIZATIONS


def determinant(a):
    """Leibniz's sum over permutations."""
    total = np.zeros(a.shape[:-2], a.dtype)
    for order in itertools.permutations(range(a.shape[-1])):
        inversions = sum(x > y for x, y in itertools.combinations(order, 2))
        total = total + (-1) ** inversions * math.prod(a[..., row, column] for row, column in enumerate(order))
    return total


def adjoint(a):
    return a.mT.conj()


def hermitian(a):
    return (a + adjoint(a)) / 2


def factors(packed, *shapes):
    parts = np.split(packed, np.cumsum([math.prod(shape) for shape in shapes]), -1)
    assert parts[-1].size == 0
    return [part.reshape(*packed.shape[:-1], *shape) for part, shape in zip(parts[:-1], shapes, strict=True)]


def orthonormal(q):
    return adjoint(q) @ q, np.eye(q.shape[-1])


def power_sums(values, a):
    """The first n power sums fix n eigenvalues, and are the traces of the matrix's powers."""
    powers = itertools.accumulate([a] * a.shape[-1], np.matmul)
    return [((values**k).sum(-1), np.trace(power, axis1=-2, axis2=-1)) for k, power in enumerate(powers, 1)]


def rising(values):
    return values.real, np.sort(values.real)


def qr(out, a, full):
    (rows, columns), inner = a.shape[-2:], a.shape[-2] if full else min(a.shape[-2:])
    q, r = factors(out, (rows, inner), (inner, columns))
    return [(q @ r, a), orthonormal(q), (r, np.triu(r))]


def svd(out, a, full):
    (rows, columns), inner = a.shape[-2:], min(a.shape[-2:])
    u, s, vh = factors(out, (rows, rows if full else inner), (inner,), (columns if full else inner, columns))
    product = u[..., :inner] * s[..., None, :] @ vh[..., :inner, :]
    return [(product, a), orthonormal(u), orthonormal(adjoint(vh)), rising(-s), (s, abs(s))]


def eigen(out, a):
    values, vectors = factors(out, a.shape[-1:], a.shape[-2:])
    unit = (abs(vectors) ** 2).sum(-2), 1
    return values, vectors, [(a @ vectors, vectors * values[..., None, :]), unit, *power_sums(values, a)]


def eigh(out, a):
    values, vectors, facts = eigen(out, hermitian(a))
    return [*facts, orthonormal(vectors), rising(values)]


def cholesky(out, a):
    diagonal = np.diagonal(out, axis1=-2, axis2=-1)
    return [(out @ adjoint(out), hermitian(a)), (out, np.tril(out)), (diagonal, abs(diagonal))]


# For each op, pairs of arrays that its definition makes equal.
FACTS = {
    "solve": lambda out, a, b: [(a @ out, b)],
    "det": lambda out, a: [(out, determinant(a))],
    "slogdet": lambda out, a: [(out[..., 0] * np.exp(out[..., 1]), determinant(a)), (abs(out[..., 0]), 1)],
    "cofactors": lambda out, a: [(a @ out.mT, determinant(a)[..., None, None] * np.eye(a.shape[-1]))],
    "cholesky": cholesky,
    "qr": qr,
    "svd": svd,
    "eig": lambda out, a: eigen(out, a)[2],
    "eigh": eigh,
    "eigvalsh": lambda out, a: [*power_sums(out, hermitian(a)), rising(out)],
    "svdvals": lambda out, a: [*power_sums(out**2, adjoint(a) @ a), rising(-out), (out, abs(out))],
}


@pytest.mark.parametrize("case", cases(lambda case: case.op in FACTORIZATIONS), ids=str)
def test_a_factorization_meets_its_definition(case, device):
    (out,) = case.apply(*map(pg.asarray, inputs := case.inputs()))
    assert np.isfinite(out).all()
    wide = [np.asarray(x).astype(np.complex128) for x in (out, *inputs)]
    # A residual grows with the order of the matrix, since each factor in it has an error of its own.
    units = TOLERANCES["accumulated"] * inputs[0].shape[-1] * float(np.finfo(case.dtype).eps)
    for found, expected in FACTS[case.op.name](*wide, **case.sample.attrs):
        assert np.abs(found - expected).max() <= units * max(1, np.abs(expected).max())
