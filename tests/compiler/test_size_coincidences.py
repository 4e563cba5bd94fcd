"""Where a run-time size happens to equal another, a fixed plan is simpler. The results still have the same bits."""

import pytest
from devices import DEVICES, require
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg

F = pg.nn.functional


def rows_and_columns(x, y):
    z = pg.tanh(x)
    return z.sum(1), z[: y.shape[0]].sum(0)


def rows_of_another_length(x):
    z = pg.tanh(x)
    return z.reshape(256, -1).sum(1), z.sum(0)


# The last sizes of each are a coincidence.
PROGRAMS = {
    "whole rows": (lambda x, y: x[..., : y.shape[0]].sum((1, 2)), lambda n: [(3, 600, 10), (n,)], [(7,), (10,)]),
    "from the end": (lambda x, y: x[..., -y.shape[0] :].sum((1, 2)), lambda n: [(3, 600, 10), (n,)], [(7,), (10,)]),
    "a whole transpose": (lambda x, y: (x.T * 2)[: y.shape[0]].sum(), lambda n: [(50, 40), (n,)], [(37,), (40,)]),
    "shared rows": (rows_and_columns, lambda n, m: [(m, 128), (n,)], [(590, 600), (600, 600), (700, 700)]),
    "a square": (rows_of_another_length, lambda n: [(n, 256)], [(253,), (256,)]),
}


@pytest.fixture(params=[*DEVICES, "simulated"])
def machine(request):
    with simulated_cuda() if request.param == "simulated" else require(request.param):
        yield "cuda" if request.param == "simulated" else request.param


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_coincidence_that_reorders_sums_gets_one_more_plan(name, machine):
    f, shapes, cases = PROGRAMS[name]
    assert Sized(f, shapes, machine).check(*cases).plans == 2


def test_steps_that_go_on_evenly_from_row_to_row_need_no_other_kernel(machine):
    harness = Sized(lambda x: x[..., ::2].sum((1, 2)), lambda n: [(3, 1200, n)], machine)
    assert harness.check((11,), (9,), (10,), (14,)).loads == 1


def test_a_cache_fills_up_without_a_new_plan(machine):
    def attend(q, cache, y):
        return F.scaled_dot_product_attention(q, cache[:, :, : y.shape[0]], cache[:, :, : y.shape[0]])

    harness = Sized(attend, lambda n: [(1, 2, 1, 16), (1, 2, 48, 16), (n,)], machine)
    assert harness.check((45,), (47,), (48,)).plans == 1


def test_the_gradient_of_a_table_has_one_plan_until_all_of_it_is_used(machine):
    def gradient(x, table):
        return pg.grad(lambda table: ((x + table[: x.shape[1]]) ** 3).sum())(table)

    harness = Sized(gradient, lambda n: [(4, n, 16), (40, 16)], machine)
    assert harness.check((20,), (38,), (39,)).loads == 1


def test_sums_down_the_columns_of_a_batch_have_one_plan(machine):
    harness = Sized(lambda x: x.sum(1), lambda n: [(3, n, 8)], machine)
    assert harness.check((20,), (512,), (513,), (1100,)).plans == 1
