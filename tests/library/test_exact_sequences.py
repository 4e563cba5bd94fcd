"""In exact mode a sequence gives the same bits alone and in a batch, and a query alone and among others."""

from functools import partial

import numpy as np
import pytest
from devices import is_webgpu
from exact_mode import assert_same_bits, exactly

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.library.attention import query_blocks

BATCH = 5


@pytest.fixture
def exact_device(device):
    if is_webgpu(device):
        pytest.skip("webgpu has no exact mode")


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(f, inputs):
    outputs, pullback = pg.vjp(f, *map(pg.asarray, inputs))
    return outputs, pullback(outputs)


def check_alone_and_in_a_batch(f, *shapes):
    inputs = draw(*[(BATCH, *shape) for shape in shapes])
    together = exactly(partial(with_gradients, f, inputs))
    alone = exactly(partial(with_gradients, f, [x[3:4] for x in inputs]))
    assert_same_bits(alone, [x[3:4] for x in together])


@pytest.mark.parametrize(("queries", "keys"), [(1, 2100), (70, 80), (300, 300)])
def test_attention_ignores_other_sequences(queries, keys, exact_device, monkeypatch):
    monkeypatch.setattr(query_blocks, "_MAX_SCORES", 2 * queries * keys)  # Those of one sequence just fit.
    check_alone_and_in_a_batch(partial(F.attention, causal=True), (queries, 2, 8), *[(keys, 1, 8)] * 2)


@pytest.mark.parametrize("keys", [40, 5000])
def test_attention_ignores_other_queries(keys, exact_device, monkeypatch):
    monkeypatch.setattr(query_blocks, "_MAX_SCORES", 1)
    q, k, v = draw((1, 70, 2, 8), *[(1, keys, 1, 8)] * 2)

    def last(count):
        def attend(q):
            return F.attention(q, pg.asarray(k), pg.asarray(v), causal=True)

        return exactly(partial(with_gradients, attend, [q[:, -count:]]))

    whole = last(70)
    for count in (1, 33):
        assert_same_bits(last(count), [x[:, -count:] for x in whole])


def test_wkv_ignores_other_sequences(exact_device):
    def wkv(r, w, k, v, a, b, state):
        return F.wkv7(r, -abs(w), k, v, a / 8, b / 8, state)

    check_alone_and_in_a_batch(wkv, *[(37, 2, 8)] * 6, (2, 8, 8))


@pytest.mark.parametrize(
    ("layer", "rates", "shapes"),
    [
        (F.selective_scan, (20, 6), [(70, 20), (70, 20), (70, 6), (70, 6)]),
        (F.selective_scan, (200, 1), [(3, 200), (3, 200), (3, 1), (3, 1)]),
        (F.mamba2, (2,), [(70, 2, 4), (70, 2), (70, 1, 4), (70, 1, 4)]),
    ],
    ids=["selective scan", "one state", "mamba2"],
)
def test_a_state_space_scan_ignores_other_sequences(layer, rates, shapes, exact_device):
    (a,) = draw(rates)
    check_alone_and_in_a_batch(lambda x, delta, b, c: layer(x, abs(delta), pg.asarray(-abs(a)), b, c), *shapes)
