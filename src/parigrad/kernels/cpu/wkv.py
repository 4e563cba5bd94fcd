"""RWKV-7's recurrence on a processor."""

from parigrad.kernels.cpu.processor import Template

TEMPLATES: dict[str, Template] = {}
