"""Convolutional networks that are kept channels last: their results, and the copies that their plans do without."""

import numpy as np
import pytest
from devices import require
from random_programs.exact import TILED, Program
from random_programs.trials import assert_matches_when_fused
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends.cuda import libraries
from parigrad.backends.cuda.target import make_target
from parigrad.bounds.bounded import ErrorModel
from parigrad.compiler.lower import lower
from parigrad.compiler.passes import legalize
from parigrad.compiler.passes.layouts import prefers_channels_last
from parigrad.library.convolution import common
from parigrad.library.target import CUDNN
from parigrad.parity.interpreting import run_plan
from parigrad.runtime import plan_cache
from parigrad.tracing.to_graph import trace_to_graph

H100 = make_target("sm_90", has_cudnn=True)
CHANNELS = 16


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    for name in ("_MIN_PRODUCTS", "_MIN_TOTAL_PRODUCTS", "_MIN_GROUPED_PRODUCTS"):
        monkeypatch.setattr(common, name, 0)
    monkeypatch.setattr(plan_cache, "_caches", {})


def _wide(x):
    return pg.result_type(x.dtype, pg.float32)


def _batch_norm(x, scale):
    return F.batch_norm(x, None, None, scale, scale, training=True)


# What stands between two convolutions, with a vector of one value for each channel.
LAYERS = {
    "batch norm": lambda x, scale: F.relu(_batch_norm(x, scale)),
    "residual": lambda x, scale: F.relu(_batch_norm(x, scale) + x),
    "group norm": lambda x, scale: F.silu(F.group_norm(x, 4, scale, scale)),
    "wide norm": lambda x, scale: F.silu(F.group_norm(x.astype(_wide(x)) + 100, 4, scale)).astype(x.dtype),
    "instance norm": lambda x, scale: F.instance_norm(x, weight=scale),
    "layer norm": lambda x, scale: F.gelu(F.layer_norm(x.transpose(0, 2, 3, 1), scale)).transpose(0, 3, 1, 2) + x,
    "two norms": lambda x, scale: _batch_norm(F.layer_norm_2d(_batch_norm(x, scale), scale), scale),
    "gate": lambda x, scale: x * pg.sigmoid(x.mean(axis=(2, 3), keepdims=True) * scale[:, None, None]),
    "upsampling": lambda x, scale: F.interpolate(x * scale[:, None, None], scale_factor=2),
    "bilinear": lambda x, scale: F.interpolate(x * scale[:, None, None], scale_factor=2, mode="bilinear"),
    "reflection": lambda x, scale: F.pad(x * scale[:, None, None], (1, 1, 1, 1), mode="reflect"),
    "max pool": lambda x, scale: F.max_pool2d(x * scale[:, None, None], 3, 2, 1),
    "pointwise": lambda x, scale: F.conv2d(x, pg.outer(scale, scale)[..., None, None], scale),
    "depthwise": lambda x, scale: F.conv2d(x, pg.tile(scale[:, None, None, None], (1, 1, 3, 3)), groups=CHANNELS),
    "halves": lambda x, scale: pg.concat([x[:, 8:], pg.tanh(x[:, :8]) * scale[:8, None, None]], 1),
    "padding": lambda x, scale: F.pad(x * scale[:, None, None], (1, 2, 0, 1))[:, :, 1:],
    "shuffle": lambda x, scale: x.reshape(len(x), 2, 8, -1).swapaxes(1, 2).reshape(x.shape) * scale[:, None, None],
    "average pool": lambda x, scale: F.avg_pool2d(x * scale[:, None, None], 2),
}


def with_gradients(layer):
    def network(x, stem, scale, last):
        return F.conv2d(layer(F.conv2d(x, stem, stride=2, padding=1), scale), last, padding=1)

    def loss(weights, x):
        return (network(x, *weights).astype(_wide(x)) ** 2).mean()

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


@pytest.mark.parametrize(
    ("name", "sizes"),
    [*((name, (3, 9, 13)) for name in LAYERS if name != "bilinear"), ("group norm", (2, 32, 16))],
    ids=str,
)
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
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("residual", (3, 17, 13)), ("group norm", (2, 32, 16)), ("bilinear", (2, 9, 7)), ("two norms", (3, 17, 13))],
    ids=str,
)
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


def transposes(plan, least):
    """The steps that read so many elements of one array across the grain of its memory."""

    def is_across(layout):
        strides = [abs(stride) for _, stride in layout.runs() if stride]
        return layout.size >= least and not layout.repeats and strides and strides[-1] > min(strides)

    fused = [step for step in plan.steps if hasattr(step.spec, "terms")]
    return [step.ops for step in fused if any(term.op == "view" and is_across(term.attr) for term in step.spec.terms)]


