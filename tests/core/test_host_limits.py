"""The cores and memory that a process may use, on imitations of Linux's /proc and /sys."""

import os

import pytest

from parigrad.core import cgroups, host

GIB = 1 << 30
CPUS = "sys/devices/system/cpu"
VERSION_2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = """\
37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A host of 64 cores and 256 GiB. Gives the call that writes its files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.delenv("PARIGRAD_NUM_THREADS", raising=False)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_groups", cgroups._groups.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get, raising=False)
    return write


def test_with_no_groups_the_whole_host_counts(system):
    assert (host.thread_count(), host.memory_bytes()) == (64, 256 * GIB)


@pytest.mark.parametrize(("allowed", "threads"), [(range(64), 32), (range(8), 8), ([0, 1, 32, 33], 2)])
def test_hyper_threads_of_one_core_count_once(system, monkeypatch, allowed, threads):
    for number in range(64):
        system({f"{CPUS}/cpu{number}/topology/thread_siblings_list": f"{number % 32},{number % 32 + 32}"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: allowed)
    assert host.thread_count() == threads


@pytest.mark.parametrize(("fast", "threads"), [(40, 40), (20, 64)])
@pytest.mark.parametrize("maker", ["Intel", "Arm"])
def test_efficiency_cores_count_only_if_they_are_many(system, maker, fast, threads):
    if maker == "Intel":
        system({"sys/devices/cpu_atom/cpus": f"{fast}-63"})
    else:
        system({f"{CPUS}/cpu{number}/cpu_capacity": 1024 if number < fast else 446 for number in range(64)})
    assert host.thread_count() == threads


def test_the_tightest_of_nested_groups_applies(system):
    job = "sys/fs/cgroup/system.slice/job_7"
    system({"proc/self/cgroup": "0::/system.slice/job_7/step_0/task_1", "proc/self/mountinfo": VERSION_2})
    system({f"{job}/memory.max": 8 * GIB, f"{job}/step_0/memory.max": 16 * GIB, f"{job}/cpu.max": "max 100000"})
    system({f"{job}/step_0/task_1/memory.max": "max", f"{job}/step_0/cpu.max": "250000 100000"})
    system({f"{job}/memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}\nshmem {GIB}"})
    assert (host.thread_count(), host.memory_bytes(), host.available_bytes()) == (3, 8 * GIB, 5 * GIB)


@pytest.mark.parametrize(("top", "folder"), [("/", "slurm/job_7"), ("/slurm/job_7", ".")], ids=["host", "container"])
def test_groups_of_version_1_apply(system, top, folder):
    own = "/slurm/job_7/step_0"
    system({"proc/self/cgroup": f"4:memory:{own}\n1:cpu,cpuacct:{own}\n0::/"})
    system({"proc/self/mountinfo": VERSION_1.format(top=top)})
    cpu, memory = (f"sys/fs/cgroup/{name}/{folder}" for name in ("cpu,cpuacct", "memory"))
    system({f"{cpu}/cpu.cfs_quota_us": 400000, f"{cpu}/cpu.cfs_period_us": 100000})
    system({f"{cpu}/step_0/cpu.cfs_quota_us": -1, f"{cpu}/step_0/cpu.cfs_period_us": 100000})
    system({f"{memory}/memory.limit_in_bytes": 4 * GIB, f"{memory}/memory.stat": f"rss 0\ntotal_rss {GIB}"})
    assert (host.thread_count(), host.memory_bytes(), host.available_bytes()) == (4, 4 * GIB, 3 * GIB)


def test_a_container_sees_its_own_group_as_the_root(system):
    system({"proc/self/cgroup": "0::/", "proc/self/mountinfo": VERSION_2})
    system({"sys/fs/cgroup/cpu.max": "200000 100000", "sys/fs/cgroup/memory.max": GIB})
    assert (host.thread_count(), host.memory_bytes()) == (2, GIB)


@pytest.mark.parametrize(
    ("own", "ancestors", "threads"),
    [
        (64, [("mpirun", 64)], 8),
        (32, [("prterun", 64)], 8),
        (2, [("mpirun", 64)], 2),
        (8, [("bash", 8), ("hydra_pmi_proxy", 64)], 8),
        (8, [("uv", 8), ("wrapper.sh", 8), ("slurmstepd", 64)], 8),
        (8, [("sh", 8), ("mpiexec", 8), ("bash", 64)], 1),  # The whole job is held to 8 cores.
        (8, [("sinit", 8)], 4),  # The launcher is outside the container, and the job has 32 cores.
    ],
    ids=str,
)
def test_eight_ranks_divide_their_launchers_cores(system, monkeypatch, own, ancestors, threads):
    for name, value in {"SIZE": "16", "LOCAL_RANK": "5", "LOCAL_SIZE": "8"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    system({"proc/self/cgroup": "0::/", "proc/self/mountinfo": VERSION_2})
    system({"sys/fs/cgroup/cpuset.cpus.effective": "0-15,32-46,63"})
    for number, (name, _) in enumerate(ancestors, 1):
        system({f"proc/{number}/status": f"Name:\t{name}\nPPid:\t{(number + 1) % (len(ancestors) + 1)}"})
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(ancestors[process - 1][1] if process else own))
    assert host.thread_count() == threads
    monkeypatch.setenv("PARIGRAD_NUM_THREADS", "7")
    assert host.thread_count() == 7
