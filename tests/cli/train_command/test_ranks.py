"""`mpiexec -n 2 parigrad train`, against one process with the same global batch."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from devices import is_webgpu
from op_table import FULL
from ranks.launch import mpiexec
from training_runs import JOB, checkpoints_in, logged, losses, records_in, result, started

CPU_JOB = [*JOB, "--device", "cpu"]


def launched(count, *arguments):
    return started(*arguments, launcher=[mpiexec(), "-n", str(count)])


def finished(process, status=0):
    with process:
        try:
            output, notes = process.communicate(timeout=240)
        finally:
            process.terminate()
    assert process.returncode == status, notes
    return records_in(output), notes


@pytest.mark.parametrize("flags", [["--shard-optimizer"], [], ["--batch", 7]][: 3 if FULL else 1], ids=str)
def test_two_ranks_match_one_process_and_one_of_them_speaks(train, device, flags):
    if is_webgpu(device) and not (FULL and "--shard-optimizer" in flags):
        pytest.skip("a software driver compiles slowly, so one case runs with PARIGRAD_TEST_FULL=1")
    job = [*JOB, "--steps", 50, "--device", device, *flags]
    (alone, _), (together, notes) = train(*job), finished(launched(2, *job))
    assert [record.get("step") for record in together] == [*range(1, 51), None]
    np.testing.assert_allclose(losses(together), losses(alone), rtol=0, atol=1e-4)
    assert together[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], abs=1e-4)
    assert (notes.count("2 ranks"), sorted(os.listdir("runs"))) == (1, ["gpt-1", "gpt-2"])
    assert logged("runs/gpt-2") == list(enumerate(losses(together), 1))


def test_a_checkpoint_resumes_at_another_world_size(train):
    job = [*CPU_JOB, "--steps", 20, "--save-every", 10]
    whole, _ = train(*job, "--out", "out")
    shutil.rmtree("out/checkpoints/step-00000020")
    job = ["--resume", "--out", "out", "--device", "cpu"]
    middle, _ = finished(launched(2, *job, "--shard-optimizer", "--save-every", 15))
    shutil.rmtree("out/checkpoints/step-00000020")
    end, _ = train(*job)
    np.testing.assert_allclose(losses(middle) + losses(end), losses(whole)[10:] + losses(whole)[15:], rtol=0, atol=1e-4)


def ranks_of(process):
    """The processes at the ends of its tree."""
    children = [int(x) for file in Path(f"/proc/{process}/task").glob("*/children") for x in file.read_text().split()]
    return [rank for child in children for rank in ranks_of(child)] or [process]


with_process_tree = pytest.mark.skipif(
    not list(Path("/proc/self/task").glob("*/children")), reason="needs Linux's /proc"
)


@with_process_tree
@pytest.mark.skipif(not FULL, reason="starts two ranks three times: make test-full")
@pytest.mark.parametrize("receiver", ["launcher", "one rank"])
def test_sigterm_saves_once_and_the_ranks_go_on_with_the_same_bits(receiver):
    job = [*CPU_JOB, "--steps", 600, "--shard-optimizer"]
    whole, _ = finished(launched(2, *job, "--out", "whole"))
    with launched(2, *job, "--out", "out") as process:
        process.stdout.readline()
        os.kill(process.pid if receiver == "launcher" else ranks_of(process.pid)[-1], signal.SIGTERM)
        notes = process.communicate(timeout=120)[1]
    assert (notes.count("terminated. out keeps step"), len(checkpoints_in("out"))) == (1, 1)
    assert result(finished(launched(2, *job, "--out", "out", "--resume"))[0]) == result(whole)


@with_process_tree
def test_if_a_rank_is_killed_the_run_ends_with_an_error():
    with launched(2, *CPU_JOB, "--steps", 10**7) as process:
        assert json.loads(process.stdout.readline())["step"] == 1
        os.kill(ranks_of(process.pid)[-1], signal.SIGKILL)
        process.communicate(timeout=60)
    assert process.returncode != 0


@pytest.mark.parametrize(("flags", "cause"), [(["--batch", 1], "for all 2 ranks"), (["--out", "text.txt"], "a file")])
def test_a_bad_job_ends_every_rank_with_one_message(flags, cause):
    assert finished(launched(2, *CPU_JOB, *flags), status=1)[1].count(cause) == 1


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/stdin")
def test_a_pipe_is_refused_since_only_one_rank_would_get_it():
    assert "cannot read one pipe" in finished(launched(2, "/dev/stdin", *CPU_JOB[1:]), status=1)[1]
