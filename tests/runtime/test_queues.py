"""Work in flight: `async_eval`, back-pressure, threads, reuse of memory, and moves between devices."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import is_webgpu

import parigrad as pg
from parigrad import optim
from parigrad.backends import available, backend_for
from parigrad.backends.base import Speed
from parigrad.backends.worker import Task
from parigrad.core.devices import CPU
from parigrad.runtime.lock import lock

HANG_SECONDS = 120


@contextlib.contextmanager
def stalled_cpu():
    """Holds up the cpu's queue, as long work would."""
    gate = threading.Event()
    with lock:
        backend_for(CPU)._worker.submit(Task(lambda: gate.wait(HANG_SECONDS) and None))
    try:
        yield gate
    finally:
        gate.set()
        pg.synchronize("cpu")


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def other(request):
    if not pg.is_available(request.param):
        pytest.skip(f"there is no {request.param} device")
    return request.param


def test_later_submissions_use_results_in_flight(device):
    y = pg.arange(4096, dtype=pg.float32)
    for _ in range(600):
        y = y * 1 + 1
    pg.async_eval(y)
    total, doubled = y.sum(), y.astype(pg.float64) * 2
    pg.async_eval(total, doubled)
    assert total.item() == pytest.approx(10844160, rel=1e-6)
    assert np.asarray(doubled)[[0, -1]].tolist() == [1200, 9390]
    assert y.is_evaluated


def test_threads_submit_and_read_work_on_one_lazy_array(device):
    shared = 2 * pg.arange(1024, dtype=pg.float32)

    def add(number):
        y = shared
        for _ in range(500):
            y = y + number
        if number % 2 == 0:
            pg.async_eval(y)
        return np.asarray(y)[3]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add, range(4), timeout=HANG_SECONDS)) == [6, 506, 1006, 1506]


def test_at_most_ten_submissions_are_in_flight(device):
    sums = []
    for _ in range(60):
        sums.append((2 * pg.ones(2**20) + 1).sum())
        pg.async_eval(sums[-1])
        assert pg.stats().in_flight <= 10
    assert [total.item() for total in sums] == [3 * 2**20] * 60


def test_shapes_that_differ_raise_before_anything_is_submitted(device):
    before = pg.stats().kernels_launched
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)") as caught:
        pg.async_eval(pg.ones(2) + pg.ones(3))
    assert isinstance(caught.value, pg.Error)
    assert pg.stats().kernels_launched == before


def test_result_in_flight_can_be_viewed_cast_and_summed(device):
    a, ones = pg.zeros(2**16), pg.ones(2**16)
    for _ in range(400):
        a = a + ones
    pg.async_eval(a)
    u, v, w = 2 * a, a.reshape(256, 256).T, a.astype(pg.float64) + 1
    s = (u + v.flatten()).sum()
    pg.async_eval(u, w, s)
    assert [np.unique(np.asarray(x)).tolist() for x in (u, v, w, s)] == [[800], [400], [401], [1200 * 2**16]]


@pytest.mark.parametrize("submit", [lambda y: None, pg.async_eval], ids=["fused", "step by step"])
def test_large_intermediates_are_reused_without_harm(submit, device):
    values = (np.arange(6 * 2**20) % 1009).astype(np.float32) * np.float32(0.01)
    expected = 2 * values
    for k in range(5):
        expected = np.minimum((expected + k) * values, 100)
    for _ in range(3):
        x = pg.asarray(values)
        before, y = pg.stats().live_bytes, 2 * x
        for k in range(5):
            y = pg.minimum((y + k) * x, 100)
            submit(y)
            assert pg.stats().live_bytes - before < 1.5 * values.nbytes
        np.testing.assert_allclose(np.asarray(y + x), expected + values, rtol=1e-5 if is_webgpu(device) else 0)


