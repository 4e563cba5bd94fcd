"""`linalg` against float64 NumPy, under transforms, and on matrices that LAPACK refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
from parigrad import linalg


def matrices(*shape, dtype=pg.float32, seed=0):
    re, im = np.random.default_rng(seed).uniform(-1, 1, (2, *shape))
    return (re + 1j * im if dtype.kind == "c" else re).astype(dtype)


def positive_definite(*shape, dtype=pg.float32):
    a = matrices(*shape, dtype=dtype)
    return a @ a.mT.conj() + np.eye(shape[-1], dtype=dtype)


def widened(values):
    return values.astype(np.result_type(values, np.float64))


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == np.shape(expected)
    assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


ON_THE_DEVICE = {
    "cross": lambda la, a: la.cross(a, a[0, ::-1], axis=-2),
    "diagonal": lambda la, a: la.diagonal(a, offset=-1),
    "trace": lambda la, a: la.trace(a, offset=1),
    "power": lambda la, a: la.matrix_power(a, 5),
    "zeroth power": lambda la, a: la.matrix_power(a, 0),
    "vector norms": lambda la, a: sum(
        la.vector_norm(a, axis=(0, 2), ord=order) for order in (0, 1, 2, 2.5, -1, np.inf, -np.inf)
    ),
    "matrix norms": lambda la, a: sum(
        la.matrix_norm(a, ord=order, keepdims=True) for order in ("fro", 1, -1, np.inf, -np.inf)
    ),
    "NumPy's norm": lambda la, a: la.norm(a) + la.norm(a, 1, (2, 0), keepdims=True) + la.norm(a, axis=1)[..., None, :],
}
ON_THE_HOST = {
    "solve": lambda la, a: la.solve(a, a[0, :, :2]),
    "solve for a vector": lambda la, a: la.solve(a, a[0, 0]),
    "solve with one matrix": lambda la, a: la.solve(a[1].T, a[..., :2]),
    "inv": lambda la, a: la.inv(a),
    "det": lambda la, a: la.det(a),
    "slogdet": lambda la, a: (result := la.slogdet(a)).sign * result.logabsdet,
    "negative power": lambda la, a: la.matrix_power(a, -2),
    "eigvalsh": lambda la, a: la.eigvalsh(a) + 2 * la.eigvalsh(a, "U"),
    "svdvals": lambda la, a: la.svdvals(a[:, :2]),
    "pinv": lambda la, a: la.pinv(a[..., :2]),
    "rank": lambda la, a: la.matrix_rank(a[..., :2] @ a[:, :2], rtol=1e-5),
    "spectral norms": lambda la, a: sum(la.matrix_norm(a, ord=order) for order in (2, -2, "nuc")),
}
DTYPES = pytest.mark.parametrize("dtype", [pg.float32, pg.complex64], ids=str)


@DTYPES
@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_function_without_a_factorization_matches_numpy(name, dtype, natively):
    a = matrices(2, 3, 3, dtype=dtype)
    assert_close(ON_THE_DEVICE[name](linalg, pg.asarray(a)), ON_THE_DEVICE[name](np.linalg, widened(a)))


@DTYPES
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_function_with_a_factorization_matches_numpy(name, dtype, device):
    a = matrices(2, 3, 3, dtype=dtype)
    assert_close(ON_THE_HOST[name](linalg, pg.asarray(a)), ON_THE_HOST[name](np.linalg, widened(a)))


@DTYPES
def test_factors_multiply_back_and_cost_one_host_step(dtype, device):
    def factors(function, a, **options):
        before = pg.stats().host_fallbacks
        pg.eval(results := function(pg.asarray(a), **options))
        assert pg.stats().host_fallbacks == before + 1
        return map(np.asarray, results)

    tall, hermitian = matrices(2, 4, 3, dtype=dtype), positive_definite(2, 3, 3, dtype=dtype)
    q, r = factors(linalg.qr, tall, mode="complete")
    assert_close(q @ np.triu(r), tall)
    assert_close(q @ q.mT.conj(), [np.eye(4)] * 2)
    u, s, vh = factors(linalg.svd, tall, full_matrices=False)
    assert s.dtype == pg.float32
    assert_close(u * s[:, None] @ vh, tall)
    for function, a in ((linalg.eigh, hermitian), (linalg.eig, tall[:, :3])):
        values, vectors = factors(function, a)
        assert_close(vectors * values[:, None] @ np.linalg.inv(vectors), a)
    assert_close(linalg.cholesky(pg.asarray(np.tril(hermitian))), np.linalg.cholesky(hermitian))
    assert_close(linalg.cholesky(pg.asarray(np.triu(hermitian)), upper=True), np.linalg.cholesky(hermitian, upper=True))


def test_a_refused_matrix_gives_nan_and_spares_the_others(device):
    a = pg.asarray([[[1, 2], [2, 4]], [[4, 0], [0, 1]], [[pg.nan, 0], [0, pg.inf]]])
    nan = np.full((2, 2), np.nan)
    assert_close(linalg.inv(a), [nan, [[0.25, 0], [0, 1]], nan])
    assert_close(linalg.cholesky(a), [nan, [[2, 0], [0, 1]], nan])
    assert_close(linalg.svd(a).S, [[5, 0], [4, 1], nan[0]])
    assert_close(linalg.slogdet(a).logabsdet, [-np.inf, np.log(4), np.nan])
    assert_close(linalg.inv(a[0]), nan)


def test_empty_matrices_and_other_dtypes(device):
    assert linalg.det(pg.zeros((2, 0, 0))).tolist() == [1, 1]
    assert linalg.qr(pg.zeros((2, 0)), mode="complete").Q.tolist() == [[1, 0], [0, 1]]
    assert (linalg.matrix_rank(pg.zeros((0, 2))).item(), linalg.matrix_norm(pg.zeros((0, 2)), ord=2).item()) == (0, 0)
    assert [linalg.inv(pg.eye(2, dtype=dtype)).dtype for dtype in (pg.int8, pg.bfloat16)] == [pg.float32, pg.bfloat16]


DIFFERENTIABLE = {
    "solve": lambda la, a: la.solve(a, a[0, :, :2] ** 2),
    "inv": lambda la, a: la.inv(a),
    "det": lambda la, a: la.det(a),
    "slogdet": lambda la, a: la.slogdet(a).sign + la.slogdet(a).logabsdet,
    "cholesky": lambda la, a: la.cholesky(a @ a.mT.conj()),
    "svdvals": lambda la, a: la.svdvals(a[:, :2]),
    "eigvalsh": lambda la, a: la.eigvalsh(a + a.mT.conj()),
}


@DTYPES
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_matches_finite_differences(name, dtype, device):
    function, a = DIFFERENTIABLE[name], matrices(2, 3, 3, dtype=dtype) + 2 * np.eye(3, dtype=dtype)
    weights = matrices(*function(np.linalg, a).shape, dtype=dtype, seed=1)
    direction = widened(matrices(*a.shape, dtype=dtype, seed=2))
    gradient = pg.compile(pg.grad(lambda x: (function(linalg, x) * weights).sum().real))(pg.asarray(a))
    up, down = ((function(np.linalg, a + step * direction) * weights).sum().real for step in (1e-6, -1e-6))
    assert (np.asarray(gradient) * direction).sum().real == pytest.approx((up - down) / 2e-6, rel=1e-4)


def test_determinant_of_a_singular_matrix_has_a_gradient(device):
    assert_close(pg.grad(linalg.det)(pg.asarray([[1.0, 2], [3, 6]])), [[6, -3], [-2, 1]])


def test_vmap_factors_a_batch_in_one_host_step(device):
    a, b = positive_definite(5, 3, 3), matrices(5, 3)
    before = pg.stats().host_fallbacks
    assert_close(pg.vmap(linalg.solve)(pg.asarray(a), pg.asarray(b)), np.linalg.solve(a, b[..., None])[..., 0])
    assert_close(pg.vmap(linalg.solve, (None, 0))(pg.asarray(a[0]), pg.asarray(b)), np.linalg.solve(a[0], b.T).T)
    assert_close(pg.compile(pg.vmap(linalg.eigh))(pg.asarray(a)).eigenvalues, np.linalg.eigvalsh(a))
    assert pg.stats().host_fallbacks == before + 3


MISTAKES = {
    "not square": (lambda x: linalg.inv(x), r"\(\.\.\., M, M\)"),
    "not a matrix": (lambda x: linalg.svd(x[0]), r"\(\.\.\., M, N\)"),
    "right side": (lambda x: linalg.solve(x[:, :2], x[0]), "2 rows"),
    "cross": (lambda x: linalg.cross(x, x, axis=0), "3 elements"),
    "order": (lambda x: linalg.matrix_norm(x, ord=3), "'fro'"),
    "no derivative": (lambda x: pg.grad(lambda x: linalg.qr(x).R.sum())(x), "qr has no derivative.*stop_gradient"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_names_the_cure(name, device):
    call, words = MISTAKES[name]
    with pytest.raises(pg.Error, match=words):
        call(pg.ones((2, 3)))


@pytest.mark.parametrize("order", [2, 3, -2])
@pytest.mark.parametrize("unit", [1, 1 + 1j])
def test_norms_hold_where_their_powers_leave_the_range(order, unit, natively):
    rows = np.array([[3e30, 4e30], [3e-30, 4e-30], [3, 4], [2e38, 1e30], [0, 0]]) * unit
    with np.errstate(divide="ignore"):
        expected = np.linalg.norm(rows, order, axis=1)
    np.testing.assert_allclose(pg.linalg.norm(pg.asarray(rows.tolist()), order, axis=1), expected, rtol=1e-6)


def test_the_gradient_of_a_norm_is_zero_at_zero_and_a_direction_elsewhere(natively):
    rows = pg.asarray([[0, 0], [3e30, -4e30], [3e-30, 4e-30]])
    slopes = pg.grad(lambda x: pg.linalg.norm(x, axis=1).sum())(rows)
    np.testing.assert_allclose(slopes, [[0, 0], [0.6, -0.8], [0.6, 0.8]], rtol=1e-6)
    assert pg.grad(lambda x: pg.linalg.norm(x, 3))(rows[0]).tolist() == [0, 0]


def test_a_host_step_takes_an_empty_operand(device):
    for empty in (pg.ones((2, 0, 0)), pg.asarray(np.ones((2, 0, 0), np.float32))):
        assert pg.linalg.det(empty).tolist() == pg.compile(pg.linalg.det)(empty).tolist() == [1, 1]
        assert pg.linalg.slogdet(empty).logabsdet.tolist() == [0, 0]


def test_least_squares_match_numpy(device):
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    for right in (b, b[:, 0]):
        for ours, theirs in zip(pg.linalg.lstsq(pg.asarray(a), right), np.linalg.lstsq(a, right), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
