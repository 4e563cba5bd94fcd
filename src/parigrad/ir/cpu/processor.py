"""What the templates need to know of a processor."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from parigrad.core.host import Dots
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Call


class Processor(NamedTuple):
    lanes: int  # Of float32 in one vector register.
    registers: int
    threads: int
    dots: Dots = "none"  # The instructions that multiply bfloat16 matrices.

    @property
    def has_avx2(self) -> bool:
        """No other vectors are this wide. With them come conversions from float16, and dot products of bytes."""
        return self.lanes >= 8

    @property
    def cache_bytes(self) -> int:
        """The least level-2 cache that cores with these vectors have."""
        return 1 << 20 if self.lanes == 16 else 1 << 19


Template: TypeAlias = Callable[[Call, Processor], Kernel]