@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"shuffle"}))
def test_no_activation_is_transposed_between_the_convolutions(name):
    plan = planned(with_gradients(LAYERS[name]), shapes_for(8, 64, 64))
    assert len(transposes(plan, 8 * 3 * 64 * 64)) == 1  # Of the input.


@pytest.mark.parametrize("name", ["batch norm", "group norm"])
def test_a_norm_and_its_activation_take_eight_passes(name):
    """One read for the statistics, and a read and a write. Backward, two reads, and then two reads and a write."""
    plan, nbytes = planned(with_gradients(LAYERS[name]), shapes_for(8, 64, 64)), 2 * 8 * CHANNELS * 32 * 32
    norms = [step for step in plan.steps if not H100.library_of(step.spec) and "concat" not in step.ops]
    assert sum(region.nbytes // nbytes for step in norms for region in step.arguments[0]) == 8


def test_large_depthwise_layers_are_channels_last_in_float32_and_without_cudnn(monkeypatch):
    def block(x, wide, taps):
        return F.conv2d(F.relu(F.conv2d(F.relu(F.conv2d(x, wide)), taps, padding=1, groups=32)), wide.swapaxes(0, 1))

    def run(*arrays):
        return pg.grad(lambda arrays: block(*arrays).sum())(arrays)

    generator = np.random.default_rng(0)
    arrays = [generator.uniform(-1, 1, x).astype(np.float32) for x in ((4, 16, 12, 12), (32, 16, 1, 1), (32, 1, 3, 3))]
    with pg.default_device("cpu"):
        graph, target = trace_to_graph(run, *map(pg.asarray, arrays)).closed(), make_target("sm_90")
    plan = lower(graph, target)
    monkeypatch.undo()
    assert not prefers_channels_last(graph.nodes(), target)
    assert len(transposes(plan, arrays[0].size)) == 2  # Of the input, and of its gradient.
    results = run_plan(plan, [x.ravel() for x in arrays], ErrorModel("precise")).outputs
    for actual, wanted in zip(results, in_float64(run, arrays), strict=True):
        np.testing.assert_allclose(actual, wanted.ravel(), atol=1e-9)


@pytest.mark.parametrize("seed", range(80_000, 80_012))
def test_following_the_order_of_memory_keeps_the_bits_of_a_random_program(seed, device, monkeypatch):
    monkeypatch.setattr(legalize, "prefers_channels_last", lambda nodes, target: True)
    assert_matches_when_fused(Program(seed, moves=TILED))


@pytest.mark.usefixtures("_gpu_with_cudnn")
@pytest.mark.parametrize("channels", [3, 24, 144, 200])
def test_batch_norm_sums_any_number_of_channels_about_a_large_mean(channels, monkeypatch):
    monkeypatch.setattr(legalize, "prefers_channels_last", lambda nodes, target: True)
    x = np.random.default_rng(0).normal(30, 1, (3, 7, 9, channels)).astype(pg.bfloat16)
    out = pg.compile(lambda x: _batch_norm(x.transpose(0, 3, 1, 2), None).transpose(0, 2, 3, 1))(pg.asarray(x))
    wanted = (x.astype(float) - x.astype(float).mean((0, 1, 2))) / np.sqrt(x.astype(float).var((0, 1, 2)) + 1e-5)
    np.testing.assert_allclose(np.asarray(out).astype(float), wanted, rtol=2**-7, atol=1e-4)


def test_batch_norm_finds_a_small_variance_of_float16_beside_a_large_mean(monkeypatch):
    monkeypatch.setattr(legalize, "prefers_channels_last", lambda nodes, target: True)
    x = np.random.default_rng(0).normal(120, 0.05, (3, 7, 9, 16)).astype(pg.float16)
    out = pg.compile(lambda x: _batch_norm(x.transpose(0, 3, 1, 2), None).transpose(0, 2, 3, 1))(pg.asarray(x))
    wanted = (x.astype(float) - x.astype(float).mean((0, 1, 2))) / np.sqrt(x.astype(float).var((0, 1, 2)) + 1e-5)
    np.testing.assert_allclose(np.asarray(out).astype(float), wanted, rtol=2**-10, atol=1e-3)


def test_work_in_exact_mode_keeps_its_graph_channels_first():
    def exact_layer(x, scale):
        with pg.exact():
            return F.layer_norm_2d(x, scale)

    for layer in exact_layer, F.layer_norm_2d:
        plan = planned(with_gradients(layer), shapes_for(2, 8, 8))
        assert any(H100.library_of(step.spec) == CUDNN for step in plan.steps) == (layer is not exact_layer)
