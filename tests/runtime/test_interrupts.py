"""Ctrl-C, sent to a program in the middle of its work."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
from devices import is_software
from planning import plan_for

import parigrad as pg
from parigrad.compiler import pipeline
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import modes

pytestmark = pytest.mark.skipif(os.name == "nt", reason="this system cannot send SIGINT to one process")

HANG_SECONDS = 300

PRELUDE = """
import contextlib, signal, time
import numpy as np
import parigrad as pg
from parigrad.backends import backend_for, webgpu

signal.signal(signal.SIGINT, signal.default_int_handler)

@contextlib.contextmanager
def until_interrupted():
    try:
        yield
    except KeyboardInterrupt:
        return
    raise SystemExit("the work ended before it was interrupted")

def shifted(x, shift, count):
    for _ in range(count):
        x = x @ shift
    return x

def is_software():
    return (device := pg.zeros(()).device).kind == "webgpu" and webgpu.is_software(device)

def shifts_lasting(seconds):
    flops = backend_for(pg.zeros(()).device).speed.flops
    size = 2 ** round(np.log2(seconds * flops / 500) / 3)
    return *identity_and_shift(size), round(seconds * flops / (2 * size**3))

def identity_and_shift(size):
    return (pg.asarray(np.roll(np.eye(size, dtype=np.float32), by, 1)) for by in (0, 1))
"""


def interrupt(script, device, delay):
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
    assert (run.returncode, "ready\n" in lines) == (0, True), "".join(lines)


@pytest.mark.parametrize(
    "start",
    ["work(x)", "pg.compile(work)(x)", "pg.async_eval(y := work(x)) or y", "pg.compile(train)()"],
    ids=["lazy", "compiled", "submitted", "updating state"],
)
@pytest.mark.sampled(0.25, on=("cpu", "webgpu"))
def test_very_long_work_is_stopped(start, device):
    script = f"""
size = 8192 if pg.zeros(()).device.kind == "cuda" else 4096
if is_software():  # One kernel must stay short.
    size = 1024
x, shift = identity_and_shift(size)
pg.eval(shifted(x, shift, 3))
work, state = lambda x: shifted(x, shift, 1900), x * 1

def train():
    state[...] = work(state)
    return state.sum()

with until_interrupted():
    print("ready", flush=True)
    pg.eval({start})
assert pg.stats().in_flight == 0
assert (x + shift).sum().item() == 2 * size
"""
    interrupt(script, device, 3)


def test_stopped_update_of_state_happens_once_when_the_state_is_needed(device):
    script = """
x, shift, count = shifts_lasting(2 if is_software() else 5)
state, calls = x * 1, pg.zeros(())

@pg.compile
def train():
    state[...] = shifted(state, shift, count)
    calls[...] = calls + state[0].sum()

train()
pg.synchronize()
for number, use in enumerate([lambda: state, lambda: state * 1, pg.compile(lambda: state.__imul__(1))], 2):
    with until_interrupted():
        print("ready", flush=True)
        train()
        pg.synchronize()
    assert pg.stats().in_flight == 0
    assert np.array_equal(use(), np.roll(np.eye(len(x)), number * count, 1))
    assert calls.item() == number
"""
    interrupt(script, device, 0.1)


def test_interrupted_result_is_whole_when_it_is_read_or_used(device):
    script = """
size = {"cpu": 512, "cuda": 2048, "webgpu": 128}[pg.zeros(()).device.kind]
x, shift = identity_and_shift(size)
pg.eval(shifted(x, shift, 50))
for use in (lambda y: y, lambda y: y * 1, pg.compile(lambda y: y.__imul__(1))):
    y = x
    with until_interrupted():
        print("ready", flush=True)
        while True:
            pg.eval(y := shifted(x, shift, 50))
    assert np.array_equal(use(y), np.roll(np.eye(size), 50, 1))
"""
    interrupt(script, device, 0.2)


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


def test_program_ends_cleanly_with_work_in_flight(device):
    script = """
x, shift, count = shifts_lasting(30)
pg.async_eval(shifted(x, shift, count))
with until_interrupted():
    print("ready", flush=True)
    time.sleep(60)
assert pg.stats().in_flight == 1
"""
    interrupt(script, device, 0.2)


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
    script = ENDS_BUSY + PRELUDE + "x, shift, count = shifts_lasting(2)\npg.async_eval(x := shifted(x, shift, count))"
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
