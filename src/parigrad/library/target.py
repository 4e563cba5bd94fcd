"""All that planning and kernel generation know of a device."""

from dataclasses import dataclass
from typing import Literal

from parigrad.ir.cpu.processor import Processor
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.specs import Call, Spec

CUBLAS, CUDNN = "cuBLASLt", "cuDNN"


@dataclass(frozen=True)
class Target:
    """Plain data, whose repr is the same in every process. Each back end's `make_target` makes one without a device."""

    kind: Literal["cpu", "cuda", "webgpu"]
    hardware: Processor | Gpu
    architecture: str = ""  # What machine code is made for, such as "sm_90".
    features: tuple[str, ...] = ()  # The optional instructions that printed code may use.
    libraries: tuple[str, ...] = ()  # The vendor's libraries that are installed.
    has_float64: bool = True  # Without it, float64 values can be moved, and arithmetic on them goes to the host.
    runs_side_by_side: bool = False  # Whether steps that touch different memory may overlap.
    max_arguments: int = 48
    argument_bytes: int = 1 << 62  # A larger array counts as several arguments.
    max_loop_trips: int | None = None  # Of one thread, over all of its loops, if the driver has a limit.

    @property
    def gpu(self) -> Gpu | None:
        return self.hardware if isinstance(self.hardware, Gpu) else None

    @property
    def matmul_epilogues(self) -> bool:
        """Whether any elementwise ops can follow a matmul in its kernel. In cuBLASLt's, only a bias can."""
        return CUBLAS not in self.libraries

    @property
    def splits_products(self) -> bool:
        """Whether a long inner axis must be cut to make enough programs (split-K), as cuBLASLt does by itself."""
        return self.gpu is not None and CUBLAS not in self.libraries

    @property
    def multiplies_bytes(self) -> bool:
        """Whether an int8 GEMM with a quantized matrix is faster than dequantizing it."""
        return isinstance(self.hardware, Processor) and self.hardware.has_avx2

    @property
    def max_serial_steps(self) -> int | None:
        """How many indices or time steps one thread can walk through, at up to two loop trips for each."""
        return self.max_loop_trips and self.max_loop_trips // 2

    def library_of(self, spec: Spec) -> str | None:
        """The vendor's library that runs this spec, or `None` if a generated kernel does."""
        return spec.impl if isinstance(spec, Call) and spec.impl in self.libraries else None
