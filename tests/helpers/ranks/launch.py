"""Starts ranks, and brings back what each found."""

import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import parigrad as pg

_MAX_SECONDS = int(os.environ.get("PARIGRAD_TEST_RANK_SECONDS", 120))  # Only a hang takes so long.
# Open MPI refuses root, and more ranks than cores. Everything stays on this host.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": "WARN",
}


class World(NamedTuple):
    device: str
    size: int
    route: str = "host"  # The one that exchanges must take: host, nccl, or mock for a stand-in for NCCL.
    folder: Path | None = None


def mpiexec():
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    found = shutil.which(os.environ.get("PARIGRAD_TEST_MPIEXEC", "mpiexec"), path=folders)
    if found is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs mpi4py and mpiexec")
    return found


def run(size, *arguments, **variables):
    """Runs Python with the arguments on so many ranks. One rank needs no launcher. A hang has no exit code."""
    folders = [Path(__file__).parent.parent, Path(pg.__file__).parent.parent, os.environ.get("PYTHONPATH", "")]
    environment = os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    command = [*([mpiexec(), "-n", str(size)] if size > 1 else []), sys.executable, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=_MAX_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # The launcher passes it on.
            return None, f"{process.communicate()[0]}\nThe ranks hung."
    return process.returncode, output


def _finished(module, world):
    """Launches it once, however many of pytest's workers ask."""
    fcntl = pytest.importorskip("fcntl")
    (folder := world.folder / f"{module}-{world.device}-{world.size}-{world.route}").mkdir(exist_ok=True)
    variables = {"PARIGRAD_DEVICE": world.device, "PARIGRAD_COLLECTIVES": "" if world.route == "host" else "nccl"}
    if world.device == "cuda" and world.route == "host":  # All ranks see only the first GPU.
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ending := folder / "ending").exists():
            ending.write_text(json.dumps(run(world.size, "-m", "ranks", module, folder, world.route, **variables)))
    return folder, *json.loads(ending.read_text())


def results(case, world):
    """What `case()` gave on each rank. All the `CASES` of its module share one launch."""
    folder, code, output = _finished(case.__module__, world)
    files = [Path(folder, f"{case.__name__}.{rank}") for rank in range(world.size)]
    assert all(file.exists() for file in files), f"exit code {code}:\n{output}"
    return [pickle.loads(file.read_bytes()) for file in files]


def exit_of(module, world):
    return _finished(module.__name__, world)[1:]
