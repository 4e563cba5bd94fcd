"""Reading text, and splitting it for training."""

import gzip
import math

import numpy as np
import pytest

import parigrad as pg
from parigrad.training.corpus import Corpus
from parigrad.training.text import read_standard_library, read_text

PLAIN = "Grüße, 世界 🌍\n\n\tsecond line\n" * 500
ENCODINGS = [(mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), [*ENCODINGS, ("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")])
def test_text_reads_as_its_plain_twin(tmp_path, mark, encoding, line_end):
    (tmp_path / "a").write_bytes((mark + PLAIN.replace("\n", line_end)).encode(encoding))
    text = read_text([tmp_path / "a"])
    assert (text.data, text.not_utf8) == (PLAIN.encode(), [])


def test_a_folder_gives_its_text_in_order_once_without_binary_or_hidden_files(tmp_path):
    noise = np.random.default_rng(0).integers(1, 256, 4000, np.uint8).tobytes()
    files = {"b": b"2", "a": b"1", "c/d": b"3", ".git/config": b"hidden", ".env": b"hidden", "own": b"left out"}
    files |= {"noise": noise, "z.gz": gzip.compress(PLAIN.encode()), "ids": np.arange(200, dtype="<i2").tobytes()}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    text = read_text([tmp_path, tmp_path / "a"], leave_out=[tmp_path / "own"])
    assert (text.data, text.files, text.binary_files) == (b"123", 3, 3)


def test_an_unknown_encoding_keeps_its_bytes_and_is_reported(tmp_path):
    (tmp_path / "a").write_bytes(b"caf\xe9\r\n")
    text = read_text([tmp_path / "a"])
    assert (text.data, text.not_utf8) == (b"caf\xe9\n", [tmp_path / "a"])


def test_a_stray_zero_byte_does_not_make_text_binary(tmp_path):
    (tmp_path / "a").write_bytes(data := b"one\0two\n" + PLAIN.encode())
    assert read_text([tmp_path / "a"]).data == data


def test_truncated_utf16_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(PLAIN.encode("utf-16")[:-1])
    with pytest.raises(pg.FileError, match="broken UTF-16"):
        read_text([tmp_path / "a"])


def test_the_default_text_ends_in_a_fair_sample_of_itself():
    text = read_standard_library()
    assert b"class JSONDecoder" in text.data
    assert b"class Session(nodes." not in text.data  # Installed packages, such as pytest, are no part of it.
    corpus = Corpus(np.frombuffer(text.data, np.uint8), 128)
    seen, held = (np.bincount(part, minlength=256) / len(part) for part in (corpus.training, corpus.held_out))
    assert np.abs(seen - held).sum() / 2 < 0.05


def test_batches_repeat_and_never_reach_the_held_out_tenth():
    corpus = Corpus(np.arange(100), context=4)
    batch = corpus.batch(2000, seed=0, step=1)
    assert (batch.shape, batch.min(), batch.max()) == ((2000, 5), 0, 89)
    assert np.array_equal(batch, corpus.batch(2000, 0, 1))
    assert not np.array_equal(batch, corpus.batch(2000, 0, 2))
    assert not np.array_equal(batch, corpus.batch(2000, 1, 1))
    assert corpus.held_out_windows().tolist() == [[90, 91, 92, 93, 94], [94, 95, 96, 97, 98]]


def test_the_bigram_loss_of_a_markov_chain_is_its_entropy():
    tokens = np.cumsum(np.random.default_rng(0).integers(1, 3, 100_000)) % 4
    assert Corpus(tokens, 8).bigram_loss(4) == pytest.approx(math.log(2), abs=1e-3)
