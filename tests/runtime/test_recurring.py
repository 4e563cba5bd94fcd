"""A matcher for work that recurs gives just what a walk gives, and refuses whatever differs."""

import contextlib

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.runtime import evaluate, recurring
from parigrad.runtime.extract import extracted


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(recurring, "_streaks", {})
    recurring.matchers.clear()


def walked(root):
    pending, kept, slices, _ = evaluate._sorted_out([root])
    return extracted(pending, list(kept), slices)


def identities(found):
    work, structure = found
    return [list(map(id, part)) for part in (*work[:3], work.same, work.same.values())], structure


def random_work(generator, choices):
    """Gives the root, and what else is held. Each of the `choices` changes one detail."""
    shape = [(3, 4), (5, 4), (5, 5), (2, 3, 4)][choices[0]]
    a, b = (pg.asarray(np.ones(shape, ["float32", "float64"][choices[1] == 3])) for _ in range(2))
    pool = [a, b if choices[2] else a]
    steps = [
        lambda x, y: x * y,
        lambda x, y: x - y if choices[3] else y - x,
        lambda x, y: x * [2.0, 3.0, 2.0, 0.0][choices[4]] + 3.0,
        lambda x, y: x - y.mean(-1 if choices[5] else 0, keepdims=True),
        lambda x, y: F.softmax(x, -1) if choices[6] else pg.exp(x),
        lambda x, y: x[::-1] + pg.arange(shape[-1]),
        lambda x, y: F.layer_norm(x, eps=1e-5 * (1 + choices[7])),
        lambda x, y: (pg.sin(x) + pg.cos(y)) if choices[8] else (lambda c: pg.sin(x) + c)(pg.cos(y)),
    ]
    with pg.exact() if choices[9] == 3 else contextlib.nullcontext():
        for _ in range(5):
            x, y = (pool[n] for n in (-1, generator.integers(len(pool))))
            pool.append(steps[generator.integers(len(steps))](x, y))
    held = [None, pool[3], pool[4], pool[3].T][choices[10]]
    return pool[-1].sum()._node, held


@pytest.mark.parametrize("seed", range(12))
def test_a_matcher_agrees_with_the_walk_or_refuses(seed):
    def work(choices):
        with pg.default_device("cpu"):
            return random_work(np.random.default_rng(seed), choices)

    generator, matched = np.random.default_rng(seed), 0
    usual = generator.integers(0, 3, 11).tolist()
    root, _held = work(usual)
    match = recurring._matcher(*walked(root))
    for place in range(len(usual)):
        for choice in range(4):
            root, _held = work([*usual[:place], choice, *usual[place + 1 :]])
            if (found := match(root)) is not None:
                found, matched = identities(found), matched + 1
                assert found == identities(walked(root))
            else:
                assert choice != usual[place]
    assert len(usual) <= matched < 4 * len(usual)


def test_a_loop_stops_walking_and_still_follows_its_sizes_and_numbers(device, monkeypatch):
    walks, walk = [], evaluate._sorted_out
    monkeypatch.setattr(evaluate, "_sorted_out", lambda roots: walks.append(1) or walk(roots))
    for count in range(100, 160):
        assert (pg.asarray(np.arange(count, dtype=np.int32)) * count).max().item() == count * (count - 1)
    assert len(walks) == recurring._FIRST_PATIENCE


def test_a_bad_index_in_a_known_loop_is_reported():
    table = pg.asarray(np.arange(5))

    def look_up(index):
        return table[pg.asarray([index])].sum().item()

    assert [look_up(step % 5) for step in range(40)] == [step % 5 for step in range(40)]
    with pytest.raises(IndexError, match="index 7"):
        look_up(7)
