"""An op defined here, outside the package, runs its own kernels, is profiled and is checked like any other."""

import dataclasses
import math

import numpy as np
import pytest
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad.arrays.array import Array
from parigrad.backends.cuda.target import make_target
from parigrad.bounds import references
from parigrad.bounds.sums import product
from parigrad.core.devices import CPU
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS, define_op
from parigrad.ir.kernel import Builder
from parigrad.ir.tensors import declare_tensors
from parigrad.library import cost, impl
from parigrad.library.attention.op import ATTENTION
from parigrad.library.matmul.op import MATMUL
from parigrad.library.rope.op import ROPE
from parigrad.ops.sources import placeholder

WIDEST = 64


def row_dots_kernel(builder, call, threads, skipped):
    """A thread for each row, which leaves out its first `skipped` products."""
    (a, b), (out,) = declare_tensors(builder, call)
    rows, width = a.shape
    row = builder.program_id() * threads + (builder.thread() if threads > 1 else 0)
    with builder.when(row < rows):
        total = builder.variable(builder.const(0, pg.float32))
        with builder.loop(skipped, width) as column:
            left, right = (builder.load(x.memory, x.place(row, column)) for x in (a, b))
            total.set(builder.fma(left, right, total.get()))
        builder.store(out.memory, row, total.get())
    return builder.finish("row_dots", math.ceil(rows / threads), threads)


def is_supported(node, target):
    return node.dtype is pg.float32 and node.inputs[0].shape[1] <= WIDEST


def bound(call, model, a, b):
    return [product(a, b, pg.float32, model, f=lambda x, y: (x * y).sum(1))]


MEANINGS = {
    "decomposition": {"decomposition": lambda a, b: (a * b).sum(1)},
    "reference": {"reference": lambda a, b: np.einsum("ij,ij->i", a, b)},
}


@pytest.fixture
def define(request):
    """Each test's op has a name of its own, as kernels are kept by their op's name."""
    name = f"row_dots {request.node.name}"

    def define(meaning="decomposition", has_bounds=True, skipped=0, **facts):
        kind = "composite" if meaning == "decomposition" else "opaque"
        op = define_op(name, kind, lambda a, b: (a.shape[:1], a.dtype), operands="a b", **MEANINGS[meaning])
        facts["supports"] = is_supported
        impl.define_impl(op, "cpu", lambda call, _: row_dots_kernel(Builder(pg.int64), call, 1, skipped), **facts)
        impl.define_impl(op, "gpu", lambda call, gpu: row_dots_kernel(gpu.builder(call), call, 32, skipped), **facts)
        cost.cost_rule(name)(lambda call: cost.Cost(2 * call.operands[0].layout.size))
        if has_bounds:
            references.reference_of(name)(bound)
        return name, lambda a, b: Array(op(a._value, b._value))

    yield define
    for table, key in (OPS, name), (cost._COSTS, name), (references.REFERENCES, name):
        table.pop(key, None)
    for family in "cpu", "gpu":  # A test that is skipped defines none.
        impl._IMPLS.pop((name, family), None)


def draw(width):
    return np.random.default_rng(width).standard_normal((2, 50, width), np.float32)


def profiled(f, width):
    """The kernels that ran, once the result has proved right."""
    a, b = draw(width)
    arrays = pg.asarray(a), pg.asarray(b)
    with pg.profile() as profile:
        result = f(*arrays).numpy()
    np.testing.assert_allclose(result, (a.astype(float) * b).sum(1), rtol=0, atol=2e-5)
    return profile.kernels


def test_it_runs_its_own_kernel_and_the_profile_has_its_cost(natively, define):
    name, row_dots = define()
    (kernel,) = profiled(row_dots, 40)
    assert (kernel.ops, kernel.runs_in) == ((name,), "kernel")
    assert (kernel.flops, kernel.bytes) == (2 * 50 * 40, 4 * (2 * 50 * 40 + 50))


def test_what_it_does_not_support_runs_as_its_decomposition(natively, define):
    (kernel,) = profiled(define()[1], WIDEST + 1)
    assert kernel.ops == ("multiply", "sum")


def test_with_no_decomposition_that_runs_on_the_host(device, define):
    _, row_dots = define("reference")
    assert [[x.runs_in for x in profiled(row_dots, width)] for width in (WIDEST, WIDEST + 1)] == [["kernel"], ["host"]]


@pytest.mark.parametrize("meaning", MEANINGS)
@pytest.mark.parametrize("is_reproducible", [False, True])
def test_exact_mode_takes_only_a_kernel_that_promises_the_same_bits(on_cpu, define, meaning, is_reproducible):
    name, row_dots = define(meaning, is_reproducible=is_reproducible)
    with pg.exact():
        assert ([kernel.name for kernel in profiled(row_dots, 40)] == [name]) == is_reproducible


def test_an_operand_in_a_layout_that_it_does_not_read_is_copied_first(device, define):
    name, row_dots = define(reads_layout=lambda node, position, layout: layout.strides[1] == 1)
    kernels = profiled(row_dots, 40)
    assert [kernel.ops for kernel in kernels] == [(name,)]
    a = pg.asarray(draw(50)[0])
    with pg.profile() as profile:
        np.testing.assert_allclose(row_dots(a, a.T).numpy(), np.diag(a.numpy() @ a.numpy()), rtol=0, atol=2e-5)
    assert {kernel.ops for kernel in profile.kernels} == {("copy",), (name,)}


CHECKED_BY = {
    "bounds": ("decomposition", True),
    "decomposition": ("decomposition", False),
    "reference": ("reference", False),
}


def assert_checked(define, by, skipped):
    name, row_dots = define(*CHECKED_BY[by], skipped)
    report = pg.check(row_dots, *map(pg.asarray, draw(40)))
    assert [(fault.kind, fault.op) for fault in report.faults][:1] == [("wrong", name)] * skipped, str(report)


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("by", CHECKED_BY)
def test_check_passes_a_right_kernel_and_finds_a_lost_product(device, define, by, skipped):
    assert_checked(define, by, skipped)


@pytest.mark.parametrize("skipped", [0, 1])
def test_its_gpu_kernel_is_checked_on_the_simulated_gpu(define, skipped):
    with simulated_cuda():
        assert_checked(define, "bounds", skipped)


def array(*shape, dtype=pg.float32):
    return placeholder(ArrayType(shape, dtype), CPU)


def test_each_op_is_asked_about_its_own_operands():
    target, tables = make_target("sm_90"), [array(1, 5, 2)] * 2
    turned = [ROPE(array(1, 5, 3, width), *tables, interleaved=False, backwards=False) for width in (4, 5)]
    attended = [ATTENTION(*[array(1, 5, 3, width)] * 3, scale=1.0, causal=False) for width in (4, 4096)]
    assert [impl.choose_impl(node, target) is not None for node in (*turned, *attended)] == [True, False] * 2


def test_a_vendors_library_is_chosen_only_where_the_target_has_it():
    target, node = make_target("sm_90"), MATMUL(*[array(1024, 1024, dtype=pg.bfloat16)] * 2)
    assert impl.choose_impl(node, target).name == "cuBLASLt"
    assert impl.choose_impl(node, target, with_epilogue=True).name == "wgmma"
    assert impl.choose_impl(node, make_target("sm_86"), with_epilogue=True) is None
    assert impl.choose_impl(node, dataclasses.replace(make_target("sm_86"), libraries=())).build is not None
