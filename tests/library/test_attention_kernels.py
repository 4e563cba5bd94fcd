"""The tuned attention kernels at the sizes where their tilings change, against the composed form in float64."""

import dataclasses

import numpy as np
import pytest
from exact_mode import altered_cpu
from op_table import assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.core.devices import CPU
from parigrad.ir.cpu.processor import Processor


def output_and_gradients(arrays, dtype, **options):
    q, k, v, cotangent = (pg.asarray(x, dtype) for x in arrays)
    out, pullback = pg.vjp(lambda q, k, v: F.attention(q, k, v, **options), q, k, v)
    return out, *pullback(cotangent)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "groups", "width", "value_width", "causal"),
    [
        (512, 512, 2, 2, 64, 64, True),
        (531, 600, 4, 2, 40, 24, True),
        (600, 300, 1, 1, 32, 32, True),
        (520, 77, 2, 1, 16, 64, False),
        (1, 300, 6, 2, 80, 80, True),
        (65, 129, 1, 1, 256, 256, True),
        (33, 33, 1, 1, 300, 7, False),
    ],
)
@pytest.mark.sampled(0.14)
def test_matches_float64(queries, keys, heads, groups, width, value_width, causal, dtype, device):
    generator = np.random.default_rng(0)
    shapes = [
        (queries, heads, width),
        (keys, groups, width),
        (keys, groups, value_width),
        (queries, heads, value_width),
    ]
    arrays = [generator.uniform(-1, 1, (2, *shape)).astype(dtype) for shape in shapes]
    actual = output_and_gradients(arrays, dtype, causal=causal)
    with pg.default_device("cpu"):
        expected = output_and_gradients(arrays, pg.float64, causal=causal)
    for found, wanted in zip(actual, expected, strict=True):
        assert_matches(found, np.asarray(wanted), "accumulated")


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
def test_a_nan_reaches_exactly_the_queries_that_see_its_key(dtype, device):
    k = np.ones((1, 70, 1, 8), np.float32)
    k[0, 40] = np.nan
    ones = pg.ones(k.shape, dtype)
    out = np.asarray(F.attention(ones, pg.asarray(k, dtype), ones, causal=True).astype(pg.float32))[0, :, 0, 0]
    np.testing.assert_array_equal(np.isnan(out), np.arange(70) >= 40)


def test_decoding_has_room_for_tiles_of_more_rows_than_lanes(on_cpu):
    """As on ARM, where 12 rows end inside a tile of 8."""
    generator = np.random.default_rng(0)
    arrays = [generator.uniform(-1, 1, shape) for shape in [(1, 1, 12, 128), *[(1, 100, 1, 128)] * 2]]
    target = dataclasses.replace(backend_for(CPU).target, hardware=Processor(lanes=4, registers=32, threads=2))
    with altered_cpu(target=target, _vector_bits=128, _kernels={}):
        actual = F.attention(*(pg.asarray(x, pg.float32) for x in arrays)).numpy()
    assert_matches(actual, F.attention(*map(pg.asarray, arrays)).numpy(), "accumulated")


def test_memory_is_linear_in_length(device):
    def planned_bytes(length):
        x = pg.zeros((1, length, 2, 32))
        gradient = pg.grad(lambda q, k, v: F.attention(q, k, v, causal=True).sum(), argnums=(0, 1, 2))
        return plan_of(gradient, x, x + 1, x + 2).arena_bytes

    assert planned_bytes(16384) <= 16.5 * planned_bytes(1024)
