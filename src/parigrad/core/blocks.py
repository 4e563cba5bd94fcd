"""GGUF's block formats: where a block keeps its scale and its codes. Graphs and kernels decode from this alone."""

from typing import Any, NamedTuple, NoReturn

from parigrad.core.errors import ArgumentError, DTypeError


class BitField(NamedTuple):
    """`bits` bits for each value of a block, from byte `offset` on.

    Each `span` bytes hold consecutive values in their lowest bits, the next `span` values in the bits above, and so
    on. Those are its planes. The codes of GGUF's formats, the K formats included, are made of one or two such fields.
    """

    offset: int
    bits: int
    span: int

    @property
    def planes(self) -> int:
        return 8 // self.bits

    def plane(self, packed: Any, number: Any) -> Any:
        """One plane of some bytes, which may be NumPy's, a node or a kernel's value."""
        return packed if self.bits == 8 else (packed >> number * self.bits) & ((1 << self.bits) - 1)


class BlockFormat(NamedTuple):
    """A value is `scale * (code - zero)`. With a `zero` of `None`, codes are signed bytes."""

    name: str
    length: int  # Values in a block.
    nbytes: int
    scale: int  # The offset of a little-endian float16.
    codes: BitField
    zero: int | None

    @property
    def code_bytes(self) -> int:
        return self.length // self.codes.planes

    def width(self, row_bytes: int) -> int:
        """The values in a packed row."""
        return row_bytes // self.nbytes * self.length


FORMATS = {
    form.name: form
    for form in (
        BlockFormat("q8_0", length=32, nbytes=34, scale=0, codes=BitField(2, bits=8, span=32), zero=None),
        BlockFormat("q4_0", length=32, nbytes=18, scale=0, codes=BitField(2, bits=4, span=16), zero=8),
    )
}


def block_format(name: Any) -> BlockFormat:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ArgumentError(f"{name!r:.60} is not a block format. Use one of: {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name.lower()]


class Packed(tuple[Any]):
    """The base of `Quantized`, by which arrays know not to take its bytes for its values."""

    __slots__ = ()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise DTypeError("a Quantized is not an array. Pass it to F.linear or F.embedding, or use pg.dequantize first.")

    __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __array__ = _refuse
