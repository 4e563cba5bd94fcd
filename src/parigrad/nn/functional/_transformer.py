"""Rotary embedding and gated feed-forward blocks."""

__all__: list[str] = []
