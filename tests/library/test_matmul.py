"""Matrix products in each regime, against NumPy in float64."""

import itertools
import random

import numpy as np
import pytest
from op_table import FULL
from planning import plan_of

import parigrad as pg

# The error allowed for each term of a sum of products of numbers within 1.
TERM_ERRORS = {pg.float32: 1e-6, pg.float16: 2e-3, pg.bfloat16: 1.6e-2, pg.float64: 2e-15}
THREE_DTYPES = (pg.float32, pg.float16, pg.bfloat16)


def drawn(*shape, dtype=pg.float32):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


def laid_out(values, layout):
    """An array with these values, as a view of the named kind."""
    if layout == "transposed":
        return pg.asarray(values.swapaxes(-1, -2).copy()).mT
    if layout == "offset":
        return pg.asarray(np.concatenate([values[:1] + 1, values]))[1:]
    if layout == "stepped":
        return pg.asarray(values.repeat(2, -1).repeat(2, -2))[..., ::2, ::2]
    return pg.asarray(values)


def assert_near(actual, expected, bound):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.asarray(actual).astype(np.float64), expected, rtol=0, atol=bound)


def assert_multiplies(a, b, layouts=("plain", "plain")):
    actual = laid_out(a, layouts[0]) @ laid_out(b, layouts[1])
    assert actual.dtype == a.dtype
    assert_near(actual, a.astype(np.float64) @ b.astype(np.float64), TERM_ERRORS[a.dtype] * a.shape[-1])


def sampled(sizes, layouts):
    """Every combination with a dtype, or one for each size."""
    every = [list(itertools.product([size], layouts, THREE_DTYPES)) for size in sizes]
    chosen = [case for cases in every for case in (cases if FULL else random.Random(str(cases[0][0])).sample(cases, 1))]
    return [pytest.param(*case, id="-".join(map(str, [*case[0], *case[1], case[2]]))) for case in chosen]


PLAIN, BOTH, RIGHT = ("plain", "plain"), ("transposed", "transposed"), ("plain", "transposed")
FEW_ROWS = [(2, 300, 77), (16, 40, 5000), (9, 1000, 3), (3, 1, 9), (16, 4097, 513), (7, 64, 4096)]
VECTORS = [(1, 300, 77), (1, 40, 5000), (1, 1000, 3), (1, 1, 9), (77, 300, 1), (5000, 64, 1), (3, 4096, 1)]


@pytest.mark.parametrize(
    ("size", "layouts", "dtype"),
    sampled([(64, 64, 64), (129, 67, 200)], [PLAIN])
    + sampled([(77, 300, 65)], [BOTH])
    + sampled([(33, 50, 65)], [RIGHT, RIGHT[::-1]])
    + sampled([(20, 30, 35)], [("stepped", "stepped")])
    + sampled(FEW_ROWS + [(5, 8192, 2048)] * FULL, [("offset", "plain"), ("offset", "transposed"), BOTH])
    + sampled(VECTORS + [(1, 8192, 2048)] * FULL, [PLAIN, RIGHT])
    + sampled([(301, 45, 5), (6, 20011, 40)], [PLAIN, RIGHT, RIGHT[::-1]]),
)
def test_product_of_views(size, layouts, dtype, natively):
    m, k, n = size
    assert_multiplies(drawn(m, k, dtype=dtype), drawn(k, n, dtype=dtype), layouts)


@pytest.mark.parametrize("size", [(1, 33, 35), (13, 4099, 150), (150, 67, 13), (35, 41, 1), (70, 530, 45)])
@pytest.mark.parametrize("layouts", [PLAIN, RIGHT, BOTH, RIGHT[::-1]], ids="-".join)
def test_every_term_is_counted_once_on_the_cpu(size, layouts):
    """Small integers sum exactly in any order, so this sees a fault that a tolerance would hide."""
    m, k, n = size
    dtype = pg.float64 if layouts[0] == layouts[1] else pg.float32
    a, b = (np.rint(4 * drawn(2, *shape)).astype(dtype) for shape in ((m, k), (k, n)))
    with pg.default_device("cpu"):
        assert_near(laid_out(a, layouts[0]) @ laid_out(b, layouts[1]) + 1, a @ b + 1, 0)


