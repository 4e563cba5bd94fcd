"""A compiled function whose shapes depend on values gives what the plain one gives, and changes what that changes."""

import copy

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn
from parigrad.compiler import lower
from parigrad.nn import functional as F
from parigrad.runtime import stored_executables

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


W = np.random.default_rng(0).standard_normal((4, 4), np.float32)


def _two_layers(x, scale):
    first = x[x[:, 0] > 0]
    second = pg.tanh(first @ pg.asarray(W)) / (len(first) + 1) ** 0.5
    return second[second[:, 1] < scale], len(first)


REPLAYED = {
    "a count after a count": _two_layers,
    "equal counts": lambda x, scale: x[x[:, 0] > 0] + (x * scale)[x[:, 0] > 0],
    "counts that add up": lambda x, scale: pg.concat([x[x[:, 0] > 0], x[x[:, 0] <= 0]]) + x,
    "a random mask": lambda x, scale: pg.random.normal(x[pg.random.uniform((len(x),)) > x[:, 0]].shape),
    "a scan over the rows": lambda x, scale: pg.scan(lambda c, row: (c / 2 + row, c), pg.zeros(4), x[x[:, 0] > 0]),
    "checkpoint": lambda x, scale: pg.grad(lambda x: pg.checkpoint(lambda x: pg.tanh(x[x > 0]))(x * scale).sum())(x),
}


@pytest.mark.parametrize("f", REPLAYED.values(), ids=REPLAYED)
def test_once_sizes_and_numbers_have_changed_no_python_runs(f, device, capsys):
    def noisy(x, scale):
        print("traced")
        return f(x, scale)

    compiled = pg.compile(noisy)
    for call, count in enumerate([9, 7, 11, 0, 1, 8, 0, 13, 6, 0, 10, 14]):
        if call == 8:
            capsys.readouterr()
        column = with_positives(count, call, 18 + call)[:, None]
        x, scale, results = pg.asarray(column * np.float32([1, 0.5, -1, 2])), 2 + call / 8, []
        for run in (compiled, f):
            pg.random.seed(call)
            results.append([*pg.tree.leaves(run(x, scale)), pg.random.get_state()])
        for actual, expected in zip(*results, strict=True):
            assert_close(np.asarray(actual), np.asarray(expected))
    assert not capsys.readouterr().out


def test_work_that_another_count_would_skip_does_not_run_ahead(device):
    """With a count of 0, the place where the one index was has an index that is out of range."""

    @pg.compile
    def f(table, index):
        rows = table[index[index < len(table)]]
        return rows[rows > 0]

    for index, expected in [([9, 1], [1]), ([9, 9], []), ([2, 9], [2]), ([9, 9], [])]:
        assert f(pg.arange(3), pg.asarray(index)).tolist() == expected


def test_a_python_loop_over_the_rows_that_a_mask_selects(device):
    compiled = pg.compile(lambda x: [row * 2 for row in x[x > 0]])
    for count in COUNTS:
        x = with_positives(count)
        assert [row.item() for row in compiled(pg.asarray(x))] == (x[x > 0] * 2).tolist()


def test_an_accumulating_trainer_sums_micro_batches_of_any_count(device):
    def loss(model, x):
        return (model(x[x[:, 0] > 0]) ** 2).sum()

    plain = copy.deepcopy(model := nn.Linear(1, 2))
    optimizer = pg.optim.SGD(model.parameters(), 0.01)
    trainer = pg.Trainer(model, loss, optimizer=optimizer, max_grad_norm=None, grad_accum_steps=2)
    for pair in zip(COUNTS[::2], COUNTS[1::2], strict=False):
        batches = [pg.asarray(with_positives(count)[:, None]) for count in pair]
        for x in batches:
            trainer.step(x)
        pg.optim.SGD(plain.parameters(), 0.01).step(pg.grad(lambda m, x: loss(m, x) / 2)(plain, pg.concat(batches)))
        assert_close(model.weight, plain.weight)


def test_new_mixes_of_idle_experts_need_little_planning(on_cpu, monkeypatch):
    def two_layers(x, chosen):
        for _ in range(2):
            out = pg.zeros_like(x)
            for number in range(5):
                (rows,) = pg.nonzero((chosen == number) & (x[:, 0] < 99))
                out = out.at[rows].add(pg.tanh(x[rows] * (number + 1)))
            x = out
        return x.sum()

    plans, lowered = [], lower.lower
    monkeypatch.setattr(lower, "lower", lambda graph, *rest: plans.append(len(graph.nodes())) or lowered(graph, *rest))
    monkeypatch.setattr(stored_executables, "slot_for", lambda *args: None)
    compiled, x = pg.compile(pg.grad(two_layers)), batch(0, 5)[0]
    for call, chosen in enumerate(np.random.default_rng(0).integers(0, 5, (40, 5))):
        if call == 30:
            plans.clear()
        slope = chosen[:, None] + 1
        first = np.tanh(x.numpy() * slope)
        assert_close(compiled(x, pg.asarray(chosen)), slope**2 * (1 - first**2) / np.cosh(first * slope) ** 2)
    assert sum(plans) < 600  # A plan for each mix comes to over 3,000 nodes.


@pytest.mark.sampled(0)
@pytest.mark.parametrize(("experts", "rows"), [(2, 16), (4, 6)])
def test_a_trainer_follows_the_uncompiled_loop(experts, rows, device):
    pg.random.seed(0)
    plain = copy.deepcopy(model := Experts(experts))
    trainer = pg.Trainer(model, masked_loss, optimizer=pg.optim.SGD(model.parameters(), 0.1), max_grad_norm=None)
    optimizer = pg.optim.SGD(plain.parameters(), 0.1)
    for step in range(5):
        pg.random.seed(step)
        loss, stream = trainer.step(*batch(step, rows)).loss, pg.random.get_state().tolist()
        pg.random.seed(step)
        expected, grads = pg.value_and_grad(masked_loss)(plain, *batch(step, rows))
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


def test_explain_check_and_profile_work_and_the_first_two_change_nothing(on_cpu, capsys):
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
