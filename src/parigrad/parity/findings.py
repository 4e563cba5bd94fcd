"""What a check found: a record for each kernel, and the faults among them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from parigrad.graph.closed import ClosedGraph
from parigrad.ir.specs import Spec

Kind: TypeAlias = Literal["miscompiled", "wrong", "nonfinite", "unstable"]
BUGS = "miscompiled", "wrong"  # The kinds that are never the program's own doing.


class Evidence(NamedTuple):
    """One kernel and its inputs, each flat: enough to generate and run it again."""

    spec: Spec
    inputs: list[np.ndarray]
    on_host: bool = False
    precise: list[np.ndarray] | None = None  # For an unstable result, the same inputs in the float64 run.


class RecordedGraph(NamedTuple):
    """A graph as it was recorded, and its inputs, each flat: enough to compile and run it again."""

    graph: ClosedGraph
    updates: dict[int, int]
    inputs: list[np.ndarray]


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
    evidence: Evidence | RecordedGraph | None = field(default=None, repr=False, compare=False)
    part: str = ""  # The module of a PyTorch model, or the node of an ONNX model, whose `line` is 0.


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
    undecided: float = 0.0  # The share of its elements that rounding could turn into anything, as near a pole.
    has_run: bool = True  # The kernels of a miscompiled plan are only listed.
    part: str = ""
