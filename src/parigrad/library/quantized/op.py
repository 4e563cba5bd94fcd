"""Packing weights into blocks, unpacking them, and the product that reads the blocks as they are."""

import math
from typing import Any

import numpy as np

from parigrad.core.blocks import FORMATS, BitField, BlockFormat, paired_factors
from parigrad.core.dtypes import FLOATS, DType, float16, float32, int8, int32, uint8, uint32, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op, shared
from parigrad.graph.samples import Draw, sample, values
from parigrad.graph.schema import FLAG, check_dtype, check_products, misfit, one_of
from parigrad.library.matmul.op import MATMUL
from parigrad.ops.casts import BITCAST
from parigrad.ops.elementwise import ABS, FLOOR, STOP_GRADIENT, WHERE
from parigrad.ops.indexing import take_along_axis
from parigrad.ops.reductions import ARG_EXTREME
from parigrad.ops.sources import iota
from parigrad.ops.views import concat

# float16 against float32: the bits of fraction that it lacks, the difference of their biases, and its least step.
_CUT, _REBIAS, _MIN_HALF = 13, 112 << 23, 2.0**-24


def _half_bits(x: Node) -> Node:
    """The bits of `x` as a float16, in uint32. Only words can be reinterpreted."""
    value = x.astype(float16).astype(float32)
    word, size = BITCAST(value, dtype=uint32), ABS(value)
    normal = (WHERE(size < math.inf, word - _REBIAS, word) >> _CUT) & 0x7FFF
    return WHERE(size < 2.0**-14, (size / _MIN_HALF).astype(uint32), normal) | (word >> 31 << 15)


def _half_value(bits: Node) -> Node:
    size = bits & 0x7FFF
    normal = (size << _CUT) + WHERE(size < 0x7C00, size.filled(_REBIAS), 2 * _REBIAS)
    subnormal = BITCAST(size.astype(float32) * _MIN_HALF, dtype=uint32)
    return BITCAST(WHERE(size < 0x400, subnormal, normal) | (bits >> 15 << 31), dtype=float32)


def _in_steps(blocks: Node, scale: Node) -> Node:
    """GGUF multiplies by the reciprocal of the scale as it is before rounding to float16, and ties depend on that."""
    return blocks * WHERE(scale.equals(0), 0, 1 / scale)


def _finite_or_zero(codes: Node) -> Node:
    """The reciprocal of a tiny scale overflows. Such a block is stored with a scale of zero and codes of zero."""
    return WHERE(ABS(codes) < math.inf, codes, 0)


def _encode_q8_0(blocks: Node) -> tuple[Node, Node]:
    scale = ABS(blocks).max(-1, keepdims=True) / 127
    steps = _in_steps(blocks, scale)
    whole = FLOOR(ABS(steps))
    nearest = WHERE(ABS(steps) - whole < 0.5, whole, whole + 1)  # Ties go away from zero.
    return scale, _finite_or_zero(WHERE(steps < 0, -nearest, nearest)).astype(int8).astype(uint8)


def _encode_q4_0(blocks: Node) -> tuple[Node, Node]:
    scale = take_along_axis(blocks, ARG_EXTREME(ABS(blocks), axis=1, extreme="max"), 1) / -8
    return scale, _finite_or_zero(_in_steps(blocks, scale) + 8.5).minimum(15).astype(uint8)


# From float32 [blocks, length] to each block's scale and codes.
ENCODERS = {"q8_0": _encode_q8_0, "q4_0": _encode_q4_0}


