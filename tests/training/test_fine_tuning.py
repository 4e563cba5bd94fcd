"""`parigrad train --model SOURCE`, whole and with LoRA."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from corpora import stored, whole
from model_folders import byte_level_tokenizer, write_folder, write_packed
from safetensors.numpy import load_file
from tiny_models import tiny_model

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.cli.main import main
from parigrad.data.text import read_text
from parigrad.models import load
from parigrad.tokenizers.base import FastTokenizer
from parigrad.training import lora
from parigrad.training.fine_tuning import tokenized

TEXT = "the quick brown fox jumps over the lazy dog, and then the dog wakes.\n" * 20
GENERATION = "generation_config.json"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, newline="\n")


@pytest.fixture
def tune(capsys):
    """Gives the last record."""

    def run(*arguments):
        job = "train text.txt --model base --out tuned --context 16 --batch 8 --steps 30 --lr 0.02 --device cpu --json"
        status, (output, errors) = main([*job.split(), *arguments]), capsys.readouterr()
        assert status == 0, errors
        return json.loads(output.splitlines()[-1])

    return run


def held_out_loss(folder):
    model, tokenizer = load(folder, "cpu")
    tokens = tokenizer.encode(TEXT)
    held = pg.asarray(tokens[len(tokens) * 9 // 10 :], device="cpu")
    count = (len(held) - 1) // 16 * 16
    return F.cross_entropy(model(held[:count].reshape(-1, 16)).reshape(count, -1), held[1 : count + 1]).item()


def changes(before):
    after = load_file("tuned/model.safetensors")
    assert {name: (x.shape, x.dtype) for name, x in after.items()} == {n: (x.shape, x.dtype) for n, x in before.items()}
    return {name: after[name] - x for name, x in before.items() if (after[name] != x).any()}


def test_whole_fine_tuning_changes_every_weight_and_its_folder_generates(tune, capsys):
    weights = write_folder(Path("base"), "gpt2", eos_token_id=[5, 6], n_layer=1)
    settings = {"top_p": 0.8, "repetition_penalty": 1.1, "bos_token_id": 3, "pad_token_id": 4, "a_note": [1]}
    Path("base", GENERATION).write_text(json.dumps(settings))
    last = tune()
    assert load("tuned", "cpu")[0].generation_config == settings | {"eos_token_id": [5, 6, 257]}
    assert last["initial_val_loss"] == pytest.approx(held_out_loss("base"), abs=1e-5)
    assert last["val_loss"] == pytest.approx(held_out_loss("tuned"), abs=1e-5)
    assert last["val_loss"] < last["initial_val_loss"] - 2
    assert changes(weights).keys() == weights.keys()
    before, after = load("base", "cpu")[1], load("tuned", "cpu")[1]
    assert (after.encode_chat(CHAT), after.stop_tokens) == (before.encode_chat(CHAT), {5, 6, 257})
    assert (
        main(["generate", "tuned", "the", "--raw", "--max-tokens", "9", "--seed", "0", "--device", "cpu", "--json"])
        == 0
    )
    assert set(json.loads(capsys.readouterr().out)["text"]) <= set(TEXT)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mamba", "rwkv7"])
@pytest.mark.sampled(0, on=(None,))  # tests/peers always runs one.
def test_lora_changes_linear_layers_by_that_rank_and_the_merged_folder_gives_its_loss(tune, kind):
    weights = write_folder(Path("base"), kind, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 1})
    last = tune("--lora", "2")
    assert last["initial_val_loss"] == pytest.approx(held_out_loss("base"), abs=1e-5)
    assert last["val_loss"] == pytest.approx(held_out_loss("tuned"), abs=1e-4)
    assert last["val_loss"] < last["initial_val_loss"] - 0.3
    changed, linear = changes(weights), ("proj", "c_attn", "c_fc", "key", "value")
    assert set(changed) == {name for name in weights if name.removesuffix(".weight").endswith(linear)}
    assert {np.linalg.matrix_rank(change, tol=1e-5) for change in changed.values()} == {2}


@pytest.mark.sampled(0, on=(None,))
@pytest.mark.parametrize("flags", [[], ["--lora", "16"]], ids=str)
def test_a_model_of_bytes_is_fine_tuned_into_its_own_format_even_in_place(tune, flags):
    first = tune("--model", "gpt", "--out", "base", "--layers", "1", "--width", "32", "--steps", "15")
    last = tune("--out", "base", "--overwrite", *flags)
    assert last["initial_val_loss"] == pytest.approx(first["val_loss"], abs=1e-5)
    assert last["val_loss"] == pytest.approx(held_out_loss("base"), abs=1e-4)
    assert last["val_loss"] < first["val_loss"] - 0.3
    assert sorted(os.listdir("base")) == ["checkpoints", "config.json", "metrics.jsonl", "model.safetensors"]


@pytest.mark.sampled(0, on=(None,))
@pytest.mark.parametrize("flags", [[], ["--lora", "2"]], ids=str)
def test_a_packed_gguf_file_is_fine_tuned_into_a_folder(tune, flags):
    write_packed(Path("base.gguf"))
    last = tune("--model", "base.gguf", *flags)
    assert last["initial_val_loss"] == pytest.approx(held_out_loss("base.gguf"), abs=1e-5)
    assert last["val_loss"] == pytest.approx(held_out_loss("tuned"), abs=1e-4)
    assert last["val_loss"] < last["initial_val_loss"] - 0.3


def test_a_folder_from_a_gguf_file_has_its_sampling_and_what_converters_need(tune):
    write_packed(Path("base.gguf"), {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    tune("--model", "base.gguf", "--steps", "1")
    config, settings = (json.loads(Path("tuned", name).read_text()) for name in ("config.json", GENERATION))
    assert (config["architectures"], config["eos_token_id"]) == (["LlamaForCausalLM"], 258)
    assert settings.items() >= {"do_sample": True, "temperature": 0.6, "top_k": 20}.items()


@pytest.mark.sampled(0)
def test_the_gradients_of_corrections_are_those_of_the_merged_weight(device):
    model, merged = (tiny_model("llama", device, num_hidden_layers=1) for _ in range(2))
    adapters, tokens = lora.adapt(model, 2), pg.asarray([[3, 1, 4, 1, 5]])
    layer = model.model.layers[0].self_attn.v_proj
    assert len(model.parameters()) == 2 * len(adapters) == 14
    layer.up = pg.random.normal(layer.up.shape)
    merged.model.layers[0].self_attn.v_proj.weight += layer.correction()
    low, full = (pg.grad(lambda m: F.cross_entropy(m(tokens)[0], tokens[0]))(m) for m in (model, merged))
    name = "model.layers.0.self_attn.v_proj"
    dense = full[f"{name}.weight"].numpy()
    np.testing.assert_allclose(low[f"{name}.up"].numpy(), dense @ layer.down.numpy().T, atol=1e-5)
    np.testing.assert_allclose(low[f"{name}.down"].numpy(), layer.up.numpy().T @ dense, atol=1e-5)


def test_a_long_text_is_tokenized_whole_and_a_short_one_shortens_the_context():
    model, tokenizer = tiny_model("gpt2"), FastTokenizer(byte_level_tokenizer())
    Path("long.txt").write_text(TEXT * 60, newline="\n")
    Path("short.txt").write_text("a" * 200)
    long, short = (tokenized(read_text([Path(name)]), model, tokenizer, None) for name in ("long.txt", "short.txt"))
    assert long.tokens.windows(np.array([0]), len(long.tokens))[0].tolist() == tokenizer.encode(TEXT * 60)
    assert (long.context, short.context) == (128, 19)


def test_each_of_several_files_ends_with_the_end_token_and_one_alone_does_not():
    model, tokenizer = tiny_model("gpt2"), FastTokenizer(byte_level_tokenizer(), None, {"eos_token": "</s>"})

    def text_of(*names, tokenizer=tokenizer):
        corpus = tokenized(read_text(list(map(Path, names))), model, tokenizer, 2)
        return tokenizer.decode(whole(corpus.tokens))

    os.makedirs("notes/alone")
    files = {"a.txt": TEXT, "b.txt": "", "c.jsonl": '{"text": "record"}', "d.md": "page", "alone/e.txt": TEXT}
    for name, content in (files | {"alone/logo.png": "\0" * 99}).items():
        Path("notes", name).write_text(content, newline="\n")
    assert text_of("notes") == f"{TEXT}</s>record</s>page</s>{TEXT}</s>"
    assert text_of("text.txt", "notes/d.md") == f"{TEXT}</s>page</s>"
    assert text_of("text.txt") == text_of("notes/alone") == TEXT
    assert text_of("text.txt", "notes/d.md", tokenizer=FastTokenizer(byte_level_tokenizer())) == f"{TEXT}page"
    new_model = stored(Path("text.txt"), Path("notes/d.md"), tokenizer=tokenizer)
    assert tokenizer.decode(whole(new_model)) == f"{TEXT}page"


BAD_INPUTS = {
    "text.txt --lora 4": "Name one with --model",
    "text.txt --model base --lora 0": "1 or more",
    "text.txt --model base --lora 33": "at most 32",
    "text.txt --model base --width 128": "its own size",
    "text.txt --model base --context 401": "400 or less",
    "text.txt --model base --batch 2000000000": "smaller --batch or --context, or --lora",
    "text.txt --model base --out base": "would destroy",
    "text.txt --model base --out theirs": "would destroy theirs/tokenizer.json".replace("/", os.sep),
    "text.txt --model ./absent": "does not exist",
    "text.txt --model small": "knows only 100 tokens",
    "latin.txt --model base": "latin.txt is not UTF-8",
    "short.txt --model base": "it has 50 tokens",
}


@pytest.mark.parametrize("arguments", BAD_INPUTS)
def test_bad_input_gives_one_line_before_any_training_and_leaves_nothing(capsys, arguments):
    write_folder(Path("base"))
    write_folder(Path("small"), vocab_size=100)
    os.mkdir("theirs")
    for name, data in {"latin.txt": b"caf\xe9" * 99, "short.txt": b"x" * 50, "theirs/tokenizer.json": b"{}"}.items():
        Path(name).write_bytes(data)
    before = set(Path().rglob("*"))
    assert main(["train", "--device", "cpu", *arguments.split()]) != 0
    output, errors = capsys.readouterr()
    assert (output, len(errors.splitlines())) == ("", 1)
    assert BAD_INPUTS[arguments] in errors
    assert set(Path().rglob("*")) == before
