"""The scans of Mamba and Mamba-2."""

__all__: list[str] = []
