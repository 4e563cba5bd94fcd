"""`parigrad devices`, with devices present, absent and broken."""

import re

import pytest

from parigrad import backends
from parigrad.backends import available, cuda, webgpu
from parigrad.cli.main import main
from parigrad.core.devices import CPU


@pytest.fixture
def listing(capsys):
    def run():
        assert main(["devices"]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def no_gpus(monkeypatch):
    monkeypatch.setenv("PARIGRAD_DEVICE", "cpu")
    monkeypatch.setattr(backends, "_loaded", {CPU: backends.backend_for(CPU)})
    monkeypatch.setattr(cuda, "_probe", lambda: (0, "no NVIDIA driver was found. Install one."))
    monkeypatch.setattr(webgpu, "count", lambda: 0)


def fail(*arguments):
    raise RuntimeError("the driver\nis broken")


def test_a_device_is_listed_with_its_memory_features_and_driver(device, listing):
    output = listing()
    entry = rf"^{available(device)} .*\(default.*\n +memory +\S.*\n +features +\S.*\n +driver +\S"
    assert re.search(entry, output, re.MULTILINE)
    assert output.count("(default") == 1


def test_absent_kinds_say_why_and_how_to_get_them(no_gpus, listing):
    output = listing()
    assert "cuda      absent: no NVIDIA driver was found. Install one." in output
    assert f"webgpu    absent: {webgpu.why_absent()}" in output


def test_unknown_memory_is_said_to_be_unknown(no_gpus, listing, monkeypatch):
    monkeypatch.setattr(backends.backend_for(CPU), "total_bytes", lambda: None)
    assert "memory    not reported" in listing()


def test_a_device_that_fails_to_open_is_reported(no_gpus, listing, monkeypatch):
    monkeypatch.setattr(webgpu, "count", lambda: 1)
    monkeypatch.setattr(webgpu, "is_software", lambda device: True)
    monkeypatch.setattr(webgpu, "create", fail)
    assert "webgpu    failed to open (software): RuntimeError: the driver is broken." in listing()


def test_a_driver_that_fails_to_load_does_not_hide_the_others(no_gpus, listing, monkeypatch):
    monkeypatch.setattr(cuda, "count", fail)
    assert re.search(r"^cpu .*^cuda +failed to load: RuntimeError.*^webgpu ", listing(), re.DOTALL | re.MULTILINE)


def test_a_bad_default_is_reported_after_the_list(no_gpus, listing, monkeypatch):
    monkeypatch.setenv("PARIGRAD_DEVICE", "tpu")
    assert listing().splitlines()[-1].startswith("default   none: PARIGRAD_DEVICE=tpu")
