"""The trainer: updates, accumulation, metrics, saving and captured passes."""

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(8, 2)).astype(np.float32)


def distance(parameters, target):
    return ((parameters["w"] - target) ** 2).mean()


def apply_distance(trainer, target):
    loss, grads = pg.value_and_grad(distance)(trainer.model, target)
    return trainer.apply(grads, loss)


def regression_loss(model, x, y):
    return F.mse_loss(model(x), y)


def regression(seed=0, **settings):
    pg.random.seed(seed)
    return pg.Trainer(nn.Linear(3, 2), regression_loss, **settings)


def weights(trainer):
    return np.concatenate([x.numpy().ravel() for x in trainer.model.parameters().values()])


def test_one_step_updates_in_place_and_reports_by_attribute_and_key():
    w = pg.full((2, 2), 0.5)
    metrics = apply_distance(pg.Trainer({"w": w}, lr=0.01, weight_decay=0, max_grad_norm=None), pg.eye(2))
    assert dict(metrics) == {"step": 1, "loss": 0.25, "lr": 0.01, "grad_norm": 0.5}
    assert (metrics.step, metrics.loss, metrics.lr, metrics.grad_norm) == (1, 0.25, 0.01, 0.5)
    np.testing.assert_allclose(w, [[0.51, 0.49], [0.49, 0.51]], rtol=1e-6)


def test_nothing_changes_until_the_last_micro_batch():
    w = pg.zeros(2)
    trainer = pg.Trainer({"w": w}, lr=0.01, grad_accum_steps=2)
    assert apply_distance(trainer, pg.ones(2)) is None
    assert (trainer.global_step, w.tolist()) == (0, [0, 0])
    assert apply_distance(trainer, pg.ones(2)).step == trainer.global_step == 1


def test_loss_falls_and_metrics_read_late_are_each_their_own():
    trainer = pg.Trainer({"w": pg.zeros((2, 2))}, distance, lr=0.1, weight_decay=0, max_grad_norm=None)
    history = [trainer.step(pg.eye(2)) for _ in range(30)]
    assert [metrics.step for metrics in history] == list(range(1, 31))
    assert history[0].loss == 0.5
    assert history[-1].loss < 0.1 * history[0].loss


def test_a_schedule_or_a_new_rate_is_followed_without_tracing_again(traces):
    trainer = pg.Trainer({"w": pg.zeros(2)}, lambda p: distance(p, 1))
    trainer.lr = optim.cosine(0.01, 100, warmup_steps=10, min_lr=0.001)
    assert trainer.global_step == 0
    assert [trainer.step().lr for _ in range(2)] == pytest.approx([0.001, 0.002])
    trainer.lr = 0.0
    before = trainer.model["w"].tolist()
    assert trainer.step().lr == 0
    assert (trainer.model["w"].tolist(), len(traces)) == (before, 1)


def test_the_norm_is_from_before_clipping_and_the_update_from_after():
    parameters = {"w": pg.zeros((2, 2))}
    trainer = pg.Trainer(parameters, max_grad_norm=0.1, optimizer=optim.SGD(parameters, lr=1))
    assert apply_distance(trainer, pg.eye(2)).grad_norm == pytest.approx(0.5**0.5)
    assert np.linalg.norm(parameters["w"]) == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize("cuts", [(0, 1, 8), (0, 1, 2, 5, 8)], ids=str)
@pytest.mark.parametrize("method", ["step", "apply"])
def test_weighted_micro_batches_equal_one_batch(method, cuts):
    whole, parts = regression(), regression(grad_accum_steps=len(cuts) - 1)
    for trainer in (whole, parts):  # Adam would hide a wrong scale.
        trainer.optimizer, trainer.max_grad_norm = optim.SGD(trainer.model.parameters(), lr=0.1), None
    for _ in range(2):
        expected = whole.step(X, Y)
        for start, stop in zip(cuts, cuts[1:], strict=False):
            batch = pg.asarray(X[start:stop]), pg.asarray(Y[start:stop])
            if method == "step":
                actual = parts.step(*batch, weight=stop - start)
            else:
                loss, grads = pg.value_and_grad(regression_loss)(parts.model, *batch)
                actual = parts.apply(grads, loss, pg.asarray(stop - start))
        assert dict(actual) == pytest.approx(dict(expected), rel=1e-5)
        np.testing.assert_allclose(weights(parts), weights(whole), atol=1e-6)


