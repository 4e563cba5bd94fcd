"""Ctrl-C, sent to a program in the middle of its work."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from devices import require

import parigrad as pg
from parigrad.backends import webgpu

pytestmark = pytest.mark.skipif(os.name == "nt", reason="this system cannot send SIGINT to one process")

HANG_SECONDS = 120

PRELUDE = """
import contextlib, signal
import numpy as np
import parigrad as pg

signal.signal(signal.SIGINT, signal.default_int_handler)

@contextlib.contextmanager
def until_interrupted():
    try:
        print("ready", flush=True)
        yield
    except KeyboardInterrupt:
        return
    raise SystemExit("the work ended before it was interrupted")

def shifted(x, shift, count):
    for _ in range(count):
        x = x @ shift
    return x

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


@pytest.mark.parametrize("wrap", ["", "pg.compile"], ids=["lazy", "compiled"])
def test_very_long_work_on_the_cpu_is_stopped(wrap):
    script = f"""
x, shift = identity_and_shift(4096)
work = {wrap}(lambda x: shifted(x, shift, 1900))  # 260 TFLOP.
with until_interrupted():
    pg.eval(work(x))
assert pg.stats().in_flight == 0
assert (x + shift).sum().item() == 8192
"""
    interrupt(script, "cpu", 2)


def test_a_wait_for_long_work_on_a_software_adapter_is_ended():
    with require("webgpu"):
        if not webgpu.is_software(pg.zeros(()).device):
            pytest.skip("this is about software drivers, and a GPU would finish the work first")
    script = """
import os
x, shift = identity_and_shift(1024)
shifted(x, shift, 3).numpy()
with until_interrupted():
    pg.eval(shifted(x, shift, 1000))
os._exit(pg.stats().in_flight != 1)
"""
    interrupt(script, "webgpu", 2)


def test_interrupted_result_is_whole_when_it_is_read_or_used(device):
    script = """
size = {"cpu": 512, "cuda": 2048, "webgpu": 128}[pg.zeros(()).device.kind]
x, shift = identity_and_shift(size)
pg.eval(shifted(x, shift, 50))
for use in (lambda y: y, lambda y: y * 1, pg.compile(lambda y: y.__imul__(1))):
    y = x
    with until_interrupted():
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
        while True:
            step()
    for w in weights.values():
        assert np.abs(np.asarray(w) + 2 * optimizer.step_count - start).max() < 0.5
    assert all((np.asarray(moment) == 2).all() for moment in optimizer._state().values())
"""
    interrupt(script, device, 0.02)


def test_program_ends_cleanly_with_work_in_flight():
    script = """
x, shift = identity_and_shift(4096)
pg.async_eval(shifted(x, shift, 1900))
with until_interrupted():
    pg.synchronize()
"""
    interrupt(script, "cpu", 0.2)
