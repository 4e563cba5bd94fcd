"""Templates for GPUs: a program is a block of threads, in warps of 32, with shared shared memory."""

from parigrad.ir.gpu.fused import fused_kernel
from parigrad.ir.gpu.hardware import Gpu, Template
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Fused, Spec
from parigrad.library.attention.gpu import attention_backward_kernel, attention_kernel, decoding_kernel
from parigrad.library.convolution import gpu as convolution
from parigrad.library.cumulative import gpu as scan
from parigrad.library.fft import gpu as fft
from parigrad.library.grouped_matmul import gpu as grouped
from parigrad.library.loop.gpu import store_row_kernel
from parigrad.library.matmul import gpu as matmul
from parigrad.library.quantized import gpu as quantized
from parigrad.library.rope.gpu import rope_kernel
from parigrad.library.scatter import gpu as scatter
from parigrad.library.selective_scan import gpu as state_space
from parigrad.library.sort import gpu as sort
from parigrad.library.wkv import gpu as wkv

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