@pytest.mark.parametrize("layouts", [PLAIN, RIGHT], ids="-".join)
def test_integer_product_is_exact_and_stores_no_terms(layouts, natively):
    a, b = ((2**31 * drawn(*shape, dtype=pg.float64)).astype(pg.int32) for shape in ((30, 4099), (4099, 20)))
    operands = [*map(laid_out, (a, b), layouts)]
    np.testing.assert_array_equal(np.asarray(pg.matmul(*operands)), a @ b)
    assert plan_of(pg.matmul, *operands).arena_bytes < a.nbytes


def test_double_precision_is_kept(device):
    assert_multiplies(drawn(40, 50, dtype=pg.float64), drawn(50, 37, dtype=pg.float64))


@pytest.mark.parametrize("size", [(1, 1, 1), (17, 33, 9), (64, 64, 64), (5, 0, 3), (4, 8, 0), (4, 0, 5)])
def test_product_of_waves(size, natively):
    m, k, n = size
    a, b = np.sin(np.arange(m * k)).reshape(m, k), np.cos(np.arange(k * n)).reshape(k, n)
    assert_multiplies(a.astype(np.float32), b.astype(np.float32))


@pytest.mark.parametrize(
    ("left", "right", "layout", "dtypes"),
    [
        ((2, 1, 3, 4), (5, 4, 2), "transposed", [pg.float32]),
        ((3, 70, 40), (3, 40, 90), "plain", THREE_DTYPES),
        ((3, 70, 40), (40, 90), "plain", THREE_DTYPES),
        ((3, 4, 128), (128, 96), "plain", [pg.float32]),
        ((3, 1, 200), (3, 200, 50), "plain", [pg.float32]),
        ((2, 3, 1, 64), (2, 3, 64, 33), "plain", [pg.float32]),
        ((300, 3, 4), (300, 4, 3), "plain", [pg.float32]),
    ],
)
def test_batched_product(left, right, layout, dtypes, natively):
    for dtype in dtypes if FULL else dtypes[-1:]:
        assert_multiplies(drawn(*left, dtype=dtype), drawn(*right, dtype=dtype), ("plain", layout))


@pytest.mark.parametrize("dtype", THREE_DTYPES if FULL else THREE_DTYPES[:1], ids=str)
def test_swapped_batch_axes(dtype, natively):
    a, b = drawn(2, 3, 20, 30, dtype=dtype), drawn(3, 2, 30, 10, dtype=dtype)
    expected = a.swapaxes(0, 1).astype(np.float64) @ b.astype(np.float64)
    assert_near(pg.permute_dims(pg.asarray(a), (1, 0, 2, 3)) @ pg.asarray(b), expected, TERM_ERRORS[dtype] * 30)


def test_vector_with_a_step(natively):
    a, b = drawn(2, 300), drawn(300, 64).astype(np.float64)
    stepped, right = pg.asarray(a)[:, ::2], pg.asarray(b, dtype=pg.float32)
    assert_near(stepped.reshape(1, 300) @ right, a[:, ::2].reshape(1, 300) @ b, 300e-6)
    assert_near(stepped[:1] @ right[:150], a[:1, ::2] @ b[:150], 150e-6)


@pytest.mark.parametrize(
    ("left", "right", "offset", "factors"),
    [
        ((37, 50), (50, 41), (41,), [(1, 1), (0, 3)]),
        ((37, 50), (50, 41), (37, 41), [(0.5, -2), (2, 0)]),
        ((20, 640), (640, 30), (20, 30), [(1, 1), (0.5, -2)]),
        ((50,), (50, 41), (41,), [(1, 1)]),
        ((3, 4, 128), (128, 96), (96,), [(0.5, 2)]),
        ((1, 128), (128, 40), (40,), [(0.5, 2)]),
        ((40, 128), (128, 1), (40, 1), [(1, 1)]),
    ],
)
def test_addmm(left, right, offset, factors, natively):
    a, b, c = drawn(*left), drawn(*right), drawn(*offset)
    for alpha, beta in factors:
        actual = pg.addmm(*map(pg.asarray, (c, a, b)), alpha=alpha, beta=beta)
        assert_near(actual, alpha * (a.astype(np.float64) @ b) + beta * c.astype(np.float64), 1e-6 * left[-1])


