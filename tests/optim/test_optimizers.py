"""Muon, and the settings that change an optimizer's work, against float64 NumPy on every device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
from parigrad import nn, optim

SHAPES = {"wide": (4, 12), "tall": (12, 4), "bias": (4,)}


def drawn(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def on_device(values):
    return {name: pg.asarray(x) for name, x in values.items()}


def orthogonalized(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


# The iteration multiplies a rounding error by up to 3.4 at each of its five steps.
@pytest.mark.parametrize(("dtype", "tolerance"), [(pg.float32, 1e-4), (pg.bfloat16, 5e-2)], ids=["float32", "bfloat16"])
def test_muon_orthogonalizes_matrices_and_gives_the_rest_to_adamw(dtype, tolerance, natively):
    start = drawn(0)
    parameters, expected = on_device(start), {name: x.astype(float) for name, x in start.items()}
    step = pg.compile(optim.Muon(parameters, lr=0.1, ns_dtype=dtype).step)
    velocity, mean, square = dict.fromkeys(SHAPES, 0), 0, 0
    for count in (1, 2, 3):
        step(on_device(grads := drawn(count)))
        for name, factor in (("wide", 1), ("tall", 3**0.5)):
            velocity[name] = 0.95 * velocity[name] + 0.05 * grads[name].astype(float)
            direction = orthogonalized(0.95 * velocity[name] + 0.05 * grads[name])
            expected[name] = 0.99 * expected[name] - 0.1 * factor * direction
        mean, square = 0.9 * mean + 0.1 * grads["bias"], 0.999 * square + 0.001 * grads["bias"] ** 2
        descent = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        expected["bias"] = 0.99 * expected["bias"] - 0.1 * descent
    for name, x in parameters.items():
        assert np.linalg.norm(np.asarray(x) - expected[name]) < tolerance * np.linalg.norm(expected[name] - start[name])


def test_muon_leaves_a_group_to_adamw_when_told():
    ours, theirs, grads = on_device(drawn(0)), on_device(drawn(0)), on_device(drawn(1))
    optim.Muon([{"params": ours, "orthogonalize": False}], lr=0.1).step(grads)
    optim.AdamW(theirs, lr=0.1, weight_decay=0.1).step(grads)
    for name in SHAPES:
        assert_allclose(ours[name], theirs[name], rtol=1e-6)


def test_muon_batches_matrices_of_one_shape_and_keeps_them_apart(capsys):
    def products(count):
        parameters = on_device(drawn(0, dict.fromkeys("abcd"[:count], (4, 12))))
        grads = {name: x * (name == "a") for name, x in parameters.items()}
        optimizer = optim.Muon(parameters, weight_decay=0, ns_steps=1)
        optimizer.step(grads)
        pg.explain(optimizer.step, grads)
        return capsys.readouterr().out.count("matmul"), parameters

    with pg.default_device("cpu"):
        (few, pair), (many, four) = products(2), products(4)
    assert few == many > 0
    assert_array_equal(pair["a"], four["a"])
    assert_array_equal(four["b"], drawn(0, dict.fromkeys("ab", (4, 12)))["b"])


def test_a_compiled_step_follows_settings_that_change_its_work(natively):
    x = pg.zeros(3)
    optimizer = optim.Adam({"x": x}, lr=1, betas=(0, 0), eps=0, amsgrad=True)
    step = pg.compile(lambda size: optimizer.step({"x": pg.ones(3) * size}))
    positions = []
    for size, amsgrad, maximize in ((4, True, False), (1, True, False), (1, True, True), (1, False, True)):
        optimizer.amsgrad, optimizer.maximize = amsgrad, maximize
        step(pg.asarray(float(size)))
        positions.append(x.tolist()[0])
    assert_allclose(positions, [-1, -1.25, -1, 0], atol=1e-6)


def test_a_trainer_takes_muon_for_a_whole_model_and_resumes(tmp_path):
    def trainer():
        pg.random.seed(0)
        model = nn.Linear(4, 4)
        optimizer = optim.Muon(model.parameters(), lr=0.05, ns_steps=2)
        return pg.Trainer(model, lambda m, x: nn.MSELoss()(m(x), x), optimizer=optimizer)

    first, second, x = trainer(), trainer(), pg.random.normal((16, 4))
    losses = [first.step(x).loss for _ in range(20)]
    first.save(tmp_path / "run.safetensors")
    second.load(tmp_path / "run.safetensors")
    assert losses[-1] < losses[0] / 2
    assert [first.step(x).loss for _ in range(2)] == [second.step(x).loss for _ in range(2)]


@pytest.mark.parametrize(
    "setting", [{"ns_steps": 100}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "rms"}, {"ns_dtype": pg.int32}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(pg.Error, match=next(iter(setting))):
        optim.Muon({"x": pg.ones((2, 2))}, **setting)
