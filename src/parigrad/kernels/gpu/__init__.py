"""Templates for GPUs: a task is a block of threads, in subgroups of 32, with shared scratch."""

from parigrad.kernels.gpu import (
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
from parigrad.kernels.gpu.attention import attention_backward_kernel, attention_kernel, decoding_kernel
from parigrad.kernels.gpu.fused import fused_kernel
from parigrad.kernels.gpu.hardware import Gpu, Template
from parigrad.kernels.gpu.rope import rope_kernel
from parigrad.kernels.gpu.store_row import store_row_kernel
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


def build_kernel(spec: Spec, gpu: Gpu) -> Kernel:
    return fused_kernel(spec, gpu) if isinstance(spec, Fused) else TEMPLATES[spec.op](spec, gpu)
