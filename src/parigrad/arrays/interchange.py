"""Sharing arrays with other libraries."""

__all__: list[str] = []
