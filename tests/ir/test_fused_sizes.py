"""Fused kernels with run-time sizes have the bits of the fixed ones, and few of them serve all sizes."""

import pytest
from run_time_sizes import Sized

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
    "joined": (lambda x, y: pg.concat([x, y], 1) + x.max(), lambda n, t: [(n, t), (n, 2 * t)]),
}
REDUCTIONS = {
    "rows": (lambda x: (x.sum(1), x.max(1), x.min(1)), lambda n, t: [(n, t)]),
    "softmax": (lambda x: F.softmax(x, -1), lambda n, t: [(n, t)]),
    "fixed rows": (lambda x: F.softmax(x, -1), lambda n, t: [(n, t, 24)]),
    "columns": (lambda x: (x * x).sum(1), lambda n, t: [(2, t, n)]),
    "middle": (lambda x: x.sum(1), lambda n, t: [(n, t, 20)]),
}


@pytest.mark.parametrize("name", [*MAPS, *REDUCTIONS])
def test_one_kernel_serves_all_small_sizes_on_a_processor(name):
    harness = Sized(*(MAPS | REDUCTIONS)[name]).check(*PAIRS)
    assert harness.loads == 1 and not harness.pins, harness.report()


@pytest.mark.parametrize("name", ["flat", "both broadcasts", "transposed"])
def test_maps_span_several_programs(name):
    assert Sized(*MAPS[name]).check((3, 16391), (301, 131)).loads == 1
