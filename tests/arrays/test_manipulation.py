"""NumPy's functions that make, repeat, pad and join arrays, and the standard's protocols."""

import array
import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parigrad as pg
from parigrad.core.dtypes import ALL_DTYPES

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 7 % 11 - 5

SAME_AS_NUMPY = {
    "meshgrid": lambda xp, x: xp.stack(xp.meshgrid(x[0, 0], x[0, :, 1], x[:, 2, 2])),
    "sparse meshgrid": lambda xp, x: xp.subtract(*xp.meshgrid(x[0, 0], x[0, :, 1], indexing="ij", sparse=True)),
    "repeat": lambda xp, x: x.repeat(2, axis=-2),
    "repeat by a list": lambda xp, x: xp.repeat(x, [2, 0, 3], axis=1),
    "repeat by an array": lambda xp, x: xp.repeat(x, (x.ravel() % 3).astype(xp.uint8)),
    "repeat no times": lambda xp, x: xp.repeat(x, xp.zeros(2, xp.int64), axis=0),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 1, 3)) + xp.tile(x, 3),
    "roll": lambda xp, x: xp.roll(x, (1, -6, 4), (1, 2, 1)) + 2 * xp.roll(x, 5) + 3 * xp.roll(x, 1, (0, 2)),
    "pad": lambda xp, x: xp.pad(x, 1, constant_values=7),
    "pad each side": lambda xp, x: xp.pad(x[0], ((1, 2), (0, 3)), constant_values=((1, 2), (3, 4))),
    **{
        f"pad by {mode}": lambda xp, x, mode=mode: xp.pad(x[:1], ((1, 2), (2, 1), (9, 14)), mode)
        for mode in ("edge", "reflect", "symmetric", "wrap")
    },
    "diagonals": lambda xp, x: xp.concatenate([x.diagonal(k, 2, 1) for k in range(-5, 5)], 1),
    "trace": lambda xp, x: xp.trace(x, 1),
    "diag": lambda xp, x: xp.diag(x[0, 0], -2) + xp.diag(xp.diag(x[1], 1), 3) + xp.identity(6, xp.float32),
    "tri": lambda xp, x: xp.tri(3, 4, 1, xp.int8),
    "stacks": lambda xp, x: xp.vstack([xp.hstack([x[0, 0, 0], x[0, :, 0]]), xp.hstack([x[0, :, :1], x[1, :, 1:]])]),
    "deep stacks": lambda xp, x: xp.dstack([xp.column_stack([x[0, :, 0], x[1]]), xp.append(x[0], x[1, :, :1], 1)]),
    "at least": lambda xp, x: xp.atleast_3d(x[0, 0]) + xp.atleast_2d(x[0, 0, 1]) + xp.atleast_1d(x[1, 1, 1]),
    "array_split": lambda xp, x: xp.concatenate(xp.array_split(x.ravel(), 5)[::-2]),
    "array_equal": lambda xp, x: xp.asarray([xp.array_equal(x, other) for other in (x, -x, x[0])]),
    "logspace": lambda xp, x: xp.logspace(-1, 2, 5, dtype=xp.float32),
    "linspace between arrays": lambda xp, x: xp.linspace(x.min(), x[0, 0], 5),
    "arange to an array": lambda xp, x: xp.arange(x.argmax()),
    "complex linspace": lambda xp, x: xp.linspace(1j, 2, 4, dtype=xp.complex64),
    "unsigned arange": lambda xp, x: xp.arange(2**63 + 4, 2**63, -2, dtype=xp.uint64),
    "methods": lambda xp, x: x.clip(-2, 3).cumsum(1).take([2, 0], 1).prod(0).round().real,
    "NumPy's functions call methods": lambda xp, x: np.sum(x, axis=1) + np.max(x),
    "interp": lambda xp, x: xp.interp(x, xp.asarray([-4.0, 0, 0, 2]), x[0, 0], right=9).astype(xp.float32),
}


@pytest.mark.parametrize("name", SAME_AS_NUMPY)
def test_function_matches_numpy(name, natively):
    actual = SAME_AS_NUMPY[name](pg, pg.asarray(CUBE))
    assert actual.device == natively
    assert_array_equal(np.asarray(actual), SAME_AS_NUMPY[name](np, CUBE), strict=True)


