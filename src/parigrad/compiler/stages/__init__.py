"""How the ops that can take several kernels are cut into them, one file an op."""

from parigrad.compiler.stages import fft, loop, matmul, reduce, scan, scatter, sort
from parigrad.compiler.stages.base import STAGES

__all__ = ["STAGES", "fft", "loop", "matmul", "reduce", "scan", "scatter", "sort"]
