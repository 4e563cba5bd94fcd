"""Python indices and slices in uncompiled code: they compile once, and a write costs only what it changes."""

import threading

import numpy as np
import pytest

import parigrad as pg
from parigrad.runtime import loaded_executable, plan_cache, sized


@pytest.fixture
def plans(monkeypatch):
    """The plans that have been made since the test began."""
    made = []
    monkeypatch.setattr(plan_cache, "_caches", {})
    for module, name in (plan_cache, "CachedPlan"), (sized, "SizedPlan"):
        make = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, make=make: made.append(make(*given)) or made[-1])
    return made


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 251


KEYS = {
    "row": lambda i: i,
    "from the end": lambda i: -i,
    "window": lambda i: slice(i, i + 7),
    "column": lambda i: (slice(None), i),
    "element": lambda i: (i, 40 - i, i % 3),
    "backwards": lambda i: (slice(i + 9, i, -2), ..., i % 3),
    "block": lambda i: (slice(i, i + 4), None, slice(30 - i, 36 - i, 3)),
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("use", [lambda x: x, lambda x: -x, lambda x: x.sum()], ids=["read", "map", "sum"])
def test_a_new_offset_needs_no_plan(device, plans, key, use):
    values = counting(50, 41, 3)
    x = pg.asarray(values, device=device)
    for i in range(1, 25):
        np.testing.assert_array_equal(use(x[key(i)]).numpy(), use(values[key(i)]))
        if i == 3:  # By now it has seen which offsets move together.
            count = len(plans)
    assert len(plans) == count <= 3


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_write_at_a_new_offset_needs_no_plan_and_no_copy(device, plans, key):
    values = counting(50, 41, 3)
    x = pg.asarray(values, device=device)
    address = x._node.buffer.address
    for i in range(1, 25):
        x[key(i)] = values[key(i)] = -i
        assert x._node.buffer.address == address
    np.testing.assert_array_equal(x.numpy(), values)
    assert len(plans) == 1


def test_the_rounds_of_a_loop_over_an_array_share_their_kernels(device, plans):
    values = counting(40, 6, 6) % 3
    products = pg.stack([row @ row for row in pg.asarray(values, device=device)])
    np.testing.assert_array_equal(products.numpy(), values @ values)
    assert len({step.spec for cached in plans for step in cached.plan.steps}) <= 8


def test_the_derivative_of_a_moving_slice_compiles_once(device, plans):
    values = counting(40, 5)
    x = pg.asarray(values, device=device)
    for i in range(1, 12):
        expected = np.zeros_like(values)
        expected[i : i + 3] = 2 * values[i : i + 3]
        np.testing.assert_array_equal(pg.grad(lambda x, i=i: pg.square(x[i : i + 3]).sum())(x).numpy(), expected)
    assert len(plans) <= 2


def test_offsets_that_stay_are_constants(device, plans):
    x, weights = (pg.asarray(counting(*shape), device=device) for shape in [(8, 24), (20, 8, 8)])
    for _ in range(3):
        pg.eval(x[:, :8] @ x[:, 8:16].T @ x[:, 16:], x[1:, 1:-1].sum())
        pg.eval(-x[:, 3:9])
        pg.eval(weights[7] @ x)
    assert len(plans) == 3
    assert not any("take" in step.ops for cached in plans for step in cached.plan.steps)


@pytest.mark.parametrize("width", [64, 67])
def test_bits_do_not_depend_on_earlier_offsets(device, plans, width):
    rng = np.random.default_rng(0)
    x, w = (pg.asarray(rng.standard_normal(s, np.float32), device=device) for s in [(300, width), (width, 5)])
    for f in [
        lambda i: x[i : i + 48] @ w,
        lambda i: x[i] @ w,
        lambda i: x[:, i : i + 20].sum(1),
        lambda i: x.T[i : i + 20].sum(),
        lambda i: x[:, i] @ x,
        lambda i: pg.exp(x[i : i + 9, i]),
    ]:
        first, _, again = (f(i).numpy().tobytes() for i in (4, 7, 4))
        assert first == again


def test_a_compiled_function_takes_moving_slices(device, plans):
    values = counting(200, 4)
    x, total = pg.asarray(values, device=device), pg.compile(lambda a, b: a.sum() + b.sum())
    for i in range(1, 30):
        assert total(x[i : i + 48], x[i]).item() == values[i : i + 48].sum() + values[i].sum()
    assert len(plans) <= (1 if device == "cpu" else 3)


def test_rows_are_copied_behind_work_that_is_still_queued():
    values, big = counting(64, 8), pg.ones((1200, 1200), device="cpu")
    x, seen = pg.asarray(values, device="cpu"), []
    x[0] = values[0]
    for i in range(1, 6):
        pg.async_eval(total := (big @ big)[0, :8] * 0 + x[i])
        seen.append((total, values[i].copy()))
        x[i] = values[i] = -values[i]
        pg.eval(row := x[i])
        seen.append((row, values[i].copy()))
    for array, expected in [*seen, (x, values)]:
        np.testing.assert_array_equal(array.numpy(), expected)


def test_a_derivative_passes_through_a_write_to_an_array_that_was_written_in_place(device):
    x = pg.asarray(counting(9, 4), device=device)
    x[0] = 0

    def loss(row):
        y = x.copy()
        y[5] = row * 3
        return (y * x).sum()

    np.testing.assert_array_equal(pg.grad(loss)(pg.ones(4, device=device)).numpy(), 3 * counting(9, 4)[5])


def test_many_writes_hold_one_buffer(device, plans):
    values = np.zeros((4096, 64), np.float32)
    x = pg.zeros(values.shape, device=device)
    for i in range(400):
        if i == 4:
            address, count, live = x._node.buffer.address, len(plans), pg.stats(device).live_bytes
        previous, _unread = x[i - 1], x[[0, i]]  # They are still held at the write.
        x[i] = previous + 1
        values[i] = values[i - 1] + 1
        assert i < 4 or x._node.buffer.address == address
    assert len(plans) <= count + 1 and pg.stats(device).live_bytes < live + values.nbytes // 4
    np.testing.assert_array_equal(x.numpy(), values)


HOLDERS = {
    "copy": lambda x: x.copy(),
    "reshape": lambda x: x.reshape(-1),
    "evaluated reshape": lambda x: pg.eval(y := x.reshape(-1)) or y,
    "slice": lambda x: x[:, 1],
    "lazy work": lambda x: x + 0,
    "numpy": lambda x: x.numpy(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_whatever_holds_the_old_values_keeps_them(device, hold):
    x = pg.asarray(counting(9, 4), device=device)
    x[0] = 1
    expected, held = np.array(hold(pg.asarray(np.array(x), device=device))), hold(x)
    x[3] = np.full(4, -1)
    x[4, 1] = -2
    np.testing.assert_array_equal(np.asarray(held), expected)
    assert x[3:5, 1].tolist() == [-1, -2]


def test_a_pullback_and_other_libraries_keep_the_old_values():
    values = counting(9, 4)
    x, y, z = (pg.asarray(values, device="cpu") for _ in range(3))
    borrowed = pg.asarray(values, device="cpu", copy=False)
    _, pullback = pg.vjp(lambda w: w * x, z)
    exported = np.from_dlpack(y)
    x[3] = y[3] = borrowed[3] = -1
    for old in (values, exported, np.asarray(pullback(pg.ones_like(z))).reshape(9, 4)):
        np.testing.assert_array_equal(old, counting(9, 4))
    assert x[3, 0].item() == y[3, 0].item() == borrowed[3, 0].item() == -1


def test_a_bad_index_leaves_the_array_as_it_was(device):
    x = pg.asarray(values := counting(9, 4), device=device)
    x[0] = values[0]
    bad = pg.asarray([1, 9], device=device)
    for key, value in [(9, 0), (bad, 0), (2, x[bad][1])]:
        with pytest.raises(IndexError):
            x[key] = value
        np.testing.assert_array_equal(x.numpy(), values)


def test_an_interrupted_write_does_not_lose_the_array(device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = pg.asarray(values := counting(9, 4), device=device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loaded_executable.LoadedExecutable, "reserve", interrupt)
        x[2] = -1
    values[2] = -1
    np.testing.assert_array_equal(x.numpy(), values)


def test_another_thread_sees_values_that_never_change():
    x, changed = pg.zeros((64, 8), device="cpu"), []

    def look():
        for _ in range(300):
            snapshot = x.copy()
            before = np.array(snapshot)
            changed.append(not np.array_equal((snapshot + 0).numpy(), before))

    (thread := threading.Thread(target=look)).start()
    count = 0
    while thread.is_alive():
        x[count % 64] = np.full(8, count := count + 1) if count % 3 else (count := count + 1)
    assert len(changed) == 300 and not any(changed)


def random_key(rng, shape):
    def entry(extent):
        start, length = int(rng.integers(-extent, extent)), int(rng.choice([2, 3]))
        step = int(rng.choice([1, 1, 2, -1]))
        return [start, slice(start, start + length * step, step), slice(None)][rng.integers(3)]

    key = tuple(map(entry, shape[: rng.integers(1, len(shape) + 1)]))
    return key[0] if len(key) == 1 else key


@pytest.mark.parametrize("seed, dtype", [*enumerate(["float32", "int8", "float16", "complex64", "int64", "bool"])])
def test_random_reads_aliases_and_writes_match_numpy(device, seed, dtype):
    rng, shape = np.random.default_rng(seed), (11, 5, 7)

    def draw(shape):
        return rng.integers(0, 2 if dtype == "bool" else 100, shape).astype(dtype)

    expected = [draw(shape) for _ in range(2)]
    arrays, held = [pg.asarray(x, device=device) for x in expected], []
    for _ in range(120 if device == "cpu" else 30):
        a, b, key = rng.integers(2), rng.integers(2), random_key(rng, shape)
        match rng.integers(7):
            case 0:
                arrays[a], expected[a] = arrays[b].copy(), expected[b].copy()
            case 1:
                held.append((arrays[a][key], np.array(expected[a][key])))
            case 2:
                arrays[a][key], expected[a][key] = arrays[b][::-1][key], expected[b][::-1][key].copy()
            case 3:
                rows, values = rng.permutation(shape[0])[:3], draw(shape[1:])
                arrays[a][pg.asarray(rows, device=device)] = expected[a][rows] = values
            case 4:
                np.testing.assert_array_equal(arrays[a][key].numpy(), expected[a][key])
            case _:
                arrays[a][key] = expected[a][key] = draw(np.shape(expected[a][key])[-1:])
    for array, values in [*held, *zip(arrays, expected, strict=True)]:
        np.testing.assert_array_equal(array.numpy(), values)
