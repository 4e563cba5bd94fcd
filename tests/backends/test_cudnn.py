"""Convolutions in the form that cuDNN takes: their meaning without a GPU, and their results on one."""

import contextlib
import dataclasses
import functools
import itertools
import sys

import numpy as np
import pytest
from convolutions import check_convolution, draw, looped
from devices import require
from op_table import assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.backends.cuda import libraries
from parigrad.backends.cuda.target import make_target
from parigrad.backends.kernel_cache import KernelCache
from parigrad.bounds.bounded import ErrorModel
from parigrad.compiler.lower import lower
from parigrad.core.devices import CPU
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ir.gpu.hardware import Gpu
from parigrad.library.convolution import vendor
from parigrad.library.convolution.op import CONVOLUTION
from parigrad.library.target import CUBLAS, CUDNN
from parigrad.library.windows.op import Slide, taps_of, windows_of
from parigrad.ops.sources import placeholder
from parigrad.parity.comparison import compare
from parigrad.parity.interpreting import run_plan
from parigrad.parity.reference import expected
from parigrad.parity.reference.registered import public_name
from parigrad.runtime import plan_cache

LIBRARY = vendor.LIBRARY_CONVOLUTION
GPU = Gpu(227 << 10, has_tensor_cores=True)


def always(problem):
    return True


def as_described(problem, first, second):
    """What cuDNN is asked for, from its descriptors and flat memory alone."""
    memory = dict(zip(problem.operands, (first, second), strict=True))
    out = memory[problem.makes] = np.zeros(np.prod(getattr(problem, problem.makes)))
    images, w, y = (
        np.lib.stride_tricks.as_strided(memory[name], getattr(problem, name), [8 * n for n in problem.strides(name)])
        for name in ("images", "weights", "results")
    )
    slides, ins = problem.slides, w.shape[1]
    x = np.pad(images, [(0, 0)] * 2 + [(s.before, s.before) for s in slides])
    spans = [(taps - 1) * s.dilation + 1 for taps, s in zip(w.shape[2:], slides, strict=True)]
    assert y.shape[2:] == tuple(
        (n - span) // s.stride + 1 for n, span, s in zip(x.shape[2:], spans, slides, strict=True)
    )
    for o, *window in np.ndindex(y.shape[1:]):
        start = o // (len(w) * ins // x.shape[1]) * ins
        taps = [
            slice(n * s.stride, n * s.stride + m, s.dilation) for n, m, s in zip(window, spans, slides, strict=True)
        ]
        patch = x[:, start : start + ins, *taps]
        if problem.makes == "weights":
            w[o] += np.tensordot(y[:, o, *window], patch, 1)
        elif problem.makes == "images":
            patch += np.multiply.outer(y[:, o, *window], w[o])
        else:
            y[:, o, *window] = np.tensordot(patch, w[o], w.ndim - 1)
    if problem.makes == "images":
        images[...] = x[:, :, *(slice(s.before, s.before + n) for s, n in zip(slides, images.shape[2:], strict=True))]
    return out


@pytest.mark.parametrize("seed", range(48))
def test_descriptors_mean_the_same_convolution_and_gradients(seed, monkeypatch):
    monkeypatch.setattr(vendor, "is_faster_in_cudnn", always)
    generator = np.random.default_rng(seed)
    batch, groups, ins, outs, *extents = generator.integers(1, [4, 3, 10, 4] + [7] * (1 + seed % 3)).tolist()
    slides = [Slide(*generator.integers([1, 1, 1, 1, -1], [4, 4, 4, 2 + seed % 2, 3]).tolist()) for _ in extents]
    if seed % 4 == 0:  # The padding that a library can do itself.
        extents = [max(s.after(2 * max(s.before, 0)) + s.before, 1) for s in slides]
    slides, dtype = tuple(slides), (pg.float32, pg.bfloat16)[seed % 5 < 4]
    ins += 16 * (groups - 1)  # Narrower groups have kernels of our own.
    shapes = (batch, groups, ins, *extents), (groups, outs, ins, *taps_of(slides))
    arrays = draw(*shapes, (batch, groups, outs, *windows_of(slides)), dtype=float)
    x, weight, grad = inputs = [placeholder(ArrayType(a.shape, dtype), CPU) for a in arrays]
    out = CONVOLUTION(x, weight, slides=slides)
    graph = ClosedGraph(inputs, [out, *CONVOLUTION.vjp(grad, out, x, weight, slides)])
    plan = lower(graph, make_target("sm_90", has_cudnn=True))
    for call in (step.spec for step in plan.steps if getattr(step.spec, "op", None) == LIBRARY.name):
        operands = draw(*(operand.shape for operand in call.operands), dtype=float)
        described = as_described(vendor.as_problem(dtype, dict(call.attrs)), *map(np.ravel, operands))
        np.testing.assert_allclose(described, LIBRARY.reference(*operands, **dict(call.attrs)).ravel(), atol=1e-12)
    made, for_x, for_weight = run_plan(plan, [a.ravel() for a in arrays], ErrorModel("precise")).outputs
    np.testing.assert_allclose(made, CONVOLUTION.reference(*arrays[:2], slides).ravel(), atol=1e-12)
    # The convolution is linear in each operand, so a gradient is known by its product with any other array.
    other_x, other_weight = (generator.standard_normal(shape) for shape in shapes)
    for gradient, other, pair in (
        (for_x, other_x, (other_x, arrays[1])),
        (for_weight, other_weight, (arrays[0], other_weight)),
    ):
        assert np.vdot(gradient, other) == pytest.approx(np.vdot(CONVOLUTION.reference(*pair, slides), arrays[2]))