def test_new_weights_and_losses_compile_nothing():
    stepped, applied = regression(grad_accum_steps=2), pg.Trainer({"w": pg.ones(2)}, grad_accum_steps=2)
    counts = []
    for weight in range(1, 7):
        stepped.step(X, Y, weight=weight)
        applied.apply({"w": np.ones(2, np.float32)}, weight / 3, weight)
        counts.append(pg.stats().kernels_compiled)
    assert counts[1] == counts[-1]


def test_a_micro_batch_of_no_weight_cannot_poison_the_update():
    plain, padded = regression(), regression(grad_accum_steps=2)
    padded.step(X * np.nan, Y, weight=0)
    assert padded.step(X, Y).loss == pytest.approx(plain.step(X, Y).loss)
    np.testing.assert_allclose(weights(padded), weights(plain), atol=1e-6)


def test_without_accumulation_a_step_costs_what_a_handwritten_one_does():
    trainer, other = regression(), regression()

    @pg.compile
    def handwritten(x, y):
        loss, grads = pg.value_and_grad(regression_loss)(other.model, x, y)
        grads, norm = optim.clip_grad_norm(grads, 1.0)
        other.optimizer.step(grads)
        return loss, norm

    def launches(step):
        step(X, Y)
        before = pg.stats().kernels_launched
        step(X, Y)
        return pg.stats().kernels_launched - before

    assert launches(trainer.step) == launches(handwritten)
    np.testing.assert_array_equal(weights(trainer), weights(other))


def test_metrics_stay_fresh_inside_the_callers_own_compile():
    trainer = regression(lr=lambda step: 0.5**step)
    step = pg.compile(lambda: trainer.step(X, Y))
    assert [(int(m["step"]), float(m["lr"])) for m in (step(), step())] == [(1, 1), (2, 0.5)]
    with pytest.raises(pg.TraceError, match="accumulates"):
        pg.compile(regression(grad_accum_steps=2).step)(X, Y)


def test_a_parameter_frozen_midway_stops_changing():
    trainer = regression()
    trainer.step(X, Y)
    bias, weight = trainer.model.freeze("bias").bias.tolist(), trainer.model.weight.tolist()
    trainer.step(X, Y)
    assert trainer.model.bias.tolist() == bias
    assert trainer.model.weight.tolist() != weight


@pytest.mark.parametrize("name", ["", "state.safetensors"], ids=["folder", "file"])
def test_a_loaded_trainer_goes_on_bit_for_bit_even_from_mid_accumulation(tmp_path, name):
    settings = {"grad_accum_steps": 2, "lr": optim.cosine(0.1, 10)}
    first, second = regression(**settings), regression(seed=1, **settings)
    for weight in (1, 2, 3):
        first.step(X * weight, Y, weight=weight)
    first.save(tmp_path / name)
    second.load(tmp_path / name)
    assert second.global_step == 1
    assert dict(second.step(X, Y)) == dict(first.step(X, Y))
    np.testing.assert_array_equal(weights(second), weights(first))


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    parameters = {"w": pg.ones(2)}
    pg.Trainer(parameters, optimizer=optim.SGD(parameters)).save(tmp_path / "other-optimizer")
    pg.Trainer({"w": pg.ones(3)}).save(tmp_path / "other-shape")
    pg.save(tmp_path / "weights", parameters)
    pg.save(tmp_path / "future", {"trainer.format_version": 3, "trainer.micro_batches": 0})
    trainer = pg.Trainer({"w": pg.zeros(2)})
    causes = {"other-optimizer": "missing", "other-shape": "shapes", "weights": "not written by", "future": "newer"}
    for name, cause in causes.items():
        with pytest.raises(pg.FileError, match=cause):
            trainer.load(tmp_path / name)
        assert trainer.model["w"].tolist() == [0, 0]


def test_bad_settings_are_refused_by_name():
    for name, value in {"grad_accum_steps": 0, "max_grad_norm": 0, "lr": -1}.items():
        with pytest.raises(pg.ArgumentError, match=name):
            regression(**{name: value})
    with pytest.raises(pg.ArgumentError, match="weight"):
        regression().step(X, Y, weight=-1)
    with pytest.raises(pg.StateError, match="loss_fn"):
        pg.Trainer({"w": pg.ones(2)}).step(X)


