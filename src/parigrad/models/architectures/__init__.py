"""The architectures of pretrained models, by the `model_type` of their config.json."""

from collections.abc import Mapping
from typing import Any

from parigrad.core.errors import ArgumentError
from parigrad.core.modes import using_mode
from parigrad.models.architectures.base import Pretrained
from parigrad.models.architectures.gpt2 import GPT2
from parigrad.models.architectures.llama import Llama
from parigrad.models.architectures.mamba import Mamba
from parigrad.models.architectures.rwkv7 import PretrainedRWKV7
from parigrad.models.architectures.settings import Settings

__all__ = ["ARCHITECTURES", "Pretrained", "build", "portable"]

ARCHITECTURES: dict[str, type[Pretrained]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "mamba": Mamba,
    "rwkv7": PretrainedRWKV7,
}
_CLASS_NAMES = {"gpt2": "GPT2LMHeadModel", "rwkv7": "RWKV7ForCausalLM"}


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """With what other programs need, and we do not: llama.cpp's converter goes by the name of a class."""
    kind = config["model_type"]
    added: dict[str, Any] = {"architectures": [_CLASS_NAMES.get(kind, f"{kind.title()}ForCausalLM")]}
    if kind == "gpt2":
        added["n_ctx"] = config.get("n_positions") or 1024
    return {**config, **added}


def build(config: Mapping[str, Any]) -> Pretrained:
    """The model that a config.json describes. Its weights take no memory, and must all be given to `set_weight`."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ArgumentError(
            f"the architecture {kind!r:.80} is unknown. Use a model whose model_type is one of "
            f"{', '.join(ARCHITECTURES)}."
        )
    settings = Settings(config)
    with using_mode("holds_backlog", True):  # Or the stand-ins for a large model's weights would be computed.
        model = ARCHITECTURES[kind](settings)
    settings.refuse_unread()
    return model
