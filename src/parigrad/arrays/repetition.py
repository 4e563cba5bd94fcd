"""Functions that repeat, roll and pad arrays."""

__all__: list[str] = []
