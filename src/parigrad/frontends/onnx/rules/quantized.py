"""Quantized weights and activations."""

from typing import Any, Literal

from parigrad.arrays import elementwise as ew
from parigrad.arrays import manipulation
from parigrad.arrays.array import Array
from parigrad.core.dtypes import DType, float32, float64, int32, is_float, limits, uint8, widened
from parigrad.core.shapes import Shape, as_axis, ceil_div
from parigrad.frontends.onnx.rules.elementwise import cast
from parigrad.frontends.onnx.rules.shapes import along
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.rules.windows import AutoPad, conv


def _spread(factor: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point for the whole of `x`, for each position along an axis, or for each block along it."""
    if factor.size == 1:
        return factor.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        return along(factor.repeat(block_size, axis), axis, slice(x.shape[axis]))
    return factor.reshape((x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def _stored(steps: Array, zero: Array | None, dtype: DType, saturate: Flag = 1) -> Array:
    steps = steps.astype(widened(steps.dtype))
    if is_float(dtype):
        return cast(steps if zero is None else steps + zero.astype(steps.dtype), to=dtype, saturate=saturate)
    steps = ew.round(steps) if zero is None else ew.round(steps) + zero.astype(steps.dtype)
    return ew.clip(steps, *limits(dtype)).astype(dtype)


@rule("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: Flag = 1,
) -> Array:
    dtype = zero.dtype if zero is not None else uint8 if output_dtype is None else output_dtype
    precision = precision if precision is not None else scale.dtype if is_float(scale.dtype) else float64
    steps = x.astype(precision) / _spread(scale, x, axis, block_size).astype(precision)
    return _stored(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype, saturate)


@rule("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Array:
    steps = (
        x.astype(float32) if zero is None else x.astype(float32) - _spread(zero, x, axis, block_size).astype(float32)
    )
    values = steps * _spread(scale, x, axis, block_size).astype(float32)
    return values.astype(scale.dtype if output_dtype is None else output_dtype)


@rule("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize_linear(x: Array) -> Any:
    least, most = ew.minimum(x.min(), 0), ew.maximum(x.max(), 0)
    scale = ew.where(most == least, 1, (most - least) / 255)
    zero = _stored(-least / scale, None, uint8)
    return _stored(x / scale, zero, uint8), scale, zero


def _by_row(factor: Array) -> Array:
    return factor[:, None] if factor.ndim == 1 and factor.size > 1 else factor


@rule("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    a = a.astype(int32) if a_zero is None else a.astype(int32) - _by_row(a_zero).astype(int32)
    return a @ (b.astype(int32) if b_zero is None else b.astype(int32) - b_zero.astype(int32))


@rule("QLinearMatMul")
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> Array:
    if is_float(a.dtype) or is_float(b.dtype):
        product = (a.astype(float32) - _by_row(a_zero).astype(float32)) @ (b.astype(float32) - b_zero.astype(float32))
    else:
        product = matmul_integer(a, b, a_zero, b_zero).astype(float32)
    factor = _by_row(a_scale).astype(float32) * b_scale.astype(float32) / _by_row(scale).astype(float32)
    return _stored(product * factor, _by_row(zero), zero.dtype)


@rule("ConvInteger")
def conv_integer(
    x: Array,
    weight: Array,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    """Convolutions take floats, and those of float64 hold every sum exactly."""
    x, weight = (
        y.astype(float64) if zero is None else y.astype(float64) - _spread(zero, y, 0)
        for y, zero in ((x, x_zero), (weight, weight_zero))
    )
    options: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return conv(x, weight, auto_pad=auto_pad, group=group, **options).astype(int32)


@rule("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Array:
    options: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    sums = conv_integer(x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, **options)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    return _stored(sums.astype(float32) * (x_scale * _spread(weight_scale, sums, 1) / scale), zero, zero.dtype)


def _unpacked(packed: Array, bits: int) -> Array:
    """The integers in each row of bytes, lowest bits first."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return manipulation.stack(fields, axis=-1).reshape((packed.shape[0], -1))


@rule("com.microsoft.MatMulNBits")
def matmul_n_bits(
    x: Array,
    packed: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
) -> Array:
    """`accuracy_level` is the least precision that is allowed for `x`, and we keep all of it."""
    blocks = ceil_div(K, block_size)
    steps = _unpacked(packed.reshape((N, -1)), bits).reshape((N, blocks, block_size)).astype(float32)
    if zeros is None:
        steps = steps - 2 ** (bits - 1)
    else:
        zeros = zeros.reshape((N, -1))
        steps = steps - (zeros if is_float(zeros.dtype) else _unpacked(zeros, bits))[:, :blocks, None].astype(float32)
    weight = (steps * scales.reshape((N, blocks, 1))).astype(x.dtype).reshape((N, -1))[:, :K]
    return x @ weight.T if bias is None else x @ weight.T + bias
