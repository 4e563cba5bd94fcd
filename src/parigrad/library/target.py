"""What a back end tells the compiler about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from parigrad.graph.op import Node
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.layout import Layout


@dataclass(frozen=True)
class Target:
    supports: Callable[[Node], bool]  # Whether it has a kernel of its own for this composite or opaque node.
    reads_layout: Callable[[Node, int, Layout], bool]  # Whether that kernel takes this operand so; else it is copied.
    matmul_epilogues: bool  # Whether any elementwise ops can follow a matmul in its kernel; else only a bias can.
    has_float64: bool = True  # Without it, float64 values can be moved, and arithmetic on them goes to the host.
    splits_products: bool = False  # Whether a matmul with a long inner axis needs cutting, to make enough programs.
    multiplies_bytes: bool = False  # Whether many rows rounded to bytes meet a packed matrix faster than floats do.
    runs_side_by_side: bool = False  # Whether steps that touch different memory may overlap.
    max_arguments: int = 48
    argument_bytes: int = 1 << 62  # A larger array counts as several arguments.
    gpu: Gpu | None = None
    max_scattered: int | None = None  # Indices that one scatter can walk.
