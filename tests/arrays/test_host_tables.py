"""Functions that work out numbers on the host follow run-time sizes, with the bits that fixed sizes give."""

import numpy as np
import pytest

import parigrad as pg
from parigrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:.*was compiled")


def resized(x, **options):
    return F.interpolate(x[None, None], **options)


FUNCTIONS = {
    "linspace": lambda x: x * pg.linspace(-1, 1, len(x))[:, None],
    "linspace to a size": lambda x: x * pg.linspace(0, len(x), 3, dtype=pg.bfloat16, endpoint=False),
    "linspace of arrays": lambda x: pg.linspace(x[0], x[1], len(x)),
    "logspace": lambda x: x * pg.logspace(0, 1, len(x), base=len(x))[:, None],
    "arange by halves": lambda x: pg.arange(0, len(x), 0.5) * x[0, 0],
    "arange of centres": lambda x: pg.arange(-2.5, len(x), dtype=pg.float32) * x[0, 0],
    "quantile": lambda x: pg.quantile(x, 0.3, 0),
    "percentiles": lambda x: pg.percentile(x, [0, 35, 100], method="nearest"),
    "quantiles in an array": lambda x: pg.quantile(x, pg.asarray([0.2, 0.9]), 0),
    "bilinear": lambda x: resized(x, scale_factor=2, mode="bilinear"),
    "bilinear by halves": lambda x: resized(x, scale_factor=1.5, mode="bilinear", align_corners=True),
    "bicubic to a size": lambda x: resized(x, size=(7, 5), mode="bicubic"),
    "nearest to a size": lambda x: resized(x, size=(7, 5)),
    "gradient of bilinear": pg.grad(lambda x: (resized(x, scale_factor=2, mode="bilinear") ** 2).sum()),
    "a list": lambda x: pg.asarray([[len(x), x.size], [1, 2]]),
    "a list as an operand": lambda x: x * [1 / len(x), len(x), 0.5],
    "a root": lambda x: abs(x) ** (1 / len(x)),
    "a power": lambda x: pg.tanh(x) ** len(x),
}


def rows(count):
    return pg.asarray(np.random.default_rng(count).standard_normal((count, 3), np.float32))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_new_sizes_need_no_trace(name, traces, device):
    general, fixed = pg.compile(FUNCTIONS[name]), pg.compile(FUNCTIONS[name], dynamic=False)
    for call, count in enumerate([20, 23, 29, 18, 2, 64, 30]):
        traces.clear()
        actual = general(x := rows(count)).numpy()
        assert not traces or call < 2 or count in (2, 64)
        wanted = fixed(x).numpy()
        assert actual.shape == wanted.shape and actual.tobytes() == wanted.tobytes()


def test_arange_has_numpys_count_where_floats_round_up(on_cpu):
    f = pg.compile(lambda x: pg.arange(0, len(x), 0.7))
    for count in range(17, 45):
        np.testing.assert_allclose(f(rows(count)).numpy(), np.arange(0, count, 0.7), rtol=1e-6)


def test_a_size_that_outgrows_a_lists_dtype_is_refused(on_cpu):
    f = pg.compile(lambda x: pg.asarray([len(x), 1], pg.int8))
    assert [f(rows(count)).tolist()[0] for count in (20, 21, 127)] == [20, 21, 127]
    with pytest.raises(pg.ArgumentError, match="dtype that fits"):
        f(rows(128))


def test_a_size_that_recurs_keeps_its_table(on_cpu):
    f = pg.compile(lambda x: pg.linspace(0, 1, len(x)))
    for count in [20, 21, *[40] * 30, 25]:
        np.testing.assert_array_equal(f(rows(count)).numpy(), np.linspace(0, 1, count).astype(np.float32))
