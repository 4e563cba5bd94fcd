"""Real models from the hub against `transformers`, and folders that pass between it and parigrad."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import rwkv
import torch
import transformers
from model_folders import write_folder
from op_table import FULL
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

import parigrad as pg
from parigrad.cli.main import main
from parigrad.io.files import read_json
from parigrad.io.hub import locate
from parigrad.models import load
from parigrad.models.decoder import Sampling
from parigrad.models.generation import Generation
from parigrad.tokenizers.loading import read_tokenizer
from parigrad.tokenizers.world import FILE, WorldTokenizer

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"
TEXT = "It's 1,234.56 ¥ —  naïve\tcafe\u0301,\n\n\n日本語 🙂👩‍👩‍👧 <|endoftext|><|im_end|> ' n't . \r\n  end "


def on_the_hub(name):
    repository = locate(name)
    try:
        return repository, read_json(repository.get("config.json", ""))
    except pg.FileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_tokenizers_and_templates_agree(name):
    ours, theirs = read_tokenizer(*on_the_hub(name)), transformers.AutoTokenizer.from_pretrained(name)
    tokens = ours.encode(TEXT)
    assert tokens == theirs.encode(TEXT)
    stream = ours.stream()
    assert "".join(map(stream.add, tokens)) == ours.decode(tokens) == TEXT
    assert (ours.stop_tokens, ours.chat_template) == ({theirs.eos_token_id}, theirs.chat_template)
    if ours.chat_template:
        chat = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@pytest.mark.skipif(not FULL, reason="builds two tables of 65,529 pieces: PARIGRAD_TEST_FULL=1")
def test_the_world_tokenizer_agrees_with_rwkvs():
    path, text = Path(rwkv.__path__[0], FILE), TEXT + Path(__file__).read_text("utf-8")
    assert WorldTokenizer(path.read_text("utf-8")).encode(text) == TRIE_TOKENIZER(str(path)).encode(text)


@functools.cache
def greedy_reference(name):
    """The prompt with 64 more tokens, and the logits at each."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": PROMPT}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) if name == SMOL else PROMPT
    with torch.no_grad():
        tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=64, do_sample=False)
        return tokens.numpy(), model(tokens).logits.numpy()


@pytest.mark.skipif(not FULL, reason="downloads 800 MB, and takes minutes: PARIGRAD_TEST_FULL=1")
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_weights_give_the_same_logits_and_64_greedy_tokens(name, natively):
    if natively.startswith("webgpu") and "PARIGRAD_TEST_DEVICES" not in os.environ:
        pytest.skip("takes many minutes on a software driver: PARIGRAD_TEST_DEVICES=webgpu")
    on_the_hub(name)
    tokens, expected = greedy_reference(name)
    model, tokenizer = load(name)
    error = np.abs(model(pg.asarray(tokens)).numpy() - expected).max() / np.abs(expected).max()
    print(f"{name} on {natively}: error {error:.1e}")
    assert error < 1e-4
    generation = Generation(model, tokenizer, [PROMPT], 64, Sampling())
    assert len(list(generation.steps())) == 64
    assert generation.rows[0].prompt + generation.rows[0].tokens == tokens[0].tolist()


@pytest.mark.parametrize(("kind", "flags"), [("gpt2", []), ("llama", ["--lora", "2"])], ids=str)
def test_their_shards_are_fine_tuned_into_a_folder_that_gives_them_the_reported_loss(tmp_path, capsys, kind, flags):
    first, base, tuned = (str(tmp_path / name) for name in ("first", "base", "tuned"))
    write_folder(Path(first), kind, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 1})
    transformers.AutoModelForCausalLM.from_pretrained(first).bfloat16().save_pretrained(base, max_shard_size="20KB")
    transformers.PreTrainedTokenizerFast.from_pretrained(first).save_pretrained(base)
    assert Path(base, "model.safetensors.index.json").exists()
    (text := tmp_path / "text.txt").write_bytes(TEXT.encode().replace(b"\r", b"") * 20)
    job = "--context 16 --batch 8 --steps 10 --lr 0.02 --device cpu --json"
    assert main(["train", str(text), "--model", base, "--out", tuned, *job.split(), *flags]) == 0
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert last["val_loss"] < last["initial_val_loss"] - 0.05

    for folder, options, key in (base, {"dtype": torch.float32}, "initial_val_loss"), (tuned, {}, "val_loss"):
        model, notes = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        assert not any(notes.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = torch.tensor(tokenizer.encode(text.read_text("utf-8")))
        windows = tokens[len(tokens) * 9 // 10 :].unfold(0, 17, 16)
        assert last[key] == pytest.approx(model(windows, labels=windows).loss.item(), abs=1e-4)
        assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s>user\nhi</s>"
