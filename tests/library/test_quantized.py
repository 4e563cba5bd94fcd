"""Packed weights: their bytes, the products that read them, and their life in trees, modules and graphs."""

import copy

import numpy as np
import pytest
from op_table import FULL, assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.library.quantized import lowering

FORMATS = ["q8_0", "q4_0"]
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def drawn(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def random_blocks(rows, width, format):
    """Any codes, -128 among them, under scales of both signs."""
    blocks = np.random.default_rng(rows).integers(0, 256, (rows, width // 32, BLOCK_BYTES[format]), np.uint8)
    blocks[..., :2] = (drawn(rows, width // 32, 1) / 64).astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def decoded(data, format):
    blocks = np.asarray(data).reshape(-1, BLOCK_BYTES[format])
    scales, codes = blocks[:, :2].copy().view("<f2").astype(np.float64), blocks[:, 2:]
    steps = codes.view(np.int8) if format == "q8_0" else np.hstack([codes % 16, codes // 16]) - 8.0
    with np.errstate(invalid="ignore"):
        return (steps * scales).reshape(*data.shape[:-1], -1)


def weight_and_values(rows, width, format):
    blocks = random_blocks(rows, width, format)
    return pg.Quantized(blocks, format), decoded(blocks, format)


def test_q8_0_rounds_ties_away_from_zero(natively):
    values = np.zeros((2, 32), np.float32)
    values[0, :6] = 254, 1, -1, 5, -5, 0.99999994
    blocks = np.asarray(pg.quantize(pg.asarray(values), "q8_0").data)
    assert blocks[0, :8].view(np.int8).tolist() == [0x00, 0x40, 127, 1, -1, 3, -3, 0]
    assert not blocks[1].any()


def test_q4_0_scales_by_the_first_largest_value_with_its_sign(natively):
    values = np.zeros((2, 32), np.float32)
    values[0, [0, 1, 2, 16]] = -8, 8, 0.5, -2.5
    blocks = np.asarray(pg.quantize(pg.asarray(values), "q4_0").data)
    assert blocks[0, :6].tolist() == [0x00, 0x3C, 0x60, 0x8F, 0x89, 0x88]
    assert blocks[1].tolist() == [0x00, 0x80, *[0x88] * 16]


@pytest.mark.parametrize("format", FORMATS)
def test_every_scale_is_decoded_exactly(format, natively):
    blocks = random_blocks(1 << 16, 32, format)
    blocks[:, :2] = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(-1, 2)
    np.testing.assert_array_equal(pg.dequantize(pg.Quantized(blocks, format)), decoded(blocks, format))


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_takes_its_packed_weight_after_compiling(format, natively, tmp_path):
    x = 0.02 * np.arange(1, 129, dtype=np.float32).reshape(2, 64)
    weight = pg.quantize(pg.asarray(0.45 * np.sin(0.013 * np.arange(512)), pg.float32).reshape(8, 64), format)
    graph = pg.Graph()
    packed = pg.Quantized(graph.param("w", weight.data.shape, pg.uint8), format)
    graph.set_outputs(F.linear(graph.input("x", (2, 64)), packed))
    graph.save(tmp_path / "graph")
    executable = pg.Session().compile(pg.Graph.load(tmp_path / "graph"))
    for value, data in ((weight, weight.data), (other := random_blocks(8, 64, format), other)):
        executable.set_param("w", value)
        assert np.abs(np.asarray(executable.run(x=x)[0]) - x @ decoded(data, format).T).max() < 1e-3
    before = pg.stats().kernels_launched
    pg.eval(executable.run(x=x))
    assert pg.stats().kernels_launched - before == 1  # Nothing is unpacked first.


SHAPES = [(1, 576, 70), (3, 32, 1), (7, 160, 33), (17, 96, 21), (2, 64, 8195)]
LINEARS = [
    (*shape, format) for n, shape in enumerate(SHAPES) for format in (FORMATS if FULL or n == 4 else [FORMATS[n % 2]])
]


@pytest.mark.parametrize(("rows", "width", "outputs", "format"), LINEARS)
def test_linear_and_its_gradients_match_float64(rows, width, outputs, format, natively):
    weight, values = weight_and_values(outputs, width, format)
    x, bias, grad = drawn(rows, width), drawn(outputs), drawn(rows, outputs)
    result, pullback = pg.vjp(lambda x, bias: F.linear(x, weight, bias), pg.asarray(x), pg.asarray(bias))
    expected = x @ values.T + bias, grad @ values, grad.sum(0, np.float64)
    for actual, wanted in zip((result, *pullback(pg.asarray(grad))), expected, strict=True):
        assert_matches(actual, wanted, "accumulated")


@pytest.mark.parametrize("outputs", [48, 53] if FULL else [53])
def test_many_rows_take_the_weight_tile_by_tile(outputs, natively, monkeypatch):
    for name in ("_CPU_WEIGHT_TILE", "_GPU_WEIGHT_TILE"):
        monkeypatch.setattr(lowering, name, 16 * 64)
    weight, values = weight_and_values(outputs, 64, "q4_0")
    x, grad = drawn(19, 64), drawn(19, outputs)
    result, pullback = pg.vjp(lambda x: F.linear(x, weight), pg.asarray(x))
    assert_matches(result, x @ values.T, "accumulated")
    assert_matches(pullback(pg.asarray(grad))[0], grad @ values, "accumulated")


@pytest.mark.parametrize("rows", [1, 20])
def test_the_unpacked_matrix_is_never_stored(rows, device):
    side = 1 << 14
    weight = pg.Quantized(pg.zeros((side, side // 32 * 18), pg.uint8), "q4_0")
    gradient = pg.grad(lambda x, weight: (F.linear(x, weight) ** 2).sum())
    plan = plan_of(gradient, pg.zeros((rows, side)), weight)
    assert plan.arena_bytes < side * side


def test_autocast_narrows_the_input_and_rounds_once(natively):
    weight, values = weight_and_values(9, 64, "q8_0")
    for rows in (2, 18):
        x, bias = drawn(rows, 64).astype(pg.bfloat16), drawn(9).astype(pg.bfloat16)
        with pg.autocast(pg.bfloat16):
            result = F.linear(pg.asarray(x, pg.float32), weight, pg.asarray(bias))
        assert result.dtype is pg.bfloat16
        assert_matches(result, x.astype(np.float64) @ values.T + bias.astype(np.float64), "accumulated")


@pytest.mark.parametrize("format", FORMATS)
def test_int8_precision_errs_by_half_a_step_of_each_block_at_most(format, natively):
    weight, values = weight_and_values(11, 96, format)
    whole = np.random.default_rng(0).integers(-127, 128, (5, 96)).astype(np.float32)
    whole[:, ::32] = -127
    x = drawn(5, 96) * np.repeat(np.float32([1, 0, 1e-3]), 32)
    x[3, 5], x[4, 70] = np.nan, np.inf
    with pg.matmul_precision("int8"):
        exact, rounded = (np.asarray(F.linear(pg.asarray(rows), weight)) for rows in (whole, x))
    assert_matches(exact, whole @ values.T, "accumulated")
    half_steps = np.repeat(np.abs(x[:3]).reshape(3, 3, 32).max(-1), 32, -1) / 254
    assert (np.abs(rounded[:3] - x[:3] @ values.T) <= half_steps @ np.abs(values).T).all()
    assert not np.isfinite(rounded[3:]).any()


def test_blocks_that_start_at_an_odd_byte_are_read(natively):
    blocks = random_blocks(6, 64, "q8_0")
    shifted = pg.asarray(np.append(np.uint8(0), blocks))[1:]
    result = F.linear(pg.asarray(drawn(64)), pg.Quantized(shifted, "q8_0", (6, 64)))
    assert_matches(result, decoded(blocks, "q8_0") @ drawn(64), "accumulated")


def test_empty_operands_give_empty_or_zero_results(natively):
    for rows, width, outputs in ((0, 32, 3), (2, 0, 3), (2, 32, 0)):
        weight = pg.quantize(pg.ones((outputs, width)), "q4_0")
        assert np.asarray(pg.dequantize(weight)).shape == weight.shape == (outputs, width)
        np.testing.assert_array_equal(F.linear(pg.ones((rows, width)), weight), np.zeros((rows, outputs)), strict=False)


def test_it_passes_through_transforms_as_a_tree(natively):
    x = drawn(2, 32)
    compiled = pg.compile(lambda x, weight: (F.linear(x, weight), weight))
    for format in FORMATS:
        weight, values = weight_and_values(32, 32, format)
        result, same = compiled(pg.asarray(x), weight)
        assert_matches(result, x @ values.T, "accumulated")
        assert isinstance(same, pg.Quantized) and (same.format, same.shape) == (format, (32, 32))
    layers = pg.Quantized(pg.stack([weight.data, weight.data]), format)
    assert_matches(pg.vmap(F.linear)(pg.asarray(x), layers), x @ values.T, "accumulated")
    last, _ = pg.scan(lambda x, layer: (F.linear(x, layer), None), pg.asarray(x), layers)
    assert_matches(last, x @ values.T @ values.T, "accumulated")


class Tied(nn.Module):
    def __init__(self, blocks):
        self.head = nn.Linear(64, 10)
        self.head.weight = pg.Quantized(blocks.tobytes(), "q4_0", (10, 64))

    def forward(self, tokens):
        return self.head(F.embedding(tokens, self.head.weight))


def test_a_module_holds_it_as_state_that_is_not_trained(natively):
    blocks, tokens = random_blocks(10, 64, "q4_0"), pg.asarray([[3, 0, 9]])
    source, model, values = Tied(blocks), Tied(np.zeros_like(blocks)), decoded(blocks, "q4_0")
    assert list(model.parameters()) == ["head.bias"]
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    compiled = pg.compile(model)
    compiled(tokens)
    model.load_state_dict(source.state_dict())
    assert_matches(compiled(tokens)[0], values[[3, 0, 9]] @ values.T + np.asarray(source.head.bias), "accumulated")
    assert pg.grad(lambda model: model(tokens).sum())(model)["head.bias"].tolist() == [3] * 10
    moved = copy.deepcopy(model).to("cpu", pg.float16).head.weight
    assert (moved.device, moved.format, moved.data.tolist()) == ("cpu", "q4_0", blocks.tolist())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: pg.quantize(pg.ones((2, 33)), "q8_0"), pg.ShapeError, "blocks of 32"),
        (lambda q: pg.quantize(pg.ones(32), "q3"), pg.ArgumentError, "'q8_0', 'q4_0'"),
        (lambda q: pg.quantize(q.data, "q8_0"), pg.DTypeError, "uint8"),
        (lambda q: pg.quantize(q, "q8_0"), pg.DTypeError, "packed already"),
        (lambda q: pg.dequantize(q.data), pg.DTypeError, "pg.Quantized"),
        (lambda q: pg.Quantized(pg.ones(34), "q8_0"), pg.DTypeError, "pg.quantize"),
        (lambda q: pg.Quantized(q.data, "q4_0"), pg.ShapeError, "18 bytes"),
        (lambda q: pg.Quantized(bytes(33), "q8_0", (1, 32)), pg.ShapeError, "takes 34 bytes"),
        (lambda q: F.linear(pg.ones(64), q), pg.ShapeError, r"weight \(2, 32\)"),
        (lambda q: F.embedding(pg.asarray([2]), q).tolist(), pg.IndexingError, "index 2"),
        (lambda q: q * 2, pg.DTypeError, "dequantize"),
        (lambda q: pg.ones(34) + q, pg.DTypeError, "dequantize"),
        (lambda q: pg.asarray(q), pg.DTypeError, "dequantize"),
    ],
)
def test_misuse_names_the_cure(call, error, message):
    with pytest.raises(error, match=message):
        call(pg.Quantized(random_blocks(2, 32, "q8_0"), "q8_0"))
