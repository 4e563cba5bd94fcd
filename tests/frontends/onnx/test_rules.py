"""Forms of ops that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_matches, normal, parsed

import parigrad as pg

pytestmark = pytest.mark.usefixtures("on_cpu")


def single(op, *inputs, outputs=1, opset=18, **attributes):
    """A model of one node, of which only the first input is no initializer. None leaves an input out."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    results = [f"y{n}" for n in range(outputs)]
    first = onnx.helper.make_tensor_value_info("x0", onnx.helper.np_dtype_to_tensor_dtype(inputs[0].dtype), None)
    model = parsed("() => () {}", opset, **{x: y for x, y in zip(names[1:], inputs[1:], strict=True) if x})
    model.graph.node.append(onnx.helper.make_node(op, names, results, **attributes))
    model.graph.input.append(first)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model


def check(op, *inputs, **options):
    assert_matches(single(op, *inputs, **options), inputs[0])


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_before_opset_13_a_softmax_spans_all_later_axes(op, axis):
    check(op, normal(2, 3, 4), opset=11, **axis)


def test_before_opset_13_axes_and_lengths_are_attributes():
    check("Unsqueeze", normal(2, 3), opset=11, axes=[-1, 0])
    check("ReduceSum", normal(2, 3), opset=11, axes=[1], keepdims=0)
    check("Split", normal(2, 5), opset=11, outputs=2, axis=1, split=[4, 1])


@pytest.mark.parametrize("bounds", [(-9, -99, -1), (9, -(2**63), -2), (-2, 2**63 - 1, 1), (3, 1, 1), (-1, 0, -1)])
def test_slices_clamp_their_bounds(bounds):
    start, end, step = ([n] for n in bounds)
    check("Slice", normal(5), start, end, [0], step)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_a_negative_pad_crops(mode):
    check("Pad", normal(4, 6), [1, -1, 0, 2], mode=mode)


