"""Python drops an exception that is raised in a finalizer, and a Ctrl-C can land in one."""

import os
import subprocess
import sys

import pytest
from devices import require

pytestmark = pytest.mark.skipif(os.name == "nt", reason="this system cannot send SIGINT to one process")

PRELUDE = """
import atexit, signal, sys, time, weakref
import wgpu
import parigrad as pg

signal.signal(signal.SIGINT, signal.default_int_handler)

def work():
    return pg.ones(3).sum().item()

def press_in_a_finalizer():
    work()
    kind = wgpu.backends.wgpu_native.GPUCommandBuffer
    release = kind._release

    def interrupted(self):
        kind._release = release
        signal.raise_signal(signal.SIGINT)

    kind._release = interrupted
    work()
"""


def run(script):
    with require("webgpu"):
        environment = os.environ | {"PARIGRAD_DEVICE": "webgpu"}
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize(
    "press",
    [
        "press_in_a_finalizer()",
        "weakref.finalize(set(), pg.grad(lambda x: signal.raise_signal(signal.SIGINT)), pg.ones(()))",
    ],
    ids=["wgpu", "parigrad"],
)
def test_an_interrupt_that_lands_in_a_finalizer_comes_again(press):
    script = f"""
work()
try:
    {press}
    time.sleep(10)
except KeyboardInterrupt:
    print(work())
"""
    printed, errors = run(script)
    assert printed == "3.0\n" and "Exception ignored" not in errors


@pytest.mark.parametrize("start", ["", "sys.unraisablehook = None", "del sys.unraisablehook"])
def test_other_finalizers_are_left_to_python(start):
    script = f"""
{start}
class Foreign:
    def __del__(self):
        raise KeyboardInterrupt("left to Python")

work()
Foreign()
time.sleep(0.1)
"""
    _, errors = run(script)
    assert errors.count("Exception ignored") == 1 and "KeyboardInterrupt: left to Python" in errors


def test_a_programs_own_handler_runs_once_for_one_press():
    script = """
def handler(number, frame):
    print("pressed")
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, handler)
press_in_a_finalizer()
time.sleep(0.1)
"""
    assert run(script)[0] == "pressed\n"


def test_an_interrupt_is_not_sent_again_into_exit_handlers():
    script = """
from parigrad.core import interrupts

def clean_up():
    sleep(0.5)
    print("finished")

# However slow the machine, the program ends before the interrupt is due.
sleep, ended = time.sleep, interrupts.threading.Event()
interrupts.time = type("Late", (), {"sleep": lambda seconds: ended.wait()})
press_in_a_finalizer()
atexit.register(clean_up)
atexit.register(ended.set)
"""
    assert run(script)[0] == "finished\n"


def test_a_training_run_keeps_a_request_to_stop_that_lands_in_a_finalizer():
    script = """
from parigrad.training.stopping import StopRequest

with (request := StopRequest()).listening():
    press_in_a_finalizer()
    time.sleep(0.1)
print(request.number == signal.SIGINT)
"""
    assert run(script)[0] == "True\n"
