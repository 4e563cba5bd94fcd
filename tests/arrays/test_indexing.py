"""Indexing and assignment follow NumPy, except that arrays are values; bad indices are reported and harm nothing."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from op_table import FULL

import parigrad as pg
from parigrad.graph.node import ancestors


def random_key(chance, shape):
    """Any mix of integers, slices, new axes, an ellipsis, index arrays and a mask."""
    count, items = chance.randint(1, 3), []
    for extent in shape:
        kind = chance.choice(("integer", "slice", "slice", "slice", "array", "mask")) if extent else "slice"
        if kind == "integer":
            items.append(chance.randrange(-extent, extent))
        elif kind == "array":
            picks = np.array([chance.randrange(-extent, extent) for _ in range(count)])
            items.append(chance.choice((picks, picks.tolist(), picks[:, None].astype(np.int8))))
        elif kind == "mask" and extent >= count:
            items.append(np.isin(np.arange(extent), chance.sample(range(extent), count)))
        else:
            ends = [chance.choice((None, chance.randint(-extent - 2, extent + 2))) for _ in range(2)]
            items.append(slice(*ends, chance.choice((None, 1, -1, 2, -3, 10**20))))
    start, end = sorted(chance.randint(0, len(items)) for _ in range(2))
    items = chance.choice((items, items[:end], [*items[:start], ..., *items[end:]]))
    for _ in range(chance.choice((0, 0, 1, 2))):
        items.insert(chance.randint(0, len(items)), None)
    if chance.random() < 0.2:
        items.insert(
            chance.randint(0, len(items)), chance.choice((True, np.array(True), np.array(count > 1 or len(items) > 1)))
        )
    return tuple(items)


@pytest.mark.parametrize("seed", range(300 if FULL else 80))
def test_any_key_reads_and_assigns_as_in_numpy(seed, natively):
    chance = random.Random(seed)
    shape = [chance.choice((0, *[1, 2, 3, 5, 17] * 4)) for _ in range(chance.randint(0, 4))]
    expected = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    key, x = random_key(chance, shape), pg.asarray(expected)
    ours = tuple(pg.asarray(item) if isinstance(item, np.ndarray) and seed % 2 else item for item in key)
    selected, before = x[ours], np.array(expected[key])
    values = -np.arange(1, before.size + 1, dtype=np.float32).reshape(before.shape)
    values = chance.choice((values, values[..., :1] if values.ndim else values, 0.5))
    x[ours] = expected[key] = values
    pg.eval(x, selected)
    assert_array_equal(np.asarray(selected), before, strict=True)
    assert_array_equal(np.asarray(x), expected, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_negative_strides_are_read_and_written(wrap, natively):
    def reverse_rows(x):
        x[:, ::-1] = x

    x = pg.arange(10).reshape(2, 5)
    assert wrap(lambda x: 3 * x[:, ::-2] + 1)(x).tolist() == [[13, 7, 1], [28, 22, 16]]
    wrap(reverse_rows)(x)
    assert x.tolist() == [[4, 3, 2, 1, 0], [9, 8, 7, 6, 5]]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_overlapping_assignment_reads_before_it_writes(wrap, natively):
    def shift(x):
        x[1:] = x[:-1]

    expected = np.arange(2**21).reshape(2048, 1024)
    x = pg.asarray(expected)
    for _ in range(2):
        wrap(shift)(x)
        expected[1:] = expected[:-1].copy()
    assert_array_equal(np.asarray(x), expected)


def test_assignment_changes_no_other_array(device):
    x = pg.arange(4).reshape(2, 2)
    row, transposed, read = x[0], x.T, np.asarray(x)
    x[0, 1] = 9
    x += 1
    row[0] = 7
    assert (x.tolist(), row.tolist()) == ([[1, 10], [3, 4]], [7, 1])
    assert (transposed.tolist(), read.tolist()) == ([[0, 2], [1, 3]], [[0, 1], [2, 3]])


def test_assigned_python_numbers_keep_their_precision(device):
    x, counts = pg.zeros(2, pg.float64), pg.zeros(2, pg.uint64)
    x[:], counts[:] = [0.1, 0.2], [1, 2**63 + 1]
    assert (x.tolist(), counts.tolist()) == ([0.1, 0.2], [1, 2**63 + 1])


@pytest.mark.parametrize("shape", [(), (5,), (3, 4)], ids=str)
def test_masked_scalar_assignment_compiles(shape, device):
    def zero_positives(x):
        x[x > 0] = 0

    values = np.asarray(np.cos(np.arange(np.prod(shape))).reshape(shape))
    pg.compile(zero_positives)(x := pg.asarray(values))
    assert_array_equal(np.asarray(x), np.minimum(values, 0))


@pytest.mark.parametrize("transform", [pg.compile, pg.vmap], ids=["compile", "vmap"])
def test_masked_assignment_needs_no_count_if_all_places_get_the_same(transform, natively):
    def assign(x):
        x = x.copy()
        x[..., x[0, 0, :] > 0] = 7
        x[1, x[1, :, 0] < 0, ::-2] = [1, 2]
        x[x[0, 0, 0] > 0, 0] = 3
        return x

    values = np.cos(np.arange(48, dtype=np.float32) * 2).reshape(2, 2, 3, 4)
    expected = np.stack([assign(example) for example in values])
    actual = (
        transform(assign)(pg.asarray(values))
        if transform is pg.vmap
        else pg.stack([*map(transform(assign), pg.asarray(values))])
    )
    assert_array_equal(np.asarray(actual), expected)


def on_placeholder(f):
    return lambda x: f(pg.Graph("masks").input("x", x.shape))


@pytest.mark.parametrize("transform", [pg.vmap, on_placeholder], ids=["vmap", "Graph"])
@pytest.mark.parametrize(
    "f", [lambda x: x[x > 0], lambda x: pg.repeat(x, x.astype(int).ravel())], ids=["mask", "repeat"]
)
def test_a_shape_that_depends_on_data_cannot_be_mapped_or_saved(f, transform, device):
    with pytest.raises(pg.TraceError, match="shape of the result depends on the values"):
        transform(f)(pg.ones((2, 3)))


def test_lone_bools_add_an_axis(device):
    x = pg.ones((2, 3))
    assert [x[key].shape for key in (True, False, (0, pg.asarray(False)), (..., True))] == [
        (1, 2, 3), (0, 2, 3), (0, 3), (2, 3, 1),
    ]  # fmt: skip


def test_assigning_rows_stores_no_index_for_each_element(natively):
    x, rows = pg.asarray(np.zeros((512, 512), np.uint8)), pg.arange(511, 0, -2)
    pg.eval(rows)
    x = x.at[rows].set(1)
    (scatter,) = (node for node in ancestors([x._value]) if node.op.name == "scatter")
    assert scatter.inputs[1].size == 256
    assert x.sum(1).tolist() == [0, 512] * 256


def test_at_gives_changed_copies(natively):
    x = pg.zeros((2, 3))
    assert x.at[:, [2, 0, 2]].add(pg.asarray([1, 2, 4])).at[0, 1:].subtract(1).tolist() == [[2, -1, 4], [2, 0, 5]]
    assert x.at[1].set([1, x[0, 0] + 2, 3]).at[x == 0].add(1).at[1, ::-1].get().tolist() == [4, 3, 2]
    assert not x.any()


def test_a_moving_window_compiles_once(natively):
    @pg.compile
    def double(x, start):
        return pg.dynamic_update_slice(x, 2 * pg.dynamic_slice(x, start, 2, 1), start, 1)

    x = double(pg.asarray(np.ones((2, 5), np.float32)), pg.asarray(0))
    pg.eval(x)
    before = pg.stats().kernels_compiled
    for start in (1, -2, 3):
        x = double(x, pg.asarray(start))
    assert x.tolist() == [[2, 4, 2, 4, 4]] * 2 and pg.stats().kernels_compiled == before
    for start in (4, -1, -6):
        with pytest.raises(IndexError, match="size 5"):
            double(x, pg.asarray(start)).tolist()
        with pytest.raises(IndexError, match="size 5"):
            pg.dynamic_slice(x, start, 2, 1)


def test_mask_over_several_axes_selects_in_order(device):
    values = np.arange(24).reshape(2, 3, 4)
    x, mask = pg.asarray(values), values[0] % 5 == 0
    assert_array_equal(np.asarray(x[:, pg.asarray(mask)]), values[:, mask])
    assert x[x > 99].shape == (0,)


@pytest.mark.parametrize("dtype", [pg.int8, pg.uint8, pg.int16, pg.uint32, pg.int64, pg.uint64], ids=str)
def test_functions_along_an_axis_take_any_index_dtype(dtype, device):
    generator = np.random.default_rng(0)
    values = generator.integers(-9, 9, (3, 100, 4)).astype(np.float32)
    indices = generator.integers(-100 * (dtype.kind == "i"), 100, (3, 60, 4)).astype(dtype)
    x, on_device, taken = pg.asarray(values), pg.asarray(indices), np.take_along_axis(values, indices.astype(int), 1)
    put, added, order = values.copy(), values.copy(), np.arange(60.0).reshape(60, 1)
    np.put_along_axis(put, indices.astype(int), order, 1)
    np.add.at(added, (np.arange(3)[:, None, None], indices.astype(int), np.arange(4)), taken)
    assert_array_equal(np.asarray(pg.take_along_axis(x, on_device, 1)), taken)
    assert_array_equal(np.asarray(pg.put_along_axis(x, on_device, order, 1)), put)
    assert_array_equal(np.asarray(pg.scatter_add_along_axis(x, on_device, taken, 1)), added)


def test_repeated_indices_accumulate(device):
    assert pg.scatter_add(pg.zeros((2, 1)), pg.zeros(5000, pg.int32), pg.ones((5000, 1))).tolist() == [[5000], [0]]
    assert pg.grad(lambda x: x[[1, 1, 1]].sum())(pg.ones(3)).tolist() == [0, 3, 0]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
@pytest.mark.parametrize("index", [7, -6, 2**40])
def test_bad_index_on_the_device_raises_when_read(wrap, index, device):
    lookup, table = wrap(lambda table, rows: table[rows]), pg.ones((5, 3))
    rows = lookup(table, pg.asarray([0, index]))
    for spoiled in (rows, rows, rows + 1):
        with pytest.raises(IndexError, match=rf"index {index} .* size 5, at .*test_indexing.py"):
            spoiled.tolist()
    assert pg.ones(3).sum().item() == 3
    assert lookup(table, pg.asarray([0, -5])).sum().item() == 6


def test_huge_unsigned_index_does_not_count_from_the_end(device):
    with pytest.raises(IndexError, match="size 5"):
        pg.arange(5)[pg.asarray([2**64 - 1], pg.uint64)].tolist()


@pytest.mark.parametrize("first", [lambda state: pg.synchronize(), lambda state: state.tolist()], ids=["sync", "read"])
def test_bad_index_in_a_step_that_updates_state_is_reported_once(first, device):
    state = pg.zeros(5)

    @pg.compile
    def count(index):
        state[index] += 1

    count(pg.asarray([7]))
    count(pg.asarray([1]))
    with pytest.raises(IndexError, match="index 7 .* size 5"):
        first(state)
    pg.synchronize()
    assert state.tolist()[:4] == [0, 1, 0, 0]
