"""`parigrad train --resume` goes on as if the run had never stopped, however it was stopped."""

import errno
import json
import os
import random
import shutil
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from exact_mode import other_machines
from model_folders import write_folder
from op_table import FULL
from training_runs import JOB, TEXT, checkpoints_in, logged, losses, records_in, result, started

import parigrad as pg
from parigrad.training import checkpoints, run_folder
from parigrad.training.run_log import RunLog

posix = pytest.mark.skipif(os.name == "nt", reason="needs signals and resource limits")
STORED = Path(__file__).parents[2] / "stored_samples"
CPU_JOB = [*JOB, "--device", "cpu"]


@pytest.fixture
def stopped(train, monkeypatch):
    """Runs a job that is sent a signal as it logs this step."""

    def run(step, *arguments, number=signal.SIGTERM):
        def write(log, record):
            original(log, record)
            if record["step"] == step:
                signal.raise_signal(number)

        original, before = RunLog.write, signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(RunLog, "write", write)
                return train(*arguments, status=128 + number)
        finally:
            signal.signal(signal.SIGINT, before)

    return run


def write_mixed_corpus():
    write_folder(Path("base"), num_hidden_layers=1)
    lines = "".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines()[:20]).encode()
    files = {"a.txt": TEXT[:500].encode(), "b.txt": TEXT[500:900].encode(), "c.json": lines, "d.csv": b"text\nrow\n"}
    files |= {"e.jsonl": lines, "f.jsonl.zst": pyarrow.compress(lines, "zstd", asbytes=True), "g.txt": b"the end"}
    os.mkdir("mixed")
    for name, data in files.items():
        Path("mixed", name).write_bytes(data)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.sampled(0)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_rest_has_the_same_bits(train, stopped, device, number):
    job = [*JOB, "--steps", 9, "--device", device]
    whole, _ = train(*job, "--out", "whole")
    first, notes = stopped(3, *job, "--out", "out", number=number)
    assert f"out keeps step {len(first)}. To go on, add --resume." in notes
    assert 4 <= len(first) <= 5
    rest, _ = train(*job, "--out", "out", "--resume")
    assert losses(first + rest) == losses(whole)
    assert result(rest) == result(whole)
    assert logged("out") == logged("whole")


@pytest.mark.parametrize("model", ["gpt", "rwkv7"][: 1 + FULL])
def test_a_bare_resume_finds_the_last_run_and_its_settings(train, stopped, model):
    job = [*CPU_JOB, "--model", model, "--steps", 6, "--seed", 5, "--lr", 0.02]
    whole, _ = train(*job)
    stopped(2, *job)
    assert result(train("--resume", "--device", "cpu")[0]) == result(whole)
    assert sorted(os.listdir("runs")) == [f"{model}-1", f"{model}-2"]
    (again,), _ = train("--resume", "--device", "cpu")
    assert result([again]) == result(whole)


@pytest.mark.parametrize("flags", [[], ["--lora", 2]], ids=str)
def test_fine_tuning_resumes_and_lora_stores_no_frozen_weight(train, stopped, flags):
    train(*CPU_JOB, "--steps", 2, "--out", "base")
    job = ["text.txt", "--model", "base", "--steps", 5, "--device", "cpu", *flags]
    whole, _ = train(*job, "--out", "whole")
    stopped(2, *job, "--out", "out")
    assert ("model.wte.weight" in checkpoints.newest(Path("out"), print).arrays()) == (not flags)
    if flags:
        train(*CPU_JOB, "--steps", 1, "--out", "other")
        assert "other is not the model" in train("--resume", "--out", "out", "--model", "other", status=1)[1]
    os.rename("base", "moved")
    assert result(train(*job, "--model", "moved", "--out", "out", "--resume")[0]) == result(whole)


def test_an_exact_run_goes_on_with_the_same_bits_on_other_machines(train, stopped):
    job = [*JOB, "--steps", 5, "--exact"]
    whole, _ = train(*job, "--device", "cpu", "--out", "whole")
    stopped(1, *job, "--device", "cpu", "--out", "start")
    for name, machine in other_machines():
        shutil.copytree("start", name)
        with machine:
            assert result(train("--resume", "--out", name)[0]) == result(whole), name


