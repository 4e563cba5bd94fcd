"""Ctrl-C, sent to a program in the middle of its work."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import is_software
from planning import plan_for
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad.backends import backend_for, current_device
from parigrad.backends.base import Speed
from parigrad.backends.worker import Task
from parigrad.compiler import pipeline
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import modes
from parigrad.runtime import loaded_executable
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import Queue
from parigrad.tracing import replay

pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="this system cannot send SIGINT to one process"),
    pytest.mark.sampled(1),
]

HANG_SECONDS = 300
ENDLESS = 10**12
_lengths = itertools.count(3)


@pytest.fixture(params=["real", "simulated"])
def backend(request, device):
    if request.param == "simulated" and device != "cpu":
        pytest.skip("the simulated GPU runs once, beside the cpu")
    with simulated_cuda() if request.param == "simulated" else contextlib.nullcontext():
        pg.synchronize()
        yield backend_for(current_device())


@pytest.fixture
def rounds(backend, monkeypatch):
    """Makes every new plan count as long, and gives a small length of loop that no plan has had."""
    monkeypatch.setattr(backend, "speed", Speed(1.0, 1.0, 1.0))
    return next(_lengths)


@contextlib.contextmanager
def stalled(backend):
    """Holds up the device, so that Ctrl-C surely comes before the work has ended."""
    gate = threading.Event()
    with lock:
        backend._worker.submit(Task(lambda: gate.wait(HANG_SECONDS) and None))
    try:
        yield
    finally:
        gate.set()


@contextlib.contextmanager
def ctrl_c(delay=0.0):
    """Sends it once the block has begun to wait for a device, however slow the machine is."""
    main, has_ended = threading.main_thread().ident, threading.Event()

    def press():
        while not has_ended.wait(0.005):
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
            if Queue.wait.__code__ in codes and Task.block.__code__ in codes and not has_ended.wait(delay):
                signal.pthread_kill(main, signal.SIGINT)
                break

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    (thread := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        has_ended.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


def counted(x, length):
    return pg.scan(lambda count, _: (count + 1, None), x, length=length)[0]


def was_interrupted():
    return pytest.raises(pg.StateError, match="interrupted by Ctrl-C.*Make it again")


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_an_endless_loop_is_stopped_and_frees_the_device(wrap, backend):
    x = pg.asarray([1.0, 2.0])
    with ctrl_c(delay=0.2):
        pg.eval(wrap(lambda x: counted(x, ENDLESS))(x))
    pg.synchronize()
    assert (pg.stats().in_flight, counted(x, 3).tolist()) == (0, [4, 5])


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_an_endless_while_loop_is_stopped_though_its_last_run_was_short(wrap, backend):
    down, endless = wrap(lambda n: pg.while_loop(lambda k: k != 0, lambda k: k - 1, n)), pg.asarray(-1)
    for short in (pg.asarray(2), pg.asarray(3)):
        assert down(short).item() == 0
    with ctrl_c(delay=0.2):
        pg.eval(down(endless))
    pg.synchronize()
    assert (pg.stats().in_flight, down(short).item()) == (0, 0)


def test_nested_loops_are_stopped(backend):
    with ctrl_c(delay=0.2):
        pg.eval(pg.scan(lambda x, _: (counted(x, 10**6), None), pg.zeros(2), length=10**6)[0])
    pg.synchronize()
    assert pg.stats().in_flight == 0


def test_a_nested_loop_needs_no_memory_for_its_rounds():
    def nested(x):
        return pg.scan(
            lambda x, _: (pg.scan(lambda x, _: (counted(x, 10**6), None), x, length=10**6)[0], None), x, length=3
        )[0]

    assert plan_for("cpu", lambda: nested(pg.zeros(2, device="cpu"))).arena_bytes < 10**4


def test_results_of_a_stopped_loop_cannot_be_read_or_become_state(backend):
    state, layer = pg.asarray([1.0, 2.0]), pg.nn.Linear(2, 2)
    optimizer = pg.optim.SGD({"state": state}, lr=1.0)
    pg.async_eval(y := counted(state, ENDLESS))
    pg.async_eval(queued := y * 2)
    with ctrl_c():
        pg.synchronize()
    for use in (
        y.tolist,
        queued.tolist,
        lambda: (y + 1).sum().item(),
        lambda: pg.compile(pg.negative)(y).tolist(),
        lambda: state.__iadd__(queued),
        lambda: pg.compile(lambda y: state.__iadd__(y))(y),
        lambda: setattr(layer, "bias", y),
        lambda: optimizer.step({"state": y}),
    ):
        with was_interrupted():
            use()
    pg.synchronize()
    assert (state.tolist(), optimizer.step_count) == ([1, 2], 0)


class Recurrent(pg.nn.Module):
    def __init__(self):
        self.linear, self.last, self.calls = pg.nn.Linear(2, 2), pg.zeros(1), pg.zeros(())

    def forward(self, x, length):
        self.calls += 1  # Its new value is ready before the loop.
        y = self.linear(counted(x, length))
        self.last = y * 1
        return y.sum()


def test_a_stopped_step_changes_no_state(backend):
    def train(is_interrupted):
        pg.random.seed(0)
        model, x = Recurrent(), pg.asarray([1.0, 2.0])
        optimizer = pg.optim.AdamW(model.linear.parameters(), lr=lambda step: 0.1 / (1 + step))

        @pg.compile
        def step(x, length):
            optimizer.step(pg.grad(lambda _: model(x, length))(model.linear))

        step(x, 2)
        if is_interrupted:
            last = model.last
            pg.synchronize()
            with ctrl_c(delay=0.1):
                step(x, ENDLESS)
                pg.synchronize()
            assert (model.last is last, optimizer.step_count, model.calls.item()) == (True, 1, 1)
        step(x, 2)
        arrays = [*model.state_dict().values(), *optimizer._state().values()]
        return optimizer.step_count, [array.tolist() for array in arrays]

    assert train(is_interrupted=True) == train(is_interrupted=False)


def test_a_trainer_does_not_count_a_stopped_step(backend, rounds):
    weights = {"w": pg.asarray([1.0])}

    def loss(weights, x):
        return (weights["w"] * counted(x, rounds)).sum()

    trainer = pg.Trainer(weights, loss, optimizer=pg.optim.SGD(weights, lr=1.0), max_grad_norm=None)
    with stalled(backend), ctrl_c():
        trainer.step(pg.asarray([0.0, 0.0])).loss.item()
    assert (trainer.optimizer.step_count, weights["w"].item()) == (0, 1)
    assert (trainer.step(pg.asarray([0.0, 0.0])).step, weights["w"].item()) == (1, 1 - 2 * rounds)


@pytest.mark.parametrize("interrupted", range(6))
def test_a_stopped_micro_batch_can_be_given_again(interrupted, backend, rounds, monkeypatch):
    monkeypatch.setattr(loaded_executable, "LONG_SECONDS", -1)  # A plan that has run once is known to be short.
    weights = {"w": pg.asarray([1.0])}

    def loss(weights, x):
        return (weights["w"] * counted(x, rounds)).sum()

    optimizer = pg.optim.SGD(weights, lr=1.0)
    trainer = pg.Trainer(weights, loss, optimizer=optimizer, max_grad_norm=None, grad_accum_steps=3)
    for number in range(6):
        x = pg.asarray([3.0 * number, 0.0])
        if number == interrupted:
            pg.synchronize()
            with stalled(backend), ctrl_c():
                trainer.step(x)
                pg.synchronize()
        assert (trainer.step(x) is None) == (number % 3 < 2)
    assert (trainer.global_step, weights["w"].item()) == (2, pytest.approx(1 - 15 - 4 * rounds))


def test_an_interrupted_micro_batch_with_no_loop_counts_once(backend, rounds):
    weights = {"w": pg.asarray([0.0])}
    optimizer = pg.optim.SGD(weights, lr=1.0)
    trainer = pg.Trainer(weights, lambda w, x: (w["w"] * x).sum(), optimizer=optimizer, grad_accum_steps=2)
    trainer.max_grad_norm = None
    for value in (2.0, 4.0, 8.0, 16.0):
        x = pg.asarray([value] * rounds)
        with stalled(backend), ctrl_c():
            trainer.step(x)
            pg.synchronize()
        pg.synchronize()
    assert (trainer.global_step, weights["w"].item()) == (2, -15 * rounds)


def test_ctrl_c_ends_the_tracing_of_a_micro_batch():
    weights, reached = {"w": pg.asarray([0.0])}, []

    def interrupted_loss(weights, x):
        signal.raise_signal(signal.SIGINT)
        reached.append(True)

    trainer = pg.Trainer(weights, interrupted_loss, grad_accum_steps=2)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.step(pg.ones(1))
    finally:
        signal.signal(signal.SIGINT, previous)
    trainer.loss_fn = lambda weights, x: (weights["w"] * x).sum()
    assert not reached and [trainer.step(pg.ones(1)) is None for _ in range(2)] == [True, False]


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("where", ["loss", "planning"])
def test_a_trainer_that_traces_at_each_step_loses_an_interrupted_one_whole(where, accumulated, monkeypatch):
    def train(interrupted):
        pg.random.seed(0)
        model, seen, presses = pg.nn.Sequential(pg.nn.Linear(2, 2), pg.nn.BatchNorm1d(2)), [], []

        def press(place):
            if presses and place == where:
                raise presses.pop()

        def loss(model, x):
            seen.append(value := (model(x) ** 3).mean())
            press("loss")
            return value

        trainer = pg.Trainer(model, loss, grad_accum_steps=accumulated)
        with monkeypatch.context() as patch:
            patch.setattr(replay, "plan_for", lambda *given, plan=replay.plan_for: press("planning") or plan(*given))
            for number in range(36):  # By the end, its traces are no longer watched, and cannot be undone.
                x = pg.asarray(np.sin(np.arange(6, dtype=np.float32) + number).reshape(3, 2))
                if number in interrupted:
                    presses.append(KeyboardInterrupt())
                    with pytest.raises(KeyboardInterrupt):
                        trainer.step(x)
                trainer.step(x)
        assert np.isfinite([value.item() for value in seen]).all()
        return trainer.global_step, {name: x.tolist() for name, x in model.state_dict().items()}

    assert train(interrupted=(30, 31, 32)) == train(interrupted=())


def test_a_stopped_call_can_be_made_again(backend, rounds):
    total = pg.asarray([1.0, 2.0])
    step = pg.compile(lambda: total.__iadd__(counted(total, rounds)).sum())
    with stalled(backend), ctrl_c():
        step().item()
    assert total.tolist() == [1, 2]
    assert (step().item(), total.tolist()) == (6 + 2 * rounds, [2 + rounds, 4 + rounds])


def test_a_call_whose_result_replaces_its_argument_is_stopped_before_it_returns(backend):
    weights = pg.asarray([1.0, 2.0])
    with ctrl_c():
        weights = pg.compile(counted)(weights, ENDLESS)
    assert weights.tolist() == [1, 2]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_a_plan_with_no_loop_finishes_in_the_background(wrap, backend, rounds):
    x = pg.asarray(2 * np.eye(rounds, dtype=np.float32))
    step = wrap(lambda: x.__iadd__(x @ x))
    with stalled(backend):
        with ctrl_c():
            pg.eval(step())
        assert pg.stats().in_flight > 0
    assert np.array_equal(x, 6 * np.eye(rounds))


def test_a_plan_that_writes_large_state_before_its_loop_finishes(backend, rounds):
    if backend.description == "a simulated GPU":
        pytest.skip("it is too slow for a large array")
    large, small = pg.zeros(2**21), pg.asarray([0.0])
    pg.eval(large)

    @pg.compile
    def step():
        large[...] = large + 1
        small[...] = counted(large[:1], rounds)

    with stalled(backend), ctrl_c():
        step()
        pg.synchronize()
    assert (np.unique(large.numpy()).tolist(), small.item()) == ([1], 1 + rounds)


@pytest.mark.parametrize("update", ["in place", "by name", "by a gradient", "as a carry"])
def test_a_weight_that_was_lazily_updated_from_a_loop_is_not_lost(update, backend, rounds):
    pg.eval(w := pg.asarray([0.0, 1.0]) + 1 if update == "as a carry" else pg.asarray([1.0, 2.0]))
    if update == "in place":
        w += counted(pg.zeros(2), rounds)
    elif update == "by name":
        w = w + counted(pg.zeros(2), rounds)
    elif update == "by a gradient":
        w = w + pg.grad(lambda w: pg.scan(lambda h, _: (h + w, None), pg.zeros(2), length=rounds)[0].sum())(w)
    else:
        w = counted(w, rounds)
    with stalled(backend), ctrl_c():
        pg.eval(w)
    assert w.tolist() == [1 + rounds, 2 + rounds]


def test_lazy_state_that_is_computed_with_a_stopped_loop_or_its_results_is_whole(backend):
    before, after = pg.asarray([1.0, 2.0]), pg.asarray([3.0, 4.0])
    before *= 2
    after *= 2
    pg.async_eval(y := counted(before, ENDLESS))
    with ctrl_c():
        pg.eval(y + after)
    assert (before.tolist(), after.tolist()) == ([2, 4], [6, 8])
    after *= 2
    with was_interrupted():
        pg.eval(y + after)
    assert after.tolist() == [12, 16]


def test_the_loop_of_another_thread_finishes(backend, rounds):
    y = counted(pg.zeros(2), rounds)
    with stalled(backend), ThreadPoolExecutor(1) as pool:
        pool.submit(pg.async_eval, y).result(HANG_SECONDS)
        with ctrl_c():
            pg.synchronize()
    assert y.tolist() == [rounds, rounds]


def test_a_wait_for_room_in_the_queue_ends(backend):
    x = pg.asarray([1.0])
    results = [x + number for number in range(11)]
    with stalled(backend), ctrl_c():
        for y in results:
            pg.async_eval(y)
    assert [y.item() for y in results] == list(range(1, 12))


def test_a_loop_of_long_compiled_calls_leaves_one_running(backend, rounds):
    total = pg.asarray([0.0])
    step = pg.compile(lambda: total.__iadd__(1))
    with stalled(backend), ctrl_c():
        for _ in range(5):
            step()
    assert total.item() == 1


def test_a_profiled_loop_is_stopped(backend):
    with pg.profile(), ctrl_c(delay=0.2):
        pg.eval(y := counted(pg.zeros(2), ENDLESS))
    with was_interrupted():
        y.tolist()


PRELUDE = """
import contextlib, signal, time
import numpy as np
import parigrad as pg
from parigrad.backends import backend_for

