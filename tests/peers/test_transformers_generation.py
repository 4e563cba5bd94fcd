"""The settings of generation_config.json do what they do in `transformers`."""

import numpy as np
import pytest
import torch
import transformers
from model_folders import write_folder, write_json

import parigrad as pg
from parigrad.models import generate, load
from parigrad.models.sampling import Sampling, eligible

pytestmark = pytest.mark.usefixtures("on_cpu")
PROMPT = "the cat and the hat"
WARPERS = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP", "typical_p": "Typical"}
WARPERS |= {"epsilon_cutoff": "Epsilon", "eta_cutoff": "Eta"}
LIMITS = {"top_k": 90, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.8, "epsilon_cutoff": 0.01, "eta_cutoff": 0.05}
# Each is made from the tokens that come without it, so that it has an effect.
SETTINGS = {
    "repetition_penalty": lambda free: {"repetition_penalty": 1.8},
    "no_repeat_ngram_size": lambda free: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
    "bad_words_ids": lambda free: {"bad_words_ids": [free[2:4], free[9:10]]},
    "sequence_bias": lambda free: {"sequence_bias": [[free[:2], -9.0], [[7], 2.5]], "repetition_penalty": 1.2},
    "suppress_tokens": lambda free: {"suppress_tokens": free[3:6]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free[:1]},
    "min_new_tokens": lambda free: {"min_new_tokens": 4, "eos_token_id": [free[3], 257]},
    "min_length": lambda free: {"min_length": len(PROMPT) + 4, "eos_token_id": [free[3], 257]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_greedy_text_is_the_same(tmp_path, name):
    def theirs(settings):
        write_json(tmp_path / "generation_config.json", {"do_sample": False, "max_new_tokens": 40} | settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        tokens = model.generate(torch.tensor([tokenizer.encode(PROMPT)]))[0, len(PROMPT) :].tolist()
        return tokens[: -1 if tokens[-1] in settings["eos_token_id"] else None]

    write_folder(tmp_path, num_hidden_layers=1)
    tokenizer, end = load(tmp_path)[1], {"eos_token_id": [257]}
    free = theirs(end)
    expected = theirs(end | SETTINGS[name](free))
    assert expected != free[: len(expected)]
    assert "".join(generate(*load(tmp_path), PROMPT, raw=True)) == tokenizer.decode(expected)


@pytest.mark.parametrize("names", [*([name] for name in LIMITS), list(LIMITS)], ids=str)
def test_the_same_tokens_are_eligible(names):
    logits = np.random.default_rng(0).normal(0, 2, (8, 300)).astype(np.float32)
    expected = torch.tensor(logits) / 0.8
    for name in names:
        expected = getattr(transformers, f"{WARPERS[name]}LogitsWarper")(LIMITS[name])(None, expected)
    scores, tokens = eligible(pg.asarray(logits), Sampling(0.8, **{name: LIMITS[name] for name in names}))
    shares, places = np.zeros_like(logits), np.arange(300)[None] if tokens is None else np.asarray(tokens)
    np.put_along_axis(shares, places, np.asarray(pg.nn.functional.softmax(scores, -1)), -1)
    np.testing.assert_allclose(shares, expected.softmax(-1), rtol=1e-4)
