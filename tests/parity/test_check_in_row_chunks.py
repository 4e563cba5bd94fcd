"""`pg.check` takes large kernels a row chunk of rows at a time, and finds what it would have found in the whole."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from broken_kernels import broken_maximum
from numpy.testing import assert_allclose, assert_array_equal
from planning import plan_for, training_step
from random_programs import seeds
from random_programs.exact import NonFiniteProgram, Program

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.bounds import pieces
from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.sums import product
from parigrad.core.dtypes import is_float
from parigrad.ir.specs import Fused
from parigrad.models import GPTConfig
from parigrad.parity import checking
from parigrad.parity.comparison import compare
from parigrad.parity.drift import gap
from parigrad.parity.reference import expected
from parigrad.parity.reference import row_chunks as row_chunks
from parigrad.parity.stepping import fused_part, kernels_of, reads_of

pytestmark = pytest.mark.usefixtures("on_cpu")

NEVER = 1 << 60


def in_pieces_of(elements, f, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "ELEMENTS", elements)
        return f(*args)


def assert_same_in_row_chunks(elements, *kernel):
    whole = in_pieces_of(NEVER, expected, *kernel)
    for found, wanted in zip(in_pieces_of(elements, expected, *kernel), whole, strict=True):
        assert (found.value.dtype, found.value.shape) == (wanted.value.dtype, wanted.value.shape)
        if is_float(wanted.value.dtype):  # BLAS may add a row chunk's products in another order.
            assert_allclose(found.value, wanted.value, 1e-12, 1e-13)
        else:
            assert_array_equal(found.value, wanted.value)
        assert_allclose(*np.broadcast_arrays(found.slack, wanted.slack), 1e-6)
    return whole


def is_cut(fused):
    return row_chunks._independent_rows(fused, row_chunks._shared_terms(fused)) > 1


@pytest.mark.parametrize("kind", [Program, NonFiniteProgram])
@pytest.mark.parametrize("seed", seeds(80_000, 15))
def test_a_random_program_has_the_same_reference_in_row_chunks(kind, seed, monkeypatch):
    program = kind(seed)

    def run(*inputs):
        values = program.run(list(inputs))
        return [values[place] for place in program.outputs]

    monkeypatch.setattr(checking, "expected", lambda *kernel: assert_same_in_row_chunks(7, *kernel))
    report = pg.check(run, *(pg.asarray(program.values[place]) for place in program.inputs))
    assert [fault for fault in report.faults if fault.kind == "wrong"] == []


@pytest.mark.parametrize(("architecture", "dtype"), [("cpu", "float32"), ("sm_90", "bfloat16")])
def test_the_kernels_of_a_step_have_the_same_reference_in_row_chunks(architecture, dtype):
    plan, rng = plan_for(architecture, training_step(GPTConfig(1, 64, 2, 50, 300), 7, dtype)), np.random.default_rng(0)
    steps = {x.spec: x for x in kernels_of(plan.steps) if isinstance(x.spec, Fused) or x.spec.op == "matmul"}
    for spec, step in steps.items():
        places = reads_of(spec, step.arguments[0])
        inputs = [rng.uniform(0.1, 2, place.size).astype(place.dtype) for place in places]
        assert_same_in_row_chunks(100, spec, inputs, ErrorModel("bounded", has_library=architecture != "cpu"))
    cut = [spec for spec in steps if isinstance(spec, Fused) and is_cut(spec)]
    assert any(spec.space for spec in cut) and (architecture == "cpu" or any(spec.partial_column_sums for spec in cut))


def test_the_large_kernels_of_gpt2_fall_into_row_chunks():
    """A kernel that reads the embedding by index is evaluated whole, so these are the larger ones."""
    plan = plan_for("sm_90", training_step(GPTConfig(1, 768, 12, 1024, 50304), 16, "bfloat16"))
    large = [x for step in kernels_of(plan.steps) if (x := fused_part(step.spec)) and x.largest > 50304 * 768]
    assert len(large) >= 3 and all(map(is_cut, large))


@pytest.mark.parametrize("kind", ["loss", "product"])
def test_the_reference_holds_little_more_than_its_results(kind, monkeypatch):
    monkeypatch.setenv("PARIGRAD_NUM_THREADS", "2")
    x, targets = pg.ones((4096, 128), pg.bfloat16), pg.zeros(4096, pg.int64)
    pg.eval(x, targets)
    work = {"loss": lambda: pg.grad(F.cross_entropy)(x, targets), "product": lambda: x @ x[:128].T}[kind]
    step = max(kernels_of(plan_for("sm_90", work).steps), key=lambda step: step.spec.largest)
    inputs = [np.ones(place.size, place.dtype) for place in reads_of(step.spec, step.arguments[0])]
    tracemalloc.start()
    try:
        in_pieces_of(1024, expected, step.spec, inputs, ErrorModel("bounded"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 16 <= peak / x.size < 24  # Bytes: a value and a radius.


def test_a_product_in_pieces_keeps_the_doubt_in_its_operands():
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 30, 30))
    found = in_pieces_of(16, product, Bounded(a, a / 100), Bounded(b), pg.float32, ErrorModel("bounded"))
    assert_allclose(found.radius, a @ b / 100, 1e-3)


def test_a_comparison_takes_its_figures_from_every_piece():
    value, actual, radius = np.ones((3, 1000))
    value[300] = actual[300] = 8
    actual[600], radius[900:] = 1.5, np.inf
    assert in_pieces_of(64, compare, actual, Bounded(value, radius))[:3] == (0.5 / 8, 0.5, 0.1)


def test_the_threads_stop_soon_after_their_reader(monkeypatch):
    monkeypatch.setenv("PARIGRAD_NUM_THREADS", "2")
    pools, done = [], []
    monkeypatch.setattr(pieces, "ThreadPoolExecutor", lambda *x: pools.append(ThreadPoolExecutor(*x)) or pools[0])
    next(results := pieces.in_threads(done.append, range(1000)))
    pools[0].shutdown()  # As at exit, while a traceback still holds the results.
    assert len(done) == 5
    results.close()


def test_wrong_elements_in_several_row_chunks_are_counted_and_the_first_is_named():
    x, y = np.zeros((2, 40, 50), np.float32)
    y.flat[[1234, 1700, 1999]] = 1
    with broken_maximum():
        whole, cut = (in_pieces_of(n, pg.check, pg.maximum, pg.asarray(x), pg.asarray(y)) for n in (NEVER, 64))
    assert cut.first_fault.detail.startswith("3 of 2,000 elements are wrong. Element 1,234 is 0, where float64 gives 1")
    assert cut.first_fault.detail == whole.first_fault.detail


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_drift_over_pieces_is_that_of_the_finite_elements_together(scale):
    actual, precise = np.random.default_rng(0).standard_normal((2, 1000)) * np.linspace(0, 9, 1000)
    actual[100:200] = np.inf
    errors, kept = np.delete(actual - precise, np.s_[100:200]), np.delete(precise, np.s_[100:200])
    found = in_pieces_of(64, gap, actual * scale, precise * scale)
    assert_allclose([found.error / scale, found.size / scale], [np.sqrt(np.mean(x**2)) for x in (errors, kept)])
    assert found.peak == pytest.approx(min(1, np.abs(errors).max() / np.abs(kept).max()))
    assert (found.elements, found.overflows) == (900, True)


def test_a_large_kernel_is_checked_after_the_main_thread_has_ended():
    script = """
import threading, parigrad as pg
def work():
    threading.main_thread().join()
    print(pg.check(pg.exp, x).ok)
pg.check(pg.exp, x := pg.zeros(3_000_000, device="cpu"))
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "True\n", done.stderr
