"""What the templates need to know of a processor."""

from typing import NamedTuple


class Processor(NamedTuple):
    lanes: int  # Of float32 in one vector register.
    registers: int
    threads: int

    @property
    def cache_bytes(self) -> int:
        """The least level-2 cache that cores with these vectors have."""
        return 1 << 20 if self.lanes == 16 else 1 << 19
