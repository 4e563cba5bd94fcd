"""The kernels that only an NVIDIA GPU gets, on a real one if there is one, and else on the simulated one."""

from contextlib import nullcontext

import numpy as np
import pytest
from op_table import assert_matches
from planning import TARGETS, plan_for
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.ir.specs import Call
from parigrad.library.impl import build_kernel

HALVES = [pg.bfloat16, pg.float16]


@pytest.fixture
def gpu():
    with nullcontext() if pg.is_available("cuda") else simulated_cuda(), pg.default_device("cuda"):
        yield


def drawn(dtype, *shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def assert_agrees(function, arrays):
    """With float64 on the processor, and in each kernel with the checker's much tighter bounds."""
    with pg.default_device("cpu"):
        expected = [np.asarray(x) for x in function(*(pg.asarray(x, pg.float64) for x in arrays))]
    inputs = [pg.asarray(x) for x in arrays]
    for found, wanted in zip(pg.compile(function)(*inputs), expected, strict=True):
        assert_matches(found, wanted, "accumulated", arrays[0].dtype)
    report = pg.check(function, *inputs)
    assert report.ok, report.first_fault


def both_ways(function):
    def run(*inputs):
        out, pullback = pg.vjp(function, *inputs[:-1])
        return out, *pullback(inputs[-1])

    return run


def steps_on_hopper(function, arrays):
    with pg.default_device("cpu"):
        inputs = [pg.asarray(x) for x in arrays]
        return plan_for("sm_90", lambda: function(*inputs)).steps


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "groups", "width", "options"),
    [
        (pg.bfloat16, 256, 256, 2, 64, {"causal": True}),
        (pg.float16, 130, 333, 1, 64, {"causal": True, "window": 100}),
        (pg.bfloat16, 300, 70, 2, 64, {"causal": True}),
        (pg.bfloat16, 65, 200, 1, 64, {"softcap": 2.0}),
        (pg.bfloat16, 200, 200, 1, 64, {"scale": -0.2, "causal": True}),
        (pg.float16, 256, 256, 2, 128, {}),
        (pg.bfloat16, 150, 290, 1, 128, {"causal": True}),
        (pg.bfloat16, 130, 140, 1, 40, {}),
        (pg.bfloat16, 130, 140, 2, 80, {"causal": True}),
        (pg.float16, 128, 70, 1, 96, {}),
        (pg.bfloat16, 70, 140, 1, 150, {}),
        (pg.bfloat16, 130, 140, 1, 256, {"causal": True}),
    ],
    ids=str,
)
def test_attention_in_groups(dtype, queries, keys, groups, width, options, gpu):
    q, kv = (1, queries, 2, width), (1, keys, groups, width)
    assert_agrees(both_ways(lambda *x: F.attention(*x, **options)), drawn(dtype, q, kv, kv, q))


@pytest.mark.parametrize("width", [64, 128])
def test_attention_in_groups_takes_a_mask_and_lengths(width, gpu):
    mask = np.random.default_rng(0).random((3, 1, 100, 200)) < 0.7

    def attend(*inputs):
        return F.attention(*inputs, mask=pg.asarray(mask), kv_length=pg.asarray([0, 77, 200]))

    q, kv = (3, 100, 1, width), (3, 200, 1, width)
    assert_agrees(both_ways(attend), drawn(pg.bfloat16, q, kv, kv, q))


