"""`If`, `Loop`, `Scan` and functions, plain and compiled, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_matches, normal, parsed

import parigrad as pg

pytestmark = pytest.mark.usefixtures("on_cpu")


def check_both_ways(model, *calls):
    """A trace can read a NumPy argument, so only arrays of ours make it branch on the device."""
    module = pg.from_onnx(model)
    compiled = pg.compile(module)
    for run in (module, lambda *inputs: compiled(*map(pg.asarray, inputs))):
        for inputs in calls:
            assert_matches(model, *inputs, run=run)


def test_if_follows_its_condition_at_each_call():
    text = """(float[3] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (float[3] t) { t = Mul(x, w) },
                   else_branch = b () => (float[3] e) { e = Neg(x) }>
    }"""
    check_both_ways(parsed(text, w=normal(3, seed=1)), *[(normal(3), np.array(c)) for c in (True, False, True)])


def test_branches_on_a_size_may_differ_in_shape():
    text = """(float[N] x) => (y) {
        n = Size(x) c = Greater(n, four)
        y = If(c) <then_branch = a () => (float[?] t) { t = Concat<axis = 0>(x, x) },
                   else_branch = b () => (float[?] e) { e = Neg(x) }>
    }"""
    check_both_ways(parsed(text, four=4), *[(normal(n),) for n in (2, 3, 7, 4, 9)])


def test_the_branch_that_is_not_taken_need_not_fit_the_shapes():
    text = """(float[N] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (float t) { t = Gather(x, six) },
                   else_branch = b () => (float e) { e = ReduceSum<keepdims = 0>(x) }>
    }"""
    check_both_ways(parsed(text, six=6), *[(normal(n), np.array(n > 6)) for n in (3, 8, 4)])


COUNTED = """(float[N, 3] x) => (last, all) {
    n = Shape<end = 1>(x) count = Squeeze(n)
    last, all = Loop(count, yes, start) <body = b (int64 i, bool c, float[3] h) => (bool d, float[3] g, float[3] o) {
        d = Identity(c) row = Gather(x, i) s = Add(h, row) g = Mul(s, w) o = Neg(g)
    }>
}"""


def test_a_counted_loop_stacks_its_outputs_and_has_gradients():
    model = parsed(COUNTED, yes=True, start=normal(3), w=(w := normal(3, seed=1)))
    check_both_ways(model, *[(normal(n, 3),) for n in (2, 5, 6, 1)])
    module = pg.from_onnx(model)
    gradient = pg.grad(lambda x: module(x)[0].sum())(pg.ones((4, 3)))
    np.testing.assert_allclose(gradient.numpy(), w ** np.arange(4, 0, -1)[:, None], rtol=1e-5)


def test_a_loop_ends_at_its_condition_or_its_count():
    text = """(float x, int64 most, bool go) => (y) {
        y = Loop(most, go, x) <body = b (int64 i, bool c, float h) => (bool d, float g) {
            g = Add(h, h) d = Less(g, top)
        }>
    }"""
    calls = [(1, 99, True), (30, 99, True), (1, 3, True), (1, 99, False), (1, 0, True)]
    check_both_ways(
        parsed(text, top=np.float32(100)), *[(np.float32(x), np.int64(n), np.array(c)) for x, n, c in calls]
    )


def test_a_loop_whose_carry_grows_is_unrolled():
    text = """(float[2] x) => (y) {
        y = Loop(three, yes, x) <body = b (int64 i, bool c, float[?] h) => (bool d, float[?] g) {
            d = Identity(c) g = Concat<axis = 0>(h, x)
        }>
    }"""
    check_both_ways(parsed(text, three=3, yes=True), (normal(2),))


def test_outputs_of_a_length_that_depends_on_values():
    text = """(float x) => (y, all) {
        y, all = Loop(most, yes, x) <body = b (int64 i, bool c, float h) => (bool d, float g, float o) {
            g = Add(h, h) d = Less(g, top) o = Neg(g)
        }>
    }"""
    model = parsed(text, most=99, yes=True, top=np.float32(100))
    assert_matches(model, np.float32(3))
    compiled = pg.compile(pg.from_onnx(model))
    for start, rounds in ((30, 2), (13, 3), (30, 2), (60, 1)):
        last, stacked = compiled(pg.full((), start, pg.float32))
        assert last.item() == start << rounds and stacked.tolist() == [-start << n + 1 for n in range(rounds)]
    with pytest.raises(pg.TraceError, match=r"\(Loop\).*not known under vmap"):
        pg.vmap(pg.from_onnx(model))(pg.ones(2))


def test_scan_takes_axes_and_directions():
    text = """(float[2] h, float[2, N] x) => (last, all) {
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] row) => (float[2] t, float[2] o) { t = Add(s, row) o = Tanh(t) }>
    }"""
    check_both_ways(parsed(text), *[(normal(2), normal(2, n)) for n in (3, 5, 6)])


def test_functions_nest_and_have_default_attributes():
    functions = """
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (a) => (c) { b = local.Leak<slope: float = @slope>(a) c = local.Leak(b) }
    """
    module = pg.from_onnx(parsed("(float[N] x) => (y) { y = local.Twice<slope = 0.25>(x) }", functions=functions))
    assert module(np.float32([-8, 3]))[0].tolist() == [-1, 3]


def test_sizes_that_depend_on_values_and_branches_of_different_shapes():
    text = """(float[6] x, int64[2] shape) => (places, kept, distinct, folded, either) {
        positive = Greater(x, zero)
        places = NonZero(positive)
        kept = Compress(x, positive)
        distinct = Unique(kept)
        folded = Reshape(x, shape)
        total = ReduceSum<keepdims = 0>(x)
        gains = Greater(total, zero)
        either = If(gains) <
            then_branch = a () => (float[n] y) { y = Neg(kept) }, else_branch = b () => (float[m] z) { z = Neg(x) }
        >
    }"""
    rows = [1, 2, 2, -1, 3, 0], [-1, -1, -1, -1, -1, 1], [0, 0, 0, 0, 0, 0], [4, 1, -1, 0, 4, 0], [1, 2, 3, 4, 5, 6]
    shapes = [2, 3], [3, 2], [-1, 2], [6, 1], [2, 3]
    calls = [(np.float32(row), np.int64(shape)) for row, shape in zip(rows, shapes, strict=True)]
    check_both_ways(parsed(text, zero=np.float32(0)), *calls)
