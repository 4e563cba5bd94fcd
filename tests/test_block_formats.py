"""Every block format, on every device, against the `gguf` package's reading of the same bytes."""

import gguf
import numpy as np
import pytest
from gguf_files import FORMATS, random_blocks, values_of
from op_table import FULL, assert_matches

import parigrad as pg
import parigrad.nn.functional as F


def drawn(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def weight_and_values(rows, width, format):
    blocks = random_blocks(rows, width, format)
    return pg.Quantized(blocks, format), values_of(blocks, format).astype(np.float64)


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
    from parigrad.core.blocks import FORMATS as forms
    from parigrad.ops.quantized import unpacked_reference

    blocks = random_blocks(3, 512, format)
    np.testing.assert_array_equal(unpacked_reference(blocks, forms[format]), values_of(blocks, format))
    assert (forms[format].length, forms[format].nbytes) == gguf.GGML_QUANT_SIZES[
        gguf.GGMLQuantizationType[format.upper()]
    ]


def test_a_format_that_can_only_be_read_names_those_that_can_be_made():
    with pytest.raises(pg.ArgumentError, match="'Q4_K' can be read but not made. Use one of: 'q8_0', 'q4_0'"):
        pg.quantize(pg.ones(256), "Q4_K")
