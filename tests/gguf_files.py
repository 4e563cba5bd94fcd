"""Blocks and files of GGUF, as the `gguf` package reads and writes them."""

import gguf
import numpy as np

# The offsets of each format's float16 fields. Any other byte may have any value.
HALVES = {name: [0] for name in ("q8_0", "q4_0", "q5_0")} | {name: [0, 2] for name in ("q4_1", "q5_1", "q4_k", "q5_k")}
HALVES["q6_k"] = [208]
FORMATS = list(HALVES)


def kind_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(rows, width, format):
    (length, nbytes), generator = gguf.GGML_QUANT_SIZES[kind_of(format)], np.random.default_rng([rows, width])
    blocks = generator.integers(0, 256, (rows, width // length, nbytes), np.uint8)
    for at in HALVES[format]:
        scales = generator.uniform(-1, 1, (*blocks.shape[:2], 1)) / (64 if length == 32 else 4096)
        blocks[..., at : at + 2] = scales.astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def values_of(blocks, format):
    return gguf.dequantize(blocks, kind_of(format))
