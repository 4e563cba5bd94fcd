"""ONNX's ops in terms of ours. An op with no rule here runs by the function body that `onnx` has for it, if any."""

from parigrad.frontends.onnx.rules import (  # noqa: F401
    control_flow,
    detection,
    elementwise,
    indexing,
    layers,
    quantized,
    quantized_operators,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
