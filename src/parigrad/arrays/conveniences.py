"""NumPy's everyday functions that the standard lacks."""

__all__: list[str] = []