@pytest.mark.parametrize("is_long", [True, False], ids=["known to be long", "taken for short"])
def test_submissions_uploads_and_allocations_do_not_wait_for_earlier_work(is_long, device, monkeypatch):
    backend = backend_for(available(device))
    size = (4096 if backend.speed.flops > 2e11 else 256) + 64 * is_long  # Two sizes, since plans are kept.
    count = round(2 * backend.speed.flops / (2 * size**3))
    if not is_long:
        monkeypatch.setattr(backend, "speed", Speed(1e30, 1e30, 1e30))
    x = shift = pg.asarray(np.roll(np.eye(size, dtype=np.float32), 1, 1))
    pg.eval(pg.asarray([0.0, 1.0]) + 3)
    for _ in range(count):
        x = x @ shift
    pg.synchronize()
    pg.async_eval(x)
    later = []
    for number in range(5):
        pg.async_eval(y := pg.asarray([number, 1.0]) + 3)
        later.append(y)
    large = pg.asarray(np.full(1_000_003, 7, np.int32))
    assert pg.stats().in_flight == 6
    assert [y.tolist() for y in later] == [[number + 3, 4] for number in range(5)]
    assert (np.asarray(large) == 7).all()
    assert np.array_equal(x, np.roll(np.eye(size), count + 1, 1))


def test_state_and_faults_are_right_in_a_plan_that_is_taken_for_long(device, monkeypatch):
    monkeypatch.setattr(backend_for(available(device)), "speed", Speed(1.0, 1.0, 1.0))
    table, total = pg.asarray(np.eye(13, dtype=np.float32)), pg.zeros(13)

    @pg.compile
    def add(rows):
        picked = (table[rows] @ table @ table).sum(0)
        total[...] = total + picked
        return picked.sum()

    assert [add(pg.asarray([1, 1, 12])).item() for _ in range(3)] == [3, 3, 3]
    assert total.tolist() == [0, 6, *[0] * 10, 3]
    with pytest.raises(IndexError):
        (table[pg.asarray([13, 0, 0])] @ table @ table).numpy()


def test_plan_that_proves_short_is_no_longer_taken_for_long(device, monkeypatch):
    backend, was_long = backend_for(available(device)), []
    launch = backend.launch
    monkeypatch.setattr(backend, "speed", Speed(1.0, 1.0, 1.0))
    cube, x = pg.compile(lambda x: x @ x @ x), pg.asarray(2 * np.eye(11, dtype=np.float32))
    monkeypatch.setattr(backend, "launch", lambda x, *rest: was_long.append(x.expected_seconds > 1) or launch(x, *rest))
    for _ in range(20):
        assert cube(x).numpy()[3, 3] == 8
    assert was_long[0] and not all(was_long)


def test_busy_cpu_takes_ten_submissions_and_holds_back_the_next():
    x = pg.asarray([1.0, 2.0], device="cpu")
    pg.synchronize()
    with ThreadPoolExecutor(1) as pool, stalled_cpu() as gate:
        results = [x + number for number in range(11)]
        for y in results[:10]:
            pg.async_eval(y)
        last = pool.submit(pg.async_eval, results[10])
        with pytest.raises(TimeoutError):
            last.result(0.2)
        assert (pg.stats("cpu").in_flight, x.tolist()) == (10, [1, 2])
        gate.set()
        last.result(HANG_SECONDS)
    assert [y.tolist() for y in results] == [[1 + number, 2 + number] for number in range(11)]


def test_upload_into_freed_memory_waits_for_the_work_that_reads_it():
    x = pg.asarray(np.ones(1000, np.float32), device="cpu")
    with stalled_cpu():
        pg.async_eval(y := x + 1)
        del x
        fresh = [pg.asarray(np.full(1000, 7, np.float32), device="cpu") for _ in range(4)]
    assert [np.unique(np.asarray(z)).tolist() for z in (y, *fresh)] == [[2], [7], [7], [7], [7]]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_thread_that_waits_for_the_cpu_lets_others_work(wrap, device):
    x = pg.asarray([1.0, 2.0], device="cpu")
    pg.synchronize()
    with ThreadPoolExecutor(1) as pool, stalled_cpu() as gate:
        waiting = pool.submit(lambda: wrap(lambda x: x * 3)(x).tolist())
        while not pg.stats("cpu").in_flight and not waiting.done():
            gate.wait(0.01)
        y = pg.asarray([4.0]) + 1
        (pg.async_eval if device == "cpu" else pg.eval)(y)
        assert not waiting.done()
    assert (waiting.result(), y.item()) == ([3, 6], 5)


