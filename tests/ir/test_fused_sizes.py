"""Fused kernels with run-time sizes have the bits of the fixed ones, and few of them serve all sizes."""

import contextlib
import ctypes
import mmap
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from devices import DEVICES, is_webgpu, require
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad.backends import available, backend_for
from parigrad.backends.allocator import Buffer
from parigrad.backends.cuda.compiler import compile_source
from parigrad.core import host
from parigrad.core.shapes import round_up
from parigrad.runtime.lock import lock

F = pg.nn.functional
PAIRS = [(5, 19), (2, 2), (33, 16), (3, 135)]
MAPS = {
    "flat": (lambda x: pg.tanh(x) + x, lambda n, t: [(n, t)]),
    "odd rows": (lambda x, b: x * b, lambda n, t: [(n, t, 10), (10,)]),
    "rows of three": (lambda x, b: x * b, lambda n, t: [(n, t, 3), (3,)]),
    "both broadcasts": (lambda x, a, b: x * a + b, lambda n, t: [(n, t), (n, 1), (t,)]),
    "reversed": (lambda x: pg.flip(x, 1) + x, lambda n, t: [(n, t)]),
    "heads": (lambda x: -x.transpose(1, 0, 2), lambda n, t: [(n, t, 32)]),
    "transposed": (lambda x, y: x.T + y, lambda n, t: [(n, t), (t, n)]),
    "narrow": (lambda x, y: (x.astype(pg.bfloat16) + x, y > 0), lambda n, t: [(n, t), ((n, t), pg.int32)]),
    "joined flags": (lambda x, y: pg.concat([x > 0, y > 0], 1), lambda n, t: [(n, t), (n, 1)]),
    "joined": (lambda x, y: pg.concat([x, y], 1) + x.max(), lambda n, t: [(n, t), (n, 2 * t)]),
}
REDUCTIONS = {
    "rows": (lambda x: (x.sum(1), x.max(1), x.min(1)), lambda n, t: [(n, t)]),
    "softmax": (lambda x: F.softmax(x, -1), lambda n, t: [(n, t)]),
    "fixed rows": (lambda x: F.softmax(x, -1), lambda n, t: [(n, t, 24)]),
    "columns": (lambda x: (x * x).sum(1), lambda n, t: [(2, t, n)]),
    "sliced": (lambda x: x[:, :, 1:].sum((0, 2)), lambda n, t: [((n, 2, t + 1), pg.bfloat16)]),
    "middle": (lambda x: x.sum(1), lambda n, t: [(n, t, 20)]),
}


@pytest.fixture(params=[*DEVICES, "simulated"])
def machine(request):
    with simulated_cuda() if request.param == "simulated" else require(request.param):
        yield "cuda" if request.param == "simulated" else request.param


def assert_general(harness, plans=1, loads=1):
    assert harness.plans <= plans and harness.loads <= loads and not harness.pins, harness.report()


@pytest.mark.parametrize("name", [*MAPS, *REDUCTIONS])
def test_one_kernel_serves_all_small_sizes(name, machine):
    assert_general(Sized(*(MAPS | REDUCTIONS)[name], machine).check(*PAIRS))


@pytest.mark.parametrize("name", ["flat", "both broadcasts", "transposed"])
def test_maps_span_several_programs(name, machine):
    assert_general(Sized(*MAPS[name], machine).check((3, 16391), (301, 131)))


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16])
def test_rows_add_in_one_order_whatever_divides_their_length(dtype, machine):
    def f(x):
        return (y := x.astype(pg.float32)) - pg.exp(y).sum(1, keepdims=True)

    few, many = [(2, 40), (2, 1030), (2, 1032), (2, 2049), (2, 4096)], [(3300, 40), (670, 198), (670, 197), (90, 1500)]
    assert_general(Sized(f, lambda n, t: [((n, t), dtype)], machine).check(*few, *many), loads=2)