signal.signal(signal.SIGINT, signal.default_int_handler)

@contextlib.contextmanager
def until_interrupted():
    try:
        yield
    except KeyboardInterrupt:
        return
    raise SystemExit("the work ended before it was interrupted")

def products_lasting(seconds):
    flops = backend_for(pg.zeros(()).device).speed.flops
    size = 2 ** round(np.log2(min(seconds, 30) * flops / 500) / 3)
    x, shift = (pg.asarray(np.roll(np.eye(size, dtype=np.float32), by, 1)) for by in (0, 1))
    for _ in range(count := round(seconds * flops / (2 * size**3))):
        x = x @ shift
    return x, count

def endless_loop():
    return pg.scan(lambda count, _: (count + 1, None), pg.zeros(2), length=10**12)[0]
"""


def interrupt(script, device, delay, status=0):
    """Runs the script, and interrupts it `delay` seconds after each time that it is ready."""
    command, environment = [sys.executable, "-c", PRELUDE + script], os.environ | {"PARIGRAD_DEVICE": device}
    lines = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        watchdog = threading.Timer(HANG_SECONDS, run.kill)
        watchdog.start()
        for line in run.stdout:
            lines.append(line)
            if line == "ready\n":
                time.sleep(delay)
                run.send_signal(signal.SIGINT)
        watchdog.cancel()
    assert (run.returncode, "ready\n" in lines) == (status, True), "".join(lines)


@pytest.mark.parametrize("wrap", ["", "pg.compile"], ids=["lazy", "compiled"])
def test_parameters_moments_and_step_count_move_together(wrap, device):
    script = f"""
