"""The public tokenizers, for models that come without one."""

from parigrad.tokenizers.base import ByteTokenizer

__all__ = ["ByteTokenizer"]
