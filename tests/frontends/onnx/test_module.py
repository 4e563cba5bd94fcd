"""What `from_onnx` gives: its parameters, its inputs, and its sizes under `compile`."""

import copy
import pickle

import numpy as np
import pytest
from onnx_models import assert_matches, normal, parsed

import parigrad as pg
from parigrad.tracing import guards


def dense():
    text = """(float[batch, 3] x, float[2] shift) => (y, "fc.bias") {
        h = Gemm(x, "fc.weight", "fc.bias") y = Add(h, shift)
    }"""
    return parsed(text, **{"fc.weight": normal(3, 2), "fc.bias": normal(2)})


def test_inputs_go_by_position_or_by_name(device):
    module, x, shift = pg.from_onnx(dense()), normal(4, 3), normal(2, seed=1)
    assert_matches(dense(), x, shift)
    assert_matches(dense(), x, shift, run=lambda x, shift: module(shift=pg.asarray(shift), x=x.tolist()))
    assert (module.input_names, module.output_names) == (("x", "shift"), ("y", "fc.bias"))


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ([normal(4, 3)], {}, pg.ArgumentError, "'shift' is missing. The model takes x, shift"),
        ([normal(4, 3)], {"bias": 1}, pg.ArgumentError, "'bias' is unknown"),
        ([normal(4, 3)], {"x": 1}, pg.ArgumentError, "'x' is given twice"),
        ([1, 2, 3], {}, pg.ArgumentError, "too many"),
        ([normal(4, 5), normal(2)], {}, pg.ShapeError, r"'x' must have shape \('batch', 3\), not \(4, 5\)"),
        ([np.ones((4, 3), int), normal(2)], {}, pg.DTypeError, "'x' must be float32, not int64"),
    ],
)
def test_bad_inputs_are_named(on_cpu, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        pg.from_onnx(dense())(*args, **kwargs)


def test_an_error_names_its_node(on_cpu):
    module = pg.from_onnx(parsed("(float[A] a, float[B] b) => (total) { total = Add(a, b) }"))
    with pytest.raises(pg.ShapeError, match=r"node 'total' \(Add\)"):
        module(normal(2), normal(3))


def test_an_input_with_an_initializer_is_optional(on_cpu):
    module = pg.from_onnx(parsed("(float x, float w) => (y) { y = Mul(x, w) }", w=np.float32(2)))
    assert (module(3.0)[0].item(), module(3.0, w=5.0)[0].item()) == (6, 15)


def test_float_initializers_are_trained(on_cpu):
    module, x = pg.from_onnx(dense()), normal(4, 3)
    gradients = pg.grad(lambda module: module(x, normal(2))[0].sum())(module)
    np.testing.assert_allclose(gradients["fc.weight"].numpy(), np.repeat(x.sum(0)[:, None], 2, 1), rtol=1e-5)
    assert gradients["fc.bias"].tolist() == [4, 4]
    module.load_state_dict({"fc.weight": np.zeros((3, 2), np.float32), "fc.bias": np.float32([1, 2])})
    y, bias = module(x, np.float32([10, 10]))
    bias += 1
    assert (y.tolist(), module.fc.bias.tolist()) == ([[11, 12]] * 4, [1, 2])


def test_statistics_scales_and_exponents_are_no_parameters(on_cpu):
    text = """(float[1, 2, 3, 3] x) => (y) {
        a = BatchNormalization(x, "bn.weight", training, "bn.mean", "bn.var") b = Resize(a, , scales) y = Pow(b, two)
    }"""
    stored = {"bn.weight": normal(2), "training": normal(2, seed=1), "bn.mean": normal(2), "bn.var": np.float32([1, 2])}
    model = parsed(text, scales=np.float32([1, 1, 2, 2]), two=np.float32(2), **stored)
    module = pg.from_onnx(model)
    assert list(dict(module.named_buffers())) == ["bn.mean", "bn.var"]
    assert set(module.parameters()) == {"bn.weight", "training_"}
    assert_matches(model, normal(1, 2, 3, 3), run=pg.compile(module))


def test_a_compiled_call_checks_no_more_for_a_longer_model(on_cpu, monkeypatch):
    def guards_checked(length):
        steps = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(length))
        compiled = pg.compile(pg.from_onnx(parsed(f"(float[2] x0) => (x{length}) {{ {steps} }}")))
        compiled(pg.ones(2))
        counts, passes = [], guards._passes
        with monkeypatch.context() as patch:
            patch.setattr(guards, "_passes", lambda each, values: counts.append(len(each)) or passes(each, values))
            compiled(pg.ones(2))
        return sum(counts)

    assert 0 < guards_checked(2) == guards_checked(40)


