"""Products with quantized weights on a GPU."""

from parigrad.kernels.gpu.hardware import Template

TEMPLATES: dict[str, Template] = {}
