"""Decodes packed blocks in the IR, for processors and GPUs alike."""

from parigrad.core.blocks import BlockFormat
from parigrad.core.dtypes import float32, int8, int32
from parigrad.kernels.ir import Value


def centred(packed: Value, form: BlockFormat, plane: int) -> Value:
    """One plane of some bytes of codes, as the float32 numbers that a block's scale multiplies."""
    if form.zero is None:
        return packed.bitcast(int8).convert(float32)
    return (form.codes.plane(packed.convert(int32), plane) - form.zero).convert(float32)


def first_value(form: BlockFormat, byte: Value | int, plane: int) -> Value | int:
    """The place in its block of the value whose code is in this plane of this byte of the codes."""
    field = form.codes
    return byte // field.span * (field.span * (field.planes - 1)) + byte + plane * field.span
