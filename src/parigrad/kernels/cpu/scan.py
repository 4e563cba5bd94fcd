"""Running sums, products and extremes on a processor."""

from parigrad.kernels.cpu.processor import Template

TEMPLATES: dict[str, Template] = {}
