"""A compiled function whose shapes depend on values gives what the plain one gives, and changes what that changes."""

import copy

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn
from parigrad.nn import functional as F

COUNTS = 5, 3, 7, 0, 4, 1, 12, 6, 0, 1, 9


def with_positives(count, seed=0, size=12):
    generator = np.random.default_rng([seed, count])
    signs = generator.permutation(np.where(np.arange(size) < count, 1, -1))
    return (signs * generator.uniform(0.5, 3.5, size)).astype(np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)


class Experts(nn.Module):
    def __init__(self, count=2, width=4):
        self.router, self.head = nn.Linear(width, count), nn.Linear(width, 3)
        self.experts = [nn.Linear(width, width) for _ in range(count)]
        self.dropout = nn.Dropout(0.25)
        self.register_buffer("seen", pg.zeros(()))

    def forward(self, x):
        x = self.dropout(x)
        scores = F.softmax(self.router(x))
        chosen, out = scores.argmax(-1), pg.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = pg.nonzero(chosen == number)
            out = out.at[rows].add(pg.tanh(expert(x[rows])) * scores[rows, number, None])
        self.seen += len(rows)
        return self.head(out)


def masked_loss(model, x, labels):
    return F.cross_entropy(model(x)[labels >= 0], labels[labels >= 0])


def batch(seed, rows=16):
    generator = np.random.default_rng(seed)
    return pg.asarray(generator.standard_normal((rows, 4), np.float32)), pg.asarray(generator.integers(-1, 3, rows))


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: x[x > 0] * 2,
        lambda xp, x: xp.unique(xp.floor(x[x > 0])),
        lambda xp, x: xp.bincount((x * (x > 0)).astype(xp.int32)),
        lambda xp, x: xp.repeat(x, (x > 0) * 2),
    ],
    ids=["mask", "unique", "bincount", "repeat"],
)
def test_each_count_gives_what_numpy_gives(f, device):
    compiled = pg.compile(lambda x: f(pg, x))
    for count in COUNTS:
        x = with_positives(count)
        assert compiled(pg.asarray(x)).tolist() == f(np, x).tolist()


def test_new_counts_compile_nothing(device):
    compiled = pg.compile(pg.grad(lambda x: pg.tanh(x[x > 0]).mean()))
    for count in range(20, 34):
        if count == 25:
            before = pg.stats(device).kernels_compiled
        x = with_positives(count, size=64)
        assert_close(compiled(pg.asarray(x)), (x > 0) / np.cosh(x) ** 2 / count)
    assert pg.stats(device).kernels_compiled == before


def test_a_trainer_follows_the_uncompiled_loop(device):
    pg.random.seed(0)
    plain = copy.deepcopy(model := Experts())
    trainer = pg.Trainer(model, masked_loss, optimizer=pg.optim.SGD(model.parameters(), 0.1), max_grad_norm=None)
    optimizer = pg.optim.SGD(plain.parameters(), 0.1)
    for step in range(5):
        pg.random.seed(step)
        loss, stream = trainer.step(*batch(step)).loss, pg.random.get_state().tolist()
        pg.random.seed(step)
        expected, grads = pg.value_and_grad(masked_loss)(plain, *batch(step))
        optimizer.step(grads)
        assert loss == pytest.approx(expected.item(), rel=1e-4) and stream == pg.random.get_state().tolist()
    for name, array in plain.state_dict().items():
        assert_close(model.state_dict()[name], array)


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_bad_index_on_either_side_of_the_read_changes_no_state(place, device):
    def loss(model, x, index):
        y = model(x)
        return y[y[index] > -9].sum() if place == "before" else y[y > -9].sum() + y[index].sum()

    trainer, x = pg.Trainer(model := nn.Linear(2, 1), loss), pg.ones((3, 2))
    for taken in range(2):
        before = model.weight.tolist()
        with pytest.raises(IndexError):
            float(trainer.step(x, pg.asarray([0, 1, 7])).loss)
        assert model.weight.tolist() == before and trainer.global_step == taken
        assert trainer.step(x, pg.asarray([0, 1, 2])).step == taken + 1


def test_python_effects_happen_once_a_call(device):
    counts, total = [], pg.zeros(())

    @pg.compile
    def add_up(x):
        counts.append(None)
        total[...] += x[x > 0].sum()
        counts[-1] = len(x[x > 0])

    for count in COUNTS:
        add_up(pg.asarray(with_positives(count)))
    assert counts == list(COUNTS)
    assert total.item() == pytest.approx(sum(np.maximum(with_positives(n), 0).sum() for n in COUNTS))


def test_an_error_after_the_read_changes_no_array(device):
    total = pg.zeros(())

    @pg.compile
    def add_largest(x):
        total[...] += 1
        total[...] += x[x > 0].max()

    add_largest(pg.asarray([1.0, 2.0, -1.0]))
    with pytest.raises(pg.Error, match="max"):
        add_largest(-pg.ones(3))
    assert total.item() == 3


def test_a_size_may_depend_on_an_optimizers_step_in_the_same_call(device):
    def run(transform):
        weights = {"w": pg.asarray([0.25, 0.15, 0.05, 0.35])}
        optimizer = pg.optim.Adam(weights, 0.1)

        @transform
        def step():
            optimizer.step({"w": pg.ones(4)})
            return weights["w"][weights["w"] > 0]

        return [step().shape for _ in range(4)], optimizer.step_count

    assert run(pg.compile) == run(lambda f: f) == ([(3,), (2,), (1,), (0,)], 4)


def test_values_stay_unreadable_after_a_size_was_read(device):
    def f(x):
        y = x * 2
        return y[y > 0] if y[y > 0].sum() > 0 else y

    with pytest.raises(pg.TraceError, match="exists only while"):
        pg.compile(f)(pg.ones(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pg.vmap(lambda row: row[row > 0].sum())(x),
        lambda x: pg.scan(lambda total, row: (total + row[row > 0].sum(), None), 0.0, x),
        lambda x: pg.cond(x.sum() > 0, lambda: x[x > 0].sum(), lambda: x.sum()),
    ],
    ids=["vmap", "scan", "cond"],
)
def test_a_body_that_cannot_be_split_is_refused_with_the_cure(f, device):
    with pytest.raises(pg.TraceError, match=r"depends on the values.*pg\.where"):
        pg.compile(f)(pg.ones((2, 3)))


def test_explain_check_and_profile_work_and_the_first_two_change_nothing(device, capsys):
    model, compiled = Experts(), pg.compile(masked_loss)
    stream = pg.random.get_state().tolist()
    pg.explain(compiled, model, *batch(0), code=False)
    assert "split where the host reads a size" in capsys.readouterr().out
    assert pg.check(compiled, model, *batch(0)).ok
    assert pg.random.get_state().tolist() == stream and model.seen.item() == 0
    compiled(model, *batch(0))
    with pg.profile() as profile:
        pg.eval(compiled(model, *batch(1)))
    assert "argsort" in profile.table(None) and "matmul" in profile.table(None)
