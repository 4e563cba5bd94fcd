"""`pg.check` finds and locates the faults that are planted in generated kernels. `pytest -rP` shows the counts."""

import dataclasses
import itertools
from collections import Counter

import pytest
from devices import is_software
from op_table import FULL
from planted_faults.mutations import KINDS
from planted_faults.planting import Watch, miscompiling
from planted_faults.programs import PROGRAMS
from planted_faults.trials import check, trials, verdict
from simulated_gpu.backend import ARCHITECTURE, GPU, simulated_cuda

import parigrad as pg
from parigrad.backends.cuda import target
from parigrad.backends.cuda.printer import print_kernel
from parigrad.ir.interpreter.machine import UnsafeKernelError
from parigrad.runtime import plan_cache

MIN_SHARE = 0.95
MAX_TRIALS = 50
FORWARD = [program for program in PROGRAMS if not program.grad]
SWAPPED_OPS = [
    ("adam_update", "divide"),
    ("squared_error", "subtract"),
    ("softmax", "divide"),
    ("recurrence", "subtract"),
]


def sample(device, series):
    """How many faults of a kind must count in this series, and the programs for them. A real GPU gets the whole."""
    if is_software(device):  # It takes up to ten seconds to compile a kernel.
        return (5, PROGRAMS) if FULL else (1 - series, PROGRAMS[2:4])
    return (10, PROGRAMS) if FULL or device != "cpu" else (3 * (1 - series), FORWARD)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("series", range(2))
def test_planted_faults_are_found_and_located(kind, series, natively):
    """Each series must reach the share alone, so that all do together. A miss calls for more faults, and all count."""
    if kind == "missing_barrier" and natively == "cpu":
        pytest.skip("a task on a processor has one thread, and so no barriers")
    counts, failures, (wanted, among) = Counter(), [], sample(natively, series)
    if not wanted:
        pytest.skip("not in the sample: set PARIGRAD_TEST_FULL=1")
    for trial in itertools.islice(trials(kind, natively, among, series), MAX_TRIALS):
        counts[trial.verdict] += 1
        if trial.verdict in ("missed", "mislocated"):
            failures.append(f"{trial.verdict}: {trial.what}")
        counted = counts.total() - counts["harmless"]
        if counted >= wanted and counts["located"] >= MIN_SHARE * counted:
            break
    summary = f"{natively} {kind}: located {counts['located']} of {counted} that changed a result, of {counts.total()}"
    print(summary, *failures, sep="\n")
    assert counted >= wanted, summary
    assert counts["located"] >= MIN_SHARE * counted, summary


@pytest.mark.parametrize(("name", "op"), SWAPPED_OPS if FULL else SWAPPED_OPS[:1])
def test_a_fault_in_the_code_of_one_op_is_narrowed_to_that_op_and_its_line(name, op, natively):
    """The operands are swapped in every kernel that holds the op, as a fault in a template or a driver would do."""
    program = next(program for program in PROGRAMS if program.function.__name__ == name)
    report = check(program, 0, watch := Watch(lambda step: True, miscompiling(op, lambda apply, a, b: apply(b, a))))
    assert verdict(report, watch.changes[:1], op) == "located", report.first_fault
    assert report.first_fault.op == op


def test_a_planted_fault_is_gone_afterwards(natively):
    program, cached = PROGRAMS[0], [cache.values() for cache in plan_cache._caches.values()]
    assert not check(program, 0, Watch(lambda step: True, miscompiling("sqrt", lambda apply, x: x))).ok
    assert [cache.values() for cache in plan_cache._caches.values()] == cached
    assert pg.check(program.function, *program.arguments(0)).ok


@pytest.mark.parametrize("kind", KINDS)
def test_faults_for_a_real_gpu_compile_and_do_no_harm(kind, monkeypatch):
    """The simulated GPU raises on an access out of bounds, or a barrier that only some threads reach."""
    pytest.importorskip("cuda.pathfinder", reason="no NVRTC")
    from parigrad.backends.cuda import compiler

    for use in ("on_read", "on_write"):  # A planted race only spoils values, as it is meant to.
        monkeypatch.setattr(f"parigrad.ir.interpreter.races.Races.{use}", lambda *arguments: False)
    with simulated_cuda():
        for trial in itertools.islice(trials(kind, "cuda", PROGRAMS if FULL else PROGRAMS[2:4]), 3 if FULL else 1):
            assert trial.kernel.shared_memory_bytes <= GPU.shared_bytes
            assert compiler.compile_source(
                print_kernel(trial.kernel, 1, has_dependent_launch=True), ARCHITECTURE
            ).startswith(b"\x7fELF")


def test_the_simulated_gpu_notices_an_access_out_of_bounds():
    def one_task_too_many(spec, gpu):
        return dataclasses.replace(kernel := build(spec, gpu), programs=kernel.programs + 1)

    build = target.build_kernel
    with simulated_cuda(), pytest.MonkeyPatch.context() as patch, pytest.raises(UnsafeKernelError, match="are used in"):
        patch.setattr(target, "build_kernel", one_task_too_many)
        pg.check(lambda x: x.sum(-1), pg.asarray([[1.0] * 1024] * 64))
