"""A text is encoded once, and no trouble with the cache gives wrong tokens."""

import gzip
import hashlib
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from corpora import PLAIN, read, stored, whole

import parigrad as pg
from parigrad.cli import text_notes
from parigrad.cli.display import Display
from parigrad.data import token_cache, token_file
from parigrad.data.corpus import Corpus
from parigrad.data.encoding import Encoder
from parigrad.data.reading import Tally
from parigrad.data.text import token_folder
from parigrad.tokenizers.base import ByteTokenizer

DATA, TEXT, CACHE = PLAIN.encode(), Path("text.txt"), Path("cache/tokens")
DAY = 24 * 60 * 60
on_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's signals, limits, or removal of open files")


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    TEXT.write_bytes(DATA)


def is_encoded_anew(path=TEXT):
    """Also checks the tokens."""
    works = set()
    assert read(path, report=lambda work, *_: works.add(work)) == path.read_bytes()
    return "encoding" in works


def test_a_text_is_encoded_once_and_the_cache_is_no_part_of_it():
    assert [is_encoded_anew() for _ in range(3)] == [True, False, False]
    assert read(Path()) == read(Path()) == DATA


def test_a_changed_file_replaces_its_tokens_even_with_the_same_size_and_time():
    before = TEXT.stat()
    for word in (b"second", b"Second", b"SECOND"):
        TEXT.write_bytes(DATA.replace(b"second", word))
        os.utime(TEXT, ns=(before.st_atime_ns, before.st_mtime_ns) if os.name != "nt" else (0, time.time_ns()))
        assert is_encoded_anew()
    assert len(list(CACHE.glob("*.tokens"))) == 1


def test_a_folder_follows_its_files():
    assert read(Path()) == DATA
    Path("z.txt").write_bytes(b"new")
    assert read(Path()) == DATA + b"new"
    Path("z.txt").rename("a.txt")
    assert read(Path()) == b"new" + DATA


def test_the_same_files_under_other_rules_get_other_tokens():
    Path("a.json").write_text('{"text": "one", "title": "two"}')
    options = [{}, {"field": "title"}, {"version": 1}]
    expected = [b"one\n\n", b"two\n\n", Path("a.json").read_bytes()]
    assert [read(Path("a.json"), **x) for x in options * 2] == expected * 2


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


