"""Templates for processors: a task is a call on one core, with explicit vectors."""

from parigrad.kernels.cpu.attention import attention_backward_kernel, attention_kernel
from parigrad.kernels.cpu.fused import fused_kernel
from parigrad.kernels.cpu.matmul import matmul_kernel
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.cpu.scatter import scatter_kernel
from parigrad.kernels.ir import Kernel
from parigrad.kernels.specs import Fused, Spec

TEMPLATES = {
    "matmul": matmul_kernel,
    "attention": attention_kernel,
    "attention_backward": attention_backward_kernel,
    "scatter": scatter_kernel,
    "scatter_add": scatter_kernel,
}


def build_kernel(spec: Spec, processor: Processor) -> Kernel:
    return fused_kernel(spec, processor) if isinstance(spec, Fused) else TEMPLATES[spec.op](spec, processor)
