"""Maps and reductions over transposed operands: their values, and that they read memory in order."""

import numpy as np
import pytest
from layouts import natively

import parigrad as pg


def numbered(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 2 if dtype is pg.bool else 120, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((16, 16), (1, 0), pg.float32),
        ((512, 320), (1, 0), pg.float32),
        ((301, 533), (1, 0), pg.float32),
        ((3, 20, 36), (0, 2, 1), pg.bfloat16),
        ((24, 5, 40), (2, 1, 0), pg.int64),
        ((2, 17, 3, 18), (0, 3, 2, 1), pg.uint8),
        ((2, 24, 5, 6), (0, 2, 3, 1), pg.bool),
    ],
    ids=str,
)
def test_transposed_copies(shape, axes, dtype, device):
    values = numbered(shape, dtype)
    copied = pg.permute_dims(pg.asarray(values), axes).reshape(-1)
    np.testing.assert_array_equal(natively(copied), values.transpose(axes).ravel(), strict=True)


MAPS = {
    "with itself": lambda xp, x, y: x.T + x,
    "two turned": lambda xp, x, y: xp.where(x.T > 50, y.T, x[0]),
    "turned after": lambda xp, x, y: (x * y + x[:, :1]).T - y,
    "flipped": lambda xp, x, y: x[::-1, ::-1].T + y[:, ::-1],
    "sliced": lambda xp, x, y: x[1:34, 3::2].T * 2,
    "joined": lambda xp, x, y: xp.concat([x[:, :20], y[:, :12]], axis=1).T,
    "gathered": lambda xp, x, y: x[xp.arange(43, 3, -2)].T,
    "broadcast": lambda xp, x, y: x.T + xp.stack([x, y, x]),
}


@pytest.mark.parametrize("name", MAPS)
def test_maps_over_transposed_operands(name, device):
    x, y = numbered((2, 44, 44))
    actual = MAPS[name](pg, pg.asarray(x), pg.asarray(y))
    np.testing.assert_array_equal(natively(actual), MAPS[name](np, x, y))


def test_state_is_updated_in_place_from_its_own_transpose(device):
    x, y = numbered((2, 300, 300))
    first, second = pg.asarray(x), pg.asarray(y)

    @pg.compile
    def step():
        first.__iadd__(second.T)
        second.__iadd__(second.T)

    for _ in range(2):
        step()
        x, y = x + y.T, y + y.T
    np.testing.assert_array_equal(natively(pg.stack([first, second])), [x, y])


@pytest.mark.parametrize(
    ("function", "kernel"),
    [(lambda x: pg.exp(x.T) + 1, "tiles"), (lambda x: x.T.sum(0), "rows"), (lambda x: (x.T * 2).max(1), "columns")],
)
def test_the_kernel_follows_the_grain_of_memory(function, kernel, device, capsys):
    pg.explain(function, pg.asarray(numbered((64, 48))))
    assert kernel in capsys.readouterr().out
