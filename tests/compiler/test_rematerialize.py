"""Cheap values are computed again in the backward pass, which saves memory and changes no bits."""

import numpy as np
import pytest
from planning import plan_for

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.compiler import pipeline

ROWS, WIDTH = 4096, 1024
ACTIVATIONS = {
    "silu": F.silu,
    "mish": F.mish,
    "dropout": lambda x: F.dropout(x, 0.3, key=pg.random.key(1)),
    "written": lambda x: x * pg.exp(-x * x) / (1 + pg.abs(x)),
}


def gradients(activation, x, weight, layers=4):
    def loss(weight):
        y = x
        for _ in range(layers):
            y = activation(y @ weight)
        return y.astype(pg.float32).sum()

    return pg.grad(loss)(weight)


@pytest.mark.parametrize("architecture", ["cpu", "sm_90"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_layer_keeps_no_more_than_its_input_and_its_result(architecture, name, on_cpu):
    pg.eval(x := pg.zeros((ROWS, WIDTH), pg.bfloat16), weight := pg.zeros((WIDTH, WIDTH), pg.bfloat16))
    short, long = (plan_for(architecture, lambda n=n: gradients(ACTIVATIONS[name], x, weight, n)) for n in (4, 8))
    arrays = 1 if name == "dropout" else 2
    assert (long.arena_bytes - short.arena_bytes) / 4 <= (arrays + 0.3) * x.nbytes


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_gradients_have_the_bits_of_stored_values(name, device, monkeypatch):
    generator = np.random.default_rng(0)
    x, weight = (pg.asarray(generator.normal(0, 0.3, (n, 24)), pg.float32, device=device) for n in (37, 24))
    actual = pg.compile(lambda: gradients(ACTIVATIONS[name], x, weight))().numpy()
    monkeypatch.setattr(pipeline, "rematerialize", lambda graph: graph)
    expected = pg.compile(lambda: (gradients(ACTIVATIONS[name], x, weight), -x))()[0].numpy()
    np.testing.assert_array_equal(actual, expected)