def test_passes_can_be_launched_only_between_capturing_and_clearing():
    trainer, ran = regression(), []

    def assert_holds_none():
        assert trainer.graphs_captured == (False, False)
        for launch in (trainer.launch_forward, trainer.launch_backward):
            with pytest.raises(pg.StateError, match="Call capture_"):
                launch()

    assert_holds_none()
    assert trainer.capture_forward(lambda: ran.append("forward") or 42) == 42
    assert trainer.graphs_captured == (True, False)
    assert trainer.capture_backward(lambda: ran.append("backward")) is None
    assert trainer.graphs_captured == (True, True)
    trainer.launch_forward()
    trainer.launch_backward()
    assert ran == ["forward", "backward"]
    trainer.clear_graphs()
    assert_holds_none()


def test_a_launch_reads_the_inputs_present_values_without_running_python():
    trainer, x, calls = regression(), pg.asarray([1.0, 2, 3, 4]), []
    doubled = trainer.capture_forward(lambda: calls.append(1) or x * 2)
    assert doubled.tolist() == [2, 4, 6, 8]
    trainer.launch_forward()
    assert doubled.tolist() == [2, 4, 6, 8]
    x[...] = pg.asarray([5.0, 6, 7, 8])
    trainer.launch_forward()
    assert (doubled.tolist(), len(calls)) == ([10, 12, 14, 16], 1)


def test_a_rate_set_in_a_compiled_step_applies_to_that_step():
    parameters = {"w": pg.zeros(1)}
    optimizer = optim.SGD(parameters, lr=64.0)

    @pg.compile
    def step(lr):
        optimizer.lr = lr
        optimizer.step({"w": pg.ones(1)})

    for lr, expected in ((1.0, -1), (2.0, -3), (1.0, -4)):
        step(lr)
        assert parameters["w"].item() == expected and optimizer.lr == lr
    with pytest.raises(pg.Error, match="before the call"):
        step(pg.asarray(1.0))


@pytest.mark.parametrize("as_weight", [float, pg.asarray])
def test_a_lone_micro_batch_of_weight_zero_hides_its_nan(as_weight):
    parameters = {"w": pg.ones(1)}
    trainer = pg.Trainer(parameters, weight_decay=0)
    trainer.apply({"w": pg.full((1,), float("nan"))}, float("nan"), weight=as_weight(0))
    assert parameters["w"].item() == 1
    assert trainer.apply({"w": pg.ones(1)}, 3.0, weight=as_weight(4)).loss == 3


def test_accumulating_refuses_a_gradient_that_would_broadcast():
    with pytest.raises(ValueError, match="gradient of 'w' has shape"):
        pg.Trainer({"w": pg.ones(2)}, grad_accum_steps=2).apply({"w": pg.ones(1)}, 1.0)


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    pg.Trainer({"w": pg.ones(2)}).save(f"{tmp_path}/new/")
    assert (tmp_path / "new" / "trainer.safetensors").is_file()


def test_a_dicts_arrays_are_trained_however_the_loss_reaches_them():
    expected, model = regression(), regression().model
    trainer = pg.Trainer(dict(model.parameters()), lambda _, x, y: regression_loss(model, x, y))
    for _ in range(2):
        assert dict(trainer.step(X, Y)) == pytest.approx(dict(expected.step(X, Y)))
    w = pg.ones(1)
    assert pg.Trainer({"w": w}, lambda p: (2 * w + p["w"]).sum()).step().grad_norm == 3


@pytest.mark.parametrize("returned", [True, False], ids=["returned", "left outside"])
def test_a_captured_pullback_follows_the_forward_pass_even_when_it_is_traced_anew(returned):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2))
    model.scale, trainer, x, kept = 1.0, pg.Trainer(model), pg.asarray(X), {}

    def loss(m):
        return F.cross_entropy(m(x) * m.scale, pg.arange(8) % 2)

    def forward():
        out, pullback = pg.vjp(loss, model)
        return (out, pullback) if returned else (out, kept.update(pullback=pullback))

    out, pullback = trainer.capture_forward(forward)
    (grads,) = trainer.capture_backward(lambda: (pullback or kept["pullback"])(1.0))
    for model.scale in (1.0, 1.0, 2.0, 1.0):
        x += 0.5
        trainer.launch_forward()
        trainer.launch_backward()
        value, expected = pg.value_and_grad(loss)(model)
        assert out.item() == pytest.approx(value.item(), rel=1e-5)
        for name in expected:
            np.testing.assert_allclose(grads[name], expected[name], rtol=1e-5, atol=1e-6)
        trainer.apply(grads, out)


