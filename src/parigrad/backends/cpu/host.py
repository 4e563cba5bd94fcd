"""What this machine offers: its instruction set, its cores and its memory, within any container's quota."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from parigrad.core.errors import DeviceError
from parigrad.core.launcher import place_on_host


class InstructionSet(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def instruction_sets() -> dict[str, InstructionSet]:
    """Those that this processor can run, widest last."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = llvm.FeatureMap()
    host = InstructionSet(triple, llvm.get_host_cpu_name(), features.flatten(), 4, 32)
    choices = {"128": host}
    if host.is_x86:
        # Without FMA instructions each fused multiply-add is a call into the C library: right, but slow.
        choices = {"sse2": InstructionSet(triple, "x86-64", "", 4, 16)}
        choices["128"] = choices["sse2"]
        if features.get("avx2") and features.get("fma"):
            avx2 = (
                InstructionSet(triple, "x86-64-v3", "", 8, 16)
                if features.get("avx512f")
                else host._replace(lanes=8, registers=16)
            )
            choices |= {"128": avx2._replace(lanes=4), "256": avx2}
        if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
            choices["512"] = host._replace(lanes=16)
    return choices


def instruction_set() -> InstructionSet:
    """The widest, or the one that PARIGRAD_CPU_VECTORS names."""
    choices = instruction_sets()
    name = os.environ.get("PARIGRAD_CPU_VECTORS") or list(choices)[-1]
    if name not in choices:
        raise DeviceError(
            f"PARIGRAD_CPU_VECTORS={name} is not possible on this processor. Use one of: {', '.join(choices)}."
        )
    return choices[name]


def _first_words(*paths: str) -> list[str]:
    for path in paths:
        with contextlib.suppress(OSError):
            return Path(path).read_text().split()
    return []


def _cores_of(process: int) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def thread_count() -> int:
    if chosen := os.environ.get("PARIGRAD_NUM_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise DeviceError(f"PARIGRAD_NUM_THREADS={chosen} is not a number of threads. Use 1 to 1024, or unset it.")
        return int(chosen)
    cores = own = _cores_of(0)
    if (ranks := place_on_host().size) > 1:  # They share the launcher's cores, and it may have bound each to a few.
        cores = max(own, _cores_of(os.getppid()))
    quota = _first_words("/sys/fs/cgroup/cpu.max") or [
        *_first_words("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
        *_first_words("/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0].isdecimal():
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(own, cores // ranks))


def memory_bytes() -> int:
    """Physical memory, or the container's limit. Windows does not say, but there allocation fails cleanly."""
    total = 1 << 62
    with contextlib.suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _first_words("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min(total, int(limit[0])) if limit and limit[0].isdecimal() else total


def available_bytes() -> int:
    """What Linux can still give without swapping; elsewhere, no limit."""
    words = _first_words("/proc/meminfo")
    return int(words[words.index("MemAvailable:") + 1]) * 1024 if "MemAvailable:" in words else 1 << 62
