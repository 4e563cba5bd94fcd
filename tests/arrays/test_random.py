"""Random bits are Threefry's on every device, and the distributions have the right shape."""

import json
import math
import os
import statistics
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
from parigrad.arrays.random import bernoulli, bits, categorical, key, normal, permutation, randint, seed, split, uniform
from parigrad.ops.random import RANDOM_WORDS

COUNT = 200_000
NOISE = 5 / math.sqrt(COUNT)  # Five standard errors of the mean of values whose deviation is 1.


def test_published_values(natively):
    assert split(key(0)).tolist() == [[4146024105, 967050713], [2718843009, 1272950319]]
    assert bits((3,), key=key(42)).tolist() == [2465931498, 430176367, 255383827]
    assert_allclose(np.asarray(uniform((3,), key=key(42))), [0.57414442, 0.10015824, 0.05946118], atol=1e-8, rtol=0)


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("shape", [(1,), (3,), (5, 7), (2, 1001), (151936,)], ids=str)
def test_narrow_bits_are_the_bytes_of_whole_words(width, shape, natively):
    count = math.prod(shape)
    for source in (key(42), *split(key(7), 3)):
        pg.eval(source)
        words = RANDOM_WORDS.reference(np.asarray(source), math.ceil(count * width / 4))
        expected = words.view(f"u{width}")[:count].reshape(shape)
        assert_array_equal(np.asarray(bits(shape, width, key=source)), expected, strict=True)


def test_split_keys_are_the_next_words(natively):
    assert split(key(3), 5).flatten().tolist() == RANDOM_WORDS.reference(np.array([0, 3], np.uint32), 10).tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_global_stream_splits_its_key_for_each_draw(wrap, natively):
    draw, kept = wrap(lambda: bits((4,))), key(5)
    seed(5)
    for _ in range(3):
        kept, given = split(kept)
        assert draw().tolist() == bits((4,), key=given).tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_the_stream_goes_back_to_a_saved_state(wrap, device, tmp_path):
    draw = wrap(lambda: (pg.random.get_state(), bits(4)))
    draw()
    pg.save(tmp_path / "state", {"random": pg.random.get_state()})
    (_, first), (between, second) = draw(), draw()
    pg.random.set_state(pg.load(tmp_path / "state")["random"])
    assert draw()[1].tolist() == first.tolist() != second.tolist()
    pg.random.seed(0)
    pg.random.set_state(between)
    assert draw()[1].tolist() == second.tolist()


@pytest.mark.parametrize("state", [3, [1, 2], [1.5, 2, 3], [-1, 2, 3], None, "abc"], ids=repr)
def test_only_a_state_can_be_set(state):
    with pytest.raises(pg.ArgumentError, match="get_state"):
        pg.random.set_state(state)


@pytest.mark.parametrize(("draw", "rest"), [(uniform, (1,)), (normal, (1.0,)), (normal, (1, 100)), (randint, (9, 100))])
def test_arguments_in_numpys_order_give_no_empty_array(draw, rest):
    with pytest.raises(pg.ArgumentError, match="shape comes first"):
        draw(0, *rest)
    assert draw((0,), *rest).shape == draw(0, 0, 1).shape == (0,)


