"""A GPU becomes the default device only after its self-test. The cpu plays the GPUs, with planted faults."""

import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from devices import require

import parigrad as pg
from parigrad import backends
from parigrad.backends import self_test
from parigrad.cli.main import main
from parigrad.cli.self_test import wrong_results
from parigrad.core.devices import CPU

# They take the place of cuda's. The file "fault" says what is wrong with the first.
GPUS = """
import os, pathlib, sys, time, types
from parigrad.backends.cpu.backend import CpuBackend
from parigrad.core.errors import DeviceError
from parigrad.ir import arithmetic

HERE = pathlib.Path(__file__).parent

def refuse(*arguments):
    raise DeviceError("the driver refused\\na kernel.")

def create(device):
    backend = CpuBackend(device)
    if "parigrad.cli.self_test" in sys.orig_argv:
        with open(HERE / "tests", "a") as log:
            print(device, file=log)
        match (HERE / "fault").read_text() if device.ordinal == 0 else "":
            case "wrong":
                arithmetic._EXACT["maximum"] = arithmetic._EXACT["minimum"]
                backend.compiler_identity = "a faulty compiler"  # Or the sound devices would share its code.
            case "crash":
                os.abort()
            case "hang":
                time.sleep(100)
            case "refusal":
                backend.load = refuse
            case "full":
                backend.reserve = lambda nbytes: None
            case "busy":
                raise DeviceError("another process holds it")
    return backend

provider = types.SimpleNamespace(
    count=lambda: int((HERE / "count").read_text()), create=create, identity=lambda device: f"{device} driver 1"
)
"""
EVERYWHERE = """
import stand_in_gpus
from parigrad.backends import cuda, webgpu
vars(cuda).update(vars(stand_in_gpus.provider))
webgpu.may_have_gpu = lambda: False
"""


class Machine:
    def __init__(self, folder, monkeypatch, caplog):
        self.folder, self._monkeypatch, self._caplog = folder, monkeypatch, caplog

    def have(self, fault="", count=1):
        (self.folder / "fault").write_text(fault)
        (self.folder / "count").write_text(str(count))

    def restart(self):
        self._monkeypatch.setattr(backends, "_best", None)
        backends.failures.clear()
        self._caplog.clear()

    def default(self):
        """As a new process would find it, with the lines that it would print."""
        self.restart()
        return backends.current_device(), self._caplog.messages

    @property
    def tests(self):
        return (self.folder / "tests").read_text().split()


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    (tmp_path / "stand_in_gpus.py").write_text(GPUS)
    (tmp_path / "sitecustomize.py").write_text(EVERYWHERE)
    (tmp_path / "tests").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PARIGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PARIGRAD_DEVICE", raising=False)
    exec(GPUS, names := {"__file__": str(tmp_path / "stand_in_gpus.py")})
    for name, function in vars(names["provider"]).items():
        monkeypatch.setattr(backends._provider("cuda"), name, function)
    monkeypatch.setattr(backends._provider("webgpu"), "may_have_gpu", lambda: False)
    monkeypatch.setattr(backends, "_loaded", {CPU: backends.backend_for(CPU)})
    caplog.set_level(logging.WARNING, "parigrad")
    (made := Machine(tmp_path, monkeypatch, caplog)).have()
    made.restart()
    yield made
    backends.failures.clear()


def test_the_kernels_of_the_self_test_are_right(device):
    assert wrong_results(device) == []


@pytest.mark.parametrize("kind", ["cuda", "webgpu"])
def test_a_real_device_passes_in_a_process_of_its_own(kind):
    with require(kind):
        device = backends.current_device()
    assert self_test.why_failed(device, backends._provider(kind).identity(device)) is None


def test_a_pass_is_remembered_for_that_adapter_driver_and_release(machine, monkeypatch):
    assert machine.default() == machine.default() == ("cuda", [])
    assert machine.tests == ["cuda"]
    monkeypatch.setattr(backends._provider("cuda"), "identity", lambda device: f"{device} driver 2")
    assert machine.default() == ("cuda", []) and len(machine.tests) == 2
    monkeypatch.setattr(self_test, "__version__", "99.0")
    assert machine.default() == ("cuda", []) and len(machine.tests) == 3


