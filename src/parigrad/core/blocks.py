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

    def byte_of(self, value: Any) -> Any:
        """The byte of the block that holds this value's bits."""
        return value // (self.span * self.planes) * self.span + value % self.span + self.offset

    def plane_of(self, value: Any) -> Any:
        return value // self.span % self.planes


class BlockFormat(NamedTuple):
    """A value is `scale * (code - zero) + minimum`, rounded to float32. With a `zero` of `None`, codes are signed.

    In the K formats, each `group` values have small integer factors of their own for the scale and the minimum.
    """

    name: str
    length: int  # Values in a block.
    nbytes: int
    scale: int  # The offset of a little-endian float16.
    codes: BitField
    zero: int | None = 0
    high: BitField | None = None  # The bits above those of `codes`.
    minimum: int | None = None  # The offset of a float16.
    group: int = 32
    factors: int | None = None  # The offset of a signed byte for each group, or with a minimum, of `paired_factors`.

    @property
    def code_bytes(self) -> int:
        return self.length // self.codes.planes

    @property
    def groups(self) -> int:
        return self.length // self.group

    def width(self, row_bytes: int) -> int:
        """The values in a packed row."""
        return row_bytes // self.nbytes * self.length


def paired_factors(first: Any, second: Any, third: Any, is_upper: Any) -> tuple[Any, Any]:
    """The factors of a group's scale and minimum, from signed integers. Twelve bytes hold sixteen of six bits.

    Group `g` is given bytes `g % 4`, `g % 4 + 4` and `g % 4 + 8`, and `is_upper` is `g // 4`.
    """
    scale, minimum = (
        (byte & 63) + is_upper * ((nibble | (byte >> 6 << 4)) - (byte & 63))
        for byte, nibble in ((first, third & 15), (second, third >> 4))
    )
    return scale, -minimum


RUN = 32  # Values that kernels decode together, and that share a scale when an input is rounded to bytes.

FORMATS = {
    form.name: form
    for form in (
        BlockFormat("q8_0", 32, 34, scale=0, codes=BitField(2, 8, 32), zero=None),
        BlockFormat("q4_0", 32, 18, scale=0, codes=BitField(2, 4, 16), zero=8),
        BlockFormat("q4_1", 32, 20, scale=0, minimum=2, codes=BitField(4, 4, 16)),
        BlockFormat("q5_0", 32, 22, scale=0, high=BitField(2, 1, 1), codes=BitField(6, 4, 16), zero=16),
        BlockFormat("q5_1", 32, 24, scale=0, minimum=2, high=BitField(4, 1, 1), codes=BitField(8, 4, 16)),
        BlockFormat("q4_k", 256, 144, scale=0, minimum=2, factors=4, codes=BitField(16, 4, 32)),
        BlockFormat("q5_k", 256, 176, 0, minimum=2, factors=4, high=BitField(16, 1, 32), codes=BitField(48, 4, 32)),
        BlockFormat("q6_k", 256, 210, 208, BitField(0, 4, 64), 32, high=BitField(128, 2, 32), factors=192, group=16),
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
