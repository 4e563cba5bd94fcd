"""What the namespace says of itself."""

__all__: list[str] = []
