"""A model's own settings for generation are used by default. tests/peers compares them with `transformers`."""

import json
import math

import numpy as np
import pytest
from model_folders import write_folder, write_json
from tiny_models import tiny_model

import parigrad as pg
from parigrad.cli.main import main
from parigrad.models import generate, load
from parigrad.models.generation import Generation
from parigrad.models.generation_config import options_of
from parigrad.models.logits_processor import LogitsProcessor
from parigrad.models.sampling import Sampling, choose
from parigrad.tokenizers.base import ByteTokenizer

PROMPTS = ["the cat and the hat", "Hi"]
WARM = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}


def rows_of(model, config, count=30, **given):
    generation = Generation.configured(model, ByteTokenizer(), PROMPTS, count, config, 0, (), False, **given)
    for _ in generation.steps():
        pass
    return generation.rows


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, Sampling(0.7)),
        ({"temperature": 0.2, "top_k": -1, "top_p": None}, {}, Sampling(0.2)),
        ({"do_sample": True}, {}, Sampling(1)),
        (WARM, {}, Sampling(0.6, 20, 0.9, 0.05, repetition_penalty=1.3)),
        (WARM, {"top_k": 0, "repetition_penalty": 1}, Sampling(0.6, 0, 0.9, 0.05)),
        (WARM, {"temperature": 0}, Sampling(repetition_penalty=1.3)),
        (WARM | {"do_sample": False}, {}, Sampling(repetition_penalty=1.3)),
        ({"do_sample": False}, {"repetition_penalty": 2}, Sampling(repetition_penalty=2)),
        ({"do_sample": False, "top_k": 5}, {"temperature": 2}, Sampling(2, 5)),
        ({"do_sample": False}, {"top_p": 0.5}, Sampling(0.7, top_p=0.5)),
        ({"top_p": 7, "num_beams": 1, "max_length": 20}, {"top_p": 1}, Sampling(0.7)),
    ],
    ids=str,
)
def test_the_call_goes_before_the_config_and_that_before_the_defaults(config, given, expected):
    assert options_of(config, None, **given) == (256, expected, LogitsProcessor(), ())


@pytest.mark.parametrize(
    "config",
    [
        *({"num_beams": 4}, {"penalty_alpha": 0.6}, {"temperature": "hot"}, {"top_k": 1.5}, {"do_sample": "yes"}),
        *({"bad_words_ids": [5]}, {"sequence_bias": [[[1], math.nan]]}, {"stop_strings": [""]}, {"min_length": -1}),
    ],
    ids=str,
)
def test_a_setting_that_is_bad_or_that_we_lack_is_refused_by_name(config):
    with pytest.raises(pg.ArgumentError, match=f"{next(iter(config))}.*--ignore-generation-config"):
        options_of(config, None)


