"""Experts' products and gathered ones on an NVIDIA GPU, a real one if there is one, and else the simulated one."""

import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest
from op_table import assert_matches
from planning import plan_for
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.backends.cuda import target as cuda
from parigrad.ir.specs import Call
from parigrad.runtime import plan_cache


@pytest.fixture(params=["wgmma"])
def gpu(request, monkeypatch):
    with nullcontext() if pg.is_available("cuda") else simulated_cuda(), pg.default_device("cuda"):
        if request.param == "mma":
            backend, older = backend_for(pg.zeros(1)._value.device), cuda.make_target("sm_86").gpu
            older = older._replace(has_dependent_launch=backend.target.gpu.has_dependent_launch)
            monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, hardware=older))
            monkeypatch.setattr(plan_cache, "_caches", {})
        yield


def drawn(dtype, *shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def assert_agrees(function, arrays, expected):
    inputs = [pg.asarray(x) for x in arrays]
    for found, wanted in zip(pg.compile(function)(*inputs), expected, strict=True):
        assert_matches(found, wanted, "accumulated", arrays[0].dtype)
    report = pg.check(function, *inputs)
    assert report.ok, report.first_fault


@pytest.mark.parametrize(
    ("gpu", "dtype", "counts", "inner", "columns"),
    [
        ("wgmma", pg.bfloat16, [270, 0, 128, 130], 128, 256),
        ("wgmma", pg.float16, [0, 70, 1, 0], 200, 136),
        ("wgmma", pg.bfloat16, [20, 9], 33, 67),
        ("mma", pg.bfloat16, [200, 0, 190], 136, 40),
        ("wgmma", pg.float32, [200, 0, 190], 70, 132),
    ],
    indirect=["gpu"],
    ids=str,
)
def test_experts_and_their_gradients_match_float64(gpu, dtype, counts, inner, columns):
    experts = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    arrays = drawn(dtype, (experts.size, inner), (len(counts), inner, columns), (experts.size, columns))

    def both_ways(x, weights, grad):
        out, pullback = pg.vjp(lambda x, weights: F.grouped_matmul(x, weights, experts), x, weights)
        return out, pg.maximum(out, grad), *pullback(grad)

    x, weights, grad = (array.astype(np.float64) for array in arrays)
    out, for_x = np.zeros_like(grad), np.zeros_like(x)
    for expert, matrix in enumerate(weights):
        out[experts == expert], for_x[experts == expert] = (
            x[experts == expert] @ matrix,
            grad[experts == expert] @ matrix.T,
        )
    for_weights = np.stack([x[experts == expert].T @ grad[experts == expert] for expert in range(len(counts))])
    assert_agrees(both_ways, arrays, [out, np.maximum(out, grad), for_x, for_weights])


@pytest.mark.parametrize(("gpu", "shape"), [("wgmma", (70, 40, 130)), ("mma", (40, 72, 35))], indirect=["gpu"], ids=str)
def test_gathered_products_and_their_gradients_match_float64(gpu, shape):
    (rows, inner, columns), picks = shape, [1, 0, 1]
    arrays = drawn(pg.bfloat16, (3, rows, inner), (2, inner, columns), (3, rows, columns))

    def both_ways(a, b, grad):
        out, pullback = pg.vjp(lambda a, b: pg.gather_mm(a, b, None, pg.asarray(picks)), a, b)
        return out, *pullback(grad)

    a, b, grad = (array.astype(np.float64) for array in arrays)
    terms = a.swapaxes(1, 2) @ grad
    assert_agrees(
        both_ways, arrays, [a @ b[picks], grad @ b[picks].swapaxes(1, 2), np.stack([terms[1], terms[0] + terms[2]])]
    )


def test_a_layer_sorts_its_rows_once_and_copies_none():
    with pg.default_device("cpu"):
        x, weights, experts = (
            pg.zeros((4096, 256), pg.bfloat16),
            pg.zeros((8, 256, 256), pg.bfloat16),
            pg.zeros(4096, pg.int64),
        )
        pg.eval(x, weights, experts)

        def layer(x, weights):
            return F.grouped_matmul(F.grouped_matmul(x, weights, experts), weights, experts)

        steps = plan_for("sm_90", lambda: pg.vjp(layer, x, weights)[1](x)).steps
    calls = [step.spec for step in steps if isinstance(step.spec, Call)]
    assert [call.impl for call in calls if call.op.endswith("by_expert")] == ["tensor cores"] * 5
    assert sum(call.op == "searchsorted" for call in calls) == 1
    assert all(step.spec.size < 8192 for step in steps if not isinstance(step.spec, Call))
