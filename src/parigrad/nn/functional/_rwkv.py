"""The layers of RWKV-7."""

__all__: list[str] = []
