"""Convolutions, pools and resampling as modules."""

__all__: list[str] = []
