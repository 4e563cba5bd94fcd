"""Matrix products whose extents are known only at run time, and exact mode's independence of the other rows."""

import contextlib
import dataclasses

import exact_mode
import numpy as np
import pytest
from planning import plan_of
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.core.devices import CPU
from parigrad.core.sizes import at
from parigrad.ir.cpu.processor import Processor
from parigrad.library.impl import build_kernel

COUNTS = [(40,), (17,), (64,), (333,), (1100,)]
FEW = [(2,), (13,)]
EXTENTS = [(40, 50, 70), (2, 3, 5), (7, 601, 133), (129, 37, 530), (35, 131, 3)]
LAYOUTS = {
    "plain": (lambda a, b: a @ b, lambda m, k, n: [(m, k), (k, n)]),
    "right transposed": (lambda a, b: a @ b.T + 1, lambda m, k, n: [(m, k), (n, k)]),
    "left transposed": (lambda a, b: a.T @ b, lambda m, k, n: [(k, m), (k, n)]),
    "both transposed": (lambda a, b: a.T @ b.T, lambda m, k, n: [((k, m), pg.bfloat16), ((n, k), pg.bfloat16)]),
}


def drawn(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def assert_general(harness, plans=1, loads=1):
    assert harness.plans <= plans and harness.loads <= loads and not harness.pins, harness.report()


def test_a_layer_and_its_gradients_take_any_number_of_rows(device):
    def products(x, weight, bias, cotangent):
        return pg.tanh(x @ weight.T + bias), cotangent @ weight, cotangent.T @ x

    harness = Sized(products, lambda rows: [(rows, 48), (72, 48), (72,), (rows, 72)], device)
    assert_general(harness.check(*COUNTS))
    assert_general(harness.check(*FEW), loads=2)


def test_a_vector_attends_over_a_growing_matrix(on_cpu):
    harness = Sized(lambda query, matrix: (query @ matrix.T) @ matrix, lambda rows: [(1, 64), (rows, 64)])
    assert_general(harness.check(*FEW, *COUNTS))


def test_batched_products_take_any_batch_and_length(device):
    harness = Sized(lambda q, k: (q @ k.mT) @ k, lambda batch, length: [(batch, 2, length, 16)] * 2, device)
    assert_general(harness.check((5, 20), (2, 9), (3, 65), (30, 33)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_three_extents_may_change(layout, device):
    assert_general(Sized(*LAYOUTS[layout], device).check(*EXTENTS), plans=3, loads=4)


@pytest.mark.parametrize(("rows", "columns"), [(3, 40), (20, 24)])
def test_a_long_inner_axis_is_split_at_any_length(rows, columns, device):
    harness = Sized(lambda a, b: a.T @ b, lambda inner: [(inner, rows), (inner, columns)], device)
    assert_general(harness.check((12288,), (13001,), (20011,)), loads=2)


@pytest.mark.parametrize("dtype", [pg.float32, pg.int32], ids=str)
def test_a_product_that_is_a_reduction_takes_any_inner_size(dtype, device):
    harness = Sized(lambda a, b: a @ b, lambda inner: [((1, inner), dtype), ((inner, 10), dtype)], device)
    assert_general(harness.check((600,), (777,), (1024,), (1501,)), loads=2)


@pytest.mark.parametrize("processor", [Processor(4, 16, 7), Processor(8, 16, 48)], ids=str)
def test_other_processors_cut_run_time_sizes_rightly_and_use_their_threads(processor):
    target = dataclasses.replace(backend_for(CPU).target, hardware=processor)
    with exact_mode.altered_cpu(target=target, _kernels={}):
        harness = Sized(*LAYOUTS["left transposed"]).check((40, 50, 70), (129, 37, 530))
        for sizes in [(300, 500, 300), (20, 1000, 4000), (4000, 1000, 20), (3000, 3000, 3000)]:
            (step,) = harness.executable(sizes).plan._general.steps
            assert at(build_kernel(step.spec, target).programs, sizes) >= 0.75 * processor.threads


def test_gathered_products_take_any_number_of_rows(device):
    def shapes(rows):
        return [(4, rows, 40), (3, 40, 50), ((4,), pg.int64)]

    harness = Sized(lambda a, b, picks: pg.gather_mm(a, b, None, picks), shapes, device, bound=3)
    assert_general(harness.check(*FEW, *COUNTS[:4]))


def test_experts_and_their_gradients_keep_a_plan_over_a_range_of_rows(device):
    gradients = pg.grad(lambda x, weights, experts: (F.grouped_matmul(x, weights, experts) ** 2).sum(), (0, 1))
    harness = Sized(gradients, lambda rows: [(rows, 40), (3, 40, 50), ((rows,), pg.int64)], device, bound=3)
    harness.check((50,), (64,), (101,), (5,))
    assert harness.plans == 2 and not harness.pins, harness.report()


@pytest.mark.parametrize(("format", "precision"), [("q4_0", "int8"), ("q8_0", "highest")])
def test_quantized_products_take_any_number_of_rows(format, precision, device):
    weight = pg.quantize(pg.asarray(drawn(45, 64)), format)
    pg.eval(weight.data)

    def both_ways(x, data):
        with pg.matmul_precision(precision):
            result, pullback = pg.vjp(lambda x: F.linear(x, pg.Quantized(data, format)), x)
            return result, *pullback(result)

    harness = Sized(both_ways, lambda rows: [(rows, 64), (weight.data.shape, pg.uint8)], device)
    harness.inputs = lambda values: [pg.asarray(drawn(*values, 64)), weight.data]
    assert_general(harness.check((2,), (5,), (13,), (16,), *COUNTS[:4]), plans=2, loads=3)


def test_an_epilogue_on_hoppers_tensor_cores_takes_any_number_of_rows():
    def shapes(rows):
        return [(shape, pg.bfloat16) for shape in [(rows, 64), (1024, 64), (1024,)]]

    with contextlib.nullcontext() if pg.is_available("cuda") else simulated_cuda():
        harness = Sized(lambda *operands: F.relu(F.linear(*operands)), shapes, "cuda")
        assert_general(harness.check((1025,), (1152,)))


def exact_product(a, b):
    with pg.exact():
        return a @ b


@pytest.mark.parametrize(("rows", "columns"), [(2, 40), (70, 70)])
def test_exact_products_take_any_inner_size(rows, columns, exact_device):
    harness = Sized(exact_product, lambda inner: [(rows, inner), (inner, columns)], exact_device)
    assert_general(harness.check((100,), (2047,), (2048,), (2601,)), plans=2, loads=2)
    assert_general(harness.check((16385,), (20000,)), plans=3, loads=3)


@pytest.fixture
def exact_device(device):
    if pg.asarray(0).device.kind == "webgpu":
        pytest.skip("webgpu has no exact mode")
    return device


@pytest.mark.parametrize("inner", [2047, 2100, 16500])
def test_an_exact_result_depends_only_on_its_row_and_column(inner, exact_device):
    """The parts take the packed and the thin kernel, with their chunks in one program and in several."""
    a, b = drawn(70, inner), drawn(inner, 300)
    expected = exact_mode.product(a[:3], b)
    for rows, columns in [(70, 300), (16, 300), (3, 40), (20, 5), (1, 1)]:
        left, right = pg.asarray(a[:rows]), pg.asarray(b[:, :columns])
        assert exact_product(left, right).numpy()[:3].tobytes() == expected[:rows, :columns].tobytes()
    stacked = exact_product(pg.asarray(np.stack([a[:20].T] * 2)).mT, pg.asarray(np.stack([b] * 2)))
    assert stacked.numpy()[1, :3].tobytes() == expected.tobytes()


def test_a_large_exact_product_stores_no_partial_results(exact_device):
    a, b = pg.asarray(drawn(1200, 2100)), pg.asarray(drawn(2100, 1200))
    assert plan_of(exact_product, a, b).arena_bytes < 1200 * 1200
    assert exact_product(a, b).numpy()[-2:].tobytes() == exact_product(a[-2:], b).numpy().tobytes()


@pytest.mark.parametrize("enough_results", [1 << 22, 3], ids=["a program for each chunk", "one for all"])
def test_a_gpu_adds_an_exact_product_in_the_same_order(enough_results, monkeypatch):
    monkeypatch.setattr("parigrad.library.matmul.lowering._ENOUGH_RESULTS", enough_results)
    a, b = drawn(3, 2100), drawn(2100, 5 + enough_results % 2)
    with simulated_cuda():
        assert (plan_of(exact_product, *map(pg.asarray, (a, b))).arena_bytes == 0) == (enough_results == 3)
        assert exact_product(pg.asarray(a), pg.asarray(b)).numpy().tobytes() == exact_mode.product(a, b).tobytes()
