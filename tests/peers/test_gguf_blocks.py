"""Packed blocks, byte for byte against the `gguf` package."""

import numpy as np
import pytest
from op_table import flushes_subnormals

import parigrad as pg

gguf = pytest.importorskip("gguf")


def awkward_blocks():
    generator = np.random.default_rng(0)
    normal = generator.standard_normal((4000, 32))
    least = -30 if flushes_subnormals() else -45
    halves = [generator.integers(-2 * most, 2 * most + 1, (1000, 32)) / 2 for most in (127, 8)]
    halves[0][:, 3], halves[1][:, 3] = 127, -8
    ties = np.concatenate(halves)
    return np.concatenate(
        [
            normal,
            normal * 10 ** generator.uniform(least, 37, (4000, 1)),
            ties,
            ties * generator.uniform(0.001, 3, (2000, 1)),
            np.nextafter(ties.astype(np.float32), generator.choice(np.float32([-999, 999]), ties.shape)),
            np.sign(normal[:20]),
            np.sign(normal[:20]) * 0.0,
        ]
    ).astype(np.float32)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_bytes_and_values_are_those_of_gguf(format, dtype, natively):
    values, kind = awkward_blocks().reshape(2, -1, 64).astype(dtype), gguf.GGMLQuantizationType[format.upper()]
    with np.errstate(all="ignore"):
        blocks = gguf.quantize(values.astype(np.float32), kind)
        restored = gguf.dequantize(blocks, kind)
    packed = pg.quantize(pg.asarray(values), format)
    assert packed.shape == values.shape
    np.testing.assert_array_equal(np.asarray(packed.data), blocks, strict=True)
    np.testing.assert_array_equal(np.asarray(pg.dequantize(pg.Quantized(blocks, format))), restored, strict=True)