@pytest.mark.parametrize(
    "options",
    [
        {"pads": [0, 2, 1, 0], "strides": [2, 1]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
        {"auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
def test_windows_with_uneven_padding(options):
    x = normal(2, 4, 7, 8)
    check("Conv", x, normal(6, 2, 2, 3), normal(6), group=2, **options)
    check("ConvTranspose", x, normal(4, 3, 2, 3), normal(6), group=2, **options)
    check("MaxPool", x, kernel_shape=[2, 3], outputs=2, **options)
    check("AveragePool", x, kernel_shape=[2, 3], **options)
    check("AveragePool", x, kernel_shape=[2, 3], count_include_pad=1, **options)


def test_a_mean_counts_its_padding_but_not_what_overhangs_it():
    check("AveragePool", normal(1, 2, 6), kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    check("Resize", normal(1, 2, 5, 6), None, np.float32([1, 1, 2, 1.5]), **options)
    check("Resize", normal(1, 2, 5, 6), None, None, [1, 2, 3, 11], **options)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_the_nearest_element_is_the_runtimes_at_a_scale_that_is_inexact(coordinates, rounding):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for scales in ([0.4, 1.2], [0.7, 2 / 3]):
        check("Resize", normal(1, 1, 30, 30), None, np.float32([1, 1, *scales]), **options)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_beyond_the_border(mode, padding):
    for aligned in (0, 1):
        options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        check("GridSample", normal(2, 3, 4, 5), 2 * normal(2, 6, 7, 2), opset=20, **options)


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
def test_recurrences_run_both_ways_over_ragged_batches(op, gates, outputs):
    weights = normal(2, 4 * gates, 3), normal(2, 4 * gates, 4), normal(2, 8 * gates)
    options = {"outputs": outputs, "direction": "bidirectional", "hidden_size": 4, "clip": 2.0}
    check(op, normal(5, 3, 3), *weights, np.int32([5, 2, 1]), normal(2, 3, 4), **options)


def test_integer_division_rounds_towards_zero_on_the_device_and_on_the_host():
    model = parsed("(int64[4] x) => (y, z) { y = Div(x, b) z = Div(a, b) }", a=[7, -7, 7, -7], b=[2, 2, -2, -2])
    assert_matches(model, np.array([7, -7, 7, -7]))


def test_integer_products_are_exact():
    zeros = np.uint8(3), integers(np.uint8, 5)
    model = single("MatMulInteger", x := integers(np.uint8, 2, 3, 2000), w := integers(np.uint8, 2000, 5), *zeros)
    np.testing.assert_array_equal(pg.from_onnx(model)(x)[0].numpy(), (x.astype(int) - 3) @ (w.astype(int) - zeros[1]))


def test_a_quantized_convolution_with_a_scale_for_each_channel():
    weights = integers(np.uint8, 4, 3, 3, 3), np.float32([0.01, 0.02, 0.03, 0.04]), np.full(4, 120, np.uint8)
    given, wanted = (np.float32(0.02), np.uint8(130)), (np.float32(0.3), np.uint8(100))
    check(
        "QLinearConv",
        integers(np.uint8, 2, 3, 5, 5),
        *given,
        *weights,
        *wanted,
        np.int32([5, -900, 0, 70]),
        pads=[1] * 4,
    )


def test_weights_of_four_bits_in_blocks():
    model = parsed(
        "(float[N, 8] x) => (y) { w = DequantizeLinear<axis = 0, block_size = 4>(q, s) y = MatMul(x, w) }",
        21,
        s=normal(2, 3),
    )
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, (8, 3), np.arange(24) % 16 - 8))
    assert_matches(model, normal(2, 8))


@pytest.mark.parametrize("has_zeros", [False, True])
def test_matmul_n_bits(has_zeros):
    operands = integers(np.uint8, 5, 3, 8), normal(15) / 8, *[integers(np.uint8, 10)] * has_zeros
    check("MatMulNBits", normal(2, 3, 40), *operands, domain="com.microsoft", K=40, N=5, bits=4, block_size=16)


def test_log_softmax_has_its_gradient_where_maxima_tie():
    model, x, weights = pg.from_onnx(single("LogSoftmax", normal(3))), np.float32([2, 2, -1]), np.float32([1, -2, 4])
    gradient = pg.grad(lambda x: (model(x)[0] * pg.asarray(weights)).sum())(pg.asarray(x))
    np.testing.assert_allclose(gradient.numpy(), weights - weights.sum() * np.exp(x) / np.exp(x).sum(), rtol=1e-5)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(("most", "overlap", "least"), [(99, 0.3, 0.0), (3, 0.1, -9.0), (99, 0.0, 9.0)])
def test_non_max_suppression_in_several_images_and_classes(most, overlap, least, centered):
    boxes, scores = np.abs(normal(2, 40, 4)), normal(2, 3, 40).round(1)
    limits = np.int64([most]), np.float32([overlap]), np.float32([least])
    check("NonMaxSuppression", boxes, scores, *limits, center_point_box=centered)


@pytest.mark.parametrize("form", [{"opset": 11}, {}, {"coordinate_transformation_mode": "output_half_pixel"}])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 0)])
def test_roi_align_with_regions_that_are_tiny_or_overhang(mode, ratio, form):
    regions = np.float32([[0, 0, 15, 11], [3.3, 2.1, 3.9, 2.4], [-7, -5, 9, 30], [4, 4, 4, 4], [1, 6, 14, 9]])
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio, "mode": mode}
    check("RoiAlign", normal(2, 3, 6, 8), regions, np.int64([0, 1, 1, 0, 1]), **options, **form)


def test_batch_normalization_in_training_mode():
    statistics = normal(3, seed=1), np.abs(normal(3, seed=2))
    check("BatchNormalization", normal(4, 3, 5), normal(3), normal(3), *statistics, outputs=3, training_mode=1)


