"""Dtypes, and questions about them."""

__all__: list[str] = []