def library_calls(
    has_cudnn, image=(256, 64, 56, 56), kernel=(64, 64, 3, 3), dtype=pg.bfloat16, mode=contextlib.nullcontext
):
    """In a GPU's plan for a 3 x 3 convolution and its gradients."""

    def run(x, weight):
        out, pullback = pg.vjp(lambda x, weight: F.conv2d(x, weight, padding=1), x, weight)
        return out, pullback(out)

    with pytest.MonkeyPatch.context() as patch, pg.default_device("cpu"), mode():
        patch.setattr(backend_for(CPU), "target", make_target("sm_90", has_cudnn=has_cudnn))
        patch.setattr(plan_cache, "_caches", {})
        arrays = pg.zeros(image, dtype), pg.zeros(kernel, dtype)
        plan = plan_of(run, *arrays)
    return [step.spec for step in plan.steps if getattr(step.spec, "op", None) == LIBRARY.name], plan


def test_a_large_convolution_and_its_gradients_are_three_calls_with_copies_only_at_the_edges():
    calls, plan = library_calls(True)
    assert sorted(call.attr("makes") for call in calls) == ["images", "results", "weights"]
    assert all(x.layout.is_whole(x.layout.size) for call in calls for x in call.operands)
    assert sum(len(step.arguments) for step in plan.steps) == 3 + len(plan.inputs) + len(plan.outputs)


def test_cudnn_is_not_called_for_small_work_or_in_exact_mode():
    assert not library_calls(True, (1, 64, 8, 8))[0]
    assert not library_calls(True, (4, 64, 56, 56))[0]
    assert not library_calls(True, mode=pg.exact)[0]


def test_our_kernels_take_all_where_cudnn_is_not_installed():
    calls, plan = library_calls(False)
    assert not calls
    assert not any(step.on_host for step in plan.steps)


FORMS = [
    (pg.float32, "results"),
    (pg.float32, "weights"),
    *((pg.bfloat16, x) for x in ("results", "weights", "images")),
]


def one_call(dtype, makes, monkeypatch):
    """A call, its flat operands, and its flat result as a function of the first of those, from a plain loop."""
    monkeypatch.setattr(vendor, "is_faster_in_cudnn", always)
    names, axis = ["images", "weights", "results"], 1 if dtype is pg.float32 else -1
    arrays = dict(zip(names, draw((2, 8, 6, 6), (16, 8, 3, 3), (2, 16, 6, 6), dtype=dtype), strict=True))
    calls, _ = library_calls(True, arrays["images"].shape, arrays["weights"].shape, dtype)
    (call,) = (c for c in calls if c.attr("makes") == makes and c.attr("channels") == (1, 8, 16))
    operands = vendor.as_problem(dtype, dict(call.attrs)).operands

    def result(first):
        given = arrays | {operands[0]: np.moveaxis(first.reshape(call.operands[0].shape), axis, 1)}
        made = looped(*given.values(), padding=1)[(names.index(makes) + 1) % 3]
        return np.moveaxis(made, 1, axis).ravel()

    return call, [np.moveaxis(arrays[name], 1, axis).ravel() for name in operands], result