@pytest.mark.parametrize("split", ["(x, two)", "(x, lengths)", "(x)"])
@pytest.mark.parametrize("new_axis", [0, 1])
def test_sequences_are_split_edited_and_joined(split, new_axis):
    model = parsed(
        f"""(float[n, 5] x) => (float[n, ?] last, int64 count, y) {{
            parts = SplitToSequence<axis = -1>{split}
            count = SequenceLength(parts)
            last = SequenceAt(parts, back)
            rest = SequenceErase(parts)
            first = SequenceAt(rest, zero)
            negated = Neg(first)
            more = SequenceInsert(rest, negated, back)
            y = ConcatFromSequence<axis = -1, new_axis = {new_axis}>(more)
        }}""",
        two=2,
        lengths=[2, 2, 1],
        back=-1,
        zero=0,
    )
    run = pg.compile(pg.from_onnx(model))
    for batch in (2, 3, 4):
        assert_matches(model, normal(batch, 5), run=run)


def test_a_sequence_of_single_rows_drops_their_axis_as_pytorch_expects():
    text = "(float[n, 3] x) => (y) { s = SplitToSequence<keepdims = 0>(x, one) y = SequenceAt(s, one) }"
    assert_matches(parsed(text, one=1), normal(2, 3))


def test_a_loop_gathers_its_results_in_a_sequence():
    model = parsed(
        """(float[n, 3] x) => (float[n, ?] y) {
            parts = SplitToSequence<axis = 1>(x)
            count = SequenceLength(parts)
            none = SequenceEmpty()
            all = Loop(count, , none) <body = step (int64 i, bool on, seq(float) old) => (bool go, seq(float) new) {
                go = Identity(on)
                part = SequenceAt(parts, i)
                wave = Sin(part)
                new = SequenceInsert(old, wave)
            }>
            y = ConcatFromSequence<axis = 1>(all)
        }"""
    )
    assert_matches(model, normal(2, 3), run=pg.compile(pg.from_onnx(model)))


def test_a_logarithm_of_summed_exponentials_keeps_small_terms():
    text = "(float[n, 3] x) => (y, e) { e = Exp(x) s = ReduceSum<keepdims = 0>(e, axes) y = Log(s) }"
    x = np.float32([[0, -20, -30], [1, 2, 3], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]])
    y, e = pg.from_onnx(parsed(text, axes=[1]))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, np.logaddexp.reduce(x.astype(float), 1), 1e-6)
    np.testing.assert_allclose(e, np.exp(x), 1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_ops_of_onnx_runtimes_quantizer(dtype):
    def quantized(scale, zero, *shape):
        return *([integers(dtype, *shape)] if shape else []), np.float32(scale), dtype(zero)

    def check_op(op, *inputs, **options):
        check(op, *inputs, domain="com.microsoft", **options)

    x, other, out = quantized(0.0213, 9, 2, 3, 5, 4), quantized(0.0171, 70, 2, 1, 5, 4), quantized(0.0377, 31)
    check_op("QLinearAdd", *x, *other, *out)
    check_op("QLinearMul", *x, *other, *out)
    check_op("QLinearSigmoid", *x, *quantized(0.0041, 0))
    check_op("QLinearLeakyRelu", *x, *out, alpha=0.2)
    check_op("QLinearGlobalAveragePool", *x, *out, channels_last=0)
    check_op("QLinearAveragePool", *x, *out, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1])
    check_op("QLinearConcat", *map(np.asarray, out), *x, *other, axis=1)
    check_op("DequantizeLinear", *x)
    check_op("QuantizeLinear", normal(9), *out)
    weights = integers(np.int8, 4, 6) // 2, np.abs(normal(4)) / 99, np.zeros(4, np.int8), np.int32([900, -70, 0, 5])
    check_op("QGemm", *quantized(0.0213, 9, 3, 6), *weights, *out, transB=1, alpha=0.7)
    check_op("QGemm", *quantized(0.0213, 9, 3, 6), *weights, transB=1)
