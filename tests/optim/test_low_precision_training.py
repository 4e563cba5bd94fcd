"""Small updates to bfloat16 and float16 state add up, and do not round away."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")
compiled_or_not = pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])
narrow = pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float16], ids=str)

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=1e-4),
    "momentum": lambda p: optim.SGD(p, lr=1e-5, momentum=0.9),
    "Adam": lambda p: optim.Adam(p, lr=1e-4, amsgrad=True),
    "AdamW": lambda p: optim.AdamW(p, lr=1e-4, weight_decay=0.1),
    "Muon": lambda p: optim.Muon(p, lr=1e-4, ns_steps=1),
}


def stepper(optimizer, w, wrap=lambda f: f):
    """Takes so many steps, with a gradient of 1."""
    step = wrap(lambda: optimizer.step({"w": pg.ones_like(w)}))
    return lambda count: [step() for _ in range(count)]


@compiled_or_not
def test_two_hundred_steps_of_adamw_reach_what_float64_does(wrap):
    w, expected = pg.ones(3, pg.bfloat16), 1.0
    stepper(optim.AdamW({"w": w}, lr=1e-3, weight_decay=0.1), w, wrap)(200)
    for _ in range(200):
        expected = expected * (1 - 1e-4) - 1e-3
    assert w.dtype is pg.bfloat16
    assert_allclose(w.tolist(), expected, atol=2**-9)


@compiled_or_not
@narrow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_narrow_parameter_is_the_float32_one_rounded(name, dtype, wrap):
    thin, wide = pg.ones((2, 2), dtype), pg.ones((2, 2))
    for w in (thin, wide):
        stepper(OPTIMIZERS[name]({"w": w}), w, wrap)(60)
    assert thin.tolist() == wide.astype(dtype).tolist() != pg.ones((2, 2)).tolist()


@compiled_or_not
def test_whatever_else_writes_to_the_parameter_wins(wrap):
    model = nn.ParameterDict({"w": pg.ones(2, pg.bfloat16)})
    steps = stepper(optim.SGD(model.parameters(), lr=2**-10), model.w, wrap)
    steps(1)
    model.w[0] = 0.25
    steps(3)
    assert model.w.tolist() == [0.25 - 3 * 2**-10, 1 - 2**-8]
    model.load_state_dict({"w": pg.asarray([-0.125, 0.0])})
    steps(1)
    assert model.w.tolist() == [-0.125 - 2**-10, -(2**-10)]
    for dtype in (pg.float32, pg.float16, pg.bfloat16):
        model.to(dtype).w[...] = 0.125
        steps(2)
        assert (model.w.dtype, model.w.tolist()) == (dtype, [0.125 - 2**-9] * 2)


@narrow
def test_a_run_resumes_bit_for_bit(dtype, tmp_path):
    def trainer():
        pg.random.seed(0)
        return pg.Trainer(nn.Linear(3, 2).to(dtype), lambda m, x: (m(x) ** 2).mean(), lr=1e-4)

    first, second, x = trainer(), trainer(), pg.random.normal((4, 3), dtype=dtype)
    for _ in range(7):
        first.step(x)
    first.save(tmp_path)
    second.load(tmp_path)
    assert [first.step(x).loss for _ in range(20)] == [second.step(x).loss for _ in range(20)]
    for name, expected in first.optimizer.state_dict().items():
        assert_array_equal(second.optimizer.state_dict()[name], expected)


def test_state_without_master_weights_goes_on_from_the_parameter():
    w = pg.ones(1, pg.bfloat16)
    steps = stepper(optimizer := optim.SGD({"w": w}, lr=2**-10), w)
    steps(1)
    optimizer.load_state_dict({"step": 5, "w.step": 5})
    steps(4)
    assert optimizer.state_dict()["w.master_weight"].tolist() == w.tolist() == [1 - 2**-8]


def test_a_float32_parameter_has_no_further_state():
    w = pg.ones(2)
    stepper(optimizer := optim.SGD({"w": w}), w)(1)
    assert set(optimizer.state_dict()) == {"step", "w.step", "settings"}


@compiled_or_not
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(1, momentum=0.001, dtype=pg.bfloat16),
        lambda: nn.Sequential(nn.BatchNorm1d(1, momentum=0.001)).to(pg.float16)[0],
        lambda: nn.InstanceNorm1d(1, momentum=0.001, affine=True, track_running_stats=True).to(pg.bfloat16),
    ],
    ids=["made", "cast", "instance"],
)
def test_running_statistics_follow_small_changes(make, wrap):
    norm = make()
    norm.running_mean[...] = 2
    x, call = pg.asarray([[[1.75, 3.0]]], norm.weight.dtype), wrap(norm)
    for _ in range(40):
        call(x)
    kept = 0.999**40
    mean, variance = 2 * kept + 2.375 * (1 - kept), kept + 0.78125 * (1 - kept)
    assert_allclose([norm.running_mean.item(), norm.running_var.item()], [mean, variance], rtol=1e-5)
    out = norm.eval()(x)
    assert out.dtype is x.dtype is not pg.float32
    assert_allclose(out.tolist(), (np.array(x.tolist()) - mean) / np.sqrt(variance + 1e-5), rtol=2**-8)


@narrow
def test_micro_batches_are_summed_in_float32(dtype):
    parameters = {"w": pg.zeros(1, dtype)}
    trainer = pg.Trainer(parameters, optimizer=optim.SGD(parameters), grad_accum_steps=5, max_grad_norm=None)
    for size in (4096, 1, 1, 1, 1):
        metrics = trainer.apply({"w": pg.full(1, size, dtype)}, pg.asarray(size, dtype))
    assert metrics.loss == metrics.grad_norm == pytest.approx(820)
