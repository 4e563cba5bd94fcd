"""Pooling, patches and interpolation."""

__all__: list[str] = []
