"""Fused kernels with run-time sizes have the bits of the fixed ones, and few of them serve all sizes."""

import contextlib

import pytest
from devices import DEVICES, is_webgpu, require
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg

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
