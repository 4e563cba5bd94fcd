"""The kernel cache on disk: processes share it, and any trouble with it costs only time."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import pytest
from devices import is_webgpu
from full_disk import files_limited_to

from parigrad.backends import disk_cache
from parigrad.backends.cpu.jit import Jit
from parigrad.core import host

NOBODY = 65534
# Prints the bits of a few training steps, and how many modules had to be compiled.
TRAINING = """
import hashlib
import parigrad as pg
from parigrad.backends import disk_cache
write, builds = disk_cache._write, []
disk_cache._write = lambda *arguments: builds.append(1) or write(*arguments)
model, x = pg.nn.Linear(16, 8), pg.arange(64.0).reshape(4, 16) / 64
model.load_state_dict({"weight": pg.sin(pg.arange(128.0)).reshape(8, 16), "bias": pg.zeros(8)})
trainer = pg.Trainer(model, lambda model, x: (model(x) ** 2).mean())
losses = [trainer.step(x).loss for _ in range(3)]
assert losses[2] < losses[0]
print(hashlib.sha256(model.weight.numpy().tobytes()).hexdigest(), len(builds))
"""
# Needs only the one file, so that it starts at once. The cache is so small that each trims it under the others.
CONTENDER = """
import runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
cached.__globals__["_MAX_BYTES"] = 200_000
print(flush=True), sys.stdin.readline()
for turn in range(300):
    code = bytes([number := turn * int(sys.argv[2]) % 11]) * 40_000
    assert cached(str(number), lambda: code) == code
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PARIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("it was compiled again")


def test_cached_code_is_built_once_for_each_key(cache):
    assert [disk_cache.cached("a", lambda: b"1"), disk_cache.cached("a", never)] == [b"1", b"1"]
    assert disk_cache.cached("b", lambda: b"2") == b"2"


def of_another_key(entry):
    disk_cache.cached("other", lambda: b"other")
    (other,) = set(entry.parent.iterdir()) - {entry}
    other.replace(entry)


