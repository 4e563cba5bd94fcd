"""What this machine offers: its instruction set, its cores and its memory, within any container's quota."""

import contextlib
import ctypes
import math
import os
import sys
from typing import Literal, NamedTuple, TypeAlias

from parigrad.core import cgroups, launcher
from parigrad.core.errors import DeviceError

Dots: TypeAlias = Literal["none", "avx512", "amx"]

_ARCH_PRCTL, _REQUEST_STATE, _TILE_STATE = 158, 0x1023, 18
_ATOM_SPEED = 0.5  # Intel's efficiency cores have vector units of half the width.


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
    import llvmlite.binding as llvm  # Too slow for `import parigrad`.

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


def _is_granted_amx(isa: InstructionSet) -> bool:
    """Linux kills a process that uses the tiles without asking. The grant covers all threads, and forked children."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_STATE))
    return "linux" in isa.triple and ctypes.CDLL(None).syscall(*request) == 0


def bfloat16_dots(isa: InstructionSet) -> Dots:
    """The fastest instructions for bfloat16 products, or those that PARIGRAD_CPU_DOTS names."""
    features, name = isa.features.split(",") if isa.lanes == 16 else [], os.environ.get("PARIGRAD_CPU_DOTS")
    choices: list[Dots] = ["none"]
    # Intel's AVX-512 BF16 is slower than its float32 FMAs. Of the two makers, only AMD has SSE4a.
    if "+avx512bf16" in features and ("+sse4a" in features or name):
        choices.append("avx512")
    if "+amx-bf16" in features and name not in choices and _is_granted_amx(isa):
        choices.append("amx")
    for choice in reversed(choices):
        if choice == name or not name:
            return choice
    raise DeviceError(f"PARIGRAD_CPU_DOTS={name} is not possible on this machine. Use one of: {', '.join(choices)}.")


def _cores_of(process: int) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _speeds_of_cores() -> list[float]:
    """Of the physical cores that this process may use, as Linux describes them, fastest first."""
    folder, speeds = cgroups.ROOT / "sys/devices", {}
    efficient = cgroups.numbers_in(cgroups.words(folder / "cpu_atom/cpus"))
    for number in os.sched_getaffinity(0):
        own = folder / f"system/cpu/cpu{number}"
        siblings = cgroups.words(own / "topology/thread_siblings_list") or [str(number)]
        capacity = cgroups.words(own / "cpu_capacity") or ["1"]
        speeds[siblings[0]] = float(capacity[0]) if not efficient else _ATOM_SPEED if number in efficient else 1
    return sorted(speeds.values(), reverse=True)


def _useful_cores() -> float:
    """A step is cut into equal shares, so slower cores count only where their number makes up for their pace.

    Hyper-threads do not count: they share a core's arithmetic units, and would halve the cache that a matmul plans for.
    """
    if hasattr(os, "sched_getaffinity"):
        return max(enumerate(_speeds_of_cores(), 1), key=math.prod)[0]
    count = ctypes.c_int32(0)
    if sys.platform == "darwin":  # Its efficiency cores have a third of the speed.
        size = ctypes.c_size_t(ctypes.sizeof(count))
        name, nothing = b"hw.perflevel0.physicalcpu", ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, nothing)
    return count.value or math.inf


def _cores_of_launcher() -> int:
    """Wrapper scripts may stand between it and this rank. From within a container it may not be seen at all."""
    process = os.getppid()
    while process and (status := cgroups.words(cgroups.ROOT / f"proc/{process}/status")):
        if status[1] in launcher.PROGRAMS:
            return _cores_of(process)
        process = int(status[status.index("PPid:") + 1])
    return int(min(os.cpu_count() or 1, cgroups.cores_in_set()))


def thread_count() -> int:
    if chosen := os.environ.get("PARIGRAD_NUM_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise DeviceError(f"PARIGRAD_NUM_THREADS={chosen} is not a number of threads. Use 1 to 1024, or unset it.")
        return int(chosen)
    own, ranks = _cores_of(0), launcher.place_on_host().size
    cores = max(own, _cores_of_launcher()) if ranks > 1 else own  # It may have bound each rank to a few of them.
    useful = int(min(own, _useful_cores()))
    return max(1, min(useful, int(min(cores * useful // own, cgroups.cores())) // ranks))


def memory_bytes() -> int:
    """Physical memory, or the group's limit. Windows does not say, but there allocation fails cleanly."""
    total = 1 << 62
    with contextlib.suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(total, cgroups.memory_bytes()))


def available_bytes() -> int:
    """What Linux can still give without swapping; elsewhere, no limit."""
    words = cgroups.words(cgroups.ROOT / "proc/meminfo")
    free = int(words[words.index("MemAvailable:") + 1]) * 1024 if "MemAvailable:" in words else 1 << 62
    return int(min(free, cgroups.available_bytes()))
