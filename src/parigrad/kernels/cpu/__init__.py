"""Templates for processors: a task is a call on one core, with explicit vectors."""

from parigrad.kernels.cpu import (
    convolution,
    fft,
    grouped,
    matmul,
    quantized,
    scan,
    scatter,
    sort,
    state_space,
    wkv,
)
from parigrad.kernels.cpu.attention import attention_backward_kernel, attention_kernel
from parigrad.kernels.cpu.decoding import decoding_kernel
from parigrad.kernels.cpu.fused import fused_kernel
from parigrad.kernels.cpu.processor import Processor, Template
from parigrad.kernels.cpu.rope import rope_kernel
from parigrad.kernels.cpu.store_row import store_row_kernel
from parigrad.kernels.ir import Kernel
from parigrad.kernels.specs import Fused, Spec

TEMPLATES: dict[str, Template] = {
    "attention": attention_kernel,
    "attention_backward": attention_backward_kernel,
    "attention_decoding": decoding_kernel,
    "rope": rope_kernel,
    "store_row": store_row_kernel,
    **wkv.TEMPLATES,
    **state_space.TEMPLATES,
    **convolution.TEMPLATES,
    **quantized.TEMPLATES,
    **grouped.TEMPLATES,
    **fft.TEMPLATES,
    **matmul.TEMPLATES,
    **scan.TEMPLATES,
    **scatter.TEMPLATES,
    **sort.TEMPLATES,
}


def build_kernel(spec: Spec, processor: Processor) -> Kernel:
    return fused_kernel(spec, processor) if isinstance(spec, Fused) else TEMPLATES[spec.op](spec, processor)
