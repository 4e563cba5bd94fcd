"""A step with an index out of range changes nothing, is reported once, and never costs a save."""

import contextlib
import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from planning import TARGETS, plan_for

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.library.impl import build_kernel
from parigrad.runtime.queues import Queue

pytestmark = pytest.mark.usefixtures("device")

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
GOOD, BAD = [1, 0, 3, 2], [1, 9, 3, 2]
CPU_ONLY = os.environ | {"PARIGRAD_DEVICE": "cpu"}


@pytest.fixture(params=[False, True], ids=["", "learning late"])
def pace(request, monkeypatch):
    """A fast device would otherwise have ended each step before the next is given to it."""
    if request.param:
        monkeypatch.setattr(Queue, "poll", lambda self: None)


def loss_of(model, labels):
    return F.cross_entropy(model(pg.asarray(X)), labels)


def fresh(dtype=pg.float32):
    pg.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(dtype)
    return model, optim.AdamW(model.parameters(), lr=lambda step: 0.1 / (1 + step))


def state_of(model, optimizer):
    return {name: x.tolist() for name, x in (model.state_dict() | optimizer.state_dict()).items()}


def step_of(model, optimizer, repeats=1):
    def step(labels):
        for _ in range(repeats):
            loss, grads = pg.value_and_grad(loss_of)(model, labels)
            optimizer.step(grads)
        return loss

    return step


@pytest.mark.parametrize("transform", [lambda f: f, pg.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16])
def test_only_the_bad_step_raises_and_it_changes_nothing(transform, dtype):
    def run(batches):
        step, raised = transform(step_of(*(pair := fresh(dtype)))), []
        for number, labels in enumerate(batches):
            try:
                step(pg.asarray(labels)).item()
            except IndexError as error:
                assert "index 9" in str(error) and "test_bad_indices.py" in str(error)
                raised.append(number)
        return raised, state_of(*pair)

    assert run([GOOD, BAD, GOOD, GOOD]) == ([1], run([GOOD] * 3)[1])


@pytest.mark.parametrize("is_inherited", [False, True], ids=["own index", "earlier plan's index"])
def test_arrays_that_share_a_plan_with_a_bad_index_stay_readable(is_inherited, pace):
    pg.random.seed(0)
    expected = nn.Embedding(4, 2).weight.tolist()
    pg.random.seed(0)
    table, doubled, labels = nn.Embedding(4, 2), pg.asarray(X) * 2, pg.asarray(BAD)
    if is_inherited:
        pg.async_eval(picked := pg.asarray(X)[labels])
        rows = picked[:, :2] + table.weight
    else:
        rows = table(labels)
    total = rows.sum() + doubled.sum()
    for invalid in (total, rows, rows + 1):
        with pytest.raises(IndexError, match="index 9"):
            invalid.tolist()
    assert (table.weight.tolist(), (doubled + 1).tolist()) == (expected, (X * 2 + 1).tolist())


def test_plain_derivatives_and_writes_raise_though_nothing_is_read():
    model = nn.Linear(3, 4)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    before, spoiled = state_of(model, optimizer), pg.ones((4, 3))[pg.asarray(BAD)]
    with pytest.raises(IndexError):
        pg.grad(loss_of)(model, pg.asarray(BAD))
    with pytest.raises(IndexError):
        optimizer.step({"weight": spoiled})
    with pytest.raises(IndexError):
        model.weight -= spoiled
    with pytest.raises(IndexError):
        model.weight = model.weight - spoiled
    with pytest.raises(IndexError):
        model.bias[pg.asarray(BAD)] = 0
    assert state_of(model, optimizer) == before


