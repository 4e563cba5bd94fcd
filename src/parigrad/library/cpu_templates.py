"""Templates for processors: a program is a call on one core, with explicit vectors."""

from parigrad.ir.cpu.fused import fused_kernel
from parigrad.ir.cpu.processor import Processor, Template
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Fused, Spec
from parigrad.library.attention.cpu import attention_backward_kernel, attention_kernel
from parigrad.library.attention.cpu_decoding import decoding_kernel
from parigrad.library.convolution import cpu as convolution
from parigrad.library.cumulative import cpu as scan
from parigrad.library.fft import cpu as fft
from parigrad.library.grouped_matmul import cpu as grouped
from parigrad.library.loop.cpu import store_row_kernel
from parigrad.library.matmul import cpu as matmul
from parigrad.library.quantized import cpu as quantized
from parigrad.library.rope.cpu import rope_kernel
from parigrad.library.scatter import cpu as scatter
from parigrad.library.selective_scan import cpu as state_space
from parigrad.library.sort import cpu as sort
from parigrad.library.wkv import cpu as wkv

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
