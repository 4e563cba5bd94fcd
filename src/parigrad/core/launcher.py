"""What an MPI launcher tells a process through its environment. It is known before MPI starts, and costs nothing."""

import os
import re
from typing import NamedTuple

# The number of ranks, as told by Open MPI, by MPICH and its kin, and by Slurm.
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_MARKS = *_SIZES[:2], "PMIX_RANK", "PMI_PORT"  # Without one of these, Slurm's tasks cannot reach each other.
_PLACES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),  # Such as "4(x2),3", whose first number is the largest.
)

# The programs of those launchers that start a host's ranks, cut to the 15 characters that Linux keeps.
PROGRAMS = {
    *("mpiexec", "mpirun", "orterun", "orted", "prterun", "prted", "prte"),
    *("mpiexec.hydra", "hydra_pmi_proxy", "mpiexec.openmpi", "mpirun.openmpi", "palsd", "slurmstepd"),
}


class LocalRank(NamedTuple):
    """Among the ranks of one host."""

    rank: int
    size: int


def _number(name: str) -> int | None:
    match = re.match(r"\d+", os.environ.get(name, ""))
    return int(match[0]) if match else None


def launched_size() -> int | None:
    """How many ranks were started, if the launcher says."""
    return next((size for name in _SIZES if (size := _number(name))), None)


def is_launched() -> bool:
    """Whether this process was started as one of several ranks."""
    return any(name in os.environ for name in _MARKS) and launched_size() != 1


def why_ranks_cannot_join() -> str | None:
    """If this process is one of several that were started as a job, but not by MPI."""
    if os.environ.get("PARIGRAD_INDEPENDENT") == "1":
        return None
    joined = launched_size() if is_launched() else 1
    if "RANK" in os.environ and (started := _number("WORLD_SIZE") or 1) > (joined or started):
        launcher, cure = "torchrun, or a launcher like it,", f"mpiexec -n {started}"
    elif not is_launched() and (started := launched_size() or 1) > 1 and "SLURM_PTY_PORT" not in os.environ:
        launcher, cure = "srun, with no PMI,", "srun --mpi=pmix (or --mpi=pmi2 for MPICH)"
    else:
        return None
    return (
        f"{launcher} started {started} processes that cannot reach each other, so each would train its own copy. "
        f"Start them with {cure}. If they are meant as separate jobs, set PARIGRAD_INDEPENDENT=1."
    )


def place_on_host() -> LocalRank:
    if is_launched():
        for rank_name, size_name in _PLACES:
            if (rank := _number(rank_name)) is not None and (size := _number(size_name)):
                return LocalRank(rank, size)
    return LocalRank(0, 1)
