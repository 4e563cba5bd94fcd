"""What a profile says of one kernel."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class KernelProfile:
    """All runs of one kernel for one line. `seconds`, `bytes` and `flops` are totals."""

    ops: tuple[str, ...]
    shapes: str
    file: str
    line: int
    device: str
    runs_in: str  # "kernel" for generated code, "host" for NumPy, or the name of a vendor's library.
    calls: int = 0
    seconds: float = 0.0
    bytes: int = 0
    flops: int = 0
    part: str = ""  # The ONNX node, for a kernel that has no line.

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def name(self) -> str:
        counts = {op: self.ops.count(op) for op in self.ops}
        ops = ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts.items())
        return ops if self.runs_in == "kernel" else f"{self.runs_in}: {ops}"


class TimedLaunch(NamedTuple):
    """One run of a kernel, on the clock of `time.perf_counter_ns`."""

    kernel: KernelProfile
    start: int
    nanoseconds: int
    bytes: int
    flops: int
