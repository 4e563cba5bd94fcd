"""Creation, promotion, rearranging and conversion of arrays, and the errors raised at the call."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 7 % 11 - 5

SAME_AS_NUMPY = {
    "arange": lambda xp, x: xp.arange(10, -7, -3),
    "empty arange": lambda xp, x: xp.arange(3, 1),
    "float arange": lambda xp, x: xp.arange(0.5, 2, 0.25, dtype=xp.float32),
    "wide arange": lambda xp, x: xp.arange(2**60, 2**60 + 3),
    "linspace": lambda xp, x: xp.linspace(0, 1, 7, dtype=xp.float32, endpoint=False),
    "integer linspace": lambda xp, x: xp.linspace(-2, 2, 4, dtype=xp.int32),
    "eye": lambda xp, x: xp.eye(3, 5, k=-1, dtype=xp.int8),
    "full": lambda xp, x: xp.full((2, 1), 7),
    "full_like": lambda xp, x: xp.full_like(x, 2),
    "zeros": lambda xp, x: xp.zeros((0, 2), xp.bool),
    "tril": lambda xp, x: xp.tril(x, k=1),
    "triu": lambda xp, x: xp.triu(x, k=-1),
    "moveaxis": lambda xp, x: xp.moveaxis(x, (0, -1), (2, 0)),
    "swapaxes": lambda xp, x: x.swapaxes(0, -1).flatten(),
    "expand and squeeze": lambda xp, x: xp.expand_dims(x, (0, -1)).squeeze(0),
    "flip": lambda xp, x: xp.flip(x, (0, 2)).mT,
    "stack": lambda xp, x: xp.stack([x * n for n in range(20)], axis=-1),
    "flat concat": lambda xp, x: xp.concat([x, x.T], axis=None),
    "split": lambda xp, x: xp.concat(xp.split(x, [1, 1, -1], axis=2)[::-1], axis=2),
    "unstack": lambda xp, x: xp.unstack(x, axis=1)[2],
    "clip": lambda xp, x: xp.clip(x, -1, x[0]),
    "clip beyond the dtype": lambda xp, x: xp.clip(abs(x).astype(xp.uint8), -1, 256),
    "compare beyond the dtype": lambda xp, x: (abs(x).astype(xp.uint8) < 256) ^ (x.astype(xp.int8) == -200),
    "rounding": lambda xp, x: xp.stack([xp.round(x / 2), xp.ceil(x / 2), xp.floor(x / 2), xp.sign(x)]),
    "logic": lambda xp, x: xp.logical_xor(x, x > 1) | ~xp.logical_not(x),
    "argmax": lambda xp, x: x.argmax(1) + x.argmin(keepdims=True),
    "any and all": lambda xp, x: (x > 4).any((0, 2)) ^ x.all((0, 2)),
    "any and all of nothing": lambda xp, x: xp.stack([x[:0].any(0), x[:0].all(0)]),
    "widened sum": lambda xp, x: xp.full((300,), 255, xp.uint8).sum(),
    "sum of bools": lambda xp, x: (x > 0).sum(-1),
    "vector products": lambda xp, x: x[0, :, 0] @ x @ x[1, 1],
    "broadcast product": lambda xp, x: x[:, None] @ xp.stack([x[0].T] * 5),
    "numpy on the left": lambda xp, x: CUBE[0] - x,
}


@pytest.mark.parametrize("name", SAME_AS_NUMPY)
def test_function_matches_numpy(name, device):
    actual = SAME_AS_NUMPY[name](pg, pg.asarray(CUBE))
    assert actual.device == device
    assert_array_equal(np.asarray(actual), SAME_AS_NUMPY[name](np, CUBE), strict=True)


def test_variance_is_taken_about_the_mean(device):
    x = pg.asarray(CUBE + 10_000)
    assert_allclose(np.asarray(x.var(-1, correction=1)), CUBE.var(-1, ddof=1), rtol=1e-6)
    assert_allclose(np.asarray(x.std(0)), CUBE.std(0), rtol=1e-6)


def test_logsumexp_survives_large_and_infinite_values(device):
    x = pg.asarray([[1000, 1000], [-pg.inf, -pg.inf], [pg.inf, 0]])
    assert_allclose(np.asarray(pg.logsumexp(x, 1)), [1000 + np.log(2), -np.inf, np.inf], rtol=1e-7)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, pg.float32),
        ([1, 2.5], pg.float32),
        ([], pg.float32),
        (range(3), pg.int64),
        ([[True]], pg.bool),
        ([1, 2**63 + 1], pg.uint64),
        (np.float64(0.1), pg.float64),
        ([np.array([0.1])], pg.float64),
        (np.arange(6, dtype=">i2")[::-2], pg.int16),
    ],
    ids=repr,
)
def test_asarray_chooses_the_dtype(value, dtype, device):
    assert_array_equal(np.asarray(pg.asarray(value)), np.asarray(value, dtype), strict=True)


def test_asarray_rounds_python_numbers_only_to_the_dtype_asked_for(device):
    assert pg.asarray([0.1], pg.float64).tolist() == [0.1]
    assert pg.asarray([[pg.ones(()), 0.1]], pg.float64).tolist() == [[1, 0.1]]
    assert pg.asarray([1e10, pg.nan, -2.9], pg.int32).tolist() == [2**31 - 1, 0, -2]


def test_asarray_takes_a_snapshot_and_reading_is_read_only(device):
    source = np.ones(3)
    x = pg.asarray(source)
    source[0] = 5
    assert x.tolist() == [1, 1, 1]
    assert not np.asarray(x).flags.writeable


def test_shared_memory_is_never_written():
    def increment(x):
        x += 1

    source = np.ones(3)
    x = pg.asarray(source, device="cpu", copy=False)
    assert np.shares_memory(np.asarray(x), source)
    pg.compile(increment)(x)
    assert (x.tolist(), source.tolist()) == ([2, 2, 2], [1, 1, 1])


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (pg.int8, pg.uint8, pg.int16),
        (pg.uint32, pg.int32, pg.int64),
        (pg.bool, pg.uint8, pg.uint8),
        (pg.int64, pg.float16, pg.float16),
        (pg.bfloat16, pg.float16, pg.float32),
        (pg.bfloat16, pg.float64, pg.float64),
        (pg.int8, 1, pg.int8),
        (pg.int8, 1.0, pg.float32),
        (pg.bfloat16, 1.0, pg.bfloat16),
        (pg.bool, 1, pg.int64),
        (pg.bool, True, pg.bool),
    ],
    ids=str,
)
def test_operands_promote(left, right, result, device):
    a, b = pg.ones(2, left), pg.ones(2, right) if isinstance(right, np.dtype) else right
    assert [(a * b).dtype, (b * a).dtype, pg.where(a, a, b).dtype] == [result] * 3
    assert (a * b).tolist() == [1, 1]


def test_integers_divide_and_average_in_float32(device):
    x = pg.asarray([1, 2])
    assert [(y.dtype, y.tolist()) for y in (x / 4, x.mean())] == [(pg.float32, [0.25, 0.5]), (pg.float32, 1.5)]


def test_arrays_convert_to_python_and_copy(device):
    x = pg.asarray([[1.5, 2], [3, 4]], pg.bfloat16)
    assert (float(x[0, 0]), int(x[1, 0]), bool(x[1, 1]), f"{x[0, 1]:.2f}", len(x)) == (1.5, 3, True, "2.00", 2)
    assert (3 in x, 5 in x, [row.tolist() for row in x]) == (True, False, [[1.5, 2], [3, 4]])
    assert repr(x[0]) == f"Array([1.5, 2. ], dtype=bfloat16, device='{x.device}')" and x.device == device
    for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        other += 1
        assert (other.dtype, other.device, (other - x).tolist()) == (x.dtype, device, [[1, 1], [1, 1]])


MISTAKES = {
    "shapes that differ": (lambda x: pg.ones(2) + pg.ones(3), ValueError, r"\(2,\) and \(3,\).*equal or 1"),
    "inner sizes": (lambda x: x @ x, ValueError, "3 and 2 differ.*transpose"),
    "reshape": (lambda x: x.reshape(4), ValueError, "6 elements"),
    "two unknown extents": (lambda x: x.reshape(-1, -1), ValueError, "one -1"),
    "negative extent": (lambda x: pg.zeros(-1), ValueError, "0 or more"),
    "unaddressable shape": (lambda x: pg.zeros((2**40, 2**40)), ValueError, "smaller"),
    "axis": (lambda x: x.sum(2), ValueError, "from -2 to 1"),
    "new axis": (lambda x: pg.expand_dims(x, 3), IndexError, "from -3 to 2"),
    "repeated axis": (lambda x: x.sum((0, -2)), ValueError, "each axis once"),
    "several axes for one": (lambda x: x.argmax((0, 1)), TypeError, "one integer"),
    "empty maximum": (lambda x: x[:0].max(), ValueError, "at least one element"),
    "concat": (lambda x: pg.concat([x, x.T]), ValueError, "every axis but 0"),
    "uneven split": (lambda x: pg.split(x, 2, axis=1), ValueError, "divisor"),
    "truth of many": (lambda x: bool(x), ValueError, r"\.any\(\)"),
    "growing in place": (lambda x: x[0].__iadd__(x), ValueError, "Assign it"),
    "float into integer in place": (lambda x: x.astype(int).__imul__(0.5), TypeError, "Assign it"),
    "no common dtype": (lambda x: x.astype(pg.uint64) + x.astype(pg.int8), TypeError, "astype"),
    "bits of a float": (lambda x: x & x, TypeError, "astype"),
    "adding to bools": (lambda x: pg.scatter_add(x > 0, [0], True), TypeError, "astype"),
    "scalar too large": (lambda x: x.astype(pg.int8) + 300, ValueError, "300.*wider"),
    "scalar too large for floats": (lambda x: x * 10**400, ValueError, "inf"),
    "assigned list too large": (lambda x: x.astype(pg.uint8).__setitem__(0, [300] * 3), ValueError, "dtype that fits"),
    "unknown dtype": (lambda x: x.astype("int4, ("), TypeError, "Use one of"),
    "no dtype": (lambda x: x.astype(None), TypeError, "Use one of"),
    "complex values": (lambda x: pg.asarray(np.array([1j]), pg.float32), TypeError, "real numbers"),
    "text": (lambda x: pg.asarray("a"), TypeError, "real numbers"),
    "ragged rows": (lambda x: pg.asarray([[1], [1, 2]]), ValueError, "one length"),
    "zero step": (lambda x: pg.arange(0, 1, 0), ValueError, "nonzero step"),
    "fractional diagonal": (lambda x: pg.eye(2, k=0.5), TypeError, "one integer"),
    "index": (lambda x: x[2], IndexError, "from -2 to 1"),
    "index in a list": (lambda x: x[:, [0, -4]], IndexError, "-4.*from -3 to 2"),
    "too many indices": (lambda x: x[0, 0, 0], IndexError, "at most 2"),
    "float index": (lambda x: x[0.5], IndexError, "Use integers"),
    "index arrays that differ": (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "equal or 1"),
    "mask shape": (lambda x: x[np.ones(3, bool)], IndexError, "does not match"),
    "assigned shape": (lambda x: x.__setitem__(0, pg.ones(2)), ValueError, "cannot broadcast"),
    "unknown device": (lambda x: x.to("tpu"), ValueError, "Use one of"),
    "key": (lambda x: pg.random.uniform(key=3, device=x.device), ValueError, r"random\.key"),
    "empty range": (lambda x: pg.random.randint((), 3, 3), ValueError, "low < high"),
    "key first": (lambda x: pg.random.normal(pg.random.key(0), (3,)), TypeError, "key=key"),
    "key first in a permutation": (lambda x: pg.random.permutation(pg.random.key(0), 5), ValueError, "key=key"),
    "extents apart": (lambda x: pg.zeros(2, 3), TypeError, "one tuple"),
    "dtype for a device": (lambda x: x.to(pg.float16), pg.DeviceError, "astype"),
    "float labels": (lambda x: pg.nn.functional.cross_entropy(pg.ones((2, 3)), pg.ones(2)), ValueError, "astype"),
    "probability": (lambda x: pg.random.bernoulli((), 2), ValueError, "from 0 to 1"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_raises_at_the_call_and_names_the_cure(name, device):
    call, built_in, words = MISTAKES[name]
    with pytest.raises(built_in, match=words) as caught:
        call(pg.ones((2, 3)))
    assert isinstance(caught.value, pg.Error)


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
def test_a_list_of_arrays_keeps_its_gradients_and_its_device(wrap, device):
    def total(x):
        listed = pg.sum([x, x * x]) + pg.stack([[x, x], [x, 1]]).sum() + pg.add(1, [x, x]).sum()
        return listed + pg.take(x * pg.arange(3, device=x.device), [x.astype(pg.int64)]).sum()

    x = pg.asarray(2.0)
    with pg.default_device("cpu"):
        assert wrap(pg.grad(total))(x).item() == 5 + 3 + 2 + 2