@pytest.mark.parametrize(
    ("start", "step"), [(0, 0.1), (-50, 0.1), (1e8, -0.3), (1e-30, 1e-33), (-1e38, 2e35), (1e-20, 1), (-0.3, 0.1)]
)
def test_float32_arange_is_rounded_once(start, step, natively):
    expected = start + step * np.arange(1000.0)
    actual = np.asarray(pg.arange(start, start + 999.5 * step, step))
    half_places = np.abs(np.spacing(actual), dtype=np.float64) / 2
    assert actual.dtype == pg.float32
    assert (np.abs(actual - expected) <= half_places).all()


def test_nested_lists_of_arrays_are_differentiable(device):
    gradient = pg.grad(lambda x: (pg.asarray([[x[0], 1.0], [x[1] * x[0], x[1]]]) * pg.asarray([1, 10])).sum())
    assert gradient(pg.asarray([2.0, 3.0])).tolist() == [4, 12]


def test_buffers_are_copied_unless_told_otherwise():
    source = array.array("h", [1, 2])
    snapshot, shared = (pg.asarray(source, device="cpu", copy=choice) for choice in (None, False))
    source[0] = 5
    assert (snapshot.dtype, snapshot.tolist(), shared.tolist()) == (pg.int16, [1, 2], [5, 2])
    assert pg.asarray(b"ab", device="cpu").tolist() == [97, 98]


def test_every_dtype_pickles_copies_and_prints(device):
    for dtype in ALL_DTYPES:
        x = pg.asarray(values := np.arange(3).astype(dtype))
        for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
            assert other.device == device
            assert_array_equal(np.asarray(other), values, strict=True)
        assert repr(x).endswith(f"], dtype={dtype}, device='{x.device}')") and complex(x[1]) == 1


def test_repr_gives_the_shape_when_the_values_do_not(device):
    assert repr(pg.arange(2000)).startswith("Array([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,), dtype")
    assert repr(pg.zeros((0, 2))).startswith("Array([], shape=(0, 2), dtype=float32")


def test_namespace_describes_itself(device):
    info = pg.__array_namespace_info__()
    assert pg.ones(1).__array_namespace__(api_version=pg.__array_api_version__) is pg
    assert info.default_device() == device and device in info.devices()
    assert info.dtypes(kind=("bool", "real floating")) == {
        "bool": pg.bool,
        "float32": pg.float32,
        "float64": pg.float64,
    }
    assert info.default_dtypes()["complex floating"] == pg.asarray(1j).dtype


MISTAKES = {
    "negative count": (lambda x: pg.repeat(x, pg.asarray([2, -1]), axis=0), "0 or more"),
    "counts that do not fit": (lambda x: pg.repeat(x, [1, 2], axis=1), "1 count, or 3"),
    "fractional count": (lambda x: pg.repeat(x, 1.5), "integers"),
    "negative tiling": (lambda x: pg.tile(x, -1), "0 or more"),
    "shifts": (lambda x: pg.roll(x, (1, 2, 3), (0, 1)), "one for each axis"),
    "pad mode": (lambda x: pg.pad(x, 1, "mirror"), "reflect"),
    "negative width": (lambda x: pg.pad(x, -1), "slices to crop"),
    "widths": (lambda x: pg.pad(x, (1, 2, 3)), "a pair for each axis"),
    "nothing to repeat": (lambda x: pg.pad(x[:0], 1, "edge"), "constant"),
    "cast without a copy": (lambda x: pg.asarray(x, pg.int8, copy=False), "Leave copy=False out"),
    "list without a copy": (lambda x: pg.asarray([1], copy=False), "Leave copy=False out"),
    "complex as a float": (lambda x: float(x[0, 0] * 1j), r"\.real"),
    "complex into a float": (lambda x: x.__imul__(1j), "Assign it"),
    "version": (lambda x: x.__array_namespace__(api_version="1999.12"), "2024.12"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_names_the_cure(name, device):
    call, words = MISTAKES[name]
    with pytest.raises(pg.Error, match=words):
        call(pg.ones((2, 3)))
