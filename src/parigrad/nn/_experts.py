"""Mixtures of experts, and quantized layers."""

__all__: list[str] = []