def test_pullback_of_both_operands(natively):
    a, b, cotangent = drawn(6, 33), drawn(33, 20), drawn(6, 20)
    for_a, for_b = pg.vjp(pg.matmul, pg.asarray(a), pg.asarray(b))[1](pg.asarray(cotangent))
    assert_near(for_a, cotangent.astype(np.float64) @ b.T, 1e-5)
    assert_near(for_b, a.T.astype(np.float64) @ cotangent, 1e-5)


@pytest.mark.parametrize(
    ("left", "right", "layout", "is_sorted"),
    [
        (None, [3, 0, 5, 3, 3, 1, 0, 2, 5], "plain", False),
        (None, [0, 0, 1, 2, 3, 3, 3, 5, 5], "plain", True),
        (None, [3, 0, 5, 3, 3, 1, 0, 2, 5], "transposed", False),
        ([8, 1, 1, 0], [5, 0, 3, 3], "plain", False),
    ],
)
def test_gathered_vectors(left, right, layout, is_sorted, natively):
    a, b = drawn(9, 1, 40), drawn(6, 40, 2100)
    picks = [None if indices is None else pg.asarray(indices, dtype=pg.uint32) for indices in (left, right)]
    actual = pg.gather_mm(pg.asarray(a), laid_out(b, layout), *picks, sorted_indices=is_sorted)
    assert_near(actual, a[left or slice(None)].astype(np.float64) @ b[right], 1e-5)


def test_gathered_indices_broadcast_and_count_through_leading_axes(natively):
    a, b, left = drawn(2, 2, 40, 9), drawn(3, 9, 70), [[3], [-4]]
    expected = a.reshape(4, 40, 9)[np.array(left)].astype(np.float64) @ b
    assert_near(pg.gather_mm(pg.asarray(a), pg.asarray(b), pg.asarray(left)), expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 3] if FULL else [3])
def test_many_rows_share_few_matrices(rows, natively):
    a, b, weights = drawn(150, rows, 33), drawn(4, 33, 40), drawn(150, rows, 40).astype(np.float64)
    right = np.random.default_rng(0).choice([0, 1, 3], 150, p=[0.1, 0.7, 0.2])
    actual, pullback = pg.vjp(lambda x, y: pg.gather_mm(x, y, None, pg.asarray(right)), pg.asarray(a), pg.asarray(b))
    for_a, for_b = pullback(pg.asarray(weights, dtype=pg.float32))
    assert_near(actual, a.astype(np.float64) @ b[right], 1e-5)
    assert_near(for_a, weights @ b[right].mT, 1e-5)
    assert_near(for_b, np.einsum("je,jmk,jmn->ekn", np.eye(4)[right], a, weights), 5e-5)


@pytest.mark.parametrize(("count", "rows"), [(7, 1), (7, 4), (600, 1)])
def test_gathered_matrices_are_not_copied(count, rows, natively):
    a, b = pg.ones((count, rows, 256)), pg.asarray(drawn(2, 256, 256))
    right = pg.arange(count) % 2
    plan = plan_of(pg.gather_mm, a, b, None, right)
    assert plan.arena_bytes < count * 256 * 256 * 4 / 10


def test_a_bad_gathered_index_is_reported(device):
    with pytest.raises(IndexError, match="index 3 is out of range"):
        pg.gather_mm(pg.ones((2, 4, 5)), pg.ones((3, 5, 6)), None, pg.asarray([0, 3])).tolist()


def test_a_long_inner_axis_has_no_kernel_for_its_remainder_and_passes_the_check(natively):
    a, b = pg.asarray(drawn(2, 5, 12301)), pg.asarray(drawn(2, 12301, 33))
    assert sum("matmul" in op for step in plan_of(pg.matmul, a, b).steps for op in step.ops) == 1
    report = pg.check(pg.matmul, a, b)
    assert report.ok, report.first_fault
