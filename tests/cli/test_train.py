"""`parigrad train`, as its users meet it."""

import hashlib
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from devices import require

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.cli.curve import loss_curve
from parigrad.cli.display import printable
from parigrad.cli.main import main
from parigrad.models import GPT, RWKV7, GPTConfig, RWKV7Config
from parigrad.training.run import Run

TINY = ["--layers", "1", "--width", "32", "--heads", "2", "--context", "16", "--batch", "8"]
TEXT = "the quick brown fox jumps over the lazy dog, and then the dog wakes.\n" * 40


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, newline="\n")


@pytest.fixture
def train(capsys, whole_sample):
    """Runs a tiny job, and gives its status, output and errors."""
    return lambda *arguments: (main(["train", *TINY, "--steps", "3", *arguments]), *capsys.readouterr())


@pytest.fixture
def records(train):
    def run(*arguments):
        status, output, errors = train("--json", *arguments)
        assert status == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    return run


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "metrics.jsonl"
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sampled(0)
def test_it_learns_more_than_a_bigram_model_and_saves_float32(records, device, dtype):
    *steps, last = records("text.txt", "--steps", "150", "--lr", "0.01", "--device", device, "--dtype", dtype)
    assert [record["step"] for record in steps] == list(range(1, 151))
    assert all(record["tokens_per_second"] > 0 for record in steps)
    assert last["val_loss"] < last["bigram_loss"] - 0.2
    assert last["sample"].count("the ") > 5
    assert {x.dtype for x in pg.load("runs/gpt-1/model.safetensors").values()} == {pg.float32}


