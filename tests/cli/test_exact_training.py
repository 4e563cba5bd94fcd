"""`parigrad train --exact` ends with stored hashes, which any machine must reproduce."""

import json
import os
import subprocess
import sys

import pytest
from devices import require
from exact_mode import other_machines
from op_table import FULL

import parigrad as pg
from parigrad.cli.main import main
from parigrad.core import host

# Large enough that the gradients' products and sums are cut into chunks.
SIZES = ["--layers", "1", "--width", "48", "--heads", "2", "--context", "40", "--batch", "41", "--steps", "3"]
# A change to an op's arithmetic, an initializer or the recipe changes them. A change of machine must not.
HASHES = {
    ("gpt", "float32"): "e92b8a2ec680ceb35d69d0f145a80c3569268769c2393be4929c958965db3e4a",
    ("rwkv7", "float32"): "b63e1ba01a953a4133d361d2870e3f336a12a8215b45f89a4a62701aef564aab",
    ("gpt", "bfloat16"): "15125f03c5eb200bf3a07bae24328049e9c0ec39c8f1146b32f742b0b6db0496",
    ("rwkv7", "bfloat16"): "6a4865a6d5da98c0937e87cf4fc2fe5e3089002e0b1df1f5e8be395ebf142d5f",
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)), newline="\n")
    monkeypatch.setattr("parigrad.training.run._SAMPLE_BYTES", 0)
    return ["train", "text.txt", "--exact", "--json", *SIZES]


def weights_hash(output):
    return json.loads(output.splitlines()[-1])["weights_sha256"]


@pytest.mark.parametrize(("model", "dtype"), list(HASHES)[: 4 if FULL else 2])
def test_training_ends_with_the_stored_hash(model, dtype, command, capsys):
    for name, machine in [("cpu", pg.default_device("cpu")), *other_machines()]:
        if FULL or name != "narrow processor":
            with machine:
                assert main([*command, "--model", model, "--dtype", dtype]) == 0
            assert weights_hash(capsys.readouterr().out) == HASHES[model, dtype], name


@pytest.mark.parametrize(
    ("model", "vectors", "threads"), [("gpt", "128", "3"), *[("rwkv7", "256", "1"), ("gpt", "sse2", "2")] * FULL]
)
def test_other_vectors_and_threads_give_it_too(model, vectors, threads, command):
    if vectors not in host.instruction_sets():
        pytest.skip(f"this processor has no {vectors} vectors")
    settings = {"PARIGRAD_CPU_VECTORS": vectors, "PARIGRAD_NUM_THREADS": threads}
    arguments = [sys.executable, "-m", "parigrad", *command, "--model", model, "--device", "cpu"]
    result = subprocess.run(arguments, env=os.environ | settings, capture_output=True, text=True, check=True)
    assert weights_hash(result.stdout) == HASHES[model, "float32"]


def test_webgpu_is_refused_before_anything_is_written(command, capsys, tmp_path):
    with require("webgpu"):
        assert main(command) != 0
    assert "exact mode is not possible on webgpu" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