FORKING = """
import json, multiprocessing, parigrad as pg

draw = pg.compile(lambda: pg.random.bits(2))

def work(queue):
    queue.put([draw().tolist(), pg.random.bits(2).tolist()])

def epoch():
    context, found = multiprocessing.get_context("fork"), []
    for _ in range(2):
        worker = context.Process(target=work, args=(queue := context.SimpleQueue(),))
        worker.start()
        worker.join()
        found += queue.get()
    return found

draw(), pg.random.bits(2).tolist()
runs = {"unseeded": epoch() + epoch() + [draw().tolist()]}
for name in ("seeded", "again"):
    pg.random.seed(1)
    first, state = epoch(), pg.random.get_state()
    runs[name] = first + epoch() + [draw().tolist()]
pg.random.set_state(state)
runs["resumed"] = epoch()
pg.random.seed(1)
print(json.dumps(runs | {"alone": draw().tolist()}))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_forked_worker_has_its_own_stream_which_the_parents_seed_repeats():
    environment = os.environ | {"PARIGRAD_DEVICE": "cpu"}
    runs = json.loads(subprocess.check_output([sys.executable, "-c", FORKING], env=environment, timeout=120))
    assert len(set(map(tuple, runs["unseeded"] + runs["seeded"]))) == 18
    assert runs["again"] == runs["seeded"]
    assert (runs["resumed"], runs["alone"]) == (runs["seeded"][4:8], runs["seeded"][8])


def test_uniform_has_its_moments(natively):
    values = np.asarray(uniform((COUNT,), -1, 3, key=key(1)), np.float64)
    assert -1 <= values.min() < values.max() < 3
    assert_allclose([values.mean(), values.var()], [1, 4 / 3], atol=1.2 * NOISE)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 0), (-7, -4), (5, 7)])
@pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float16, pg.float8_e4m3fn, pg.float8_e5m2], ids=str)
def test_narrow_uniform_stays_below_its_bound_without_wrapping_round(dtype, low, high, natively):
    values = np.asarray(uniform((COUNT,), low, high, dtype=dtype, key=key(1)), np.float64)
    assert low <= values.min() < values.max() < high
    assert np.abs(values - np.asarray(uniform((COUNT,), low, high, key=key(1)))).max() <= max(-low, high) * max(
        2**-7, pg.finfo(dtype).eps
    )


def test_normal_has_its_moments_and_tails(natively):
    values = (np.asarray(normal((COUNT,), 2, 3, key=key(2)), np.float64) - 2) / 3
    for power, moment, deviation in ((1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5)):
        assert (values**power).mean() == pytest.approx(moment, abs=deviation * NOISE)
    assert (np.abs(values) > 3).mean() == pytest.approx(0.0027, abs=0.052 * NOISE)


def test_discrete_draws_have_their_frequencies(natively):
    def frequencies(draws):
        return np.bincount(np.asarray(draws), minlength=4) / COUNT

    logits = pg.broadcast_to(pg.log(pg.asarray([0.1, 0, 0.6, 0.3])), (COUNT, 4))
    assert_allclose(frequencies(categorical(logits, key=key(3))), [0.1, 0, 0.6, 0.3], atol=NOISE / 2)
    assert_allclose(frequencies(randint((COUNT,), -2, 1, key=key(4)) + 2), [1 / 3, 1 / 3, 1 / 3, 0], atol=NOISE / 2)
    assert_allclose(frequencies(bernoulli((COUNT,), 0.2, key=key(5))), [0.8, 0.2, 0, 0], atol=NOISE / 2)


def test_randint_spans_a_whole_dtype(natively):
    assert set(randint((9999,), -128, 128, dtype=pg.int8, key=key(6)).tolist()) == set(range(-128, 128))
    wide = randint((999,), -(2**63), 2**63, key=key(6)).tolist()
    assert min(wide) < -(2**62) and max(wide) > 2**62


def test_permutation_holds_each_number_once(natively):
    order = permutation(1000, key=key(7)).tolist()
    assert order != sorted(order) == list(range(1000))
    assert permutation(pg.arange(1000)[None] * 2, axis=1, key=key(7)).tolist() == [[2 * n for n in order]]


def test_all_permutations_are_equally_likely(natively):
    orders = np.asarray(pg.vmap(lambda source: permutation(4, key=source))(split(key(8), 24_000)))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 60  # Chi-squared with 23 degrees passes this once in 26,000.


@pytest.mark.parametrize(
    ("draw", "cumulative"), [(uniform, float), (normal, statistics.NormalDist().cdf)], ids=["uniform", "normal"]
)
def test_continuous_draws_follow_their_distribution_and_not_each_other(draw, cumulative, natively):
    ranks = np.array([*map(cumulative, draw((COUNT,), key=key(9)).tolist())])
    assert np.abs(np.sort(ranks) - np.arange(COUNT) / COUNT).max() < NOISE / 2  # Kolmogorov's test, at 1 in 100,000.
    for lag in (1, COUNT // 2):  # Values half the array apart come from one counter.
        assert abs(np.corrcoef(ranks[lag:], ranks[:-lag])[0, 1]) < NOISE * 2**0.5
