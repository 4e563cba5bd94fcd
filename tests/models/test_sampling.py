"""The tokens that `sample` draws: their distribution, and that every device draws the same."""

import numpy as np
import pytest
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F

PROBABILITIES = np.array([0.1, 0.4, 0.0, 0.05, 0.3, 0.15])
with np.errstate(divide="ignore"):
    LOGITS = np.log(PROBABILITIES).astype(np.float32)


def assert_drawn_from(tokens, weights):
    """Each count is within five standard deviations, so a token of weight 0 never comes."""
    shares = np.asarray(weights) / np.sum(weights)
    counts = np.bincount(np.asarray(tokens).ravel(), minlength=len(shares))
    assert (np.abs(counts - tokens.size * shares) <= 5 * np.sqrt(tokens.size * shares * (1 - shares))).all(), counts


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_k": 99}, PROBABILITIES),
        ({"temperature": 2}, PROBABILITIES**0.5),
        ({"top_k": 3}, [0, 0.4, 0, 0, 0.3, 0.15]),
        ({"top_p": 0.9}, [0.1, 0.4, 0, 0, 0.3, 0.15]),
        # The share is of the tempered top k: 0.25 of 0.2725 reaches 0.9, where 0.25 of all 0.285 would not.
        ({"temperature": 0.5, "top_k": 3, "top_p": 0.9}, [0, 0.16, 0, 0, 0.09, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_tokens_follow_the_filtered_distribution(options, weights, natively):
    tokens = F.sample(pg.asarray(np.tile(LOGITS + 7, (4, 5000, 1))), key=pg.random.key(1), **options)
    assert (tokens.shape, tokens.dtype) == ((4, 5000), pg.int64)
    assert_drawn_from(tokens, weights)


def test_a_long_row_follows_its_distribution(natively):
    weights = np.zeros(4200)
    weights[[0, 5, 255, 256, 3000, 4199]] = 1, 3, 2, 1, 5, 4
    with np.errstate(divide="ignore"):
        logits = pg.broadcast_to(pg.asarray(np.log(weights), pg.float32), (400, 4200))
    assert_drawn_from(F.sample(logits, key=pg.random.key(2)), weights)


def test_ties_go_to_the_lower_token_and_an_infinite_logit_wins(natively):
    logits = pg.asarray([[1, 3, 3, 0], [0, 9, np.inf, -np.inf]], pg.float16)
    assert F.sample(logits, temperature=0).tolist() == F.sample(logits, top_k=1).tolist() == [1, 2]


def test_no_temperature_makes_a_masked_token_eligible():
    logits = pg.asarray([[-np.inf, 0, 5]] * 64)
    assert set(F.sample(logits, temperature=1e50, key=pg.random.key(0)).tolist()) == {1, 2}


LARGE = [((2, 150_000), options) for options in ({}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.9})]


@pytest.mark.parametrize(("shape", "options"), [((2, 10), {}), *LARGE * FULL], ids=str)
def test_a_key_gives_the_same_tokens_on_every_device(shape, options, natively):
    logits = np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)

    def draws(device):
        keys = [pg.random.key(seed, device=device) for seed in range(6)]
        return [tuple(F.sample(pg.asarray(logits, device=device), key=key, **options).tolist()) for key in keys]

    assert draws(natively) == draws("cpu")
    assert len(set(draws(natively))) > 1


def test_a_key_gives_the_same_floats_on_every_device(natively):
    def draws(device):
        key = pg.random.key(5, device=device)
        return np.stack([pg.random.normal((2, 3), key=key), pg.random.uniform((2, 3), -1, 1, key=key)])

    np.testing.assert_allclose(draws(natively), draws("cpu"), rtol=0, atol=1e-5)


def test_each_compiled_call_draws_anew_from_the_global_stream(natively):
    def draw(logits):
        return F.sample(logits)

    def draws(function):
        pg.random.seed(3)
        return [function(pg.zeros(100)).item() for _ in range(5)]

    assert draws(pg.compile(draw)) == draws(draw)
    assert len(set(draws(draw))) > 1


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_k": 1.5}, {"top_p": 1.1}], ids=str
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(pg.Error, match=next(iter(options))):
        F.sample(pg.zeros(3), **options)


def test_logits_need_a_vocabulary():
    with pytest.raises(pg.ShapeError, match="no tokens"):
        F.sample(pg.zeros((2, 0)))
