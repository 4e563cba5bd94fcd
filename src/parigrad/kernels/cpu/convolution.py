"""Convolution on a processor."""

from parigrad.kernels.cpu.processor import Template

TEMPLATES: dict[str, Template] = {}
