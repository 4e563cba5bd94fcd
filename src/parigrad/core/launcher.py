"""What an MPI launcher tells a process through its environment. It is known before MPI starts, and costs nothing."""

import os
import re
from typing import NamedTuple

# The number of ranks, as told by Open MPI, by MPICH and its kin, and by Slurm.
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_MARKS = *_SIZES[:2], "PMIX_RANK"  # Slurm also starts tasks that have nothing to do with each other.
_PLACES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),  # Such as "4(x2),3", whose first number is the largest.
)


class Place(NamedTuple):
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


def place_on_host() -> Place:
    if is_launched():
        for rank_name, size_name in _PLACES:
            if (rank := _number(rank_name)) is not None and (size := _number(size_name)):
                return Place(rank, size)
    return Place(0, 1)
