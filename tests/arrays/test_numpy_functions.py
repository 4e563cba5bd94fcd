"""NumPy's functions beyond the standard: one expression, run in both libraries."""

import numpy as np
import pytest

import parigrad as pg

pytestmark = [pytest.mark.usefixtures("natively"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
RNG = np.random.default_rng(0)
VALUES = {
    "a": RNG.normal(size=(4, 6)).astype(np.float32),
    "v": RNG.normal(size=6).astype(np.float32),
    "i": RNG.integers(-5, 5, (4, 6)),
    "z": (RNG.normal(size=4) + 1j * RNG.normal(size=4)).astype(np.complex64),
    "gaps": np.array([[2, np.nan, 1, 7], [np.inf, 0, -3, np.inf], [np.nan, 1, 3, 8]], np.float32),
}
EXPRESSIONS = """
    xp.quantile(a, [0, 0.3, 1], 1, keepdims=True), xp.percentile(i, 37), xp.quantile(a, abs(v) / 9, (1, 0))
    [xp.quantile(v, [0.3, 0.5, 0.7], method=how) for how in ("lower", "higher", "nearest", "midpoint")]
    xp.quantile(gaps, 0.2, 1), xp.nanvar(gaps, 1), xp.nanstd(gaps, 0, ddof=1), xp.nanvar(z)
    xp.cov(a), xp.cov(v), xp.cov(a, v, bias=True), xp.cov(a, rowvar=False, ddof=2), xp.cov(z, z * z)
    xp.corrcoef(a), xp.corrcoef(v, a[0])
    xp.histogram(a, 5), xp.histogram(i, [-3, 0, 1, 4]), xp.histogram(gaps, 4, (0, 8)), xp.histogram(v * 0, 3)
    xp.histogram(a, 3, (-1, 1), density=True, weights=a * a), xp.histogram(v[:0], 2), xp.histogram(i, 9)
    [xp.digitize(i, edges, right) for edges in ([-2, 0, 3], [3, 0, -2]) for right in (False, True)]
    xp.argwhere(i > 2), xp.argwhere(v[0]), xp.where(i > 2)
    xp.unravel_index(xp.argmax(a), a.shape), xp.unravel_index([7, 23], (2, 3, 4))
    xp.ravel_multi_index((i % 3, 1), (3, 4)), xp.indices((2, 3)), xp.indices((2, 3), sparse=True)
    a[xp.ix_([3, 0], v > 0)], a[xp.triu_indices(4, 1, 6)], a[xp.tril_indices(4)], a[xp.diag_indices(3)]
    [xp.convolve(x, y, mode) for x, y in ((v, z), (z, v)) for mode in ("full", "same", "valid")]
    [xp.correlate(x, y, mode) for x, y in ((v, z), (z, v), (z, z * z)) for mode in ("full", "same", "valid")]
    xp.convolve(i[0], [1, 2, 1], "same"), xp.convolve(v, gaps[1, :2])
    xp.gradient(a), xp.gradient(a, xp.cumsum(abs(v) + 1), axis=1), xp.gradient(i, 2, 0.5), xp.gradient(v[:2])
    xp.trapezoid(a, v), xp.trapezoid(a, dx=0.1, axis=0), xp.trapezoid(a, a * a, axis=0)
    xp.polyval([2, 0, -1], a), xp.polyval(v, 0.5)
    [xp.rot90(a, k) for k in (-1, 0, 1, 2)], xp.rot90(a, axes=(1, 0)), xp.fliplr(a), xp.flipud(a)
    xp.hsplit(a, 2), xp.hsplit(v, [1]), xp.vsplit(a, 2), xp.shape(a), xp.ndim(3), xp.size(a), xp.size(a, 1)
    xp.vdot(z, z * z), xp.vdot(a, a.T), xp.cross(a[:, :3], v[:3]), xp.select([i > 2, i > 0], [a, 2], -1)
    xp.lexsort(i), xp.argsort(i, kind="stable"), xp.partition(v, 2)[2], xp.argpartition(v, 2)[2]
    xp.round(a, 2), (a * 100).round(-1), xp.round(i * 5, -1), xp.round(i, 2), xp.round(z, 1), xp.round(gaps, 1)
    np.sin(a), np.isnan(gaps), np.add.reduce(a), np.float32(2) * v, divmod(7, i + 9)
""".strip().splitlines()


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, list | tuple) else [np.asarray(tree)]


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS])
def test_expression_matches_numpy(expression):
    actual = eval(expression, {"xp": pg, "np": np} | {name: pg.asarray(x) for name, x in VALUES.items()})
    expected = eval(expression, {"xp": np, "np": np} | VALUES)
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("method", "ufunc"), [("multiply", np.multiply), ("min", np.minimum), ("max", np.maximum)])
def test_at_combines_every_repeat(method, ufunc):
    a = VALUES["a"]
    for key in (np.s_[:, [5, 1, 5, 5, 0]], np.s_[[[1], [1]], [2, 2]], np.s_[1:, ::-2], a > 0, []):
        expected, updates = a.copy(), RNG.normal(size=a[key].shape).astype(np.float32)
        ufunc.at(expected, key, updates)
        np.testing.assert_allclose(getattr(pg.asarray(a).at[key], method)(updates), expected, rtol=1e-6)


def test_numpy_ufuncs_keep_gradients_and_write_only_to_ndarrays():
    x, total = pg.asarray([0.0, 0.0]), np.ones(2)
    assert pg.grad(lambda x: (np.ones(2, np.float32) * np.sin(x)).sum())(x).tolist() == [1, 1]
    same = total
    total += x + 2
    assert total is same and total.tolist() == [3, 3]
    with pytest.raises(pg.ArgumentError, match="cannot write"):
        np.add(total, 1, out=x)


def test_rounding_to_decimals_keeps_large_values():
    assert pg.round(pg.asarray([2.0**127]), 2).item() == 2.0**127
    assert pg.round(pg.asarray([2**62 + 1]), -1).item() == round(2**62 + 1, -1)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pg.quantile(x, 1.5),
        lambda x: pg.quantile(x, 0.5, method="best"),
        lambda x: pg.histogram(x, 0),
        lambda x: pg.histogram(x, 3, (2, 1)),
        lambda x: pg.convolve(x, []),
        lambda x: pg.gradient(x, [1.0, 2.0]),
        lambda x: pg.unravel_index(6, (2, 3)),
        lambda x: pg.select([x > 0], []),
        lambda x: pg.where(x > 0, x),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call):
    with pytest.raises(pg.Error):
        call(pg.ones(3))


def test_namespaces_can_be_imported_from():
    from parigrad.fft import rfft
    from parigrad.linalg import solve
    from parigrad.random import key

    assert (rfft, solve, key) == (pg.fft.rfft, pg.linalg.solve, pg.random.key)
