"""What a check found: a record for each kernel, and the faults among them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["wrong", "nonfinite", "unstable"]


@dataclass(frozen=True)
class Fault:
    """`file` and `line` are the user's own; for a backward op, those of the forward op that it came from."""

    kind: Kind
    op: str
    file: str
    line: int
    kernel: int  # Its place among the report's kernels.
    ops: tuple[str, ...]  # The fewest ops that show it, of which `op` is the last.
    detail: str


@dataclass(frozen=True)
class KernelCheck:
    """One launch. Both errors are the largest over its outputs, as a share of the largest value there."""

    ops: tuple[str, ...]
    file: str
    line: int
    outputs: str  # Their dtypes and shapes.
    error: float  # Against float64 on the kernel's own inputs.
    share_of_bound: float  # Above 1, rounding cannot explain that error.
    drift: float  # Against a float64 run of the whole program.
    code: str
