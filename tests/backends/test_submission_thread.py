"""The thread that feeds a GPU: what is left to it, what can be stopped, and memory that queued work holds."""

import threading

import pytest

import parigrad as pg
from parigrad.backends import available, backend_for
from parigrad.backends.base import Work
from parigrad.backends.submission_thread import ThreadedBackend
from parigrad.runtime.queues import lock, queue_of


@pytest.fixture
def backend(device):
    pg.synchronize()
    return backend_for(available(device))


@pytest.fixture
def gpu(backend):
    if not isinstance(backend, ThreadedBackend):
        pytest.skip("only a GPU is fed")
    return backend


def test_rounds_of_a_loop_are_prepared_by_the_thread_and_not_by_the_caller(gpu, monkeypatch):
    y, _ = pg.scan(lambda count, _: (count + 1, None), pg.asarray([0, 5], dtype=pg.int32), length=1000)
    prepared, threads = gpu._prepared, set()
    monkeypatch.setattr(gpu, "_prepared", lambda *given: threads.add(threading.current_thread()) or prepared(*given))
    pg.async_eval(y)
    assert y.tolist() == [1000, 1005]
    assert threads and threading.current_thread() not in threads


def test_short_plan_that_has_run_is_not_reported_as_stopped(gpu, monkeypatch):
    runs = []
    monkeypatch.setattr(gpu, "_is_ready", lambda: False)
    with lock:
        fence = gpu.launch(Work([runs.append], None, 0, True, 0.0), [], False)
    fence.wait()
    assert (len(runs), gpu.stop(fence)) == (1, False)


def test_submit_waits_for_an_unknown_pass_and_not_for_a_brief_one(gpu, monkeypatch):
    if gpu.device.kind != "webgpu":
        pytest.skip("only webgpu waits before a submit")
    from parigrad.backends.webgpu import transfers

    add, x = pg.compile(lambda x: x + 1), pg.asarray([0.0])
    monkeypatch.setattr(transfers, "BRIEF_SECONDS", 0)
    for _ in range(2):
        pg.eval(x := add(x))
    assert gpu._readbacks._last_slow is gpu._readbacks._last
    monkeypatch.setattr(transfers, "BRIEF_SECONDS", 120)
    pg.eval(x := add(x))
    awaited = gpu._readbacks._last_slow
    for _ in range(30):
        x = add(x)
    assert gpu._readbacks._last_slow is awaited
    assert x.item() == 33


def test_allocation_within_a_launch_leaves_the_arena_of_a_full_device(backend, monkeypatch):
    with lock:
        arena = backend.arena(1)
        assert backend.allocate_if_free(1000).capacity >= 1000
        monkeypatch.setattr(backend, "reserve", lambda nbytes: None)
        assert backend.allocate_if_free(1000) is None
        assert backend.arena(1) is arena


def test_state_that_was_copied_for_a_failed_step_waits_for_its_copy(backend, monkeypatch):
    state = pg.asarray([1.0, 2.0])
    step = pg.compile(lambda: state.__iadd__(1).sum())
    step()
    queue, copy, earlier = queue_of(backend), backend.copy, []

    def copy_and_fill_up(*given):
        copy(*given)
        earlier.extend(queue.in_flight)
        monkeypatch.setattr(backend, "arena", lambda nbytes: backend._reserve_or_fail(1 << 50))

    pg.synchronize()
    monkeypatch.setattr(queue, "poll", lambda: None)  # So that work counts as in flight until it is awaited.
    state[...] = state[pg.asarray([1, 0])]
    pg.async_eval(state)
    doubled = state * 2
    monkeypatch.setattr(backend, "copy", copy_and_fill_up)
    with pytest.raises(MemoryError):
        step()
    monkeypatch.undo()
    assert earlier and state._node.buffer.origin not in earlier
    assert (state.tolist(), doubled.tolist()) == ([3, 2], [6, 4])
