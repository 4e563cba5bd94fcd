"""Activations and losses against float64 NumPy, on every device."""

import numpy as np
import pytest
from everyday_layers import CASES, ELEMENTWISE, LABELS, X
from numpy.testing import assert_allclose, assert_array_equal
from op_table import FULL

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn


def single(values):
    return pg.asarray(values, pg.float32 if np.asarray(values).dtype == np.float64 else None)


def layer_of(case):
    settings = {key: single(x) if isinstance(x, np.ndarray) else x for key, x in case.settings.items()}
    return getattr(nn, case.layer)(**settings)


def slopes(function, inputs, position):
    """By central differences."""
    x, result = inputs[position], np.zeros(inputs[position].shape)
    for place in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[place] = 1e-6
        above, below = (function(*inputs[:position], x + s, *inputs[position + 1 :]) for s in (step, -step))
        result[place] = (above - below) / 2e-6
    return result


@pytest.mark.parametrize("case", CASES, ids=str)
def test_output_and_gradients_match_the_formula(case, natively):
    layer, fixed, expected = layer_of(case), list(map(single, case.fixed)), case.formula(*case.inputs, *case.fixed)
    cotangent = np.random.default_rng(1).normal(size=np.shape(expected))
    output, pullback = pg.vjp(lambda *inputs: layer(*inputs, *fixed), *map(single, case.inputs))
    grads = pullback(single(cotangent))
    pg.eval(output, grads)
    assert (output.shape, output.dtype) == (np.shape(expected), pg.float32)
    assert_allclose(output, expected, rtol=1e-5, atol=1e-6)
    for position, grad in enumerate(grads):
        wanted = slopes(lambda *inputs: (case.formula(*inputs, *case.fixed) * cotangent).sum(), case.inputs, position)
        assert_allclose(grad, wanted, rtol=1e-5, atol=2e-6)


def test_activations_hold_over_the_whole_range(natively):
    sizes = np.array([1e-30, 1e-8, 1e-3, 15, 50, 80, 1e4, 1e30], np.float32)
    x = np.concatenate([sizes, -sizes])
    results = [pg.jvp(layer_of(case), (single(x),), (pg.ones(x.shape),)) for case in ELEMENTWISE]
    pg.eval(results)
    for case, (output, slope) in zip(ELEMENTWISE, results, strict=True):
        assert_allclose(output, case.formula(x.astype(float)), rtol=2e-6, atol=1e-37, err_msg=str(case))
        assert np.isfinite(slope).all(), case


def test_activations_keep_nan_and_reach_their_limits(natively):
    outputs = [layer_of(case)(single([np.nan, np.inf, -np.inf])) for case in ELEMENTWISE]
    pg.eval(outputs)
    for case, output in zip(ELEMENTWISE, outputs, strict=True):
        limits = case.formula(np.array([1e300, -1e300]))
        assert_allclose(output, [np.nan, *np.where(abs(limits) > 1e9, np.copysign(np.inf, limits), limits)], rtol=1e-6)


def test_narrow_activations_round_once(natively):
    x = pg.asarray(X, pg.bfloat16)
    for function in (F.mish, F.softplus, F.hardswish, F.selu):
        assert function(x).dtype == pg.bfloat16
        assert_array_equal(function(x), function(x.astype(pg.float32)).astype(pg.bfloat16))


def test_smooth_activations_have_their_curvature_at_zero(natively):
    for function, curvature in ((F.softplus, 0.25), (F.logsigmoid, -0.25), (F.mish, 0.64)):
        assert_allclose(pg.grad(pg.grad(function))(pg.zeros(())), curvature, rtol=1e-6)


@pytest.mark.parametrize("case", CASES if FULL else CASES[3::12], ids=str)
def test_layers_work_under_vmap_and_compile(case, natively):
    layer, fixed = layer_of(case), list(map(single, case.fixed))
    batches = [np.stack([x, x[::-1]]) for x in case.inputs]
    outputs = pg.compile(pg.vmap(lambda *inputs: layer(*inputs, *fixed)))(*map(single, batches))
    expected = [case.formula(*(batch[i] for batch in batches), *case.fixed) for i in range(2)]
    assert_allclose(outputs, expected, rtol=1e-5, atol=1e-6)


