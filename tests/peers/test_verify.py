"""`benchmarks.verify` checks each kind of row, here on tiny workloads, and fails if a kernel is wrong."""

import sys
from dataclasses import replace
from functools import partial

import pytest
from broken_kernels import broken_maximum
from tiny_models import CONFIGS

import parigrad as pg
from benchmarks import verify
from benchmarks.rows import ROWS, arrays, decode, dispatch, matmul, norms, rwkv, step, vision
from benchmarks.workloads import Workload

TINY = Workload("tiny GPT", layers=1, width=32, heads=2, context=16, vocabulary=64, batch=2)
ON_CPU = {
    "matmul": partial(matmul.calls, [(8, 8, 8)]),
    "exact step": partial(step.calls, replace(TINY, exact=True)),
    "dispatch": partial(dispatch.calls, 20),
    "arrays": partial(arrays.calls, "cpu", 32),
    "resnet": partial(vision.calls, 2, 32),
}
ON_ANY_DEVICE = {
    "step": lambda device: step.calls(replace(TINY, device=device)),
    "norm": lambda device: norms.calls(device, [(30, 128)]),
    "channel mix": lambda device: rwkv.channel_mix_calls(device, (2, 8, 16, 32)),
    "wkv7": lambda device: rwkv.wkv7_calls((1, 16, 2, 16), device),
    "decode": lambda device: decode.calls(device, CONFIGS["llama"]),
}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(**rows):
        monkeypatch.setattr(verify, "CALLS", rows)
        monkeypatch.setattr(sys, "argv", ["verify", *rows])
        return verify.main(), capsys.readouterr().out

    return run


def test_every_row_is_checked_but_those_that_repeat_a_step_or_measure_no_kernel():
    left_out = {"cpu-scaling", "cpu-ranks", "cpu-check", "cpu-startup", "gpu-startup", "memory", "corpus-memory"}
    left_out |= {"cpu-onnx", "cpu-torch-compile", "gpu-torch-compile"}  # The suite's rows check such models.
    assert set(verify.CALLS) == set(ROWS) - left_out


@pytest.mark.parametrize("kind", ON_CPU)
def test_the_cpu_rows_are_clean(command, kind):
    status, out = command(row=ON_CPU[kind])
    assert status == 0 and "No fault" in out


@pytest.mark.parametrize("kind", ON_ANY_DEVICE)
def test_the_rows_of_any_device_are_clean(command, kind, device):
    status, out = command(row=partial(ON_ANY_DEVICE[kind], device))
    assert status == 0 and "No fault" in out and f"on {device}" in out


def test_a_wrong_kernel_fails_its_row(command):
    def calls():
        yield "maximum", partial(pg.maximum, pg.asarray([1.0, 5.0]), pg.asarray([3.0, 2.0]))

    with pg.default_device("cpu"):
        assert command(larger=calls)[0] == 0
        with broken_maximum():
            status, out = command(larger=calls, product=ON_CPU["matmul"])
    assert status == 1 and out.endswith("Not clean: larger\n")


def test_an_error_ends_its_row_alone(command):
    status, out = command(broken=lambda: 1 / 0, product=ON_CPU["matmul"])
    assert status == 1 and "ZeroDivisionError" in out and "product: 8×8×8: <Report: No fault" in out
