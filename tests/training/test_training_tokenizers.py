"""`parigrad train --tokenizer`, and text through a tokenizer."""

import json
import os
from pathlib import Path

import pytest
from corpora import PLAIN, stored, whole
from model_folders import byte_level_tokenizer, write_folder
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers, processors

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.cli.main import main
from parigrad.data import decoding, encoding
from parigrad.models import load
from parigrad.training.tokenizer_choice import chosen_tokenizer

TEXT = "the quick brown fox jumps over the lazy dog, and then the dog wakes.\n" * 40
JOB = "train --layers 1 --width 32 --heads 2 --context 16 --batch 8 --steps 30 --lr 0.02 --device cpu --json --out out"


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, newline="\n")


@pytest.fixture
def bpe():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT, PLAIN], 330, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("bpe.json")
    return Tokenizer.from_file("bpe.json")


def last_record(capsys, command):
    status, (output, errors) = main(command.split()), capsys.readouterr()
    assert status == 0, errors
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("kind", ["gpt", pytest.param("rwkv7", marks=pytest.mark.sampled(0, on=(None,)))])
def test_a_new_model_follows_its_tokenizer_and_its_folder_loads(bpe, capsys, whole_sample, kind):
    last = last_record(capsys, f"{JOB} text.txt --model {kind} --tokenizer bpe.json")
    assert last["val_loss"] < 1 and last["sample"].count(" the ") > 3
    os.remove("bpe.json")
    model, tokenizer = load("out", "cpu")
    tokens = bpe.encode(TEXT).ids
    assert (model.vocabulary, tokenizer.encode(TEXT), tokenizer.stop_tokens) == (bpe.get_vocab_size(), tokens, {0})
    held = pg.asarray(tokens[len(tokens) * 9 // 10 :], device="cpu")
    count = (len(held) - 1) // 16 * 16
    loss = F.cross_entropy(model(held[:count].reshape(-1, 16)).reshape(count, -1), held[1 : count + 1]).item()
    assert last["val_loss"] == pytest.approx(loss, abs=1e-5)
    assert last_record(capsys, "generate out the --temperature 0 --max-tokens 4 --device cpu --json")["text"] in TEXT
    tuned = last_record(
        capsys, "train text.txt --model out --out out --overwrite --context 16 --steps 1 --batch 8 --device cpu --json"
    )
    assert tuned["initial_val_loss"] == pytest.approx(loss, abs=1e-5)
    assert load("out", "cpu")[1].encode(TEXT) == tokens


@pytest.mark.parametrize("separator", ["\n", " ", "。"])
def test_pieces_give_the_tokens_of_the_whole_text(bpe, monkeypatch, separator):
    for name, size in {"_MIN_PIECE": 20, "_MAX_PIECE": 90, "_BATCH": 200}.items():
        monkeypatch.setattr(encoding, name, size)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 7)
    Path("text.txt").write_text(text := separator.join((TEXT + PLAIN).split()), encoding="utf-16")
    assert whole(stored(Path("text.txt"), tokenizer=chosen_tokenizer("bpe.json"))).tolist() == bpe.encode(text).ids


def test_documents_end_with_the_end_token_or_else_a_blank_line(bpe):
    Path("a.jsonl").write_text('{"text": "the fox"}\n{"text": ""}\n{"text": "the dog"}\n')
    tokens = whole(stored(Path("a.jsonl"), tokenizer=chosen_tokenizer("bpe.json"))).tolist()
    assert tokens == bpe.encode("the fox<|endoftext|>the dog<|endoftext|>").ids
    endless = Tokenizer.from_str(bpe.to_str().replace("<|endoftext|>", "<other>"))
    endless.save("bpe.json")
    tokens = whole(stored(Path("a.jsonl"), tokenizer=chosen_tokenizer("bpe.json"))).tolist()
    assert tokens == endless.encode("the fox\n\nthe dog\n\n").ids


@pytest.mark.parametrize("source", ["base", "base/tokenizer.json"])
def test_a_new_model_is_prompted_as_it_was_trained(source):
    write_folder(Path("base"))
    backend = byte_level_tokenizer()
    plain = backend.encode("hi").ids
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    backend.save("base/tokenizer.json")
    tokenizer = chosen_tokenizer(source)
    assert (tokenizer.encode("hi"), tokenizer.chat_template, tokenizer.stop_tokens) == (plain, None, {257})


def test_a_vocabulary_with_gaps_keeps_its_large_tokens():
    backend = Tokenizer(models.WordLevel({"other": 0, "the": 70_000}, "other"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save("gaps.json")
    tokenizer = chosen_tokenizer("gaps.json")
    tokens = whole(stored(Path("text.txt"), tokenizer=tokenizer))
    assert (tokenizer.vocabulary, tokens.tolist()) == (70_001, backend.encode(TEXT).ids)


BAD_INPUTS = {
    "text.txt --tokenizer absent.json": "no tokenizer's file 'absent.json'",
    "text.txt --tokenizer ./absent": "does not exist",
    "text.txt --tokenizer text.txt": "not a whole tokenizer",
    "text.txt --tokenizer .": "has no tokenizer.json",
    "text.txt --tokenizer few.json": "cannot encode the text",
    "text.txt --tokenizer bpe.json --model .": "a stored model has its own",
    "latin.txt --tokenizer bpe.json": "latin.txt is not UTF-8",
    "text.txt --text-field body": "is for JSON lines",
    "--text-field body": "is for JSON lines",
    "a.jsonl --text-field body": "a.jsonl, line 1 has no field 'body', only ['text']",
}


@pytest.mark.parametrize("arguments", BAD_INPUTS)
def test_bad_input_gives_one_line_before_any_training_and_leaves_nothing(bpe, capsys, arguments):
    Tokenizer(models.WordLevel({"a": 0}, "unknown")).save("few.json")
    Path("latin.txt").write_bytes(b"caf\xe9" * 99)
    Path("a.jsonl").write_text(json.dumps({"text": TEXT}))
    before = set(Path().rglob("*"))
    assert main(["train", "--device", "cpu", *arguments.split()]) != 0
    output, errors = capsys.readouterr()
    assert (output, len(errors.splitlines())) == ("", 1)
    assert BAD_INPUTS[arguments] in errors
    assert set(Path().rglob("*")) == before
