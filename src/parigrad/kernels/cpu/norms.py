"""The backward pass of norms on a processor."""

from parigrad.kernels.cpu.processor import Template

TEMPLATES: dict[str, Template] = {}