@pytest.mark.parametrize("transform", [lambda f: f, pg.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("home", ["dict", "list", "argument"])
@pytest.mark.parametrize("bad", [0, 1, 11])
def test_weights_that_are_replaced_and_not_updated_survive(transform, home, bad):
    def descended(w, labels):
        loss, grad = pg.value_and_grad(lambda w: F.cross_entropy(pg.asarray(X) @ w, labels))(w)
        return loss, w - grad

    def step(labels):
        loss, held[0] = descended(held[0], labels)
        return loss

    def run(batches):
        held[0], raised = pg.zeros((3, 4)), []
        f = transform(descended if home == "argument" else step)
        for number, labels in enumerate(batches):
            try:
                if home == "argument":
                    _, held[0] = f(held[0], pg.asarray(labels))
                else:
                    f(pg.asarray(labels)).item()
            except IndexError:
                raised.append(number)
        return raised, held[0].tolist()

    held = [None] if home == "list" else {}
    assert run([GOOD] * bad + [BAD] + [GOOD] * (12 - bad)) == ([bad], run([GOOD] * 12)[1])


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("bad", [{0}, {2}, {2, 3}, {1, 3}, {5}], ids=str)
def test_steps_that_are_not_read_train_as_if_the_bad_ones_were_left_out(bad, repeats, pace):
    step, expected = pg.compile(step_of(*(pair := fresh()), repeats)), fresh()
    for number in range(6):
        step(pg.asarray(BAD if number in bad else GOOD))
    with pytest.raises(IndexError, match="changed nothing" + (", and nor did 1 more" if len(bad) > 1 else r"\.")):
        (pg.ones(()) + 1).item()
    step = pg.compile(step_of(*expected, repeats))
    for _ in range(6 - len(bad)):
        step(pg.asarray(GOOD))
    assert state_of(*pair) == state_of(*expected)


@pytest.mark.parametrize("bad", [{0}, {1}, {2}, {3, 4}, {6}], ids=str)
def test_a_bad_step_of_some_parameters_is_taken_off_their_counts_alone(bad, pace):
    turns = [["0.weight"], ["0.weight", "1.bias"], ["1.weight"]]

    def run(numbers):
        model, optimizer = fresh()

        @pg.compile
        def step(labels, names):
            grads = pg.grad(loss_of)(model, labels)
            optimizer.step({name: grads[name] for name in names})

        for number in numbers:
            step(pg.asarray(BAD if number in bad else GOOD), turns[number % 3])
        with contextlib.suppress(IndexError):
            pg.synchronize()
        return state_of(model, optimizer)

    good = [number for number in range(8) if number not in bad]
    found = run(range(8))
    assert found == run(good)
    for name in ("0.weight", "1.bias", "1.weight"):
        assert found[f"{name}.step"] == sum(name in turns[number % 3] for number in good)


@pytest.mark.parametrize("accumulated", [1, 2, 3])
@pytest.mark.parametrize("bad", [3, 4, 5])
def test_a_trainer_leaves_out_a_bad_batch_and_still_saves(bad, accumulated, pace, tmp_path):
    def run(batches):
        model, optimizer = fresh()
        trainer = pg.Trainer(model, loss_of, optimizer=optimizer, grad_accum_steps=accumulated)
        return trainer, [trainer.step(np.array(labels)) for labels in batches]

    expected, wanted = run([GOOD] * 6)
    trainer, metrics = run([GOOD] * bad + [BAD] + [GOOD] * (6 - bad))
    trainer.save(tmp_path / "trainer.safetensors")
    pg.save(tmp_path / "model.safetensors", trainer.model.state_dict())
    copies = [copy.deepcopy(trainer), run([])[0]]
    pickle.dumps(trainer.model)
    with pytest.raises(IndexError, match="index 9"):
        metrics[-1]["loss"]
    del metrics[bad]
    assert metrics == wanted
    copies[1].load(tmp_path / "trainer.safetensors")
    for each in (trainer, *copies):
        assert state_of(each.model, each.optimizer) == state_of(expected.model, expected.optimizer)


def test_a_schedule_is_asked_about_a_step_only_when_it_is_tried(pace):
    asked, w, table = [], pg.zeros(()), pg.ones(4)
    optimizer = optim.SGD({"w": w}, lr=lambda step: asked.append(step) or 1.0)
    step = pg.compile(lambda index: optimizer.step({"w": table[index]}))
    for _ in range(4):
        step(pg.asarray(0))
    assert (asked, w.item()) == ([0, 1, 2, 3], -4)


def test_attributes_and_buffers_that_a_bad_step_writes_keep_their_values(pace):
    model, table = nn.Module(), pg.arange(4.0)
    model.hidden, model.calls = pg.zeros(()), pg.zeros((), pg.int32)
    cache, totals = pg.zeros((2, 2)), pg.zeros(4)

    @pg.compile
    def step(place, index):
        cache[place] = model.hidden + 1
        totals[...] = totals.at[place].add(1.0)
        model.calls += 1
        model.hidden = model.hidden + table[index] + 0 * cache.sum()

    for place, index in ((0, 1), (1, 7), (5, 1), (0, 2)):
        step(pg.asarray(place), pg.asarray(index))
    with pytest.raises(IndexError, match="index 7"):
        pg.synchronize()
    assert (model.hidden.item(), model.calls.item()) == (3, 2)
    assert (cache.tolist(), totals.tolist()) == ([[2, 2], [0, 0]], [2, 0, 0, 0])


@pytest.mark.parametrize(("extent", "count", "width"), [(4, 3, 1), (256, 5000, 1), (300, 40000, 33), (70000, 300, 16)])
@pytest.mark.parametrize("adds", [False, True])
def test_a_bad_step_scatters_nothing_however_many_rows_it_has(extent, count, width, adds):
    rng = np.random.default_rng(0)
    expected, rows = rng.integers(-9, 9, (extent, width), np.int32), rng.integers(0, extent, count)
    state = pg.asarray(expected)

    @pg.compile
    def step(rows):
        state[...] = state.at[rows].add(1) if adds else state.at[rows].set(1)

    step(np.append(rows[1:], extent))
    with pytest.raises(IndexError):
        pg.synchronize()
    np.testing.assert_array_equal(state.numpy(), expected)
    step(rows)
    (np.add.at if adds else np.ndarray.__setitem__)(expected, rows, 1)
    np.testing.assert_array_equal(state.numpy(), expected)


def test_an_index_that_comes_from_written_state_or_a_loop_is_guarded_too():
    cache, table = pg.zeros(2, pg.int64), pg.arange(4)

    @pg.compile
    def step(place, value):
        cache[place] = value
        return pg.scan(lambda total, index: (total + table[index], None), 0, cache)[0]

    assert step(pg.asarray(0), pg.asarray(3)).item() == 3
    with pytest.raises(IndexError, match="index 8"):
        step(pg.asarray(1), pg.asarray(8)).item()
    assert cache.tolist() == [3, 0]


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_a_step_refuses_a_batch_that_came_from_a_bad_index(is_evaluated):
    total, batch = pg.zeros(()), pg.ones(4)[pg.asarray(BAD)]
    if is_evaluated:
        pg.async_eval(batch)
    with pytest.raises(IndexError, match="index 9"):
        pg.compile(lambda x: total.__iadd__(x.sum()))(batch)
    assert total.item() == 0


@pytest.mark.parametrize("architecture", ["cpu", "sm_90"])
def test_a_guarded_write_to_a_cache_still_costs_its_rows_alone(architecture):
    with pg.default_device("cpu"):
        cache, place, table = pg.zeros((4096, 64)), pg.asarray([1]), pg.ones((64, 64))

        def decode():
            cache[place] = table[place]
            return table[cache.sum(0).argmax()]

        assert plan_for(architecture, decode).arena_bytes < cache.nbytes / 4


def test_the_verdict_does_not_change_how_a_gpu_shares_out_an_update():
    with pg.default_device("cpu"):
        weights, place, table = pg.zeros(1 << 16), pg.asarray(1), pg.ones(4)

        def grid(rate):
            plan = plan_for("sm_90", lambda: weights.__iadd__(weights * rate()))
            update = max((step.spec for step in plan.steps), key=lambda spec: spec.size)
            kernel = build_kernel(update, TARGETS["sm_90"])
            return len(plan.bounds_checks), kernel.programs, kernel.threads

        assert grid(lambda: table[place]) == (1, *grid(table.sum)[1:])


def test_a_bad_step_that_nothing_reads_is_reported_at_exit():
    script = "import parigrad as pg; x = pg.ones(2); pg.compile(lambda i: x.__iadd__(x[i]))(pg.asarray(5))"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=CPU_ONLY)
    assert "index 5 is out of range" in ended.stderr
