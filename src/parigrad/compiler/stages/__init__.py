"""How the ops that can take several kernels are cut into them, one file an op."""

from parigrad.compiler.stages import (
    attention,
    convolution,
    exchange,
    fft,
    grouped,
    loop,
    matmul,
    quantized,
    reduce,
    rope,
    scan,
    scatter,
    sort,
    state_space,
    wkv,
)
from parigrad.compiler.stages.base import STAGES

__all__ = [
    "STAGES",
    "attention",
    "convolution",
    "exchange",
    "fft",
    "grouped",
    "loop",
    "matmul",
    "quantized",
    "reduce",
    "rope",
    "scan",
    "scatter",
    "sort",
    "state_space",
    "wkv",
]
