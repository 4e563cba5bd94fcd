"""Activations as modules."""

__all__: list[str] = []