DAMAGE = {
    "truncated": lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
    "empty": lambda entry: entry.write_bytes(b""),
    "changed": lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"!"),
    "zeroed": lambda entry: entry.write_bytes(bytes(entry.stat().st_size)),
    "foreign": of_another_key,
    "huge": lambda entry: os.truncate(entry, 1 << 36),  # Sparse.
    "a pipe": lambda entry: entry.unlink() or os.mkfifo(entry),
    "a dead link": lambda entry: entry.unlink() or entry.symlink_to(entry.with_name("gone")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again_and_replaced(cache, damage):
    disk_cache.cached("key", lambda: b"first")
    (entry,) = cache.iterdir()
    DAMAGE[damage](entry)
    assert [disk_cache.cached("key", lambda: b"second"), disk_cache.cached("key", never)] == [b"second"] * 2
    assert list(cache.iterdir()) == [entry]


def test_a_file_for_the_folder_or_a_folder_for_an_entry_costs_only_time(cache):
    cache.write_text("a file where the folder should be")
    assert disk_cache.cached("key", lambda: b"code") == b"code"
    cache.unlink()
    disk_cache.cached("key", lambda: b"code")
    (entry,) = cache.iterdir()
    entry.unlink()
    entry.mkdir()
    assert disk_cache.cached("key", lambda: b"again") == b"again"
    assert list(cache.iterdir()) == [entry]


def test_a_full_disk_leaves_no_draft_and_keeps_earlier_entries(cache):
    disk_cache.cached("old", lambda: b"old")
    before = list(cache.iterdir())
    with files_limited_to(100):
        assert disk_cache.cached("new", lambda: bytes(1000)) == bytes(1000)
        assert disk_cache.cached("old", never) == b"old"
    assert list(cache.iterdir()) == before


@contextmanager
def read_only(folder):
    """Root may write anywhere, so it stands down meanwhile."""
    for entry in folder.iterdir():
        entry.chmod(0o444)
    folder.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


def test_a_read_only_folder_serves_what_it_has_and_the_rest_is_compiled(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # Only its owner may enter `tmp_path`.
        monkeypatch.setenv("PARIGRAD_CACHE_DIR", name)
        jit = Jit(host.instruction_set())
        disk_cache.cached("old", lambda: b"old")
        with read_only(Path(name)):
            assert disk_cache.cached("old", never) == b"old"
            library = jit.load("define i32 @answer() { ret i32 42 }", ["answer"])
        assert ctypes.CFUNCTYPE(ctypes.c_int32)(library.addresses[0])() == 42
        assert len(os.listdir(name)) == 1


@pytest.mark.parametrize("raises", [True, False], ids=["platformdirs raises", "it leaves a tilde"])
def test_a_user_with_no_home_gets_a_cache_for_the_process(raises, monkeypatch, tmp_path):
    def homeless(name):
        if raises:
            raise RuntimeError("could not determine the home directory")
        return f"~/.cache/{name}"

    monkeypatch.delenv("PARIGRAD_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", homeless)
    monkeypatch.chdir(tmp_path)
    assert [disk_cache.cached("key", lambda: b"code"), disk_cache.cached("key", never)] == [b"code"] * 2
    assert list(tmp_path.iterdir()) == []


def test_the_cache_drops_what_was_used_longest_ago_and_nothing_that_is_not_its_own(cache, monkeypatch):
    cache.mkdir()
    entries = [cache / f"{age:064}.kernel" for age in range(4)]
    for age, entry in enumerate([*entries, cache / "mine.kernel"]):
        entry.write_bytes(bytes(100))
        os.utime(entry, (1000 - age, 1000 - age))
    (cache / f"{9:064}.kernel").symlink_to("gone")  # As an entry that another process drops just now.
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 250)
    disk_cache.cached("key", lambda: b"code")
    assert [entry.exists() for entry in entries] == [True, True, False, False]
    assert disk_cache.cached("key", never) == b"code"
    for number in range(20):
        disk_cache.cached(str(number), lambda: bytes(68))
    assert len([entry for entry in cache.iterdir() if entry.exists()]) <= 4 and (cache / "mine.kernel").exists()


def test_small_writes_seldom_look_through_the_folder(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(disk_cache, "_trim", looks.append)
    for number in range(20):  # As twenty processes that each start and write one entry.
        monkeypatch.setenv("PARIGRAD_CACHE_DIR", str(tmp_path / str(number)))
        disk_cache.store("key", b"code")
    assert len(looks) <= 1


def test_processes_that_write_read_and_trim_at_once_get_whole_entries(cache):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    others = [subprocess.Popen([sys.executable, "-c", CONTENDER, disk_cache.__file__, n], **pipes) for n in "113"]
    for other in others:
        other.stdout.readline()
    for other in others:
        other.stdin.close()
        other.stdout.close()
    assert [other.wait() for other in others] == [0, 0, 0]
    assert {entry.stat().st_size for entry in cache.iterdir()} == {32 + 40_000}


def test_training_has_the_same_bits_from_a_shared_a_warm_and_a_damaged_cache(device, cache):
    if is_webgpu(device):
        pytest.skip("its driver keeps the machine code")

    def train(processes):
        command, environment = [sys.executable, "-c", TRAINING], os.environ | {"PARIGRAD_DEVICE": device}
        started = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(processes)]
        printed = [process.communicate()[0].split() for process in started]
        assert [process.returncode for process in started] == [0] * processes
        return [(bits, int(builds)) for bits, builds in printed]

    (bits, _), (other_bits, _) = train(2)
    entries = sorted(cache.iterdir())
    assert bits == other_bits and len(entries) > 1
    assert train(1) == [(bits, 0)]
    for number, entry in enumerate(entries):
        DAMAGE["truncated" if number % 2 else "zeroed"](entry)
    ((last_bits, builds),) = train(1)
    assert last_bits == bits and builds >= len(entries) and sorted(cache.iterdir()) == entries


def test_cuda_code_is_kept_by_architecture_and_mended(cache):
    pytest.importorskip("cuda.bindings")
    from parigrad.backends.cuda.compiler import compile_source

    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    code = compile_source(source, "sm_90")
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    DAMAGE["changed"](entry)
    assert compile_source(source, "sm_90") == code and entry.read_bytes() == whole
    assert compile_source(source, "sm_80") != code
