"""Weights packed in GGUF's block formats."""

import math
from typing import Any, ClassVar

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.arrays.operands import as_node
from parigrad.core.blocks import FORMATS, BlockFormat, Packed, block_format
from parigrad.core.devices import Device
from parigrad.core.dtypes import FLOATS, as_dtype, float32, uint8
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import Shape, as_shape
from parigrad.graph.schema import check_dtype
from parigrad.library.quantized.op import ENCODERS, packed, unpacked

__all__ = ["Quantized", "dequantize", "quantize"]


def _packed_shape(name: str, shape: Shape, form: BlockFormat) -> Shape:
    if not shape or shape[-1] % form.length:
        raise ShapeError(
            f"{name}: {form.name} packs the last axis in blocks of {form.length}, which do not fit shape {shape}. "
            f"Pad that axis to a multiple of {form.length}, or keep these values as floats."
        )
    return (*shape[:-1], shape[-1] // form.length * form.nbytes)


def _checked_blocks(data: Any, form: BlockFormat, shape: Any, device: str | None) -> Array:
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(data, uint8)
    blocks = data if isinstance(data, Array) and device is None else asarray(data, device=device)
    if blocks.dtype is not uint8:
        raise DTypeError(f"Quantized: packed blocks are uint8, not {blocks.dtype}. To pack floats, use pg.quantize.")
    if shape is not None:
        wanted = _packed_shape("Quantized", as_shape(shape), form)
        if blocks.size != math.prod(wanted):
            raise ShapeError(
                f"Quantized: shape {as_shape(shape)} takes {math.prod(wanted)} bytes in {form.name}, not "
                f"{blocks.size}. Check the format and the shape."
            )
        return blocks.reshape(wanted)
    if not blocks.ndim or blocks.shape[-1] % form.nbytes:
        raise ShapeError(
            f"Quantized: the rows of {blocks.shape} are not whole {form.name} blocks of {form.nbytes} bytes. "
            "Check the format."
        )
    return blocks


class Quantized(Packed):
    """A quantized array, whose values are packed in blocks along the last axis.

    `F.linear` and `F.embedding` take one as their weight. `data` is uint8 [..., bytes in a row], as in a GGUF file. If
    you give `shape`, it may hold the same bytes in any shape. As a pytree, its one leaf is `data`.
    """

    __slots__ = ()
    _fields = ("data",)
    format: ClassVar[str]

    def __new__(cls, data: Any, format: str | None = None, shape: Any = None, *, device: str | None = None) -> Any:
        if cls is not Quantized and format is None:  # A tree is being rebuilt, around any leaf.
            return super().__new__(cls, (data,))
        form = block_format(format)
        return _KINDS[form.name](_checked_blocks(data, form, shape, device))

    @property
    def data(self) -> Array:
        return self[0]

    @property
    def shape(self) -> Shape:
        """The shape of the dequantized values."""
        return (*self.data.shape[:-1], FORMATS[self.format].width(self.data.shape[-1]))

    @property
    def device(self) -> Device:
        return self.data.device

    def to_device(self, device: str) -> "Quantized":
        return Quantized(self.data, self.format, device=device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self.data, self.format)

    def __repr__(self) -> str:
        if not isinstance(self.data, Array):
            return f"Quantized({self.data!r}, {self.format!r})"
        return f"Quantized({self.format}, shape={self.shape}, device={self.device})"


# A class for each format makes the format part of a tree's structure, so that transforms meet only arrays as leaves.
_KINDS = {name: type("Quantized", (Quantized,), {"__slots__": (), "format": name}) for name in FORMATS}


def packable_format(name: str) -> BlockFormat:
    if not isinstance(name, str) or name.lower() not in ENCODERS:
        fault = "can be read but not made" if str(name).lower() in FORMATS else "is not a block format"
        raise ArgumentError(f"quantize: {name!r:.60} {fault}. Use one of: {', '.join(map(repr, ENCODERS))}.")
    return block_format(name)


def quantize(w: Array, format: str) -> Quantized:
    """Packs the last axis into "q8_0" or "q4_0" blocks, byte for byte as GGUF's own tools do."""
    if isinstance(w, Quantized):
        raise DTypeError(f"quantize: these values are packed already, as {w.format}. Use pg.dequantize first.")
    node, form = as_node(w), packable_format(format)
    check_dtype("quantize", node.dtype, FLOATS)
    _packed_shape("quantize", node.shape, form)
    return Quantized(Array(packed(node, form)), form.name)


def dequantize(q: Quantized, dtype: Any = float32) -> Array:
    """The values, bit for bit as GGUF's own tools give them in float32."""
    if not isinstance(q, Quantized):
        raise DTypeError(
            f"dequantize needs a Quantized, not a {type(q).__name__}. For raw blocks, use pg.Quantized(data, format)."
        )
    check_dtype("dequantize", as_dtype(dtype), FLOATS)
    return Array(unpacked(q.data._value, FORMATS[q.format]).astype(as_dtype(dtype)))