def test_losses_of_certain_predictions_are_finite(natively):
    logits, target = single([1e4, -1e4, np.inf, -np.inf, 30]), single([0.0, 1, 1, 0, 1])
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    assert_allclose(losses, [1e4, 1e4, 0, 0, np.exp(-30)], rtol=1e-6)
    loss, grad = pg.value_and_grad(F.binary_cross_entropy)(single([0.0, 0, 1, 1]), single([0.0, 1, 0, 1]))
    assert_allclose(loss, 50)
    assert_allclose(grad, [0, -0.25e12, 0.25e12, 0], rtol=1e-6)
    assert F.kl_div(single([-np.inf, 0]), single([0.0, 1])).item() == 0


def test_a_long_narrow_loss_accumulates_widely(natively):
    loss = F.l1_loss(pg.full((4096,), 100, pg.float16), pg.zeros((4096,), pg.float16))
    assert (loss.item(), loss.dtype) == (100, pg.float16)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Dropout1d, (20, 30, 6)), (nn.Dropout2d, (20, 30, 2, 3))])
def test_channel_dropout_drops_whole_channels(layer, shape, natively):
    pg.random.seed(0)
    dropout, x = layer(0.75, inplace=True), pg.ones(shape)
    channels = np.asarray(dropout(x)).reshape(600, 6)
    assert set(map(tuple, channels)) == {(0,) * 6, (4,) * 6}
    assert 110 < np.count_nonzero(channels[:, 0]) < 190
    assert len(set(map(tuple, channels[:, 0].reshape(20, 30)))) == 20
    assert_array_equal(dropout.eval()(x), np.ones(shape))


def test_inplace_leaves_the_input_alone(device):
    x = single([-1.0, 2])
    assert (nn.ReLU(inplace=True)(x).tolist(), x.tolist()) == ([0, 2], [-1, 2])


def test_one_hot(natively):
    assert_array_equal(F.one_hot(pg.asarray(LABELS)), np.eye(4, dtype=int)[LABELS])
    narrow = F.one_hot(pg.asarray(LABELS.reshape(2, 3), pg.uint8), 300)
    assert narrow.dtype == pg.int64
    assert_array_equal(narrow, np.eye(300)[LABELS.reshape(2, 3)])


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_is_an_error(label, device):
    for call in (lambda y: F.one_hot(y, 4), lambda y: F.nll_loss(pg.zeros((2, 4)), y)):
        with pytest.raises(IndexError):
            call(pg.asarray([0, label])).tolist()


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div])
def test_a_column_against_a_row_is_an_error(loss):
    with pytest.raises(pg.ShapeError, match="every target.*same shape"):
        loss(pg.ones((3, 1)), pg.ones(3))
    assert loss(pg.ones((3, 2)), pg.ones(2), reduction="none").shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.glu(x), "even size"),
        (lambda x: F.prelu(x, pg.ones(2)), r"\(1,\) or \(3,\)"),
        (lambda x: F.hardtanh(x, 1, -1), "Swap"),
        (lambda x: F.celu(x, 0), "alpha"),
        (lambda x: F.softplus(x, 0), "beta"),
        (lambda x: F.dropout2d(x), "N, C, H, W"),
        (lambda x: F.one_hot(x, 3), "float32"),
        (lambda x: F.huber_loss(x, x, delta=0), "delta"),
        (lambda x: F.l1_loss(x, x, "average"), "reduction"),
        (lambda x: F.nll_loss(x, x), "integer targets"),
        (lambda x: F.binary_cross_entropy_with_logits(x, x[0]), "same shape"),
        (lambda x: F.binary_cross_entropy(x[0], x[0], x), "weight"),
        (lambda x: F.cosine_embedding_loss(x, x, x), r"\[N\]"),
        (lambda x: F.margin_ranking_loss(x, x, x[0]), "same shape"),
        (lambda x: nn.Unflatten(1, (2, -1))(x), "product is 3"),
        (lambda x: nn.Flatten(1, 0)(x), "Swap"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((2, 3)))


@pytest.mark.parametrize("loss", [F.huber_loss, F.smooth_l1_loss])
def test_a_loss_that_compares_sizes_refuses_complex_numbers(loss):
    with pytest.raises(pg.DTypeError, match=f"{loss.__name__}: complex64 is not supported"):
        loss(pg.asarray([1 + 2j]), pg.asarray([3j]))


def test_complex_vectors_are_normalized_in_a_graph():
    values, graph = np.array([[3j, 4], [1 + 1j, 0]], np.complex64), pg.Graph("unit")
    graph.set_outputs(F.normalize(graph.input("x", (2, 2), pg.complex64)))
    (found,) = pg.Session().compile(graph).run(x=values)
    assert_allclose(found, values / np.linalg.norm(values, axis=1, keepdims=True), rtol=1e-6)