LONG = {
    "all": (lambda x: ((y := x * x).sum(), y, x.max()), lambda n: [(n,)], [4097, 8192, 9002, 140001]),
    "few rows": (lambda x, b: (x * b).sum(1), lambda n: [(3, 4 * n), (3, 1)], [1025, 2048, 3001]),
    "channels": (lambda x: x.sum((0, 2)), lambda n: [(n, 3, 49)], [84, 172, 200]),
    "a bias": (lambda x: (x * x).sum(0), lambda n: [(n, 12)], [2, 5, 33, 512, 513, 1000, 1024, 2051]),
    "many columns": (lambda x: x.sum(1), lambda n: [(3, n, 5)], [513, 1024, 1100]),
}


@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, pg.exact])
def test_one_plan_serves_any_number_of_chunks(name, mode, machine):
    if mode is pg.exact and is_webgpu(machine):
        pytest.skip("webgpu has no exact mode")
    f, shapes, lengths = LONG[name]
    with mode():
        assert_general(Sized(f, shapes, machine).check(*zip(lengths)), loads=2)


def norm_gradients(x, cotangent, weight, bias):
    return pg.vjp(lambda x, w, b: F.layer_norm(x, weight=w, bias=b), x, weight, bias)[1](cotangent)


@pytest.mark.parametrize("width", [32, 200])
def test_one_plan_serves_the_gradients_of_a_norm_s_weights(width, machine):
    harness = Sized(norm_gradients, lambda n, t: [(n, t, width)] * 2 + [(width,)] * 2, machine)
    assert_general(harness.check((2, 2), (7, 9), (8, 16), (16, 32), (27, 19), (33, 64)), loads=2)


@pytest.mark.parametrize("f", [lambda x: (y := x * x, y.sum(0)), lambda x: x.sum(0)], ids=["stored", "lone"])
def test_one_plan_serves_the_gradient_of_a_bias(f, machine):
    harness = Sized(f, lambda n: [(n, 136)], machine)
    assert_general(harness.check(*zip([3, 128, 240, 241, 512, 513, 1023, 1100])), loads=2)


def test_rows_and_columns_of_any_width_share_a_kernel(machine):
    harness = Sized(lambda x: (x.sum(0), x - x.sum(1, keepdims=True)), lambda n, t: [(n, t)], machine)
    assert harness.check((40, 50), (300, 140), (301, 133), (70, 1000), (600, 34)).plans == 1


def before_a_guard_page(nbytes):
    """Memory whose next byte cannot be read or written, and the buffer that borrows it."""
    end = round_up(nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return Buffer(None, pages.ctypes.data + end - nbytes, nbytes, pages[end - nbytes : end])


@pytest.mark.skipif(os.name != "posix", reason="it needs mprotect")
@pytest.mark.parametrize("name", [*MAPS, *REDUCTIONS])
def test_tails_touch_nothing_past_an_array(name):
    harness = Sized(*(MAPS | REDUCTIONS)[name])
    for values in (5, 19), (3, 2):
        arrays, executable = harness.inputs(values), harness.executable(values)
        expected = harness.fixed(arrays)
        inputs, outputs = ([before_a_guard_page(x.nbytes) for x in each] for each in (arrays, expected))
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer.handle[:] = array.numpy().reshape(-1).view(np.uint8)
        with lock:
            executable.run(inputs, outputs + executable.reserve()[len(outputs) :], "wait")
        pg.synchronize("cpu")
        assert [x.handle.tobytes() for x in outputs] == [x.tobytes() for x in expected]


def test_an_update_in_place_changes_each_element_once(machine):
    @pg.compile
    def step(x, y):
        x *= 3
        y += y.max(1, keepdims=True)

    for rows, length in [(3, 5), (4, 21), (7, 35), (2, 17), (9, 50)]:
        values = np.arange(rows * length, dtype=np.float32).reshape(rows, length)
        step(x := pg.asarray(values), y := pg.asarray(values))
        np.testing.assert_array_equal(x.numpy(), values * 3)
        np.testing.assert_array_equal(y.numpy(), values + values[:, -1:])


@pytest.mark.parametrize("shape", [(3, 5003, 1), (1, 1031, 7), (2, 601, 4)], ids=str)
def test_a_short_last_chunk_counts_each_element_once(shape, machine):
    values = -np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)
    signs = np.where(values < -4, np.float32(-1), 1)
    x, y = pg.asarray(values), pg.asarray(signs)
    report = pg.check(lambda: (x.sum(1), x.max(1), y.prod(1)))
    assert report.ok, report
    for found, wanted in zip(
        (x.sum(1), x.max(1), y.prod(1)), (values.sum(1), values.max(1), signs.prod(1)), strict=True
    ):
        np.testing.assert_array_equal(found.numpy(), wanted)


