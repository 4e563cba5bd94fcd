"""Work on memory that another library owns takes the values that are there at the call."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parigrad as pg

pytestmark = pytest.mark.usefixtures("on_cpu")

BORROWERS = {
    "from_dlpack": pg.from_dlpack,
    "asarray": lambda buffer: pg.asarray(buffer, copy=False),
    "twice": lambda buffer: pg.from_dlpack(pg.asarray(pg.from_dlpack(buffer), copy=False)),
}
SIZES = {"small": 4, "large": 1 << 19}


def assigned(x):
    target = pg.zeros(x.shape)
    target[...] = x
    return target


def scanned(x):
    return pg.scan(lambda carry, _: (carry + x, None), pg.zeros(x.shape), length=1)[0]


# Each gives what NumPy gives for the second function.
WORK = {
    "sum": (pg.sum, np.sum),
    "chain": (lambda x: (x * 2 + x).max(), lambda x: 3 * x.max()),
    "slice": (lambda x: x[1:3],) * 2,
    "gather": (lambda x: x[[3, 0]],) * 2,
    "reshape": (lambda x: x.reshape(2, -1),) * 2,
    "view of a view": (lambda x: x.reshape(2, -1).T[:2].sum(1),) * 2,
    "split": (lambda x: pg.split(x, 2)[1], lambda x: np.split(x, 2)[1]),
    "copy": (lambda x: x.copy(), np.copy),
    "asarray": (pg.asarray, np.copy),
    "stop_gradient": (pg.stop_gradient, np.copy),
    "assignment": (assigned, np.copy),
    "closed over by grad": (lambda x: pg.grad(lambda w: (w * x).sum())(pg.ones(x.shape)), np.copy),
    "differentiated": (pg.grad(lambda x: (x * x).sum()), lambda x: 2 * x),
    "closed over by vmap": (lambda x: pg.vmap(lambda w: w * x)(pg.ones(1))[0], np.copy),
    "closed over by scan": (scanned, np.copy),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", WORK)
def test_each_op_takes_the_values_of_its_moment(name, size):
    (ours, theirs), buffer = WORK[name], np.zeros(SIZES[size], np.float32)
    kept, results, expected = pg.from_dlpack(buffer), [], []
    for value in range(3):
        buffer[:] = value
        results += [ours(pg.from_dlpack(buffer)), ours(kept)]
        expected += [np.array(theirs(buffer))] * 2
    buffer[:] = -1
    for result, values in zip(results, expected, strict=True):
        assert_array_equal(result.numpy(), values)
    assert np.shares_memory(kept.numpy(), buffer)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", BORROWERS)
def test_sums_of_a_refilled_buffer_reach_any_device(device, name, size):
    buffer, sums = np.zeros(SIZES[size], np.float32), []
    for value in range(3):
        buffer[:] = value
        with pg.default_device("cpu"):
            borrowed = BORROWERS[name](buffer)
        sums.append(borrowed.to(device).sum())
        assert np.shares_memory(borrowed.numpy(), buffer)
    assert [total.item() for total in sums] == [0, buffer.size, 2 * buffer.size]


@pytest.mark.parametrize("size", SIZES)
def test_a_pullback_keeps_the_values_of_its_forward_pass(size):
    buffer = np.ones(SIZES[size], np.float32)
    x = pg.from_dlpack(buffer)
    _, pullback = pg.vjp(lambda w: (w * x).sum(), pg.ones(buffer.shape))
    buffer[:] = 5
    assert pullback(1.0)[0].max().item() == 1


def test_a_buffer_refilled_inside_a_compiled_function():
    def sums():
        buffer, results = np.zeros(4, np.float32), []
        for value in range(3):
            buffer[:] = value
            results.append(pg.from_dlpack(buffer).sum())
        return pg.stack(results)

    assert pg.compile(sums)().tolist() == [0, 4, 8]


def test_large_memory_is_read_where_it_is():
    x = pg.from_dlpack(np.ones((1024, 1024), np.float32))
    before = pg.stats().live_bytes
    results = [x[3], x[[1, 2]], x.sum(0), x @ pg.ones(1024)]
    assert pg.stats().live_bytes - before < x.nbytes // 16
    assert [result.max().item() for result in results] == [1, 1, 1024, 1024]


def test_assignment_leaves_the_lender_alone():
    buffer = np.ones(3, np.float32)
    x = pg.from_dlpack(buffer)
    x[0] = 5
    x += 1
    buffer[1] = 9
    assert (x.tolist(), buffer.tolist()) == ([6, 2, 2], [1, 9, 1])
