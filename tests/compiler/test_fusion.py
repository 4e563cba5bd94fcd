"""Which ops share a kernel, and that sharing one changes no result. Values are small integers, so sums are exact."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planning import plan_for
from random_launches import array, launch, random_launches

import parigrad as pg
from parigrad.bounds.bounded import ErrorModel
from parigrad.compiler.passes.horizontal_fusion import fuse_horizontally
from parigrad.compiler.plan import MAX_STEP_ARGUMENTS
from parigrad.parity.interpreting import run_plan

pytestmark = pytest.mark.usefixtures("on_cpu")

MACHINES = ["cpu", "sm_90"]
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: xp.maximum(a, b) - 1,
    lambda xp, a, b: a.T - b,
    lambda xp, a, b: a[::-1] + b[:, :1],
    lambda xp, a, b: b - a.max(1, keepdims=True),
    lambda xp, a, b: b + a.max(1),
    lambda xp, a, b: b + a.sum(0) % 5,
    lambda xp, a, b: b - a.min(),
    lambda xp, a, b: (a @ b) % 7,
    lambda xp, a, b: xp.concatenate([a[:, 5:], b[:, :5]], 1),
    lambda xp, a, b: a.reshape(2, -1).T.reshape(a.shape) - b,
]


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def random_program(seed):
    generator = random.Random(seed)
    steps = [(generator.choice(STEPS), -generator.randint(1, 2), generator.randrange(n + 2)) for n in range(9)]
    returned = generator.randrange(2, 10)

    def program(xp, *values):
        for step, a, b in steps:
            values = (*values, step(xp, values[a], values[b]))
        return values[-1], values[returned]

    return program


def planned(machine, function, *values):
    pg.eval(arrays := [pg.asarray(x) for x in values])
    return plan_for(machine, lambda: function(*arrays))


def kernels(machine, function, *shapes):
    return [step.ops for step in planned(machine, function, *(integers(*shape) for shape in shapes)).steps]


@pytest.mark.parametrize("seed", range(12))
def test_fused_kernels_compute_what_numpy_does(seed):
    program, values = random_program(seed), [integers(18, 18, seed=n) for n in (0, 1)]
    assert_array_equal(pg.compile(program)(pg, *map(pg.asarray, values)), program(np, *values))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("seed", range(12, 52))
def test_a_fused_plan_means_what_numpy_computes(seed, machine):
    program, x = random_program(seed), integers(18, 18)
    plan = planned(machine, lambda x: program(pg, x, x * 2), x)
    found = run_plan(plan, [x.ravel()], ErrorModel("precise")).outputs
    assert_array_equal(np.reshape(found, (2, 18, 18)), program(np, x, x * 2))


LAUNCHES = {
    "maps through views": (lambda x: pg.exp(x.T + 1)[::2] * 3, 1),
    "row totals that return to their rows": (lambda x: (y := x - x.max(1, keepdims=True)) * y.sum(1, keepdims=True), 1),
    "row totals that are read along columns": (lambda x: x - x.max(1), 2),
    "sibling column totals": (lambda x: (x.max(0), (x * x).sum(0)), 1),
    "a row total and a column total": (lambda x: (x.max(0), x.max(1)), 2),
    "a map that is read in two orders": (lambda x: (y := pg.exp(x)) + y.T, 2),
    "a map that a broadcast would repeat": (lambda x: x + pg.exp(x[0]), 2),
    "a map that is also a result": (lambda x: (y := pg.exp(x), y.sum(1)), 1),
    "a map that is gathered from": (lambda x: pg.concat([pg.exp(x), pg.sin(x)]) + 1, 1),
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", LAUNCHES)
def test_ops_share_a_kernel_only_where_each_element_is_computed_once(name, machine):
    function, count = LAUNCHES[name]
    assert len(kernels(machine, function, (48, 48))) == count


def test_a_matmul_takes_an_epilogue_unless_it_is_a_vendor_s():
    assert kernels("cpu", lambda x: pg.exp(x @ x), (48, 48)) == [("matmul", "exp")]
    assert kernels("sm_90", lambda x: pg.exp(x @ x), (48, 48)) == [("matmul",), ("exp",)]


@pytest.mark.parametrize("machine", MACHINES)
def test_a_kernel_takes_no_more_arguments_than_its_target_allows(machine):
    plan = planned(machine, lambda *terms: sum(terms), *[integers(8)] * 130)
    assert 3 <= len(plan.steps) <= 4
    assert max(len(step.arguments[0]) for step in plan.steps) <= plan.recorded.target.max_arguments


def rows_and_columns(x):
    y = x * 2
    return y - y.sum(1, keepdims=True), y.sum(0), (y * x).sum(0)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("shape", [(512, 96), (333, 100), (1031, 37)])
def test_a_row_kernel_also_sums_columns_in_one_read(shape, machine):
    plan = planned(machine, rows_and_columns, x := integers(*shape))
    (reader,) = [step for step in plan.steps if any(region.address.slot == 0 for region in step.arguments[0])]
    assert reader.ops.count("partial_column_sum") == 2 and plan.arena_bytes < x.nbytes / 3
    for found, wanted in zip(
        run_plan(plan, [x.ravel()], ErrorModel("precise")).outputs, rows_and_columns(x), strict=True
    ):
        assert_array_equal(found, wanted.ravel())


@pytest.mark.parametrize("shape", [(333, 100), (1031, 37)])
def test_column_sums_count_a_short_last_row_tile(shape, device):
    x = integers(*shape)
    for found, wanted in zip(pg.compile(rows_and_columns)(pg.asarray(x)), rows_and_columns(x), strict=True):
        assert_array_equal(found, wanted)


def test_exact_mode_sums_columns_without_row_tiles():
    with pg.exact():
        assert not any("partial_column_sum" in ops for ops in kernels("cpu", rows_and_columns, (512, 96)))


@pytest.mark.parametrize("seed", range(20))
def test_launches_that_share_a_step_are_alike_and_independent(seed):
    generator = random.Random(seed)
    inputs, launches = random_launches(generator, 60, sizes=(64, 128))
    last = {old: max((n for n, x in enumerate(launches) if old in x.inputs), default=-1) for old in inputs}
    replaces = {generator.choice(launches[n + 1 :]).outputs[0]: old for old, n in last.items() if n < 59}
    steps = fuse_horizontally(launches, replaces)
    assert len(steps) < len(launches)
    assert sorted(id(x) for step in steps for x in step) == sorted(map(id, launches))
    readable = set(inputs)
    for step in steps:
        written = {x for each in step for x in each.outputs}
        readable -= {replaces[x] for x in written & replaces.keys()}
        assert len({each.spec for each in step}) == 1 and all(readable.issuperset(each.inputs) for each in step)
        readable |= written


def test_a_step_keeps_within_a_launch_s_arguments_and_leaves_large_arrays_alone():
    small = fuse_horizontally([launch([array(8)], [array(8)]) for _ in range(MAX_STEP_ARGUMENTS)], {})
    assert [len(step) for step in small] == [MAX_STEP_ARGUMENTS // 2] * 2
    assert len(fuse_horizontally([launch([array(1 << 21)], [array(1 << 21)]) for _ in range(3)], {})) == 3
