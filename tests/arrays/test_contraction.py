"""einsum and its special cases, against NumPy."""

import numpy as np
import pytest

import parigrad as pg
from parigrad.arrays.subscripts import contraction_order

pytestmark = pytest.mark.usefixtures("natively")


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [np.asarray(generator.uniform(-1, 1, shape), np.float32) for shape in shapes]


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("ba", [(3, 4)]),
        ("aB", [(3, 4)]),
        ("ii", [(4, 4)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii,ij->j", [(3, 3, 3), (3, 2)]),
        ("bqhd, bkhd -> bhqk", [(2, 5, 3, 4), (2, 6, 3, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...->...", [(3, 2, 4), (3, 4)]),
        ("ij,ij->i", [(3, 1), (1, 4)]),
        ("ij,kl->li", [(2, 3), (4, 5)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
        ("ii,i->i", [(0, 0), (1,)]),
        ("ia,ja,ka->ijk", [(2, 5), (3, 5), (4, 5)]),
        ("ab,bc,cd,de,ef,fg,gh,hi,ij,ja", [(2, 2)] * 10),
    ],
)
def test_einsum_matches_numpy(subscripts, shapes):
    operands = drawn(*shapes)
    assert_close(pg.einsum(subscripts, *map(pg.asarray, operands)), np.einsum(subscripts, *operands, dtype=np.float64))


def test_einsum_takes_lists_of_axes():
    a, b = drawn((2, 3, 4), (4, 5))
    assert_close(pg.einsum(pg.asarray(a), [..., 7], pg.asarray(b), [7, 0], [0, ...]), np.moveaxis(a @ b, -1, 0))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64])
def test_einsum_is_exact_on_integers(dtype):
    a, b = (np.random.default_rng(n).integers(-n, 90, (5, 5)).astype(dtype) * np.tri(5, dtype=dtype) for n in (1, 9))
    actual = np.asarray(pg.einsum("ij,jk", pg.asarray(a), pg.asarray(b)))
    np.testing.assert_array_equal(actual, np.einsum("ij,jk", a, b), strict=True)


def test_vecdot_conjugates_its_first_operand():
    assert pg.vecdot(pg.asarray([1j, 2]), pg.asarray([1j, 3j])).item() == 1 + 6j


def test_einsum_is_differentiable():
    a, b = drawn((3, 3), (3, 4))
    assert_close(pg.grad(lambda x: pg.einsum("ii,ij->", x, pg.asarray(b)))(pg.asarray(a)), np.diag(b.sum(1)))


@pytest.mark.parametrize("count", [3, 14])
def test_a_chain_of_matrices_is_applied_to_its_vector_one_by_one(count):
    inputs = (*((n, n + 1) for n in range(count)), (count,))
    order = contraction_order(inputs, (0,), tuple((label, 100) for label in range(count + 1)))
    for number in range(count):
        assert number in order
        order = order[order[0] == number]
    assert order == count


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("tensordot", [(2, 3, 4), (3, 4, 5)], {}),
        ("tensordot", [(2, 3), (4,)], {"axes": 0}),
        ("tensordot", [(4, 2, 3), (3, 5, 4)], {"axes": ([-1, 0], [0, 2])}),
        ("vecdot", [(2, 4, 3), (4, 1)], {"axis": -2}),
        ("dot", [(2, 3), (4, 3, 5)], {}),
        ("dot", [(), (3,)], {}),
        ("inner", [(2, 3), (4, 3)], {}),
        ("outer", [(2, 3), (4,)], {}),
        ("kron", [(2, 3), (2, 4, 2)], {}),
    ],
)
def test_special_case_matches_numpy(name, shapes, options):
    operands = drawn(*shapes)
    assert_close(getattr(pg, name)(*map(pg.asarray, operands), **options), getattr(np, name)(*operands, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pg.einsum("ij,jk", x), "names 2 operands"),
        (lambda x: pg.einsum("ij,jk", x, x), "'j' has extents 3 and 2"),
        (lambda x: pg.einsum("ijk", x), "3 subscripts"),
        (lambda x: pg.einsum("ii", x), "equally long"),
        (lambda x: pg.einsum("i1", x), "no subscript"),
        (lambda x: pg.einsum("ij->k", x), "output has 'k'"),
        (lambda x: pg.einsum("...j->j", x), "Add '...'"),
        (lambda x: pg.tensordot(x, x, axes=1), "cannot pair"),
        (lambda x: pg.vecdot(x, x[:, :1]), "equally long"),
    ],
)
def test_a_bad_contraction_is_refused_with_its_cause(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((2, 3)))


@pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float16, pg.float8_e5m2])
@pytest.mark.parametrize("formula", ["ab,b->", "ab,c->b", "ab,b->b"])
def test_einsum_does_not_round_the_sum_over_one_operands_own_axis(formula, dtype):
    a, b = np.array([[57344, -57344], [57344, -57344], [1, 0]]), np.array([0.25, 0.25])
    result = pg.einsum(formula, pg.asarray(a, dtype=dtype), pg.asarray(b, dtype=dtype))
    np.testing.assert_array_equal(np.asarray(result), np.einsum(formula, a, b).astype(dtype), strict=True)