def test_threads_step_one_compiled_function(device):
    total = pg.zeros(2**14)

    @pg.compile
    def add(x):
        total[...] = total + x

    def work(_):
        for _ in range(25):
            add(pg.ones(2**14, device=device))
            assert len(np.unique(np.asarray(total))) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4), timeout=HANG_SECONDS))
    assert np.unique(np.asarray(total)).tolist() == [100]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_reads_work_that_was_in_flight():
    with stalled_cpu() as gate:
        pg.async_eval(y := pg.ones(5, device="cpu") + 1)
        threading.Timer(0.1, gate.set).start()
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(HANG_SECONDS)
                status = int((y * y - y * 7).sum().item() != -50)
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_values_and_gradients_cross_devices(wrap, device, other):
    both = wrap(pg.value_and_grad(lambda x: ((x * 2).to_device(other) ** 2).sum()))
    for scale in (1.0, 3.0):
        value, gradient = both(pg.asarray([1.0, 2.0]) * scale)
        assert (value.device, value.item()) == (other, 20 * scale**2)
        assert (gradient.device, gradient.tolist()) == (device, [8 * scale, 16 * scale])


def test_capture_over_two_devices_trains_state_on_each(device, other):
    weights = {"near": pg.asarray([1.0]), "far": pg.asarray([2.0], device=other)}
    optimizer = optim.SGD(weights, lr=0.25)

    def step():
        loss, grads = pg.value_and_grad(lambda w: (w["near"].to(other) * w["far"]).sum())(weights)
        optimizer.step(grads)
        return loss

    captured = pg.capture(step)
    captured.replay()
    assert (captured.result.item(), optimizer.step_count) == (0.875, 2)
    assert [weight.item() for weight in weights.values()] == [0.0625, 1.625]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_step_too_large_for_the_device_changes_nothing(wrap, device):
    weights = {"w": pg.asarray([1.0])}
    optimizer = optim.SGD(weights, lr=1.0, momentum=0.5)

    @wrap
    def step(x):
        outer = x[:, None] * x
        optimizer.step({"w": (outer + outer.T).sum().reshape(1)})

    with pytest.raises(MemoryError, match="4.0 TiB"):
        step(pg.asarray(np.ones(2**20, np.float32)))
    assert (optimizer.step_count, weights["w"].item()) == (0, 1)
    step(pg.asarray([1.0, 1.0]))
    assert (optimizer.step_count, weights["w"].item()) == (1, -7)


def test_full_device_gives_up_its_cache_and_then_leaves_the_step_undone(device, monkeypatch):
    backend, weights = backend_for(available(device)), {"w": pg.asarray(np.ones(3000, np.float32))}
    optimizer = optim.AdamW(weights, lr=0.5, weight_decay=0)
    step = pg.compile(lambda: optimizer.step({"w": weights["w"] * 2}) or weights["w"] * 1)
    first = step()
    backend.collect()
    backend._empty_cache()  # Earlier tests may have left a buffer of the size that is asked for below.
    pg.eval(pg.ones(2**18) + 1)
    reserve, cached = backend.reserve, []

    def full_until_emptied(nbytes):
        cached.append(backend._cached_bytes)
        return None if cached[-1] else reserve(nbytes)

    monkeypatch.setattr(backend, "reserve", full_until_emptied)
    assert np.asarray(pg.asarray(np.ones(777_777, np.uint8))).all()
    assert cached[0] > 0 == cached[1]
    monkeypatch.setattr(backend, "reserve", lambda nbytes: None)
    with pytest.raises(MemoryError, match="B more is needed, with .*B"):
        step()
    monkeypatch.undo()
    assert (optimizer.step_count, weights["w"].tolist()) == (1, first.tolist())
    np.testing.assert_allclose(np.asarray(step()), 1 - 0.5 - 0.4660898, rtol=1e-4)


def test_a_lookup_may_follow_work_that_has_ended_unseen():
    x, picks = pg.asarray([1.0, 2.0, 3.0], device="cpu"), pg.asarray([2, 0], device="cpu")

    def look_up(table):
        return table[picks].tolist()

    assert look_up(x) == [3, 1]  # From now on it is known to be short, and runs on this thread.
    with stalled_cpu() as gate:
        pg.async_eval(y := -x)
        gate.set()
        backend_for(CPU).finish_on_host()
        assert look_up(y) == [-3, -1]