def steps_of_each_template(device):
    cases = [MAPS["narrow"], MAPS["transposed"], MAPS["joined"], REDUCTIONS["softmax"], REDUCTIONS["sliced"]]
    cases += [(lambda x: (x.sum(), (y := x * x), y.sum(0)), lambda n, t: [(n, t, 136)])]
    cases += [(norm_gradients, lambda n, t: [(n, t, 200)] * 2 + [(200,)] * 2)]
    return [step for case in cases for step in Sized(*case, device).executable((33, 19)).plan.steps]


def test_the_kernels_compile_for_cuda():
    pytest.importorskip("cuda.pathfinder", reason="NVRTC is not installed")
    with simulated_cuda():
        for source in set(map(backend_for(available("cuda")).source, steps_of_each_template("cuda"))):
            assert compile_source(source, "sm_90").startswith(b"\x7fELF")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="those are the vectors of x86")
@pytest.mark.parametrize("vectors", ["sse2", "256"])
def test_tails_are_right_on_processors_with_few_masked_instructions(vectors):
    if vectors == "256" and host.instruction_set().lanes < 8:
        pytest.skip("this processor has no AVX2")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", "tails_touch"]
    result = subprocess.run(command, env=os.environ | {"PARIGRAD_CPU_VECTORS": vectors}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("length", [3, 15, 16, 17, 33, 49, 196, 700])
@pytest.mark.parametrize("images", [40, 150], ids=["whole", "in chunks"])
def test_rows_that_are_made_of_runs_take_each_element_once(images, length, on_cpu):
    def statistics(x):
        rows = x[..., 1:].transpose(1, 0, 2).reshape(3, -1)
        return rows.sum(1), (rows * 3 - rows.max(1, keepdims=True)).sum(1), rows - rows.min(1, keepdims=True)

    harness = Sized(statistics, lambda n, t: [((n, 3, t + 1), pg.int32)], bound=1000).check(sizes := (images, length))
    (x,) = harness.inputs(sizes)
    for actual, wanted in zip(harness.run(sizes, [x]), statistics(x.numpy()), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_rows_may_start_anywhere_in_a_run(on_cpu):
    harness = Sized(lambda x: x[:, 1:].reshape(2, -1).sum(1), lambda n: [((3, 16 * n + 1), pg.int32)], bound=1000)
    for sizes in [(3,), (4,), (401,)]:
        (x,) = harness.inputs(sizes)
        np.testing.assert_array_equal(harness.run(sizes, [x])[0], x.numpy()[:, 1:].reshape(2, -1).sum(1))


def test_large_indices_are_divided_exactly(machine):
    """A reciprocal's error grows with the index. Broadcasts give large indices without the memory."""
    if is_webgpu(machine):
        pytest.skip("it has no 64-bit product, and so uses no reciprocal")

    def last_rows(rows, columns):
        return (rows[:, None] * 1000 + columns).reshape(-1)[-3000:]

    harness = Sized(last_rows, lambda n, t: [((n,), pg.int32), ((t,), pg.int32)], machine, bound=1000)
    for sizes in [(30000, 33333), (1 << 15, (1 << 15) - 1), (2100, 1000003), (1000003, 3)]:
        rows, columns = (x.numpy() for x in harness.inputs(sizes))
        row, column = np.divmod(np.arange(rows.size * columns.size - 3000, rows.size * columns.size), columns.size)
        np.testing.assert_array_equal(harness.run(sizes, harness.inputs(sizes))[0], rows[row] * 1000 + columns[column])
