"""Gather and scatter against NumPy, from a few indices to enough for every kernel."""

import random

import numpy as np
import pytest
from op_table import FULL
from planning import plan_of
from random_layouts import any_layout

import parigrad as pg
from parigrad.core.dtypes import INTEGERS
from parigrad.graph.samples import values
from parigrad.ops.indexing import SCATTER

pytestmark = pytest.mark.usefixtures("natively")

DATA_DTYPES = [pg.float32, pg.float16, pg.bfloat16, pg.int32, pg.uint8, pg.bool, pg.complex64]
SUM_TOLERANCES = {pg.float32: 8e-6, pg.float16: 3.2e-2, pg.bfloat16: 0.24, pg.int32: 0, pg.complex64: 8e-6}


def assert_same(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("seed", range(80 if FULL else 14))
def test_functions_along_an_axis_in_any_dtype_and_layout(seed, device):
    chooser, generator = random.Random(seed), np.random.default_rng(seed)
    dtype, index_dtype = DATA_DTYPES[seed % 7], INTEGERS[seed % 8]
    shape = [chooser.randint(1, 5) for _ in range(chooser.randint(1, 4))]
    axis = chooser.randrange(len(shape))
    extent, picked = shape[axis], [*shape[:axis], chooser.randint(1, 6), *shape[axis + 1 :]]
    x = values(*shape)(generator, dtype)
    index = generator.integers(-extent if index_dtype.kind == "i" else 0, extent, picked).astype(index_dtype)
    array, indices = any_layout(x, chooser), any_layout(index, chooser)

    taken, expected = pg.take_along_axis(array, indices, axis=axis), np.take_along_axis(x, index.astype(int), axis)
    assert_same(taken, expected)
    assert_same(pg.concat([array, pg.permute_dims(array.transpose(), tuple(range(x.ndim))[::-1]), array], axis=axis),
                np.concatenate([x] * 3, axis))  # fmt: skip
    backwards = np.arange(extent)[::-1].reshape([extent] + [1] * (x.ndim - axis - 1))
    put = pg.put_along_axis(pg.zeros_like(array), pg.broadcast_to(pg.asarray(backwards), x.shape), array, axis)
    assert_same(put, np.flip(x, axis))
    if dtype in SUM_TOLERANCES:
        wide = dtype if dtype is pg.int32 else np.complex128
        total, places = x.astype(wide), list(np.indices(picked))
        places[axis] = index.astype(int)
        np.add.at(total, tuple(places), expected.astype(wide))
        actual = np.asarray(pg.scatter_add_along_axis(array, indices, taken, axis)).astype(wide)
        assert (np.abs(actual - total) <= SUM_TOLERANCES[dtype] * np.maximum(1, np.abs(total.astype(complex)))).all()


def test_embedding_gradient_counts_each_rows_uses(device):
    table = np.random.default_rng(0).uniform(-1, 1, (1000, 64)).astype(np.float32)
    tokens = (37 * np.arange(256) % 300).astype(np.uint32).reshape(8, 32)
    assert_same(pg.asarray(table)[pg.asarray(tokens)], table[tokens])
    gradient = pg.grad(lambda table: (2 * table[pg.asarray(tokens)]).sum())(pg.asarray(table))
    assert_same(gradient, np.outer(2 * np.bincount(tokens.ravel(), minlength=1000), np.ones(64)).astype(np.float32))


def test_repeats_accumulate(device):
    updates = pg.asarray([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    assert pg.scatter_add(pg.zeros((4, 2)), [0, 2, 0], updates).tolist() == [[6, 8], [0, 0], [3, 4], [0, 0]]
    assert pg.scatter_add(pg.zeros(3), pg.zeros(5000, dtype=pg.int64), pg.ones(5000)).tolist() == [5000, 0, 0]
    assert pg.grad(lambda x: x[[1, 1, 1]].sum())(pg.zeros(3)).tolist() == [0, 3, 0]


@pytest.mark.parametrize(("rows", "axis"), [(2, 0), (7, 1)])
def test_many_updates_to_a_few_rows_keep_a_nan_in_its_own(rows, axis, device):
    generator = np.random.default_rng(rows)
    index, updates = generator.integers(0, rows, 1500), generator.integers(-9, 9, (1500, 3, 37)).astype(np.float32)
    updates[5, 1, 2], total = np.nan, np.ones((rows, 3, 37), np.float32)
    actual = pg.scatter_add(pg.asarray(total.swapaxes(0, axis)), index, pg.asarray(updates.swapaxes(0, axis)), axis)
    np.add.at(total, index, updates)
    np.testing.assert_array_equal(actual.numpy().swapaxes(0, axis), total)


def skewed(count, extent):
    """A third are uniform, a third crowd towards the start, and a third are all the same."""
    uniform = np.random.default_rng(count).random(count)
    kinds = np.random.default_rng(extent).integers(0, 3, count)
    return (np.choose(kinds, [uniform, uniform**12, 0.7]) * extent).astype(np.int64)


MANY = [((600_001,), 0, 450_000, "int32"), ((2, 300, 3), 1, 9000, "int64"), ((70, 33), 0, 33_000, "int16")]


@pytest.mark.parametrize(("shape", "axis", "count", "dtype"), [*MANY, ((1,), 0, 5000, "int64")], ids=str)
def test_many_updates_are_each_added_once(shape, axis, count, dtype, device):
    generator, index = np.random.default_rng(0), skewed(count, shape[axis])
    x = values(*shape)(generator, np.dtype(dtype))
    updates = values(*shape[:axis], count, *shape[axis + 1 :])(generator, np.dtype(dtype))
    actual = pg.scatter_add(pg.asarray(x), pg.asarray(index), pg.asarray(updates), axis)
    expected = x.copy()
    np.add.at(expected, (slice(None),) * axis + (index,), updates)
    assert_same(actual, expected)


def test_floats_are_added_in_the_order_of_their_indices(device):
    generator = np.random.default_rng(0)
    index, updates = generator.integers(-2000, 2000, 80_000), generator.standard_normal(80_000).astype(np.float32)
    expected = np.zeros(2000, np.float32)
    np.add.at(expected, index, updates)
    assert_same(pg.scatter_add(pg.zeros(2000), pg.asarray(index), pg.asarray(updates)), expected)


@pytest.mark.parametrize(("shape", "dtype"), [((999,), "float64"), ((200,), "bool"), ((200, 3), "float16")], ids=str)
def test_the_last_of_many_duplicates_wins(shape, dtype, device):
    generator, index = np.random.default_rng(0), skewed(40_000, shape[0] - 5)
    x, updates = values(*shape)(generator, np.dtype(dtype)), values(40_000, *shape[1:])(generator, np.dtype(dtype))
    expected = x.copy()
    for row, update in zip(index, updates, strict=True):
        expected[row] = update
    assert_same(pg.Array(SCATTER(*(pg.asarray(item)._value for item in (x, index, updates)), axis=0)), expected)


@pytest.mark.parametrize(
    "rows", [[299, 0, 7, 0, 150, 151, 7], *([[5], list(range(100, 300))] if FULL else [])], ids=len
)
def test_a_compiled_scatter_changes_state_in_place_and_spares_snapshots(rows, device):
    expected = np.arange(300 * 200, dtype=np.float32).reshape(300, 200)
    state, updates = pg.asarray(expected), -expected[: len(rows)]

    @pg.compile
    def write(index, values):
        state[index] = values

    snapshot, first = state.copy(), expected.copy()
    for shift in (0, 1):
        write(pg.asarray(rows) - shift, pg.asarray(updates))
        for row, values_of_row in zip(rows, updates, strict=True):
            expected[row - shift] = values_of_row
    assert_same(state, expected)
    assert_same(snapshot, first)
    plan = plan_of(write, pg.asarray(rows), pg.asarray(updates))
    (step,) = [step for step in plan.steps if "scatter" in step.ops]
    assert step.spec.attr("in_place") and plan.arena_bytes < expected.nbytes


def test_a_scatter_is_not_in_place_while_the_old_values_are_needed(device):
    start, index = np.arange(64, dtype=np.float32).reshape(8, 8), np.arange(1, 8)
    shifted, watched = pg.asarray(start), pg.asarray(start)

    @pg.compile
    def write(rows):
        old = watched.copy()
        shifted[rows], watched[rows] = shifted[:-1], 0
        return old - watched

    change = write(pg.asarray(index))
    assert_same(shifted, start[[0, *index - 1]])
    assert_same(change, start * (np.arange(8) > 0)[:, None])


def test_the_kernel_of_a_scatter_in_place_can_be_checked_alone():
    from parigrad.backends import backend_for
    from parigrad.core.devices import CPU
    from parigrad.parity.stepping import SteppedRun, plan_of_one

    inputs = [np.arange(6, dtype=np.float32), np.array([4], np.int32), np.array([-1], np.float32)]
    arrays = tuple(pg.asarray(x, device="cpu") for x in inputs)
    plan = plan_of(lambda x, index, value: x.__setitem__(index, value), *arrays)
    (spec,) = [step.spec for step in plan.steps if "scatter" in step.ops]
    (visit,) = SteppedRun(plan_of_one(spec, inputs, False), backend_for(CPU), inputs).visits()
    assert spec.attr("in_place") and visit.outputs[0].tolist() == [0, 1, 2, 3, -1, 5]