@pytest.mark.sampled(0)
def test_rwkv7_learns_and_its_folder_gives_the_reported_loss(records, natively):
    last = records("text.txt", "--model", "rwkv7", "--steps", "60", "--lr", "0.01", "--device", natively)[-1]
    assert last["val_loss"] < last["bigram_loss"] - 0.2
    assert last["sample"].count("the ") > 5
    config = json.loads(Path("runs/rwkv7-1/config.json").read_text())
    assert (config["architecture"], config["format_version"]) == ("rwkv7", 1)
    held = np.array(list(TEXT.encode()[len(TEXT) * 9 // 10 :]))
    count = (len(held) - 1) // 16 * 16
    with pg.default_device("cpu"):
        model = RWKV7(RWKV7Config(**config["sizes"]))
        model.load_state_dict(pg.load("runs/rwkv7-1/model.safetensors"))
        logits = model(pg.asarray(held[:count].reshape(-1, 16))).reshape(count, 256)
        loss = F.cross_entropy(logits, pg.asarray(held[1 : count + 1])).item()
    assert last["val_loss"] == pytest.approx(loss, abs=1e-5)


def test_the_saved_folder_is_as_documented_and_gives_the_reported_loss(records):
    last = records("text.txt", "--out", "out")[-1]
    sizes = {"layers": 1, "width": 32, "heads": 2, "context": 16, "vocabulary": 256}
    header = {"format": "parigrad-model", "format_version": 1, "architecture": "gpt", "tokenizer": "bytes"}
    assert sorted(os.listdir("out")) == ["checkpoints", "config.json", "metrics.jsonl", "model.safetensors"]
    assert json.loads(Path("out/config.json").read_text()) == header | {"sizes": sizes}
    weights = pg.load("out/model.safetensors")
    layers = ["ln_f", *(f"h.0.{x}" for x in ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"))]
    assert set(weights) == {"wte.weight", "wpe.weight", *(f"{x}.{kind}" for x in layers for kind in ("weight", "bias"))}
    joined = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
    assert last["weights_sha256"] == hashlib.sha256(joined).hexdigest()
    model = GPT(GPTConfig(**sizes))
    model.load_state_dict(weights)
    held = np.array(list(TEXT.encode()[len(TEXT) * 9 // 10 :]))
    count = (len(held) - 1) // 16 * 16
    logits = model(pg.asarray(held[:count].reshape(-1, 16))).reshape(count, 256)
    assert last["val_loss"] == pytest.approx(F.cross_entropy(logits, pg.asarray(held[1 : count + 1])).item(), abs=1e-5)


def test_only_the_text_and_seed_decide_the_weights_and_each_run_has_its_own_folder(records):
    Path("windows.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    jobs = [["text.txt"], ["windows.txt", "--save-every", "1"], ["text.txt", "--seed", "1"]]
    plain, twin, reseeded = (records(*job)[-1]["weights_sha256"] for job in jobs)
    assert plain == twin != reseeded
    assert sorted(os.listdir("runs")) == ["gpt-1", "gpt-2", "gpt-3"]


def test_people_are_told_what_happens_and_names_stay_text(train):
    Path("image.png").write_bytes(b"\x89PNG\0\0\0\0" * 9)
    Path("[red]old.txt").write_bytes(b"caf\xe9\n")
    status, output, errors = train(".", "--device", "cpu", "--out", "[bold]out")
    assert (status, errors) == (0, "")
    for part in ("cpu (", "skipped 1 binary file", "[red]old.txt", "3/3", "tokens/s", "bigram", "saved     [bold]out"):
        assert part in output
    assert not any(char < " " and char not in "\n\t" for char in output)  # An untrained model writes any byte.


def test_control_characters_are_escaped():
    assert printable("é\x1b[2J\x9b\u202e\udcff\n\t", keep="\t") == "é\\x1b[2J\\x9b\\u202e\\udcff\\n\t"


BAD_INPUTS = {
    "missing.txt": "cannot read missing.txt",
    "new\nline": "cannot read new\\nline",
    "empty.txt": "no text in empty.txt",
    "short.txt": "--context 4 or less",
    "binary": "plain text",
    "text.txt --steps 0": "1 or more",
    "text.txt --steps many": "--steps",
    "text.txt --steps": "--steps",
    "text.txt --stpes 1": "--steps",
    "text.txt --lr nan": "finite number",
    "text.txt --seed -1": "--seed",
    "text.txt --dtype int8": "bfloat16",
    "text.txt --model bert": "gpt",
    "text.txt --heads 5": "multiple of --heads",
    "text.txt --device tpu": "Use one of",
    "text.txt --device cuda:99": "not available",
    "text.txt --width 1000000": "out of memory",
    "text.txt --batch 2000000000": "smaller --batch",
    "text.txt --out text.txt": "Give --out a folder",
    "text.txt --out text.txt/below": "Give --out a folder",
    "text.txt --resume --overwrite": "Use one",
    "text.txt --out theirs": "would destroy",
}


@pytest.mark.parametrize("arguments", BAD_INPUTS)
def test_bad_input_gives_one_line_before_any_training_and_leaves_nothing(train, arguments):
    os.mkdir("theirs")
    for name, data in {
        "empty.txt": b"",
        "short.txt": b"x" * 50,
        "binary": bytes(999),
        "theirs/config.json": b"{}",
    }.items():
        Path(name).write_bytes(data)
    before = set(Path().rglob("*"))
    status, output, errors = train(*arguments.split(" "))
    assert status != 0
    assert (output, len(errors.splitlines())) == ("", 1)
    assert BAD_INPUTS[arguments] in errors
    assert set(Path().rglob("*")) == before


def test_running_out_of_host_memory_gives_one_line(train, monkeypatch):
    monkeypatch.setattr("parigrad.data.corpus.Corpus.batch", lambda *_: bytearray(2**62))
    status, _, errors = train("text.txt")
    assert (status, errors) == (1, "error: out of memory on the host. Use less text, or a smaller batch or model.\n")


@pytest.mark.parametrize("flags", ["--steps 1", "--steps 9", "--steps 9 --save-every 1"])
def test_a_run_that_diverges_keeps_the_good_model(train, flags):
    assert train("text.txt", "--out", "out")[0] == 0
    good = contents("out")
    status, output, errors = train("text.txt", "--out", "out", "--overwrite", "--lr", "1e30", "--json", *flags.split())
    assert (status, contents("out")) == (1, good)
    assert "diverged" in errors.splitlines()[-1]
    assert all(np.isfinite(json.loads(line)["loss"]) for line in output.splitlines())


def test_weights_that_are_not_finite_are_not_saved_whatever_the_loss(train, monkeypatch):
    monkeypatch.setattr(Run, "held_out_loss", lambda self: 1.0)
    status, _, errors = train("text.txt", "--steps", "1", "--lr", "6e39", "--out", "out")
    assert (status, os.listdir("out")) == (1, ["metrics.jsonl"])
    assert "largest value" in errors


def test_saving_leaves_other_files_alone_and_never_reads_its_own(records):
    first, second = (records(".", "--out", ".", "--overwrite")[-1] for _ in range(2))
    assert first == second
    assert Path("text.txt").read_text() == TEXT


def test_earlier_runs_are_no_part_of_the_text(records):
    assert records(".")[-1]["weights_sha256"] == records(".")[-1]["weights_sha256"]


def test_the_run_is_logged_and_its_curve_is_shown(train):
    status, output, _ = train("text.txt", "--out", "out", "--steps", "12", "--tensorboard")
    lines = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert (status, [line["step"] for line in lines]) == (0, list(range(1, 13)))
    assert (
        loss_curve(range(1, 13), [x["loss"] for x in lines], min(shutil.get_terminal_size().columns, 100), "utf-8")
        in output
    )
    assert len(os.listdir("out/tensorboard")) == 1


@pytest.mark.sampled(0)
def test_a_profile_shows_kernels_and_their_lines_and_changes_no_weight(records, train, device):
    plain = records("text.txt", "--device", device)[-1]
    status, output, notes = train("text.txt", "--device", device, "--profile", "--json", "--out", "out")
    assert (status, json.loads(output.splitlines()[-1])["weights_sha256"]) == (0, plain["weights_sha256"])
    assert all(part in notes for part in ("steps 2 to 3", "GFLOP/s", "gpt.py:"))
    slices = [event for event in json.loads(Path("out/trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(slices) > 20
    assert all(count % 2 == 0 for count in Counter(event["name"] for event in slices).values())


@pytest.mark.skipif(not os.environ.get("PARIGRAD_TEST_FULL"), reason="takes most of a minute: make test-full")
@pytest.mark.parametrize("name", ["cpu", "cuda"])  # test_webgpu holds that device's losses to the cpu's.
def test_the_default_run_beats_the_bigram_model(capsys, name):
    with require(name):
        assert main(["train", "--json", "--device", name]) == 0
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert last["val_loss"] < last["bigram_loss"] - 0.2


@pytest.mark.parametrize("arguments", [[""], ["text.txt", ""], ["text.txt", "--out", ""]], ids=str)
def test_an_empty_path_is_not_taken_for_the_current_folder(train, arguments):
    status, _, errors = train(*arguments)
    assert (status, os.listdir()) == (2, ["text.txt"])
    assert "empty path" in errors