def test_a_group_shows_the_optimizers_rate_until_it_sets_its_own():
    a, b = pg.zeros(1), pg.zeros(1)
    optimizer = optim.SGD([{"params": {"a": a}}, {"params": {"b": b}}], lr=1.0)
    assert [group["lr"] for group in optimizer.param_groups] == [1, 1]
    optimizer.param_groups[0]["lr"] *= 4
    optimizer.lr = 2.0
    optimizer.step({"a": pg.ones(1), "b": pg.ones(1)})
    assert [group["lr"] for group in optimizer.param_groups] == [-a.item(), -b.item()] == [4, 2]
    with pytest.raises(pg.StateError, match="param_groups"):
        pg.Trainer({"a": a, "b": b}, optimizer=optimizer).lr = 0.5


def test_the_trainers_rate_is_the_one_in_use_when_a_group_has_its_own():
    trainer = pg.Trainer([{"params": {"w": pg.zeros(1)}, "lr": 0.5}], distance)
    assert trainer.lr == trainer.step(1).lr == 0.5
    trainer.lr = 0.25
    assert trainer.lr == trainer.step(1).lr == 0.25


def test_an_optimizer_that_cannot_train_the_model_is_refused():
    model = nn.Sequential(nn.Linear(3, 2))
    for parameters in (nn.Sequential(nn.Linear(3, 2)).parameters(), model[0].parameters(), {"w": pg.ones(1)}):
        with pytest.raises(pg.ArgumentError, match="not the model's"):
            pg.Trainer(model, optimizer=optim.SGD(parameters))


def test_a_misspelt_gradient_is_refused_and_a_frozen_one_is_not_in_the_norm():
    trainer = regression()
    with pytest.raises(pg.ArgumentError, match="wieght"):
        trainer.apply({"bias": pg.ones(2), "wieght": pg.ones((2, 3))}, 1.0)
    trainer.model.freeze("weight")
    assert trainer.apply({"bias": pg.asarray([3.0, 4.0]), "weight": pg.ones((2, 3))}, 1.0).grad_norm == 5


WRONG_KINDS = {
    "lr must be": lambda p: optim.AdamW(p, lr=None),
    "betas must be": lambda p: optim.AdamW(p, betas=0.9),
    "eps must be": lambda p: optim.AdamW(p, eps="1e-8"),
    "by name": lambda p: pg.Trainer(p, 1e-3),
    "max_grad_norm must be": lambda p: pg.Trainer(p, max_grad_norm="1"),
    "such as optim.SGD": lambda p: pg.Trainer(p, optimizer=optim.SGD),
    "weight must be": lambda p: pg.Trainer(p).apply(p, 1.0, weight=None),
    "capture needs a function": lambda p: pg.capture(3),
    "pg.load": lambda p: nn.Linear(1, 1).load_state_dict("a.safetensors"),
    "needs a dict": lambda p: optim.SGD(p).load_state_dict("a.safetensors"),
}


@pytest.mark.parametrize("cure", WRONG_KINDS)
def test_an_argument_of_the_wrong_kind_is_refused_with_its_cure(cure):
    with pytest.raises(pg.Error, match=cure):
        WRONG_KINDS[cure]({"w": pg.ones(2)})


def test_a_loss_that_is_a_method_is_traced_once_whatever_its_object_holds(traces):
    class Experiment:
        def __init__(self):
            self.trainer, self.history = pg.Trainer(nn.Linear(3, 2), self.loss), []

        def loss(self, model, x, y):
            return F.mse_loss(model(x), y)

    experiment = Experiment()
    for _ in range(3):
        experiment.history.append(experiment.trainer.step(X, Y).loss)
    assert len(traces) == 1
    experiment.trainer.loss_fn = lambda model, x, y: model(x).sum() * 0
    assert experiment.trainer.step(X, Y).loss == 0


def test_a_model_that_the_optimizer_or_the_loss_does_not_use_is_refused():
    trainer = regression()
    trainer.step(X, Y)
    trainer.model = other = nn.Linear(3, 2)
    with pytest.raises(pg.ArgumentError, match="would not be trained"):
        trainer.step(X, Y)
    with pytest.raises(pg.ArgumentError, match="none of the trainer's parameters"):
        pg.Trainer(nn.Linear(3, 2), lambda model, x: other(x).sum()).step(X)
