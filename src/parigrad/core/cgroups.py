"""The limits that Linux's control groups set on this process, as containers, Slurm and systemd use them."""

import contextlib
import functools
import math
from pathlib import Path

ROOT = Path("/")


def words(path: Path) -> list[str]:
    """Nothing, where the system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").split()
    return []


def numbers_in(lists: list[str]) -> set[int]:
    """Of processors, which Linux lists as in "0-3,8"."""
    spans = [span.split("-") for spans in lists for span in spans.split(",")]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def _lines(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return (ROOT / path).read_text(errors="replace").splitlines()
    return []


@functools.cache
def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, whose limits all apply. Version 2 has no name."""
    entries = [line.split(":", 2) for line in _lines("proc/self/cgroup")]
    own = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    folders = []
    for fields in map(str.split, _lines("proc/self/mountinfo")):
        top, place, kind, options = *fields[3:5], fields[-3], fields[-1].split(",")
        name = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options else None
        if name is not None and name in own:
            # A container may have its own group mounted as the top, and still be told the host's name for it.
            inner = own[name].relative_to(top) if own[name].is_relative_to(top) else Path()
            folders += [ROOT / place.lstrip("/") / path for path in (inner, *inner.parents)]
    return folders


def cores() -> float:
    """As many as the quota of time keeps busy."""
    most = math.inf
    for group in _groups("cpu"):
        quota = words(group / "cpu.max") or words(group / "cpu.cfs_quota_us") + words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            most = min(most, math.ceil(int(quota[0]) / int(quota[1])))
    return most


def cores_in_set() -> float:
    """Those to which a process of this group could be bound."""
    for group in _groups("cpuset"):
        if lists := words(group / "cpuset.cpus.effective") or words(group / "cpuset.effective_cpus"):
            return len(numbers_in(lists))
    return math.inf


def _memory_limits() -> dict[Path, int]:
    limits = {x: words(x / "memory.max") or words(x / "memory.limit_in_bytes") for x in _groups("memory")}
    return {group: int(limit[0]) for group, limit in limits.items() if limit and limit[0].isdecimal()}


def memory_bytes() -> float:
    return min(_memory_limits().values(), default=math.inf)


def available_bytes() -> float:
    """What the groups' processes leave free. Their cached files do not count, since Linux drops those when it must."""
    least = math.inf
    for group, limit in _memory_limits().items():
        stat = words(group / "memory.stat")
        used = dict(zip(stat[::2], stat[1::2], strict=False))
        names = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
        least = min(least, limit - sum(int(used.get(name, 0)) for name in names))
    return least