def packed(x: Node, form: BlockFormat) -> Node:
    """The bytes of rows whose length is a multiple of the block's."""
    count, field, shape = x.size // form.length, form.codes, (*x.shape[:-1], x.shape[-1] // form.length * form.nbytes)
    if count == 0:
        return x.filled(0, shape).astype(uint8)
    scale, codes = ENCODERS[form.name](STOP_GRADIENT(x).astype(float32).reshape((count, form.length)))
    scale_bytes = (_half_bits(scale) >> iota(2, x.device, uint32) * 8).astype(uint8)
    planes = codes.reshape((count, form.code_bytes // field.span, field.planes, field.span))
    joined = planes.slice(2, 0, 1)
    for plane in range(1, field.planes):
        joined |= planes.slice(2, plane, 1) << plane * field.bits
    return concat([scale_bytes, joined.reshape((count, form.code_bytes))], 1).reshape(shape)


def _half_at(blocks: Node, offset: int) -> Node:
    low, high = (blocks.slice(1, offset + byte, 1).astype(uint32) for byte in (0, 1))
    return _half_value(low | (high << 8))


def _bits(blocks: Node, field: BitField, length: int) -> Node:
    """[blocks, spans, planes, span], which is the order of the values."""
    nbytes = length // field.planes
    spans = blocks.slice(1, field.offset, nbytes).reshape((blocks.shape[0], nbytes // field.span, 1, field.span))
    return field.plane(spans, iota(field.planes, blocks.device).astype(uint8).reshape((field.planes, 1)))


def _scales_and_minimum(blocks: Node, form: BlockFormat) -> list[Node]:
    """[blocks, groups] each. Not every format has a minimum."""
    count, halves = blocks.shape[0], [_half_at(blocks, at) for at in (form.scale, form.minimum) if at is not None]
    if form.factors is None:
        return halves
    if form.minimum is None:
        return [halves[0] * blocks.slice(1, form.factors, form.groups).astype(int8).astype(float32)]
    a, b, c = (blocks.slice(1, form.factors + at, 4).astype(int32).reshape((count, 1, 4)) for at in (0, 4, 8))
    factors = paired_factors(a, b, c, iota(2, blocks.device, int32).reshape((2, 1)))
    return [half * factor.astype(float32).reshape((count, 8)) for half, factor in zip(halves, factors, strict=True)]


def unpacked(data: Node, form: BlockFormat) -> Node:
    """The float32 values of packed rows. Only adding a minimum rounds."""
    count = data.size // form.nbytes
    blocks = data.reshape((count, form.nbytes))
    codes = _bits(blocks, form.codes, form.length)
    if form.high:
        codes |= _bits(blocks, form.high, form.length).reshape(codes.shape) << form.codes.bits
    if form.groups > 1:
        codes = codes.reshape((count, form.groups, 1, form.group))
    scale, *minimum = (part.reshape((count, form.groups, 1, 1)) for part in _scales_and_minimum(blocks, form))
    steps = codes.astype(int8).astype(float32) if form.zero is None else codes.astype(float32) - form.zero
    return sum(minimum, steps * scale).reshape((*data.shape[:-1], form.width(data.shape[-1])))


def _type(x: Node, data: Node, format: str, back: bool = False, wide: bool = False, **_: bool) -> tuple[Shape, DType]:
    check_dtype("quantized_matmul", x.dtype, FLOATS)
    check_dtype("quantized_matmul's packed rows", data.dtype, (uint8,))
    form = FORMATS[format]
    if not x.ndim == data.ndim == 2 or data.shape[1] % form.nbytes:
        raise misfit("quantized_matmul", (x, data), f"[M, K] and rows of whole {format} blocks")
    shape = data.shape[0], form.width(data.shape[1])
    inner, outer = shape if back else shape[::-1]
    if x.shape[1] != inner:
        raise ShapeError(f"quantized_matmul: {x.shape} does not fit a weight of shape {shape}. Give {inner} columns.")
    return (x.shape[0], outer), widened(x.dtype) if wide else x.dtype


def _decomposition(x: Node, data: Node, format: str, back: bool = False, wide: bool = False, **_: bool) -> Node:
    weights = unpacked(data, FORMATS[format]).astype(x.wide().dtype)
    total = MATMUL(x.wide(), weights if back else weights.transposed())
    return total if wide else total.astype(x.dtype)


def unpacked_reference(data: np.ndarray, form: BlockFormat) -> np.ndarray:
    blocks, places = data.reshape(-1, form.nbytes), np.arange(form.length)

    def bits(field: BitField) -> np.ndarray:
        return field.plane(blocks[:, field.byte_of(places)], field.plane_of(places).astype(uint8))

    def half(offset: int | None) -> Any:
        return 0 if offset is None else blocks[:, offset : offset + 2].copy().view("<f2").astype(float32)

    codes = bits(form.codes) | bits(form.high) << form.codes.bits if form.high else bits(form.codes)
    scale, minimum, groups = half(form.scale), half(form.minimum), places // form.group
    if form.factors is not None and form.minimum is None:
        scale = scale * blocks[:, form.factors + groups].astype(int8)
    elif form.factors is not None:
        a, b, c = (blocks[:, form.factors + groups % 4 + at].astype(int32) for at in (0, 4, 8))
        factors = paired_factors(a, b, c, groups // 4)
        scale, minimum = scale * factors[0].astype(float32), minimum * factors[1].astype(float32)
    return ((codes.astype(int8) - (form.zero or 0)) * scale + minimum).astype(np.float64).reshape(len(data), -1)


def _reference(x: np.ndarray, data: np.ndarray, format: str, back: bool = False, **_: bool) -> np.ndarray:
    weights = unpacked_reference(data, FORMATS[format])
    return x @ (weights if back else weights.T)


def _vjp(grad: Node, out: Node, x: Node, data: Node, format: str, back: bool = False, **attrs: bool) -> tuple[Any, ...]:
    precision = {"tf32": True} if attrs.get("tf32") else {}
    return QUANTIZED_MATMUL(grad.astype(x.dtype), data, format=format, back=not back, **precision), None


def _batch(x: Node, data: Node, **attrs: Any) -> Node:
    if (matrix := shared(data)) is not None:
        rows = QUANTIZED_MATMUL(x.reshape((x.shape[0] * x.shape[1], x.shape[2])), matrix, **attrs)
        return rows.reshape((*x.shape[:2], rows.shape[1]))
    return _decomposition(x, data, **attrs)


def _blocks(rows: int, count: int, format: str) -> Draw:
    def draw(generator: np.random.Generator, _: DType) -> np.ndarray:
        form = FORMATS[format]
        blocks = generator.integers(0, 256, (rows, count, form.nbytes), uint8)
        for at in (form.scale,) if form.minimum is None else (form.scale, form.minimum):
            scales = generator.uniform(-1, 1, (rows, count, 1)) / 2**form.codes.bits / (64 if form.factors else 1)
            blocks[..., at : at + 2] = scales.astype("<f2").view(uint8)
        return blocks.reshape(rows, -1)

    return draw


# `x @ w.T`, or with `back`, `x @ w`, for the matrix `w` whose packed rows are `data`. `wide` and `tf32` are as for
# matmul. `int8` allows a device to round `x` to 8 bits, block by block.
QUANTIZED_MATMUL: Op = define_op(
    "quantized_matmul",
    "composite",
    _type,
    operands="x data",
    attrs={"format": one_of(*FORMATS), "back": FLAG, "wide": FLAG, "tf32": FLAG, "int8": FLAG},
    check=lambda x, data, **_: check_products("quantized_matmul", x.shape[0], *data.shape),
    reference=_reference,
    vjp=_vjp,
    decomposition=_decomposition,
    batch=_batch,
    dtypes=FLOATS,
    samples=[
        sample(values(1, 96), _blocks(7, 3, "q8_0"), format="q8_0"),
        sample(values(5, 64), _blocks(9, 2, "q4_0"), format="q4_0"),
        sample(values(1, 256), _blocks(3, 1, "q5_k"), format="q5_k"),
    ],
    accuracy="accumulated",
)
