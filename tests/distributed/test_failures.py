"""Ranks that die, disagree or cannot reach each other end with an error, and never hang."""

import importlib.metadata
import sys

import pytest
from op_table import FULL
from ranks.launch import run

import parigrad as pg
from parigrad import backends, distributed
from parigrad.backends import cuda
from parigrad.cli.main import main
from parigrad.distributed import world

FATES = {
    "exception": "ValueError: the data is missing",
    "exit": "rank 1 has ended, while rank 0 waits for it in all_reduce",
    "kill": "9",
    "shape": "of float32[3,2], and rank 1 in all_reduce (sum) on cpu of float32[2,3]",
}
if FULL:
    FATES |= {"early": "ValueError: the data is missing"}
    FATES |= {"compiled shape": "of float32[5], and rank 1", "model": "w float32[4]", "lone save": "in Trainer.save"}


@pytest.mark.parametrize("fate", FATES)
def test_all_ranks_end_with_an_error_when_one_fails(fate, tmp_path):
    code, output = run(2, "-m", "ranks.failing", fate, tmp_path / "saved", PARIGRAD_DEVICE="cpu")
    assert code not in (0, None), output
    assert FATES[fate] in output


def test_without_a_launcher_mpi4py_is_never_imported():
    code = "import sys, parigrad as pg; pg.distributed.init(); pg.Trainer({'w': pg.ones(1)}); print(*sys.modules)"
    status, output = run(1, "-c", code, PARIGRAD_DEVICE="cpu")
    assert status == 0 and "parigrad.distributed" in output and "mpi4py" not in output


def test_a_launcher_without_mpi4py_is_an_error_with_the_cure(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setattr(world, "_group", None)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(distributed.RankError, match=r"pip install 'parigrad\[mpi\]'"):
        pg.Trainer({"w": pg.ones(1, device="cpu")})


@pytest.mark.parametrize("pmix", [{}, {"PMIX_RANK": "0"}][: 1 + FULL], ids=str)
def test_the_launcher_of_another_mpi_is_an_error_with_the_cure(pmix):
    if not any(importlib.metadata.distributions(name="mpich")):
        pytest.skip("needs the mpich package")
    code, output = run(1, "-c", "import parigrad as pg; pg.distributed.init()", OMPI_COMM_WORLD_SIZE="2", **pmix)
    assert code not in (0, None) and "use the mpiexec beside python" in output


TORCHRUN = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}
SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.fixture
def started_with(monkeypatch):
    monkeypatch.setattr(world, "_group", None)
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize(
    ("variables", "cure"),
    [
        (TORCHRUN, "mpiexec -n 4"),
        (SRUN, "srun --mpi=pmix"),
        (TORCHRUN | {"PMI_SIZE": "2", "SLURM_STEP_NUM_TASKS": "2"}, "mpiexec -n 4"),
    ],
    ids=["torchrun", "srun", "torchrun on two hosts under srun"],
)
def test_processes_that_cannot_join_do_not_each_train_a_copy(started_with, variables, cure, tmp_path, capsys):
    started_with(variables)
    with pytest.raises(distributed.RankError, match=cure):
        pg.Trainer({"w": pg.ones(1, device="cpu")})
    assert main(["train", "--steps", "1", "--device", "cpu", "--out", str(tmp_path / "run")]) == 1
    assert cure in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN | {"PARIGRAD_INDEPENDENT": "1"},
        SRUN | {"PARIGRAD_INDEPENDENT": "1"},
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        SRUN | {"SLURM_PTY_PORT": "1"},
    ],
    ids=["separate under torchrun", "separate under srun", "one process", "a batch script", "a shell"],
)
def test_a_process_that_is_meant_to_work_alone_does(started_with, variables):
    started_with(variables)
    assert distributed.world_size() == 1


@pytest.fixture
def rank_five_of_eight(monkeypatch):
    for name, value in {"SIZE": "16", "LOCAL_RANK": "5", "LOCAL_SIZE": "8"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    backends._rank_on_host.cache_clear()
    yield
    backends._rank_on_host.cache_clear()


@pytest.mark.parametrize(("gpus", "own"), [(8, "cuda:5"), (4, "cuda:1"), (1, "cuda:0")])
def test_cuda_without_an_index_is_the_ranks_own_gpu(rank_five_of_eight, monkeypatch, gpus, own):
    monkeypatch.setattr(cuda, "count", lambda: gpus)
    assert backends.available("cuda") == own == next(backends._gpus([]))
    assert backends.available("cuda:0") == "cuda:0"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: distributed.all_reduce(x, "product"), pg.ArgumentError, "one of 'sum'"),
        (lambda x: distributed.all_reduce(x.astype(pg.int32), "mean"), pg.DTypeError, "Cast it"),
        (lambda x: distributed.all_reduce(x * 1j, "max"), pg.DTypeError, "complex"),
        (lambda x: distributed.reduce_scatter(x[0]), pg.ShapeError, "first axis"),
        (lambda x: distributed.broadcast(x, 1), pg.ArgumentError, "from 0 to 0"),
        (lambda x: pg.vmap(distributed.all_gather)(x), pg.TraceError, "vmap"),
        (lambda x: pg.scan(lambda c, y: (c, distributed.all_reduce(y)), x[0], x), pg.TraceError, "scan"),
    ],
)
def test_bad_arguments_are_refused_in_a_world_of_one_too(call, error, message):
    with pytest.raises(error, match=message):
        call(pg.ones(4, device="cpu"))
