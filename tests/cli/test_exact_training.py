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
SIZES = ["--layers", "1", "--width", "48", "--heads", "2", "--context", "40", "--batch", "53", "--steps", "3"]
# A change to an op's arithmetic, an initializer or the recipe changes them. A change of machine must not.
HASHES = {
    ("gpt", "float32"): "8d4adf24eb85a7e23342ae5625dcf050d70919073828f39401c4dc7554158eb4",
    ("rwkv7", "float32"): "3e1ad95fdf0ba03aa6904b9422dffa7ba3b09efebaad854d4a984cf0c67441fe",
    ("gpt", "bfloat16"): "2d8ace5c9ec65276fce1d380a72846aa3e4bf30c2188b049e7b1952c9b1587d3",
    ("rwkv7", "bfloat16"): "dc71ed4542aa949fb432ee61372d4ba40c961124987424d0227ab828bcbb185e",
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