weights = {{"small": pg.zeros(3), "large": pg.zeros(2**18)}}
optimizer = pg.optim.SGD(weights, lr=1.0, momentum=0.5)
step = {wrap}(lambda: optimizer.step({{name: pg.ones_like(w) for name, w in weights.items()}}))
for _ in range(40):  # From here on the momentum is exactly 2.
    step()
start = weights["small"][0].item() + 2 * optimizer.step_count
for _ in range(25):
    with until_interrupted():
        print("ready", flush=True)
        while True:
            step()
    for w in weights.values():
        assert np.abs(np.asarray(w) + 2 * optimizer.step_count - start).max() < 0.5
    assert all((np.asarray(moment) == 2).all() for moment in optimizer._state().values())
"""
    interrupt(script, device, 0.02)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("wait", ["pg.eval(y)", "time.sleep(600)"], ids=["in a read", "in a sleep"])
@pytest.mark.parametrize("work", ["products_lasting(120)[0]", "endless_loop()"], ids=["products", "loop"])
def test_program_ends_cleanly_with_work_in_flight(work, wait, device):
    script = f"""
pg.async_eval(y := {work})
print("ready", flush=True)
{wait}
"""
    interrupt(script, device, 0.3, status=-signal.SIGINT)


def test_a_postponed_interrupt_keeps_nothing_of_the_code_that_it_met():
    def work():
        held.append(weakref.ref(view := memoryview(b"exported")))
        signal.raise_signal(signal.SIGINT)
        return len(view)

    held, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught, Uninterrupted():
            work()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert caught.tb is not None and held[0]() is None


ENDS_BUSY = """
import atexit

def last():
    backend = backend_for(x.device)
    print(backend._worker.is_idle() and backend._is_ready(), np.asarray(x)[0].argmax() == count % x.shape[0])

atexit.register(last)  # Before the import, so it runs after parigrad's own.
"""


def test_a_software_driver_is_left_idle_at_exit_and_loses_nothing(device):
    if not is_software(device):
        pytest.skip("only a software Vulkan driver must be left idle")
    script = ENDS_BUSY + PRELUDE + "x, count = products_lasting(0.3)\npg.async_eval(x)"
    environment = os.environ | {"PARIGRAD_DEVICE": device}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=HANG_SECONDS)
    assert (run.returncode, run.stdout.split()) == (0, [b"True", b"True"]), run.stderr


@pytest.mark.parametrize("collects", [True, False])
def test_interrupted_planning_leaves_the_collector_and_the_source_line_as_they_were(collects, monkeypatch):
    def interrupt(*_):
        assert not gc.isenabled()
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "legalize", interrupt)
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(KeyboardInterrupt):
            plan_for("cpu", lambda: pg.ones(3, device="cpu") + 1)
        assert (gc.isenabled(), modes.source) == (collects, None)
    finally:
        gc.enable()
