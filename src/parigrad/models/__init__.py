"""Models that read top to bottom."""

from typing import TYPE_CHECKING

from parigrad.core.lazy import lazy_attributes

if TYPE_CHECKING:
    from parigrad.models import tokenizer as tokenizer
    from parigrad.models.generation import generate
    from parigrad.models.gpt import GPT, GPTConfig
    from parigrad.models.loading import load
    from parigrad.models.rwkv7 import RWKV7, RWKV7Config
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "generation": "generate",
            "gpt": "GPT GPTConfig",
            "loading": "load",
            "rwkv7": "RWKV7 RWKV7Config",
            "tokenizer": "",
        },
    )

__all__ = ["GPT", "RWKV7", "GPTConfig", "RWKV7Config", "generate", "load"]


def __dir__() -> list[str]:
    return __all__
