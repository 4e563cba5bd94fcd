"""The thread that submits a GPU's work: what is left to it, how it polls loops, and memory that queued work holds."""

import threading

import numpy as np
import pytest

import parigrad as pg
from parigrad.backends import available, backend_for
from parigrad.backends.commands import CommandList, Loop, StopFlag
from parigrad.backends.submission_thread import ThreadedBackend
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of


@pytest.fixture
def backend(device):
    pg.synchronize()
    return backend_for(available(device))


@pytest.fixture
def gpu(backend):
    if not isinstance(backend, ThreadedBackend):
        pytest.skip("only a GPU has a submission thread")
    return backend


def test_rounds_of_a_loop_are_prepared_by_the_thread_and_not_by_the_caller(gpu, monkeypatch):
    y, _ = pg.scan(lambda count, _: (count + 1, None), pg.asarray([0, 5], dtype=pg.int32), length=1000)
    prepared, threads = gpu._prepared, set()
    monkeypatch.setattr(gpu, "_prepared", lambda *given: threads.add(threading.current_thread()) or prepared(*given))
    pg.async_eval(y)
    assert y.tolist() == [1000, 1005]
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("stop_at", "expected"),
    [(0, []), (2, ["start", "round"]), (4, ["start", *["round"] * 3]), (5, ["start", *["round"] * 3, "write"])],
    ids=["before it starts", "in a round", "in the last round", "too late"],
)
def test_a_launch_writes_state_exactly_if_it_was_too_late_to_stop_it(stop_at, expected, backend):
    ran, answers, flag = [], [], StopFlag()

    def segment(name):
        return lambda buffers: ran.append(name) or (len(ran) == stop_at and answers.append(flag.set()))

    if stop_at == 0:
        answers.append(flag.set())
    commands = CommandList([segment("start"), Loop([segment("round")], 3), segment("write")], stoppable=2)
    with lock:
        fence = backend.launch(commands, [], False, flag)
    fence.wait()
    assert (ran, answers) == (expected, ["write" not in expected])
    assert (commands.seconds < float("inf")) == ("write" in expected)  # Only a whole run tells how long it takes.


def test_the_report_of_a_plan_that_ends_in_a_loop_is_read_after_its_last_round(gpu):
    rounds = iter(range(1, 4))
    loop = Loop([lambda buffers: gpu.write(buffers[0], 0, np.array([next(rounds)], np.int64))], 3)
    with lock:
        fence = gpu.launch(CommandList([loop], bounds_checks=1, estimate=1.0), [gpu.allocate(8), gpu.arena(1)], False)
    assert fence.wait() == [3]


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
