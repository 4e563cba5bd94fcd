"""Models that read top to bottom."""

from parigrad.models.generation import generate
from parigrad.models.gpt import GPT, GPTConfig
from parigrad.models.loading import load
from parigrad.models.rwkv7 import RWKV7, RWKV7Config

__all__ = ["GPT", "RWKV7", "GPTConfig", "RWKV7Config", "generate", "load"]


def __dir__() -> list[str]:
    return __all__