@pytest.mark.parametrize(("dtype", "makes"), FORMS, ids=str)
def test_a_call_that_cudnn_refuses_can_be_restated_for_our_kernels(dtype, makes, monkeypatch):
    call, operands, result = one_call(dtype, makes, monkeypatch)
    plan = lower(vendor.without_library(call, CPU), make_target("sm_90"))
    assert not any(step.on_host or step.body for step in plan.steps)
    (made,) = run_plan(plan, operands, ErrorModel("precise")).outputs
    np.testing.assert_allclose(made, result(operands[0]), atol=1e-12)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
def test_our_kernels_run_what_cudnn_refuses(dtype, monkeypatch):
    with require("cuda"):
        backend, refused = backend_for(pg.zeros(1)._node.device), []
        monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, libraries=(CUBLAS, CUDNN)))
        monkeypatch.setattr(backend, "_launchers", KernelCache(1 << 26))
        monkeypatch.setattr(backend._cudnn, "choose", lambda problem: refused.append(problem) or "no engine suits")
        monkeypatch.setattr(vendor, "is_faster_in_cudnn", always)
        monkeypatch.setattr(plan_cache, "_caches", {})
        check_convolution((2, 8, 10, 9), (16, 8, 3, 3), {"padding": 1}, dtype)
        assert len({problem.makes for problem in refused}) == 2 + (dtype is pg.bfloat16)


@pytest.fixture
def forced(monkeypatch):
    """All convolutions are offered to cuDNN. Gives the problems that it ran."""
    with require("cuda"):
        try:
            libraries.load("cudnn", extra="cudnn")
        except pg.DeviceError as error:
            pytest.skip(str(error))
        backend, ran = backend_for(pg.zeros(1)._node.device), []
        run = backend._cudnn.run
        monkeypatch.setattr(backend._cudnn, "run", lambda choice, *rest: ran.append(choice) or run(choice, *rest))
        monkeypatch.setattr(vendor, "is_faster_in_cudnn", always)
        monkeypatch.setattr(plan_cache, "_caches", {})
        yield ran
        assert ran, backend._cudnn.choices.values()


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((4, 16, 9, 10), (24, 16, 3, 3), {"padding": 1}),
        ((2, 8, 10, 9), (16, 8, 3, 3), {"padding": 1, "stride": 2}),
        ((2, 3, 20, 18), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 48, 9, 9), (16, 24, 3, 2), {"padding": 2, "dilation": 2, "groups": 2}),
    ],
)
def test_cudnn_and_its_gradients_match_a_loop(forced, image, kernel, options, dtype):
    check_convolution(image, kernel, options, dtype)
    if "groups" not in options:
        assert len({choice.ids for choice in forced}) == 2 + (dtype is pg.bfloat16), "cuDNN refused one of its forms"


def test_cudnn_repeats_its_bits_in_a_graph_and_a_bias_is_added_after_rounding(forced):
    x, weight, bias = draw((4, 16, 12, 12), (16, 16, 3, 3), (16,), dtype=pg.bfloat16)

    @pg.compile
    def layer(x, weight, bias):
        out, pullback = pg.vjp(lambda x, weight: F.conv2d(x, weight, bias), x, weight)
        return out, *pullback(out)

    first, *later = ([np.asarray(y) for y in layer(*map(pg.asarray, (x, weight, bias)))] for _ in range(4))
    assert all(a.tobytes() == b.tobytes() for results in later for a, b in zip(first, results, strict=True))
    out, *gradients = looped(x, weight, first[0])
    wanted = out + bias.astype(float)[:, None, None]
    assert np.all(abs(first[0].astype(float) - wanted) <= 2**-8 * (abs(out) + abs(wanted)) + 1e-4)
    for actual, gradient in zip(first[1:], gradients, strict=True):
        assert_matches(actual, gradient, "accumulated")


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
def test_check_passes_cudnns_kernels(forced, dtype):
    arrays = draw((4, 16, 12, 12), (16, 16, 3, 3), dtype=dtype)
    report = pg.check(lambda x, weight: F.conv2d(x, weight, padding=1), *map(pg.asarray, arrays), grad=True)
    assert report.ok, str(report)