DAMAGE = {
    "emptied": lambda x: b"",
    "halved": lambda x: x[: len(x) // 2],
    "start lost": lambda x: x[9:],
    "grown": lambda x: x + b"\xff" * 9,
    "token": lambda x: flipped(x, 1000),
    "description": lambda x: flipped(x, x.rindex(b'"count": ') + 10),
    "last byte": lambda x: flipped(x, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_anew(damage):
    read(TEXT)
    (entry,) = CACHE.glob("*.tokens")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [is_encoded_anew(), is_encoded_anew()] == [True, False]


@pytest.mark.parametrize("obstacle", ["a file", "read-only"])
def test_a_cache_that_cannot_be_written_costs_only_time(obstacle):
    if obstacle == "a file":
        Path("cache").touch()
    else:
        CACHE.mkdir(0o500, parents=True)
        if os.access(CACHE, os.W_OK):
            pytest.skip("this user can write anywhere")
    assert [is_encoded_anew(), is_encoded_anew()] == [True, True]


def test_a_file_system_without_locks_still_caches(monkeypatch):
    def refuse(*_):
        raise NotImplementedError

    monkeypatch.setattr(token_cache, "_lock", refuse)
    assert [is_encoded_anew(), is_encoded_anew()] == [True, False]


@on_posix
def test_a_full_disk_is_an_error_that_leaves_no_draft():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(pg.FileError, match="Free some space, or set PARIGRAD_CACHE_DIR"):
            read(TEXT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.suffix for path in CACHE.iterdir()} <= {".lock"}


@on_posix
def test_tokens_in_use_outlive_their_entry_but_not_its_truncation():
    tokens = stored(TEXT)
    (entry,) = CACHE.glob("*.tokens")
    with entry.open("r+b") as file:
        entry.unlink()
        assert whole(tokens).tobytes() == DATA
        file.truncate(10)
    with pytest.raises(pg.FileError, match="cut short while in use"):
        next(Corpus(tokens, 8).batches(2, 0, range(9)))


STALLED_ENCODER = """
import sys
from pathlib import Path
from parigrad.tokenizers.base import ByteTokenizer
from parigrad.data.text import read_text
from parigrad.data.token_cache import encoded
report = lambda work, *_: (print(work, flush=True), sys.stdin.read())
print(encoded(read_text([Path("text.txt")]), ByteTokenizer(), report).fingerprint)
"""


@on_posix
@pytest.mark.parametrize("is_killed", [False, True], ids=["finishes", "is killed"])
def test_others_wait_for_a_process_that_encodes_and_one_takes_over_if_it_dies(is_killed):
    def fingerprint(waits):
        works = set()
        tokens = stored(TEXT, report=lambda work, *_: (works.add(work), work == "waiting" and waits.set()))
        return tokens.fingerprint, "encoding" in works

    pipes, events = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, [Event() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool, subprocess.Popen([sys.executable, "-c", STALLED_ENCODER], **pipes) as first:
        assert first.stdout.readline() == "encoding\n"
        results = pool.map(fingerprint, events)
        assert all(event.wait(60) for event in events)
        if is_killed:
            first.send_signal(signal.SIGKILL)
        output = first.communicate(timeout=60)[0]
        fingerprints, encodings = zip(*results, strict=True)
    assert {*fingerprints, *([] if is_killed else output.split()[-1:])} == {hashlib.sha256(DATA).hexdigest()}
    assert sum(encodings) == is_killed
    assert list(CACHE.glob("*.draft")) == []


def test_entries_go_when_long_unused_or_beyond_the_bound_and_so_do_abandoned_drafts(monkeypatch):
    monkeypatch.setattr(token_cache, "_MAX_BYTES", 350)
    CACHE.mkdir(parents=True)
    days = {"a.tokens": 0, "b.tokens": 2, "c.tokens": 3, "d.tokens": 4, "d.lock": 4, "e.1234.draft": 0}
    for name, age in days.items():
        (CACHE / name).write_bytes(bytes(100))
        os.utime(CACHE / name, (time.time() - age * DAY,) * 2)
    read(TEXT)
    assert [name for name in days if (CACHE / name).exists()] == ["a.tokens", "b.tokens", "c.tokens"]
    monkeypatch.setattr(token_cache, "_MAX_BYTES", 2**40)
    for path in (CACHE / "c.tokens", *CACHE.glob("*.lock")):
        os.utime(path, (time.time() - 31 * DAY,) * 2)
    TEXT.write_bytes(b"changed")
    read(TEXT)
    assert [name for name in days if (CACHE / name).exists()] == ["a.tokens", "b.tokens"]


def test_only_a_long_encoding_shows_progress(monkeypatch, capsys):
    read(TEXT, report=text_notes.EncodingProgress(Display(as_json=False)))
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(text_notes, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(text_notes, "_MAX_PAUSE_SECONDS", 0)
    size = Path("long.gz").write_bytes(gzip.compress(DATA, 0)) / 1024
    read(Path("long.gz"), report=text_notes.EncodingProgress(Display(as_json=True)))
    output, notes = capsys.readouterr()
    assert (output, notes.splitlines()[-1]) == ("", f"encoding  {size:.1f} KiB of {size:.1f} KiB, 0 s left")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_a_long_text_is_never_held(name):
    words = b"words " * 1000
    line = {"a.txt": words, "a.jsonl": b'{"text": "%s"}\n' % words, "a.csv": b'"%s"\n' % words}[name]
    Path(name).write_bytes(b"text\n" * (name == "a.csv") + line * 8000)
    tracemalloc.start()
    try:
        corpus = Corpus(stored(Path(name)), 8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(corpus.tokens) >= 48_000_000 > 3 * peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_leave_nothing_mapped():
    corpus = Corpus(stored(TEXT), 8)
    kept = [*corpus.batches(20, 0, range(3)), corpus.held_out_windows(), corpus.held_out_start(5)]
    assert np.isfinite(corpus.bigram_loss(256)) and len(kept) == 5
    assert str(CACHE.resolve()) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["a.md", "a.jsonl"])
def test_a_run_of_version_1_finds_its_tokens_under_the_names_of_that_version(tmp_path, name):
    (path := tmp_path / name).write_bytes(bytes(99))  # Which gives no text now.
    real, status, encoder = os.path.realpath(path), path.stat(), Encoder(ByteTokenizer())
    fields = ["text"] * name.endswith("l")
    file = real, True, next(iter(fields), None), status.st_ino, 99, (status.st_mtime_ns, status.st_ctime_ns)
    identity, entry = (
        hashlib.sha256(ascii(x).encode()).hexdigest() for x in (file, (1, [real], fields, encoder.identity))
    )
    token_folder().mkdir(parents=True, exist_ok=True)
    with (token_folder() / f"{entry[:32]}.tokens").open("wb") as cached:
        token_file.write(
            cached, [np.frombuffer(b"kept", np.uint8)], encoder.dtype, Tally(), f"1 {identity} {encoder.identity}"
        )
    assert read(path, version=1) == b"kept"
