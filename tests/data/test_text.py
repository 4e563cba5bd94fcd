"""Reading text, and splitting it for training."""

import gzip
import hashlib
import json
import math
import os
import threading
from collections import Counter
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from corpora import PLAIN, read, stored, whole
from numpy.lib.stride_tricks import sliding_window_view

import parigrad as pg
from parigrad.data import decoding, formats
from parigrad.data.corpus import Corpus
from parigrad.data.text import read_standard_library
from parigrad.data.token_cache import encoded
from parigrad.tokenizers.base import ByteTokenizer

ENCODINGS = [(mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")]


@pytest.fixture
def small_chunks(monkeypatch):
    """Their edges fall inside characters, and between CR and LF."""
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 7)


def as_lines(*texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), [*ENCODINGS, ("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")])
def test_text_reads_as_its_plain_twin(tmp_path, small_chunks, mark, encoding, line_end):
    text = PLAIN.replace("\n", line_end)
    lines = (json.dumps({"text": text[: len(text) // 5]}, ensure_ascii=False) + line_end) * 5
    for name, content in {"a": text, "b.jsonl": lines}.items():
        (tmp_path / name).write_bytes(data := (mark + content).encode(encoding))
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data[:99]) + gzip.compress(data[99:]))
    tokens = stored(tmp_path)
    twin = (PLAIN * 2 + "\n\n" + (PLAIN[: len(PLAIN) // 5] + "\n\n") * 10).encode()
    assert (whole(tokens).tobytes(), tokens.tally.not_utf8) == (twin, 0)
    assert Corpus(tokens, 8).fingerprint == hashlib.sha256(twin).hexdigest()


def test_a_folder_gives_its_text_in_order_once_without_binary_or_hidden_files(tmp_path):
    noise = np.random.default_rng(0).integers(1, 256, 4000, np.uint8).tobytes()
    files = {"b": b"2", "a": b"1", "c/d": b"4", ".git/config": b"hidden", ".env": b"hidden", "own": b"left out"}
    files |= {"noise": noise, "noise.gz": gzip.compress(noise), "ids": np.arange(200, dtype="<i2").tobytes()}
    files |= {
        "messages.mo": b"\xde\x12\x04\x95" + np.arange(32, 72, dtype="<i4").tobytes() + b"Words in a catalogue" * 300
    }
    files |= {"z.gz": gzip.compress(b"3"), "c/run/checkpoints/state.json": b"left out"}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(data)
    tokens = stored(tmp_path, tmp_path / "a", leave_out=[tmp_path / "own", tmp_path / "c/run", tmp_path])
    assert (whole(tokens).tobytes(), tokens.tally.files, tokens.tally.binary_files) == (b"1234", 4, 4)


def test_an_unknown_encoding_keeps_its_bytes_and_is_reported(tmp_path):
    (tmp_path / "a").write_bytes(PLAIN.encode() + b"caf\xe9\r\n")
    tokens = stored(tmp_path / "a")
    assert (whole(tokens).tobytes(), tokens.tally.not_utf8) == (PLAIN.encode() + b"caf\xe9\n", 1)


@pytest.mark.parametrize("start", [b"one\0two\n", b"a\0"])
def test_a_stray_zero_byte_does_not_make_text_binary(tmp_path, start):
    (tmp_path / "a").write_bytes(data := start + PLAIN.encode())
    assert read(tmp_path / "a") == data


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "line",
    ["“Hello,” she said.\n", "Привет, мир\n", "नमस्ते दुनिया\n", "你好，世界。\n", "┌─┐ │a│ {[(;)]}\n", "x" + "🌍🌍 " * 3],
    ids=["quote", "Russian", "Hindi", "Chinese", "symbols", "emoji"],
)
def test_utf16_without_a_mark_may_start_with_any_character(tmp_path, line, encoding, version):
    for shift in range(3):  # The head that is judged may end within a character.
        (tmp_path / "a.md").write_bytes((text := line + " " * shift + line * 900).encode(encoding))
        (tmp_path / "b.md").write_text("words")
        assert read(tmp_path, version=version) == text.encode() + b"words"


@pytest.mark.parametrize("name", ["a.TXT", "a.md"])
@pytest.mark.parametrize("data", [("Приветмир" * 99).encode("utf-16-le"), bytes(99)], ids=["no ASCII", "zeros"])
def test_an_encoding_that_cannot_be_told_is_an_error_for_a_file_that_is_named_or_named_as_text(tmp_path, data, name):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "b.txt").write_text("words")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(pg.FileError, match=f"{name} is not text, or its encoding cannot be told.*in UTF-8"):
            read(path)


def test_truncated_utf16_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(PLAIN.encode("utf-16")[:-1])
    with pytest.raises(pg.FileError, match="broken UTF-16 .*Save it as UTF-8"):
        read(tmp_path / "a")


@pytest.mark.parametrize("damage", [lambda x: x[:-20], lambda x: x[:-6] + b"oops" + x[-2:], lambda x: x[:30] + x[33:]])
def test_damaged_gzip_is_named_even_in_a_folder(tmp_path, damage):
    (tmp_path / "a.gz").write_bytes(damage(gzip.compress(PLAIN.encode())))
    with pytest.raises(pg.FileError, match=r"a\.gz is damaged gzip"):
        read(tmp_path)


def test_json_lines_give_their_field_as_documents(tmp_path):
    rng, others = np.random.default_rng(0), {"id": -1.5e9, "in": [{"body": 'a\\"'}, [], {}, None, True], '"': "}"}
    texts = ["".join(rng.choice(list('ab "\\/\n\t\u2028é🌍u'), size)) for size in (1, 12, 700, 9000)]
    lines = [json.dumps(others | {"body": x, "z": 0}, ensure_ascii=ascii) for x in texts for ascii in (True, False)]
    lines += ["", "  ", '\ufeff{"body": ""}', r'{ "b\u006fdy" : "\ufeffhalf \ud83c\r\n" } ']
    (tmp_path / "a.NDJSON").write_bytes("\n".join(lines).encode())
    expected = "".join(2 * (text + "\n\n") for text in texts) + "half \ufffd\n\n\n"
    assert read(tmp_path, field="body").decode() == expected


BAD_LINES = {
    b'{"text": "cut short': "is not one JSON object",
    b'{"text": "cut short\\': "is not one JSON object",
    b'{"text": "bad \\x escape"}': "is not one JSON object",
    b'{"text": "a"} {"text": "b"}': "is not one JSON object",
    b'{"id": [1, oops], "text": "a"}': "is not one JSON object",
    b'["text", "in a list"]': "is not one JSON object",
    b'{"id": ' + b"[" * 5000: "is not one JSON object",
    b'{"body": "some text"}': "has no field 'text', only \\['body'\\]",
    b'{"text": null, "id": 1}': "'text' is not a string",
    b'{"text": "caf\xe9 au lait"}': "is not UTF-8",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: ascii(line[:30]))
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(as_lines("the first").encode() + b"\n" + line + b"\n" + as_lines("z").encode())
    with pytest.raises(pg.FileError, match=rf"a\.jsonl, line 3:? {BAD_LINES[line]}"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("before", [0, 1])
def test_a_record_past_the_limit_is_an_error_with_the_cure(tmp_path, monkeypatch, name, before):
    def write(length):
        texts = ["first"] * before + ["x" * (length - (name != "a.csv") * len('{"text": ""}')), "last"]
        (tmp_path / name).write_text("\n".join(["text", *texts]) if name == "a.csv" else as_lines(*texts))
        return "".join(text + "\n\n" for text in texts).encode()

    monkeypatch.setattr(formats, "MAX_RECORD", 20_000)
    assert write(20_000) == read(tmp_path / name)
    for length in (20_001, 90_000):
        write(length)
        with pytest.raises(pg.FileError, match="longer than 20,000 characters.*Split it"):
            read(tmp_path / name)


def test_other_records_are_skipped_and_counted_only_beside_text_in_a_folder(tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(pg.FileError, match="line 1 has no field 'text'"):
        read(tmp_path)
    (tmp_path / "a").write_text("words")
    assert (read(tmp_path), stored(tmp_path).tally.other_records) == (b"words", 1)
    with pytest.raises(pg.FileError, match="line 1 has no field 'text'"):
        read(tmp_path / "a", log)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes among its files")
def test_a_pipe_is_read_anew_each_time(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    cases = [(b"one", None, b"one"), (gzip.compress(b"two"), None, b"two"), (b'{"a": "three"}', "a", b"three\n\n")]
    for data, field, expected in cases:
        threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
        assert read(pipe, field=field) == expected


def test_the_default_text_ends_in_a_fair_sample_of_itself():
    tokens = whole(encoded(read_standard_library(), ByteTokenizer()))
    assert b"class JSONDecoder" in tokens.tobytes()
    assert b"class Session(nodes." not in tokens.tobytes()  # Installed packages, such as pytest, are no part of it.
    seen, held = (np.bincount(part, minlength=256) / len(part) for part in np.split(tokens, [len(tokens) * 9 // 10]))
    assert np.abs(seen - held).sum() / 2 < 0.05


def test_batches_repeat_and_never_reach_the_held_out_tenth():
    corpus = Corpus(np.arange(100), context=4)
    batch = corpus.batch(2000, seed=0, step=1)
    assert (batch.shape, batch.min(), batch.max()) == ((2000, 5), 0, 89)
    assert np.array_equal(batch, corpus.batch(2000, 0, 1))
    assert not np.array_equal(batch, corpus.batch(2000, 0, 2))
    assert not np.array_equal(batch, corpus.batch(2000, 1, 1))
    assert corpus.held_out_windows().tolist() == [[90, 91, 92, 93, 94], [94, 95, 96, 97, 98]]


def test_prefetched_rows_are_those_of_the_text_and_closing_ends_the_thread(tmp_path):
    (tmp_path / "a").write_bytes(data := PLAIN.encode())
    windows = sliding_window_view(np.frombuffer(data[: len(data) * 9 // 10], np.uint8), 9)
    with closing(Corpus(stored(tmp_path), 8).batches(40, 7, range(5, 10**12), slice(10, 30))) as batches:
        for step, batch in zip(range(5, 15), batches, strict=False):
            starts = np.random.default_rng([7, step]).integers(len(windows), size=40)
            assert np.array_equal(batch, windows[starts[10:30]])
        readers = [thread for thread in threading.enumerate() if thread.name.startswith("parigrad-corpus")]
    for reader in readers:
        reader.join(60)
    assert readers and not any(reader.is_alive() for reader in readers)


@pytest.mark.parametrize("chunk", [1 << 18, 300], ids=["whole", "sampled"])
def test_the_bigram_loss_of_a_markov_chain_is_its_entropy(monkeypatch, chunk):
    monkeypatch.setattr("parigrad.data.corpus._COUNTING_CHUNK", chunk)
    tokens = np.cumsum(np.random.default_rng(0).integers(1, 3, 100_000)) % 4
    assert Corpus(tokens, 8).bigram_loss(4) == pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.parametrize("vocabulary", [256, 1_000_000])
def test_the_bigram_loss_is_that_of_counting_by_hand_for_any_vocabulary(monkeypatch, vocabulary):
    monkeypatch.setattr("parigrad.data.corpus._COUNTING_CHUNK", 100)
    tokens = vocabulary - np.random.default_rng(0).integers(1, 30, 1010).astype(np.uint32)
    pairs, firsts = Counter(pairwise(tokens[:909])), Counter(tokens[:908])
    losses = [-math.log((pairs[a, b] + 25.6 / vocabulary) / (firsts[a] + 25.6)) for a, b in pairwise(tokens[909:])]
    assert Corpus(tokens, 10).bigram_loss(vocabulary) == pytest.approx(np.mean(losses))
