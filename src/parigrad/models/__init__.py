"""Models that read top to bottom."""

from parigrad.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