def test_wrong_results_lead_to_the_next_device_for_good(machine, monkeypatch):
    machine.have("wrong", count=2)
    device, (line,) = machine.default()
    assert device == "cuda:1" == pg.devices()[0] and pg.devices()[-1] == "cuda:0"
    assert "default device is cuda:1, because cuda failed its self-test: it gave wrong results for NaN" in line
    monkeypatch.setattr(time, "time", lambda: 1e10)
    assert machine.default() == (device, [line])
    assert machine.tests == ["cuda", "cuda:1"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("crash", "its process died"), ("hang", "had not ended"), ("refusal", "the driver refused a kernel. `")],
)
def test_a_failure_that_may_not_recur_is_remembered_for_a_while(machine, monkeypatch, fault, reason):
    machine.have(fault)
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "TIMEOUT_SECONDS", 2 if fault == "hang" else 60)
        device, (line,) = machine.default()
    assert device == "cpu" and reason in line and "\n" not in line
    machine.have()
    assert machine.default() == (device, [line])
    later = time.time() + self_test.RETRY_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert machine.default() == ("cuda", [])


@pytest.mark.parametrize(("fault", "reason"), [("full", "out of memory"), ("busy", "another process")])
def test_a_gpu_that_is_in_use_is_tried_again_at_the_next_start(machine, fault, reason):
    machine.have(fault)
    device, (line,) = machine.default()
    assert device == "cpu" and reason in line
    machine.have()
    assert machine.default() == ("cuda", [])


def test_the_devices_command_shows_a_failure_and_tests_again(machine, capsys):
    machine.have("wrong")
    assert main(["devices"]) == 0
    assert "cuda      not the default: cuda failed its self-test" in capsys.readouterr().out
    machine.have()
    machine.restart()
    assert main(["devices"]) == 0
    assert machine.default() == ("cuda", []) and len(machine.tests) == 2


def python(script, **variables):
    """Whatever computes on a stand-in needs a process of its own, or it would share programs with a real GPU."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", f"import parigrad as pg\n{script}"]
    return subprocess.check_output(command, env=environment, text=True).strip()


def test_a_device_that_is_named_takes_no_test(machine):
    machine.have("crash")
    named = 'x = pg.ones(2, device="cuda")\nwith pg.default_device("cuda"): print((x @ pg.ones(2)).item())'
    assert python(named) == "2.0"
    assert python("print(pg.ones(2).device)", PARIGRAD_DEVICE="cuda") == "cuda"
    assert machine.tests == []


def test_a_first_use_within_a_trace_leaves_the_stream_the_statistics_and_the_modes_alone(machine):
    script = """
pg.random.seed(3)
step = pg.compile(lambda: pg.random.normal((2, 2)) @ pg.ones((2, 2)))
with pg.autocast(pg.bfloat16):
    made = [step() for _ in range(3)]
print(made[0].device, made[0].dtype, [x.tolist() for x in made], pg.random.normal((2,)).tolist())
print(pg.stats().kernels_launched, pg.stats().kernels_compiled, pg.stats().peak_bytes)
"""
    assert (first := python(script)) == python(script, PARIGRAD_DEVICE="cuda") and first.startswith("cuda bfloat16")
    assert machine.tests == ["cuda"]


def test_threads_and_processes_that_start_together_share_one_test(machine):
    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(python, "print(pg.ones(1).device)") for _ in range(3)]
        jobs += [pool.submit(backends.current_device) for _ in range(3)]
    assert [job.result() for job in jobs] == ["cuda"] * 6
    assert machine.tests == ["cuda"]


def test_a_cache_that_cannot_be_written_costs_only_time(machine, monkeypatch):
    monkeypatch.setenv("PARIGRAD_CACHE_DIR", str(machine.folder / "tests" / "below a file"))
    assert machine.default() == ("cuda", [])
