"""The ops that ONNX Runtime's quantizer writes. Each is a float op between a dequantization and a quantization."""

from collections.abc import Callable
from typing import Literal

from parigrad.arrays import elementwise as ew
from parigrad.arrays import manipulation
from parigrad.arrays.array import Array
from parigrad.core.dtypes import float32
from parigrad.core.shapes import Shape
from parigrad.frontends.onnx.rules.quantized import dequantize_linear, matmul_integer, quantize_linear
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.rules.windows import AutoPad, average_pool, global_average_pool
from parigrad.nn import functional as F

rule("com.microsoft.QuantizeLinear")(quantize_linear)
rule("com.microsoft.DequantizeLinear")(dequantize_linear)


def _like(x: Array, values: Array, scale: Array, zero: Array | None) -> Array:
    return quantize_linear(values, scale, zero, output_dtype=x.dtype)


def _unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    def apply(
        x: Array,
        x_scale: Array,
        x_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
        *,
        channels_last: Literal[0] = 0,
    ) -> Array:
        return _like(x, function(dequantize_linear(x, x_scale, x_zero)), scale, zero)

    return apply


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
    ) -> Array:
        values = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return _like(a, values, scale, zero)

    return apply


rule("com.microsoft.QLinearSigmoid")(_unary(ew.sigmoid))
rule("com.microsoft.QLinearGlobalAveragePool")(_unary(global_average_pool))
rule("com.microsoft.QLinearAdd")(_binary(ew.add))
rule("com.microsoft.QLinearMul")(_binary(ew.multiply))


@rule("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None, *, alpha: float = 0.01
) -> Array:
    return _like(x, F.leaky_relu(dequantize_linear(x, x_scale, x_zero), alpha), scale, zero)


@rule("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0] = 0,
    channels_last: Literal[0] = 0,
    count_include_pad: Flag = 0,
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    values = average_pool(
        dequantize_linear(x, x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _like(x, values, scale, zero)


@rule("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return quantize_linear(manipulation.concat([dequantize_linear(*part) for part in parts], axis=axis), scale, zero)


@rule("com.microsoft.QGemm")
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    """Without a `scale` the result is float."""
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    values = (sums if bias is None else sums + bias).astype(float32) * (alpha * a_scale * b_scale)
    return values if scale is None else _like(a, values, scale, zero)