@pytest.mark.parametrize(("dtype", "makes"), FORMS, ids=str)
def test_check_allows_a_library_its_rounding_but_not_tf32_or_a_lost_product(dtype, makes, monkeypatch):
    call, (x, other), result = one_call(dtype, makes, monkeypatch)
    (wanted,) = expected(call, [x, other], ErrorModel("bounded", GPU, has_library=True))

    def is_wrong(x):
        return compare(result(x).astype(dtype).astype(float), wanted).is_wrong

    assert public_name(call) == "convolution"
    assert not is_wrong(x)
    assert is_wrong(np.where(x == x.max(), 0, x))
    assert is_wrong(x.astype(np.float16)) == (dtype is pg.float32)


class StandIn:
    """In place of cuDNN's library. It lists engines with these notes, and its call number `failing` gives `status`."""

    def __init__(self, notes, failing=0, status=0):
        self.notes, self.failing, self.status = notes, failing, status
        self.calls, self.numbers, self.engines, self.planned = 0, itertools.count(1), {}, None

    def __getattr__(self, name):
        return lambda *arguments: self.answer(name.removeprefix("cudnn"), *arguments)

    def answer(self, name, *arguments):
        if name in ("GetCudartVersion", "GetLastErrorString", "BackendDestroyDescriptor"):
            return 13000
        self.calls += 1
        if self.calls == self.failing:
            return self.status
        if name == "BackendCreateDescriptor":
            arguments[1]._obj.value = next(self.numbers)
        elif name == "BackendSetAttribute" and arguments[1] == 401:  # CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG
            self.planned = self.engines[arguments[4][0]]
        elif name == "BackendGetAttribute":
            descriptor, attribute, _, _, count, array = arguments
            count._obj.value = self.get(self.engines.get(descriptor._as_parameter_.value), attribute, array)
        return 0

    def get(self, notes, attribute, array):
        if attribute == 202:  # CUDNN_ATTR_ENGINEHEUR_RESULTS
            self.engines.update(zip(array or (), self.notes, strict=False))
            return len(self.notes)
        if attribute == 1303:  # CUDNN_ATTR_ENGINE_NUMERICAL_NOTE
            array[: len(notes)] = notes
            return len(notes)
        if attribute == 300:  # CUDNN_ATTR_ENGINECFG_ENGINE
            self.engines[array[0]] = notes
        return 1


@pytest.fixture
def cudnn():
    pytest.importorskip("cuda.pathfinder")
    return pytest.importorskip("parigrad.backends.cuda.cudnn")


def chosen(cudnn, load, dtype=pg.float32):
    """The choice for a small problem, and the reasons if there is none."""
    attrs = {"batch": 2, "extents": (6,), "channels": (1, 8, 8), "slides": (Slide(3, 4),), "makes": "results"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "_load", load)
        choice = cudnn.Cudnn(0).choose(vendor.as_problem(dtype, attrs))
        return (None, choice) if isinstance(choice, str) else (choice, "")


def test_only_engines_that_add_the_products_themselves_are_taken(cudnn):
    tensor_cores, strict_nan = [0], [9]
    # Narrower inputs or sums, FFT, atomics, Winograd, and a note that is not defined yet.
    unfaithful = [[note, *more] for note in (*range(1, 9), 10) for more in ([], tensor_cores)]
    for dtype, notes in ((pg.float32, strict_nan), (pg.bfloat16, tensor_cores)):
        library = StandIn([*unfaithful, tensor_cores, strict_nan, []])
        assert chosen(cudnn, lambda library=library: library, dtype)[0]
        assert library.planned == notes
        assert "none of cuDNN's engines" in chosen(cudnn, lambda: StandIn(unfaithful), dtype)[1]


@pytest.mark.parametrize("status", [3000, 4004], ids=["not supported", "out of memory"])
def test_any_call_that_fails_in_planning_declines_the_problem(cudnn, status):
    working = StandIn([[0]])
    assert chosen(cudnn, lambda: working, pg.bfloat16)[0]
    for failing in range(1, working.calls + 1):
        choice, reason = chosen(cudnn, functools.partial(StandIn, [[0]], failing, status), pg.bfloat16)
        assert choice is None
        assert "cuDNN" in reason


def test_a_wheel_is_found_and_a_broken_one_declines(cudnn, tmp_path, monkeypatch):
    (path := tmp_path / "nvidia/cudnn/lib/libcudnn.so.9").parent.mkdir(parents=True)
    path.write_text("not a library")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "nvidia", None)  # So that it is put back as it was.
    del sys.modules["nvidia"]
    assert libraries.in_wheel("cudnn") == path
    choice, reason = chosen(cudnn, cudnn._load)
    assert choice is None
    assert "missing or broken" in reason
