"""Decodes packed blocks in the IR, for processors and GPUs alike."""

from parigrad.core.blocks import BlockFormat
from parigrad.core.dtypes import float32, int8, int32
from parigrad.ir.kernel import Value


def centred(codes: Value, form: BlockFormat) -> Value:
    """Codes, as the float32 numbers that a scale multiplies."""
    if form.zero is None:
        return codes.bitcast(int8).convert(float32)
    return (codes.convert(int32) - form.zero if form.zero else codes.convert(int32)).convert(float32)


def first_value(form: BlockFormat, byte: Value | int, plane: int) -> Value | int:
    """The place in its block of the value whose code is in this plane of this byte of the codes."""
    field = form.codes
    return byte // field.span * (field.span * (field.planes - 1)) + byte + plane * field.span
