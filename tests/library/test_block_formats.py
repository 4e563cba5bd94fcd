"""Every block format, on every device, against the `gguf` package's reading of the same bytes."""

import numpy as np
import pytest
from gguf_files import FORMATS, HALVES, random_blocks, values_of
from op_table import FULL, assert_matches

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.core.blocks import block_format
from parigrad.library.quantized.op import unpacked_reference


def drawn(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def weight_and_values(rows, width, format):
    blocks = random_blocks(rows, width, format)
    return pg.Quantized(blocks, format), values_of(blocks, format).astype(np.float64)


@pytest.mark.sampled(0.25)
@pytest.mark.parametrize("format", FORMATS)
def test_values_are_those_of_gguf(format, natively):
    weight, values = weight_and_values(5, 512, format)
    assert weight.shape == (5, 512)
    np.testing.assert_array_equal(pg.dequantize(weight), values)


@pytest.mark.parametrize("shape", [(1, 512, 10), (3, 768, 7), (19, 256, 5)] if FULL else [(1, 512, 10)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_linear_matches_float64(format, shape, natively):
    rows, width, outputs = shape
    weight, values = weight_and_values(outputs, width, format)
    assert_matches(F.linear(pg.asarray(drawn(rows, width)), weight), drawn(rows, width) @ values.T, "accumulated")


@pytest.mark.parametrize("shape", [(1, 8), (5, 3), (21, 37), (150, 64)] if FULL else [(1, 8), (21, 37)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_int8_precision_is_exact_for_inputs_that_bytes_hold(format, shape):
    rows, outputs = shape
    blocks = random_blocks(outputs, 512, format)
    codes = np.random.default_rng(0).integers(-127, 128, (rows, 16, 32))
    codes[..., 0], codes[0, :2] = 127, [[127], [-127]]
    x = (codes * 2.0 ** np.random.default_rng(1).integers(-9, -5, (rows, 16, 1))).reshape(rows, 512)
    with pg.matmul_precision("int8"):
        result = F.linear(pg.asarray(x, pg.float32, device="cpu"), pg.Quantized(blocks, format, device="cpu"))
    assert_matches(result, x @ values_of(blocks, format).T, "accumulated")


@pytest.mark.parametrize("format", FORMATS)
def test_the_reference_of_a_check_reads_the_same_values(format):
    blocks = random_blocks(3, 512, format)
    np.testing.assert_array_equal(unpacked_reference(blocks, block_format(format)), values_of(blocks, format))


@pytest.mark.parametrize("outputs", [19, 35])  # A tile is 16 wide, or 32 with AVX-512.
@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_many_rows_of_bytes_err_by_half_a_step_and_keep_nan_in_its_row(format, outputs):
    blocks, x = random_blocks(outputs, 96, format), drawn(96, 14).T * np.repeat(np.float32([1, 0, 1e-3]), 32)
    x[12, 5], x[13, 70] = np.nan, -np.inf
    with pg.default_device("cpu"), pg.matmul_precision("int8"):
        result = np.asarray(F.linear(pg.asarray(x.T.copy()).T, pg.Quantized(blocks, format)))
    values, half_steps = values_of(blocks, format), np.abs(x[:12]).reshape(12, 3, 32).max(-1).repeat(32, -1) / 254
    assert (np.abs(result[:12] - x[:12] @ values.T) <= half_steps @ np.abs(values).T).all()
    assert not np.isfinite(result[12:]).any()


@pytest.mark.parametrize("format", FORMATS if FULL else ["q4_0", "q6_k"])
def test_the_largest_codes_overflow_no_integer_sum(format):
    blocks = random_blocks(32, 256, format).reshape(-1, block_format(format).nbytes)
    kept = [at + byte for at in HALVES[format] for byte in (0, 1)]
    blocks[:, np.delete(np.arange(blocks.shape[1]), kept)] = 128 if format == "q8_0" else 255
    blocks, x = blocks.reshape(32, -1), np.ones((12, 256), np.float32) * np.float32([[127], [-127]] * 6)
    with pg.default_device("cpu"), pg.matmul_precision("int8"):
        result = F.linear(pg.asarray(x), pg.Quantized(blocks, format))
    assert_matches(result, x.astype(np.float64) @ values_of(blocks, format).T, "accumulated")


def test_a_format_that_can_only_be_read_names_those_that_can_be_made():
    with pytest.raises(pg.ArgumentError, match="'Q4_K' can be read but not made. Use one of: 'q8_0', 'q4_0'"):
        pg.quantize(pg.ones(256), "Q4_K")