def test_a_weight_stays_a_parameter_when_a_length_depends_on_it(on_cpu):
    text = "(float[2] x) => (y) { h = Mul(x, w) n = Cast<to = 7>(h) y = ConstantOfShape(n) }"
    module = pg.from_onnx(parsed(text, w=np.float32([2, 3])))
    assert list(module.parameters()) == ["w"] and module([1, 2])[0].shape == (2, 6)


def test_it_can_be_copied_pickled_and_mapped(on_cpu):
    module, x, shift = pg.from_onnx(dense()), normal(4, 3), normal(2)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_matches(dense(), x, shift, run=twin)
    mapped = pg.vmap(lambda row: module(row[None], shift)[0][0])(pg.asarray(x))
    np.testing.assert_allclose(mapped.numpy(), module(x, shift)[0].numpy(), rtol=1e-5)


# As PyTorch exports position embeddings, `view`, `expand`, a causal mask, and a division by a length's root.
SHAPE_ARITHMETIC = """(float[batch, length, 8] x) => (y, shape, scaled) {
    shape = Shape(x) b = Gather(shape, zero) n = Gather(shape, one) b1 = Unsqueeze(b, first) n1 = Unsqueeze(n, first)
    ids = Slice(positions, first, n1) placed = Gather(table, ids) h = Add(x, placed)
    width = Slice(shape, last, end) head = Div(width, two) split = Concat<axis = 0>(b1, n1, two, head)
    r = Reshape(h, split) q = Transpose<perm = [0, 2, 1, 3]>(r) k = Transpose<perm = [0, 2, 3, 1]>(r)
    steps = Range(zero, n, one) column = Unsqueeze(steps, last) seen = LessOrEqual(steps, column)
    wanted = Concat<axis = 0>(b1, last, n1, n1) rank = Shape(wanted) ones = ConstantOfShape<value = int64[1] {1}>(rank)
    is_kept = Equal(wanted, last) target = Where(is_kept, ones, wanted) mask = Expand(seen, target)
    low = Constant<value_float = -1e30>() scores = MatMul(q, k) masked = Where(mask, scores, low)
    weights = Softmax(masked) y = MatMul(weights, q)
    real = Cast<to = 1>(n) root = Sqrt(real) scaled = Div(x, root)
}"""
UPSAMPLING = """(float[batch, 2, height, width] x) => (y) {
    a = Conv<auto_pad = "SAME_UPPER">(x, w) b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
    c = Resize<mode = "linear">(b, , scales) y = Flatten(c)
}"""


def check_general(model, traces, shapes):
    """The first shapes may compile, and the last three must not."""
    compiled = pg.compile(pg.from_onnx(model))
    for n, shape in enumerate(shapes):
        if n == len(shapes) - 3:
            before = len(traces), pg.stats().kernels_compiled
        assert_matches(model, normal(*shape), run=compiled)
    assert (len(traces), pg.stats().kernels_compiled) == before


def test_sizes_stay_general_through_shape_arithmetic(on_cpu, traces):
    numbers = {"zero": 0, "one": 1, "first": [0], "last": [-1], "two": [2], "end": [2**63 - 1]}
    model = parsed(SHAPE_ARITHMETIC, positions=np.arange(40), table=normal(40, 8), **numbers)
    check_general(model, traces, [(b, n, 8) for b, n in [(2, 5), (3, 7), (4, 9), (5, 10), (3, 11), (4, 6)]])


def test_sizes_stay_general_through_windows(on_cpu, traces):
    model = parsed(UPSAMPLING, w=normal(3, 2, 2, 3), scales=np.float32([1, 1, 2, 2]))
    check_general(model, traces, [(2, 2, h, w) for h, w in [(8, 10), (11, 13), (12, 15), (13, 14), (10, 13), (14, 11)]])
