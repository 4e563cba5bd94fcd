"""A model in a GGUF file, as the checkpoint that it was converted from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from parigrad import nn
from parigrad.core.errors import FileError
from parigrad.io.gguf import open_gguf
from parigrad.models.checkpoint import StoredModel
from parigrad.models.gguf.config import config_of, generation_config_of
from parigrad.models.gguf.tensors import tensors_of
from parigrad.models.weights import slots_of
from parigrad.tokenizers.gguf_vocabulary import tokenizer_of

__all__ = ["read_gguf"]


def read_gguf(path: Path, build: Callable[[dict[str, Any], Path], nn.Module]) -> tuple[nn.Module, StoredModel]:
    """The model comes from `build`, still without weights, and decides what the tensors are called."""
    file = open_gguf(path)
    if file.metadata.get("split.count", 0) not in (0, 1):
        raise FileError(f"{path} is one part of a split model. Join the parts with: llama-gguf-split --merge")
    config = config_of(file)
    model = build(config, path)
    tensors = tensors_of(file, config, slots_of(model))
    return model, StoredModel(path, config, tensors, tokenizer_of(file), generation_config_of(file))
