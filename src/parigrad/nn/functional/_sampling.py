"""Drawing tokens from logits."""

__all__: list[str] = []
