"""A model in a GGUF file, as the checkpoint that it was converted from."""

from pathlib import Path

from parigrad.core.errors import FileError
from parigrad.io.gguf import open_gguf
from parigrad.models.checkpoint import Checkpoint
from parigrad.models.gguf.config import config_of
from parigrad.models.gguf.tensors import tensors_of
from parigrad.models.gguf.vocabulary import tokenizer_of

__all__ = ["read_gguf"]


def read_gguf(path: Path) -> Checkpoint:
    file = open_gguf(path)
    if file.metadata.get("split.count", 0) not in (0, 1):
        raise FileError(f"{path} is one part of a split model. Join the parts with: llama-gguf-split --merge")
    config = config_of(file)
    return Checkpoint(path, config, tensors_of(file, config), tokenizer_of(file))