@pytest.mark.sampled(0)
def test_a_run_goes_on_on_another_device(train, stopped, device):
    whole, _ = train(*CPU_JOB, "--steps", 8, "--out", "whole")
    stopped(2, *CPU_JOB, "--steps", 8, "--out", "out")
    rest, _ = train("--resume", "--out", "out", "--device", device)
    np.testing.assert_allclose(losses(rest), losses(whole)[3:], atol=1e-4)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["state.safetensors", "checkpoint.json"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: os.truncate(path, 99), os.remove], ids=["bit", "cut", "gone"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(train, name, damage):
    whole, _ = train(*CPU_JOB, "--steps", 5, "--save-every", 1, "--out", "out")
    assert checkpoints_in("out") == ["step-00000004", "step-00000005"]
    damage(newest := Path("out/checkpoints/step-00000005", name))
    rest, notes = train("--resume", "--out", "out", "--device", "cpu")
    assert f"{newest.parent} is damaged" in notes
    assert name in notes
    assert ([x["step"] for x in rest[:-1]], result(rest)) == ([5], result(whole))
    assert checkpoints.newest(Path("out"), pytest.fail).step == 5
    assert [step for step, _ in logged("out")] == [1, 2, 3, 4, 5]


def rewrite_record(folder, **changes):
    path = checkpoints.stored_in(Path(folder))[0] / "checkpoint.json"
    record = {name: x for name, x in json.loads(path.read_text()).items() if name != "sha256"} | changes
    path.write_text(json.dumps(record | {"sha256": checkpoints._digest(record)}))


REFUSALS = {
    "text.txt": (None, "holds another run. Go on with it with --resume"),
    "--resume --width 64": (None, "a run with --width 32, not --width 64"),
    "--resume --model rwkv7": (None, "--model gpt, not --model rwkv7"),
    "--resume --seed 1": (None, "--seed 0, not --seed 1"),
    "--resume --steps 1": (None, "--steps is the total"),
    "--resume --steps 9": (lambda: Path("text.txt").write_text(TEXT[::-1]), "tokens are not those"),
    "--resume --steps 8": (lambda: flip_a_bit(Path("out/checkpoints/step-00000002/state.safetensors")), "no earlier"),
    "--resume --steps 7": (lambda: rewrite_record("out", format_version=3), "Upgrade parigrad"),
    "--resume --steps 6": (lambda: shutil.rmtree("out/checkpoints"), "no checkpoint to resume from"),
}


@pytest.mark.parametrize("flags", REFUSALS)
def test_what_cannot_go_on_is_refused_and_changes_nothing(train, flags):
    train(*CPU_JOB, "--steps", 2, "--out", "out")
    change, cause = REFUSALS[flags]
    change and change()
    before = files_in("out")
    assert cause in train(*flags.split(), "--out", "out", "--device", "cpu", status=1)[1].splitlines()[-1]
    assert files_in("out") == before


def test_a_run_can_be_made_longer_with_its_text_moved_and_resaved(train):
    train(*CPU_JOB, "--steps", 2, "--out", "out")
    os.remove("text.txt")
    Path("windows.txt").write_text(TEXT, "utf-16", newline="\r\n")
    record = Path("out/checkpoints/step-00000002/checkpoint.json")
    record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
    rest, notes = train("windows.txt", "--resume", "--steps", 4, "--out", "out", "--device", "cpu")
    assert [x["step"] for x in rest[:-1]] == [3, 4]
    assert "changed --steps from 2 to 4" in notes


def test_a_run_on_a_folder_goes_on_after_another_has_saved_there(train):
    job = [".", *CPU_JOB[1:], "--steps", 1]
    first, _ = train(*job, "--out", "first")
    assert result(train(*job, "--out", "second")[0]) == result(first)
    assert result(train("--resume", "--out", "first", "--device", "cpu")[0]) == result(first)


def test_overwriting_leaves_nothing_of_the_old_run_to_resume(train):
    train(*CPU_JOB, "--steps", 6, "--save-every", 2, "--out", "out")
    train(*CPU_JOB, "--steps", 1, "--out", "out", "--overwrite")
    assert (checkpoints_in("out"), len(logged("out"))) == (["step-00000001"], 1)


def test_another_trainers_checkpoints_are_never_removed(train):
    (theirs := Path("out/checkpoints/step-500")).mkdir(parents=True)
    train(*CPU_JOB, "--steps", 1, "--out", "out", "--overwrite")
    assert theirs.is_dir()


@posix
def test_without_locks_a_run_leaves_no_mark_that_would_keep_its_resume_out(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    with run_folder.claimed(Path("out"), "gpt"), run_folder.claimed(Path("out"), "gpt") as folder:
        assert folder == Path("out")


@posix
def test_a_full_disk_loses_no_checkpoint(train):
    import resource

    train(*CPU_JOB, "--steps", 2, "--save-every", 1, "--out", "out")
    before = {path: content for path, content in files_in("out").items() if path.name != "metrics.jsonl"}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # The model's file would fit.
    try:
        _, notes = train("--resume", "--steps", 3, "--out", "out", "--device", "cpu", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out/checkpoints/step-00000003" in notes
    assert notes.endswith("out keeps step 2.\n")
    assert {path: content for path, content in files_in("out").items() if path.name != "metrics.jsonl"} == before


@posix
def test_a_second_run_is_kept_out_and_ctrl_c_saves_the_first(train):
    with started(*CPU_JOB, "--steps", 10**7, "--out", "out") as process:
        try:
            process.stdout.readline()
            assert "another run is using out" in train("--resume", "--out", "out", status=1)[1]
        finally:
            process.send_signal(signal.SIGINT)
        notes = process.communicate(timeout=120)[1]
    step = checkpoints.newest(Path("out"), pytest.fail).step
    assert (process.returncode, logged("out")[-1][0]) == (130, step)
    assert notes.splitlines()[-1].startswith(f"error: interrupted. out keeps step {step}.")
    assert pg.models.load("out", "cpu")[0].config.width == 32


@posix
def test_a_signal_saves_though_it_also_ends_the_reader_of_the_output():
    with started(*CPU_JOB, "--steps", 10**7, "--out", "out") as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGSTOP)  # So that it meets both at once.
            os.waitpid(process.pid, os.WUNTRACED)
            process.stdout.close()
            process.stderr.close()
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)
    assert (process.returncode, checkpoints.newest(Path("out"), pytest.fail).step) == (143, logged("out")[-1][0])


@contextmanager
def saved_behind_a_stalled_reader(number):
    """Signals a run whose output is a full pipe. Gives the process, the pipe, and the step that it says it saved."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while os.write(writer, b" "):
            pass
    os.set_blocking(writer, True)
    log = Path("out/metrics.jsonl")
    with started(*CPU_JOB, "--steps", 10**7, "--out", "out", stdout=writer) as process, open(reader) as output:
        os.close(writer)
        (watchdog := threading.Timer(120, process.kill)).start()
        try:
            wait_for(lambda: log.exists() and log.stat().st_size, process)
            process.send_signal(number)
            error = next((line for line in process.stderr if line.startswith("error")), "")
            saved = checkpoints.newest(Path("out"), pytest.fail)
            assert saved is not None and f"out keeps step {saved.step}." in error
            yield process, output, saved.step
        finally:
            watchdog.cancel()
            process.kill()


@posix
def test_a_signal_saves_behind_a_stalled_reader_which_then_gets_every_step():
    with saved_behind_a_stalled_reader(signal.SIGTERM) as (process, output, step):
        assert [record["step"] for record in records_in(output.read())] == list(range(1, step + 1))
        assert process.wait() == 143


@posix
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_stopped_run_ends_though_its_reader_stays_stalled(is_repeated):
    with saved_behind_a_stalled_reader(signal.SIGINT) as (process, _, _):
        if is_repeated:
            process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_error():
    with open("/dev/full", "w") as full, started(*CPU_JOB, "--steps", 2, stdout=full) as process:
        notes = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Check that the disk has room" in notes.splitlines()[-1]


def wait_for(condition, process):
    while not condition() and process.poll() is None:
        pass


@posix
def test_kills_at_any_moment_change_nothing(train):
    """They come while it starts, between saves, in the writing of a checkpoint, and in that of the model."""
    kills, chosen = 50 if FULL else 4, random.Random(0)
    job = [*CPU_JOB, "--steps", 40 * kills, "--save-every", 3]
    whole, _ = train(*job, "--save-every", 10**6, "--out", "whole")
    moments, drafts = ["checkpoints/.draft-*", "training", ".model.safetensors.*", "start"], []
    for number in range(kills):
        moment, stale = moments[number % 4], set(Path("out").rglob(".*"))
        with started(*job, "--out", "out", "--resume") as process:
            if moment == "start":
                time.sleep(chosen.uniform(0, 1.2))
            else:
                for _ in range(chosen.randint(1, 9)):
                    assert process.stdout.readline(), process.stderr.read()
            if moment == "training":
                time.sleep(chosen.uniform(0, 0.005))
            elif moment != "start":
                wait_for(lambda moment=moment, stale=stale: set(Path("out").glob(moment)) - stale, process)
            process.kill()
        drafts += [path for path in set(Path("out").rglob(".*")) - stale if path.suffix != ".lock"]
    assert drafts, "no kill came in the middle of a save"
    rest, notes = train(*job, "--save-every", 10**6, "--out", "out", "--resume")
    assert "damaged" not in notes
    assert result(rest) == result(whole)
    assert logged("out") == logged("whole")
    assert not list(Path("out").rglob(".*"))


def test_a_checkpoint_of_format_1_goes_on(train):
    """Made by 3 of 6 steps. The losses are those that its own release went on with."""
    shutil.copytree(STORED / "checkpoint1", "out")
    stored = checkpoints.newest(Path("out"), pytest.fail)
    rest, _ = train("text.txt", "--resume", "--out", "out", "--device", "cpu")
    assert (stored.step, stored.record["format_version"]) == (3, 1)
    np.testing.assert_allclose(losses(rest), [5.1660328, 4.9312472, 4.5879664], rtol=1e-6)


def test_fine_tuning_of_format_1_stays_on_the_tokens_that_its_release_made_of_a_folder(train, stopped):
    """That release learned markup, skipped zstd, and joined files. The losses are those that it went on with."""
    write_mixed_corpus()
    shutil.copytree(STORED / "checkpoint1-tuned", "out")
    first = checkpoints.newest(Path("out"), pytest.fail).record
    job = ["--resume", "--out", "out", "--device", "cpu"]
    records = stopped(5, *job)[0]
    second = checkpoints.newest(Path("out"), pytest.fail).record
    assert (first["format_version"], second["format_version"], second["step"]) == (1, 2, 6)
    np.testing.assert_allclose(losses(records + train(*job)[0]), [5.8222733, 5.7300682, 5.5033665, 5.29848], rtol=1e-6)
    train("mixed", "--model", "base", "--lora", 1, "--context", 16, "--steps", 1, "--out", "new", "--device", "cpu")
    assert checkpoints.newest(Path("new"), pytest.fail).record["data"]["sha256"] != first["data"]["sha256"]


def test_a_checkpoint_of_format_2_goes_on(train):
    """Made by 4 of 8 steps. The losses are those that its own release went on with."""
    write_mixed_corpus()
    shutil.copytree(STORED / "checkpoint2", "out")
    stored = checkpoints.newest(Path("out"), pytest.fail)
    rest, _ = train("--resume", "--out", "out", "--device", "cpu")
    assert (stored.step, stored.record["format_version"], stored.text_version) == (4, 2, 2)
    np.testing.assert_allclose(losses(rest), [5.6828218, 5.7045918, 5.6170225, 5.5676899], rtol=1e-6)
