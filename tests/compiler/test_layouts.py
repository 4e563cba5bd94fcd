"""Convolutional networks that are kept channels last: their results, and the copies that their plans do without."""

import numpy as np
import pytest
from devices import require
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends.cuda import libraries
from parigrad.backends.cuda.target import make_target
from parigrad.bounds.bounded import ErrorModel
from parigrad.compiler.lower import lower
from parigrad.compiler.passes import layouts
from parigrad.library.target import CUDNN
from parigrad.parity.interpreting import run_plan
from parigrad.runtime import plan_cache
from parigrad.tracing.to_graph import trace_to_graph

H100 = make_target("sm_90", has_cudnn=True)
CHANNELS = 16


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(layouts, "_MIN_PRODUCTS", 0)
    monkeypatch.setattr(plan_cache, "_caches", {})


def _batch_norm(x, scale):
    return F.batch_norm(x, None, None, scale, scale, training=True)


# What stands between two convolutions, with a vector of one value for each channel.
LAYERS = {
    "batch norm": lambda x, scale: F.relu(_batch_norm(x, scale)),
    "residual": lambda x, scale: F.relu(_batch_norm(x, scale) + x),
    "group norm": lambda x, scale: F.silu(F.group_norm(x, 4, scale, scale)),
    "instance norm": lambda x, scale: F.instance_norm(x, weight=scale),
    "layer norm": lambda x, scale: F.gelu(F.layer_norm(x.transpose(0, 2, 3, 1), scale)).transpose(0, 3, 1, 2) + x,
    "gate": lambda x, scale: x * pg.sigmoid(x.mean(axis=(2, 3), keepdims=True) * scale[:, None, None]),
    "upsampling": lambda x, scale: F.interpolate(x * scale[:, None, None], scale_factor=2),
    "halves": lambda x, scale: pg.concat([x[:, 8:], pg.tanh(x[:, :8]) * scale[:8, None, None]], 1),
    "padding": lambda x, scale: F.pad(x * scale[:, None, None], (1, 2, 0, 1))[:, :, 1:],
    "shuffle": lambda x, scale: x.reshape(len(x), 2, 8, -1).swapaxes(1, 2).reshape(x.shape) * scale[:, None, None],
    "average pool": lambda x, scale: F.avg_pool2d(x * scale[:, None, None], 2),
}


def with_gradients(layer):
    def network(x, stem, scale, last):
        return F.conv2d(layer(F.conv2d(x, stem, stride=2, padding=1), scale), last, padding=1)

    def loss(weights, x):
        return (network(x, *weights).astype(pg.result_type(x.dtype, pg.float32)) ** 2).mean()

    def run(x, *weights):
        value, gradients = pg.value_and_grad(loss)(weights, x)
        return value, *gradients

    return run


def shapes_for(batch, height, width):
    return (batch, 3, height, width), (CHANNELS, 3, 3, 3), (CHANNELS,), (8, CHANNELS, 3, 3)


def drawn(*sizes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(pg.bfloat16) for shape in shapes_for(*sizes)]


def in_float64(function, arrays):
    with pg.default_device("cpu"):
        return [np.asarray(x) for x in function(*(pg.asarray(x.astype(float)) for x in arrays))]


def planned(function, shapes):
    with pg.default_device("cpu"):
        return lower(trace_to_graph(function, *(pg.zeros(x, pg.bfloat16) for x in shapes)).closed(), H100)


@pytest.mark.parametrize("sizes", [(2, 32, 16), (3, 9, 13)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_plan_means_what_was_recorded(name, sizes):
    run, arrays = with_gradients(LAYERS[name]), drawn(*sizes)
    plan = planned(run, shapes_for(*sizes))
    assert sum(H100.library_of(step.spec) == CUDNN for step in plan.steps) == 5
    results = run_plan(plan, [x.ravel() for x in arrays], ErrorModel("precise")).outputs
    for actual, wanted in zip(results, in_float64(run, arrays), strict=True):
        np.testing.assert_allclose(actual, wanted.ravel(), rtol=0, atol=1e-6 * abs(wanted).max())


@pytest.fixture(params=["simulated", "cuda"])
def _gpu_with_cudnn(request):
    with simulated_cuda(has_cudnn=True) if request.param == "simulated" else require("cuda"):
        if request.param == "cuda" and not libraries.has_cudnn():
            pytest.skip("cuDNN is not installed")
        yield


@pytest.mark.usefixtures("_gpu_with_cudnn")
@pytest.mark.parametrize(("name", "sizes"), [("residual", (3, 17, 13)), ("group norm", (2, 32, 16))], ids=str)
def test_the_kernels_agree_with_float64_and_pass_the_checker(name, sizes):
    run, arrays = with_gradients(LAYERS[name]), drawn(*sizes)
    for actual, wanted in zip(pg.compile(run)(*map(pg.asarray, arrays)), in_float64(run, arrays), strict=True):
        assert np.linalg.norm(np.asarray(actual).astype(float) - wanted) < 0.03 * np.linalg.norm(wanted)
    report = pg.check(run, *map(pg.asarray, arrays))
    assert report.ok, str(report)


@pytest.mark.parametrize("name", ["batch norm", "group norm", "upsampling"])
def test_run_time_sizes_give_the_bits_of_fixed_ones(name):
    def shapes(*sizes):
        return [(shape, pg.bfloat16) for shape in shapes_for(*sizes)]

    with simulated_cuda(has_cudnn=True):
        harness = Sized(with_gradients(LAYERS[name]), shapes, "cuda").check((3, 28, 26), (4, 26, 30))
    assert harness.plans == 1 and not harness.pins, harness.report()