@pytest.mark.sampled(1)
def test_penalties_and_rules_give_the_best_token_by_their_formulas_in_each_call(device):
    model = tiny_model("llama", device, num_hidden_layers=1)
    plain = [row.tokens for row in rows_of(model, {"do_sample": False})]
    penalty = {"repetition_penalty": 3.0}
    for config in (penalty, penalty | {"presence_penalty": -2, "frequency_penalty": 0.7}, penalty):
        rows = rows_of(model, {"do_sample": False} | config)
        assert [row.tokens for row in rows] != plain
        for row in rows:
            text = row.prompt + row.tokens
            logits = np.asarray(model(pg.asarray([text], device=device)), np.float64)[0]
            for place in range(len(row.prompt), len(text)):
                counts, seen = np.bincount(np.array(text[len(row.prompt) : place], int), minlength=259), text[:place]
                scores = logits[place - 1] - config.get("frequency_penalty", 0) * counts
                scores -= config.get("presence_penalty", 0) * (counts > 0)
                scores[seen] = np.where(scores[seen] < 0, scores[seen] * 3, scores[seen] / 3)
                assert scores.argmax() == text[place]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({"min_p": 0.35}, [0, 1, 2]),
        ({"min_p": 0.3, "top_k": 2}, [0, 1]),
        ({"min_p": 0.01, "top_p": 0.85}, [0, 1, 2, 3]),
        ({"typical_p": 0.35}, [1, 2]),  # The entropy is 1.52 nats, and their surprises are 1.39 and 1.90.
        ({"epsilon_cutoff": 0.08}, [0, 1, 2, 3]),
        ({"epsilon_cutoff": 0.9}, [0]),
        ({"eta_cutoff": 0.3}, [0, 1, 2, 3]),  # Its floor is the root of 0.3, times exp(-1.52): 0.12.
    ],
    ids=str,
)
def test_limits_leave_these_tokens_in_their_proportions(device, limits, kept):
    shares, order = np.array([0.4, 0.25, 0.15, 0.125, 0.05, 0.025]), np.array([3, 0, 5, 1, 4, 2])
    logits = pg.asarray(np.tile(2 * np.log(shares[order], dtype=np.float32), (4000, 1)), device=device)
    tokens = choose(logits, Sampling(2, **limits), logits > 0, pg.random.key(0, device=device))
    found = np.bincount(order[np.asarray(tokens)], minlength=6) / 4000
    assert np.flatnonzero(found).tolist() == kept
    np.testing.assert_allclose(found[kept], shares[kept] / shares[kept].sum(), atol=0.03)


def test_rules_ban_and_favour_tokens_by_the_text_so_far():
    def bias(config, prompt, new):
        return options_of(config, None).processor.bias(prompt, new, {0}, 5).tolist()

    never = -math.inf
    assert bias({"no_repeat_ngram_size": 3}, [1, 2, 3, 2], [4, 1, 2]) == [0, 0, 0, never, 0]
    assert bias({"no_repeat_ngram_size": 1}, [1], [4]) == [0, never, 0, 0, never]
    assert bias({"bad_words_ids": [[1, 2], [3, 4], [1, 1, 1, 3]], "suppress_tokens": [0, 9]}, [1], []) == [
        *(never, 0, never, 0, 0)
    ]
    assert bias({"sequence_bias": [[[2], 1.5], [[1, 2], -4]]}, [3], [1]) == [0, 0, -2.5, 0, 0]
    for config in ({"min_new_tokens": 1}, {"min_length": 3}, {"begin_suppress_tokens": [0]}):
        assert [bias(config, [1, 1], new)[0] for new in ([], [1])] == [never, 0]


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_a_folders_settings_are_the_defaults_of_generate_and_of_the_command(tmp_path, capsys, name):
    def command(*flags):
        assert main(["generate", str(tmp_path), "Hi", "--seed", "1", "--device", "cpu", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["text"]

    settings = WARM | {"max_new_tokens": 9}
    write_folder(tmp_path, num_hidden_layers=1, **settings if name == "config.json" else {"temperature": 5})
    if name != "config.json":
        write_json(tmp_path / name, settings)
    loaded, options = load(tmp_path, "cpu"), {name: x for name, x in WARM.items() if name != "do_sample"}
    text = "".join(generate(*loaded, "Hi", 9, seed=1, generation_config={}, **options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert text == "".join(generate(*loaded, "Hi", seed=1)) == command()
    assert text == command("--ignore-generation-config", "--max-tokens=9", *flags)
    assert text != command("--ignore-generation-config", "--max-tokens=9")
    loaded[0].generation_config["stop_strings"] = text[-1]
    assert "".join(generate(*loaded, "Hi", seed=1)) == text.partition(text[-1])[0]


def test_defaults_that_older_libraries_wrote_into_a_config_are_not_the_models_own(tmp_path):
    write_folder(tmp_path, do_sample=False, temperature=1.0, top_k=50, num_beams=1, min_length=0)
    assert options_of(load(tmp_path, "cpu")[0].generation_config, None) == options_of({}, None)
