"""The backward pass of norms on a GPU."""

from parigrad.kernels.gpu.hardware import Template

TEMPLATES: dict[str, Template] = {}
