"""An uncompiled step records little, repeats its plans, and computes what a compiled one does."""

import gc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.graph.node import next_serial

OPTIMIZERS = {
    "adamw": optim.AdamW,
    "amsgrad": partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    "sgd": partial(optim.SGD, weight_decay=0.1),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "muon": optim.Muon,
}


def vectors(seed, count=3, dtype=pg.float32):
    rows = np.random.default_rng(seed).normal(size=(count, 37))
    return {f"p{n}": pg.asarray(row, dtype) for n, row in enumerate(rows)}


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_update_has_the_bits_of_a_compiled_one(kind, dtype, device):
    def trained(wrap):
        parameters = vectors(0, dtype=dtype)
        optimizer = OPTIMIZERS[kind](parameters, lr=0.1)
        step = wrap(lambda grads: optimizer.step(grads))
        for seed in range(1, 4):
            step(vectors(seed, dtype=dtype))
        return parameters | optimizer.state_dict()

    with pg.default_device(device):
        uncompiled, compiled = trained(lambda f: f), trained(pg.compile)
    for name, values in uncompiled.items():
        assert_array_equal(values.numpy(), compiled[name].numpy())


def test_an_update_records_a_few_nodes_for_each_parameter():
    optimizer, grads = optim.AdamW(vectors(0, 20)), vectors(1, 20)
    for _ in range(3):
        start = next_serial()
        optimizer.step(grads)
    assert next_serial() - start < 5 * 20


def test_steps_repeat_their_plans_whenever_garbage_is_collected_and_compute_nothing_twice():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3), nn.Flatten())
    optimizer, images, labels = optim.SGD(model.parameters()), pg.random.normal((2, 2, 5, 5)), pg.asarray([0, 1])

    def step(between):
        loss, grads = pg.value_and_grad(lambda model: F.cross_entropy(model(images), labels))(model)
        between()
        start = pg.stats().kernels_launched
        optimizer.step(grads)
        middle = pg.stats().kernels_launched
        loss.item()
        return middle - start, pg.stats().kernels_launched - middle

    gc.disable()
    try:
        *_, collected, uncollected = [step(between) for between in (gc.collect, gc.collect, gc.collect, lambda: None)]
    finally:
        gc.enable()
    assert collected == uncollected
    assert collected[1] <= 2  # The loss is read from what the step has stored.


def test_steps_on_a_moving_slice_compile_once_and_match_numpy():
    rows = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    data, weight, expected, compiled = pg.asarray(rows), pg.asarray(rows[0]), rows[0].astype(np.float64), []
    optimizer = optim.SGD({"weight": weight}, lr=0.1)
    for i in range(1, 9):
        optimizer.step({"weight": pg.grad(lambda w, x: pg.sin(x * w).sum())(weight, data[i : i + 4])})
        expected -= 0.1 * (np.cos(rows[i : i + 4] * expected) * rows[i : i + 4]).sum(0)
        compiled.append(pg.stats().kernels_compiled)
    np.testing.assert_allclose(weight, expected, atol=1e-5)
    assert compiled[3] == compiled[-1]
