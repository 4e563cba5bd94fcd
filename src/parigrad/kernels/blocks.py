"""Decodes packed blocks in the IR, for processors and GPUs alike."""

from parigrad.core.blocks import BlockFormat
from parigrad.core.dtypes import float32, int8, int32
from parigrad.kernels.ir import Value


def centred(codes: Value, form: BlockFormat) -> Value:
    """Codes, held in bytes, as the float32 numbers that a block's scale multiplies."""
    return (codes.bitcast(int8) if form.zero is None else codes.convert(int32) - form.zero).convert(float32)


def first_value(form: BlockFormat, byte: Value | int, plane: int) -> Value | int:
    """The place in its block of the value whose code is in this plane of this byte of the codes."""
    field = form.codes
    return byte // field.span * (field.span * (field.planes - 1)) + byte + plane * field.span
