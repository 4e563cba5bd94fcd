"""References for kernels that add products: matmuls of every kind, rotary embedding and Fourier passes."""

import functools
import math
from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, Model, rounded, undecided_unless_finite, underflow, unit
from parigrad.bounds.elementwise import apply
from parigrad.bounds.sums import product
from parigrad.core.blocks import FORMATS, RUN
from parigrad.core.dtypes import HALF_FLOATS, float32, widened
from parigrad.ir.specs import Call
from parigrad.library.convolution.vendor import library_products
from parigrad.library.quantized.op import unpacked_reference
from parigrad.parity.reference.calls import reference_of

_TF32_UNIT = 2.0**-10  # Tensor cores may cut the operands' last bits off, without rounding.
_MIN_INT8_BLOCK = 1e-36


def tensor_core_depth(length: int) -> int:
    """They align a block of products to the largest and truncate, which costs two units where rounding costs one."""
    return 2 * length + 32


@reference_of("matmul")
def _matmul(call: Call, model: Model, a: Bounded, b: Bounded, *bias: Bounded) -> list[Bounded]:
    given, dtype, depth = call.operands[0].dtype, call.results[0].dtype, a.value.shape[-1]
    in_tf32 = model.has_library and model.has_bounds and given is float32 and call.attr("tf32")
    if in_tf32:
        a, b = (x.loosened(np.abs(x.value) * _TF32_UNIT) for x in (a, b))
    if in_tf32 or (model.has_library and given in HALF_FLOATS):
        depth = tensor_core_depth(depth)
    if not bias:
        return [product(a, b, dtype, model, depth)]
    total = product(a, b, widened(dtype), model, depth)
    if model.has_bounds:
        # The library may start a sum from the bias, or add it in a second kernel, to a product that it has rounded.
        early = np.abs(bias[0].value) * (depth * unit(widened(dtype)))
        late = (np.abs(total.value) + total.slack) * unit(dtype) + underflow(dtype, model)
        total = undecided_unless_finite(total.loosened(early + late), model)
    return [apply("add", [total, bias[0]], dtype, model)]


@reference_of("gathered_matmul", part_of="gather_mm")
def _gathered(call: Call, model: Model, a: Bounded, b: Bounded, left: Bounded, right: Bounded) -> list[Bounded]:
    a, b = a.moved(lambda x: x[left.value.ravel()]), b.moved(lambda x: x[right.value.ravel()])
    return [product(a, b, call.results[0].dtype, model)]


@reference_of("patch_matmul", part_of="convolution")
def _patches(call: Call, model: Model, a: Bounded, b: Bounded) -> list[Bounded]:
    *batch, _, depth = a.value.shape
    on_tensor_cores = model.gpu is not None and model.gpu.has_tensor_cores and call.operands[0].dtype in HALF_FLOATS
    b = b.moved(lambda x: x.reshape(*batch, depth, -1))
    return [product(a, b, call.results[0].dtype, model, tensor_core_depth(depth) if on_tensor_cores else depth)]


@reference_of("library_convolution", part_of="convolution")
def _library_convolution(call: Call, model: Model, x: Bounded, other: Bounded) -> list[Bounded]:
    # Each result takes one product for each element of a row of the weights, or of a channel of the cotangent.
    depth = other.value.size // other.value.shape[1 if call.attr("for_weights") else 0]
    depth = tensor_core_depth(depth) if call.attr("narrow") else depth
    total = product(
        x, other, call.results[0].dtype, model, depth, functools.partial(library_products, **dict(call.attrs))
    )
    return [undecided_unless_finite(total, model)]  # An engine may skip the padding, or multiply it by an infinity.


@reference_of("outer_runs", part_of="grouped_matmul")
def _outer_runs(call: Call, model: Model, x: Bounded, y: Bounded, bounds: Bounded) -> list[Bounded]:
    def by_expert(*panels: np.ndarray) -> np.ndarray:
        left, right = (part.swapaxes(0, 1).reshape(part.shape[1], -1) for part in panels)
        return np.stack([left[a:b].T @ right[a:b] for a, b in zip(bounds.value[:-1], bounds.value[1:], strict=True)])

    return [product(x, y, call.results[0].dtype, model, np.diff(bounds.value)[:, None, None], by_expert)]


@reference_of("packed_dots", part_of="quantized_matmul")
def _packed_dots(call: Call, model: Model, x: Bounded, data: Bounded) -> list[Bounded]:
    weights = unpacked_reference(data.value, FORMATS[call.attr("format")])
    if call.attr("int8") and model.has_bounds:  # The caller lets each block of a row be rounded to 127 steps.
        steps = np.abs(x.value).reshape(len(x.value), -1, RUN).max(2).clip(_MIN_INT8_BLOCK) / 127
        x = x.loosened(steps.repeat(RUN, 1) * 0.501)
    return [product(x, Bounded(weights.T), call.results[0].dtype, model)]


@reference_of("rope")
def _rope(call: Call, model: Model, x: Bounded, cos: Bounded, sin: Bounded) -> list[Bounded]:
    count, dtype = cos.value.shape[2], call.results[0].dtype
    first: Any
    second: Any
    first, second = np.s_[..., :count], np.s_[..., count : 2 * count]
    if call.attr("interleaved"):
        first, second = np.s_[..., : 2 * count : 2], np.s_[..., 1 : 2 * count : 2]
    a, b = x.moved(lambda values: values[first]), x.moved(lambda values: values[second])
    cos, sin = (table.moved(lambda values: values[:, :, None]) for table in (cos, sin))
    if call.attr("backwards"):
        sin = Bounded(-sin.value, sin.radius)
    value, radius = x.value.copy(), np.zeros(x.value.shape) + x.slack
    for place, op, pairs in ((first, "subtract", ((a, cos), (b, sin))), (second, "add", ((a, sin), (b, cos)))):
        terms = [rounded(apply("multiply", pair, widened(dtype), model), widened(dtype), model) for pair in pairs]
        turned = apply(op, terms, dtype, model)
        value[place], radius[place] = turned.value, turned.slack
    return [Bounded(value, radius if model.has_bounds else None)]


@reference_of("fft_pass", part_of="fft")
def _fft_pass(call: Call, model: Model, x: Bounded) -> list[Bounded]:
    """As library/fft/common.py describes. Each stage errs in proportion to the norm of what it transforms."""
    (_, length, rest, _, _), dtype, scale = x.value.shape, call.results[0].dtype, call.attr("scale")
    signal, sign = np.ascontiguousarray(x.value).view(np.complex128)[..., 0], 1 if call.attr("inverse") else -1
    spectrum = np.fft.ifft(signal, axis=1, norm="forward") if sign > 0 else np.fft.fft(signal, axis=1)
    turns = np.outer(np.arange(length), np.arange(rest)) / (length * rest)
    spectrum = (spectrum * (np.exp(sign * 2j * np.pi * turns) * scale)[:, :, None]).swapaxes(1, 2)
    result = Bounded(np.stack([spectrum.real, spectrum.imag], -1))
    if model.has_bounds:
        size = np.abs(spectrum)
        peak = size.max(2, keepdims=True)
        norm = peak * np.sqrt(np.square(size / np.where(peak > 0, peak, 1)).mean(2, keepdims=True))
        # A pure tone's error is not spread out: it lands on the tone and on its aliases.
        radius = (norm + peak / 4) * (8 * unit(dtype) * math.log2(2 * length)) + 2 * length * underflow(dtype, model)
        result = undecided_unless_finite(result.loosened(radius[..., None]), model)
    return [rounded(result, dtype, model)]
