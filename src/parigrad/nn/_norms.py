"""Batch, group and channel norms as modules."""

__all__: list[str] = []
