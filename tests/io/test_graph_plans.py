"""A graph that went through a file gets the plan of the direct call, and keeps its indices in range."""

import numpy as np
import pytest
from op_table import FULL, cases
from planning import plan_for, through_a_file

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.core.devices import CPU
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import named_operands
from parigrad.io.graphs.indices import reported, with_safe_indices
from parigrad.library.loop.op import loop
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE, checked
from parigrad.ops.sources import iota, placeholder


def kernels(steps):
    return [(kernels(step.body), step.times) if step.body else step.spec for step in steps]


def assert_same_plans(function, arrays, path):
    pg.eval(arrays)
    loaded = through_a_file(function, arrays, path)
    for machine in ("cpu", "sm_90"):
        direct, stored = plan_for(machine, lambda: function(*arrays)), plan_for(machine, loaded)
        assert kernels(stored.steps) == kernels(direct.steps)
        assert stored.arena_bytes == direct.arena_bytes


def with_derivative(function, count=1):
    def both(*arrays):
        results, pullback = pg.vjp(lambda *varied: function(*varied, *arrays[count:]), *arrays[:count])
        return [*results, *pullback(results)]

    return both


def is_planned(case):
    return case.op.is_stored and case.dtype is case.op.dtypes[0] and (FULL or case.number == 0 or case.number > 7)


@pytest.mark.parametrize("case", cases(is_planned), ids=str)
def test_every_op_keeps_its_plan(case, tmp_path, on_cpu):
    def apply(*arrays):
        """Its indices are checked, as every public function has them."""
        nodes = [x._value for x in arrays]
        if case.op.trusted_indices is not None:
            places = named_operands(case.op(*nodes, **case.sample.attrs), range(len(nodes)))
            for name, size in case.op.trusted_indices(*nodes, **case.sample.attrs).items():
                index = nodes[place := getattr(places, name)]
                nodes[place] = checked(index, size).astype(index.dtype)
        return case.apply(*map(Array, nodes))

    is_smooth = case.sample.smooth and case.inputs()[0].dtype.kind == "f"
    assert_same_plans(with_derivative(apply) if is_smooth else apply, [*map(pg.asarray, case.inputs())], tmp_path)


def recurrent_layer(x, weight):
    layer = nn.LSTM(5, 6, proj_size=5, bias=False)
    layer.weight_ih_l0, layer.weight_hh_l0, layer.weight_hr_l0 = weight, weight * 2, weight[:6].T
    return [layer(x)[0]]


def in_exact_mode(x, weight):
    with pg.exact():
        return [F.softmax(x @ weight.T)]


PROGRAMS = {
    "recurrent": recurrent_layer,
    "exact mode": in_exact_mode,
    "checkpoint": lambda x, weight: [pg.checkpoint(lambda x: F.gelu(x @ weight.T) @ weight)(x)],
    "scan": lambda x, weight: pg.scan(lambda total, row: (pg.tanh(total + row), total @ weight.T), x[0], x),
    "sorting": lambda x, weight: [pg.sort(x), pg.topk(weight.reshape(-1), 3)[0]],
    "pooling": lambda x, weight: [F.max_pool2d(x, 2), F.interpolate(x[None], scale_factor=1.5, mode="bilinear")],
    "vmap of a gather": lambda x, weight: [pg.vmap(lambda rows: rows[pg.argmax(rows[:, 0])])(x)],
    "loss": lambda x, weight: [F.cross_entropy(x[0] @ weight.T, pg.argmax(x[1], axis=1))],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_keeps_its_plan(name, tmp_path, on_cpu):
    assert_same_plans(
        with_derivative(lambda *x: [*PROGRAMS[name](*x)], 2), [pg.ones((7, 3, 5)), pg.ones((24, 5))], tmp_path
    )


def test_indices_that_no_interval_proves_cost_no_launch(tmp_path, on_cpu):
    """Rows are sorted into tiles by running counts, which only the code that makes them knows to be in range."""
    generator = np.random.default_rng(0)
    x, weights = generator.normal(size=(64, 32)), generator.normal(size=(2, 32, 16))
    experts = generator.integers(0, 2, 64)
    pg.eval(arrays := [pg.asarray(x, pg.float32), pg.asarray(weights, pg.float32), pg.asarray(experts)])
    loaded = through_a_file(lambda *x: [F.grouped_matmul(*x)], arrays, tmp_path)
    np.testing.assert_allclose(loaded()[0], np.einsum("mk,mkn->mn", x, weights[experts]), atol=1e-5)
    direct, stored = plan_for("cpu", lambda: F.grouped_matmul(*arrays)), plan_for("cpu", loaded)
    assert len(stored.steps) == len(direct.steps)


TABLE, ANY = (placeholder(ArrayType((10,), dtype), CPU) for dtype in (pg.float32, pg.int64))
COUNT = iota(10, CPU)


def in_a_loop(start, rows, pick):
    def step(carries, slices):
        return [carries[0] + 1], [TAKE(TABLE, pick(carries[0], slices[0]), axis=0)]

    return loop(step, [start], [rows], 10, False)[1]


@pytest.mark.parametrize(
    ("index", "is_proved"),
    [
        (lambda: COUNT, True),
        (lambda: 9 - COUNT, True),
        (lambda: ANY.maximum(0).minimum(9), True),
        (lambda: checked(ANY, 5) * 2 + 1, True),
        (lambda: TAKE(COUNT, checked(ANY, 10), axis=0), True),
        (lambda: WHERE(ANY > 0, COUNT, 3), True),
        (lambda: ANY, False),
        (lambda: COUNT + 1, False),
        (lambda: COUNT - 1, False),
        (lambda: COUNT * -1, False),
        (lambda: ANY.minimum(9), False),
        (lambda: checked(ANY, 11), False),
        (lambda: WHERE(ANY > 0, COUNT, 10), False),
        (lambda: TABLE.astype(pg.int64), False),
        (lambda: (COUNT.astype(pg.int8) + 120).astype(pg.int64) - 120, False),  # It wraps on the way.
    ],
)
def test_an_index_is_proved_only_if_it_cannot_stray(index, is_proved):
    graph = ClosedGraph([TABLE, ANY], [TAKE(TABLE, index(), axis=0)])
    assert (with_safe_indices(graph, {}, reported) is graph) == is_proved


def test_a_loop_s_slices_keep_their_range_and_its_carries_do_not():
    for rows, pick, is_proved in [
        (COUNT, lambda carry, row: row, True),
        (ANY, lambda carry, row: row, False),
        (COUNT, lambda carry, row: carry, False),
    ]:
        graph = ClosedGraph([TABLE, ANY], [in_a_loop(COUNT.filled(5, ()), rows, pick)])
        safe = with_safe_indices(graph, {}, reported)
        assert (safe is graph) == is_proved
        assert with_safe_indices(safe, {}, reported) is safe