@pytest.mark.parametrize(
    ("queries", "keys", "width", "mask_shape", "mask_dtype", "dropout"),
    [
        (130, 150, 64, None, None, 0.3),
        (128, 128, 64, (2, 1, 1, 128), pg.bool_, 0.1),
        (70, 133, 64, (2, 1, 1, 133), pg.bfloat16, 0),
        (100, 136, 64, (2, 1, 100, 136), pg.bfloat16, 0.1),
        (100, 133, 64, (2, 100, 133), pg.bfloat16, 0),
        (70, 144, 80, (70, 144), pg.bool_, 0),
        (70, 77, 64, (2, 1, 70, 77), pg.bool_, 0),
        (130, 75, 128, (2, 2, 130, 75), pg.float32, 0.5),
        (70, 72, 256, (2, 70, 72), pg.float32, 0.2),
        (40, 72, 32, (2, 40, 72), pg.bfloat16, 0.2),
        (70, 72, 64, (2, 70, 1), pg.bool_, 0),
    ],
    ids=str,
)
@pytest.mark.sampled(0.4, on=(None,))
def test_attention_with_dropout_and_each_kind_of_mask(queries, keys, width, mask_shape, mask_dtype, dropout, gpu):
    def attend(q, k, v, mask=None):
        mask = mask > -1 if mask_dtype is pg.bool_ else mask
        return F.attention(q, k, v, mask=mask, dropout=dropout, key=pg.random.key(1))

    q, kv = (2, queries, 2, width), (2, keys, 1, width)
    *arrays, cotangent = drawn(pg.bfloat16, q, kv, kv, q)
    masks = [] if mask_shape is None else drawn(pg.float32 if mask_dtype is pg.bool_ else mask_dtype, mask_shape)
    assert_agrees(both_ways(attend), [*arrays, *(mask + mask for mask in masks), cotangent])


def test_written_attention_keeps_its_own_dropout(gpu):
    def attend(q, k, v):
        return F.dropout(F.softmax(q @ k.mT / 8), 0.25, key=pg.random.key(1)) @ v

    arrays = drawn(pg.bfloat16, *[(1, 2, 80, 64)] * 4)
    assert not any("matmul" in step.ops for step in steps_on_hopper(both_ways(attend), arrays))
    assert_agrees(both_ways(attend), arrays)


def two_layers(x, first, bias, second):
    return F.linear(F.gelu(F.linear(x, first * 0.25, bias), approximate="tanh"), second)


@pytest.mark.parametrize(("dtype", "rows", "width"), [(pg.bfloat16, 1024, 64), (pg.float16, 1100, 320)], ids=str)
def test_an_activation_and_the_gradient_of_its_bias_join_their_matmuls(dtype, rows, width, gpu):
    arrays = drawn(dtype, (rows, width), (1024, width), 1024, (width, 1024), (rows, width))
    steps = steps_on_hopper(both_ways(two_layers), arrays)
    epilogues = [step.spec.epilogue for step in steps if isinstance(step.spec, Call) and step.spec.epilogue]
    assert [len(epilogue.partial_column_sums) for epilogue in epilogues] == [0, 1]
    assert_agrees(both_ways(two_layers), arrays)


def test_an_epilogue_takes_slices_transposes_and_other_dtypes(gpu):
    def function(x, weights, other, column):
        product = x[:, 64:] @ weights[:, 128:]
        return (product + other.T) * column[:, None], pg.where(other.T > 0, product, 0).astype(pg.float32)

    arrays = drawn(pg.bfloat16, (1025, 192), (128, 1152), (1024, 1025), 1025)
    assert "multiply" in next(step.ops for step in steps_on_hopper(function, arrays) if "matmul" in step.ops)
    assert_agrees(function, arrays)


def test_an_epilogue_reads_past_the_reach_of_short_indices(gpu):
    def function(x, weights, table, rows):
        return x @ weights + table[rows].astype(x.dtype) - table[-1024:].astype(x.dtype)

    x, weights = drawn(pg.bfloat16, (1024, 64), (64, 1024))
    table = np.zeros((2**21 + 2048, 1024), np.int8)
    table[-2048:] = np.random.default_rng(0).integers(-3, 4, (2048, 1024))
    rows = len(table) - 1 - 2 * np.arange(1024)
    steps = steps_on_hopper(function, [x, weights, table, rows])
    assert "subtract" in next(step.ops for step in steps if "matmul" in step.ops)
    found = pg.compile(function)(*map(pg.asarray, (x, weights, table, rows)))
    assert_matches(found, function(x.astype(float), weights.astype(float), table, rows), "accumulated", pg.bfloat16)


@pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float32], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (1000, 33), (130, 1000)], ids=str)
def test_a_map_sums_its_own_columns(shape, dtype, gpu):
    def function(x, y):
        joined = pg.concat([x * y, x], axis=1)
        return joined, joined.sum(0)

    arrays = drawn(dtype, shape, shape)
    assert {"concat", "partial_column_sum"} <= set(steps_on_hopper(function, arrays)[0].ops)
    assert_agrees(function, arrays)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_quick_exponentials_are_right_for_every_narrow_float(dtype, gpu):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.abs(values.astype(np.float32)) < 6e4]
    x, wide = pg.asarray(values), values.astype(np.float64)
    with np.errstate(over="ignore"):
        expected = wide / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
    found = np.asarray(F.gelu(x, approximate="tanh")).astype(np.float64)
    info = pg.finfo(dtype)
    np.testing.assert_allclose(found, expected, rtol=0.51 * info.eps, atol=max(info.smallest_normal * info.eps, 2e-37))

    def layers(x):
        pairs = pg.stack([x, pg.zeros_like(x)], axis=1)
        slopes = [pg.grad(lambda x, how=how: F.gelu(x, approximate=how).sum())(x) for how in ("tanh", "none")]
        return F.softmax(pairs, 1), F.log_softmax(pairs, 1), *slopes

    report = pg.check(layers, x)
    assert report.ok, report.first_fault


def test_exact_mode_keeps_the_accurate_exponential(gpu):
    (values,) = drawn(pg.bfloat16, (64, 300))
    with pg.exact():
        here, there = (
            F.cross_entropy(pg.asarray(values, device=d), [0] * 64, reduction="none") for d in ("cuda", "cpu")
        )
    np.testing.assert_array_equal(np.asarray(here), np.asarray(there))


def test_rows_are_fetched_ahead_only_from_inside_their_arrays(gpu):
    x, weight = drawn(pg.bfloat16, (301, 1024), 1024)
    assert_agrees(both_ways(F.rms_norm), [x, weight, x])
    assert_agrees(lambda x, weight: [x @ weight], [x, weight])


@pytest.mark.parametrize(("dtype", "length", "width"), [(pg.bfloat16, 150, 64), (pg.float32, 37, 12)], ids=str)
def test_attention_writes_the_gradient_of_one_projection_in_one_piece(dtype, length, width, gpu):
    def attend(projected):
        parts = pg.split(projected, [2 * width, 3 * width], axis=-1)
        return F.attention(*(x.reshape(2, length, -1, width) for x in parts), causal=True)

    arrays = drawn(dtype, (2, length, 4 * width), (2, length, 2, width))
    assert not any("concat" in step.ops for step in steps_on_hopper(both_ways(attend), arrays))
    assert_agrees(both_ways(attend), arrays)


@pytest.mark.parametrize("dtype", [pg.bfloat16, pg.float32], ids=str)
def test_large_logits_give_their_loss_and_gradient_in_one_kernel(dtype, gpu):
    def loss(logits):
        targets = pg.asarray(np.arange(700) * 7 % 6001 - 1)
        return F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum") / 4

    arrays = drawn(dtype, (700, 6000))
    arrays[0] *= 8
    arrays[0][:, 1] = -np.inf
    assert sum("exp" in step.ops for step in steps_on_hopper(pg.value_and_grad(loss), arrays)) == 1
    assert_agrees(pg.value_and_grad(loss), arrays)


@pytest.mark.parametrize(("length", "threads"), [(16404, 512), (7167, 1024)])
def test_two_long_rows_share_a_multiprocessor_if_they_are_read_in_vectors(length, threads, gpu):
    def function(x):
        return [F.log_softmax(x * 8, -1)]

    arrays = drawn(pg.float32, (256, length))
    (step,) = steps_on_hopper(function, arrays)
    assert build_kernel(step.spec, TARGETS["sm_90"]).threads == threads
    assert_agrees(function, arrays)


def test_a_loss_that_its_own_cotangent_needs_comes_first(gpu):
    def loss(logits):
        return (F.cross_entropy(logits, pg.arange(700), reduction="none") ** 2).sum()

    assert_agrees(pg.value_and_grad(loss), drawn(pg.bfloat16, (700, 6000)))


def test_the_channel_mix_takes_a_quick_root(gpu):
    x, first, share, up, down = drawn(pg.bfloat16, (2, 9, 32), (2, 32), 32, (32, 64), (64, 32))
    assert_agrees(both_ways(F.channel_mix), [x, first, share, up, down, x])
