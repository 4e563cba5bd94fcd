"""`load`: a model and its tokenizer, from the hub, a folder or a GGUF file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from parigrad import nn
from parigrad.arrays.control import default_device
from parigrad.arrays.operands import chosen_device
from parigrad.arrays.quantized import packable_format
from parigrad.core.dtypes import as_dtype, bfloat16, float16, float32, float64
from parigrad.core.errors import ArgumentError, DTypeError, FileError, ShapeError
from parigrad.core.modes import using_mode
from parigrad.io.files import read_head, read_json
from parigrad.io.hub import CONFIG, GENERATION_CONFIG, Folder, locate
from parigrad.models import generation_config, own_format
from parigrad.models.architectures import build
from parigrad.models.checkpoint import StoredModel
from parigrad.models.shards import stored_tensors
from parigrad.models.weights import fill
from parigrad.tokenizers.base import ByteTokenizer, Tokenizer
from parigrad.tokenizers.loading import read_tokenizer


class Opened(NamedTuple):
    """A model that has no weights yet, and the checkpoint that has them."""

    model: nn.Module
    checkpoint: StoredModel


def load(
    source: str | os.PathLike[str], device: str | None = None, dtype: Any = None, *, quantize: str | None = None
) -> tuple[nn.Module, Tokenizer]:
    """From a hub name, a folder or a GGUF file. Nothing is unpickled, and none of a repository's code is run.

    Weights become `dtype`, by default float32. Quantized ones stay so, and `quantize` quantizes the other matrices.
    """

    place, dtype = chosen_device(device), float32 if dtype is None else as_dtype(dtype)
    if dtype not in (float16, bfloat16, float32, float64):
        raise DTypeError(f"load: weights cannot be {dtype}. Use float32, bfloat16 or float16, or pass quantize='q8_0'.")
    if quantize is not None:
        packable_format(quantize)
    with default_device(place):
        model, checkpoint = _open_source(source)
        fill(model, checkpoint, place, dtype, quantize)
    model.generation_config = checkpoint.generation_config
    return model.eval(), checkpoint.tokenizer


def _open_source(source: str | os.PathLike[str]) -> Opened:

    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"load needs a hub name or a path, not a {type(source).__name__}.")
    found = locate(source)
    return _open_folder(found) if isinstance(found, Folder) else _open_file(found)


def _open_folder(folder: Folder) -> Opened:

    single = [name for name in folder.names() if name.endswith(".gguf")]
    path = folder.get(CONFIG, f"Name one GGUF file: {folder.name}/{single[0]}" if single else "Give a model's folder.")
    config = read_json(path)
    model = _build(config, path)  # First, so that nothing large is downloaded for a model that cannot run.
    tokenizer = ByteTokenizer() if own_format.is_of_bytes(config) else read_tokenizer(folder, config)
    own_file = folder.find(GENERATION_CONFIG)
    settings = generation_config.within_config(config) if own_file is None else read_json(own_file)
    return Opened(model, StoredModel(path, config, stored_tensors(folder), tokenizer, settings))


def _open_file(path: Path) -> Opened:
    from parigrad.models.gguf import read_gguf  # The `gguf` package is optional.

    if not (head := read_head(path)).startswith(b"GGUF"):
        cure = "Download or copy it again" if path.suffix == ".gguf" else f"Give the folder that holds {CONFIG}"
        raise FileError(f"{path} is not a GGUF file: it starts with {head[:8]!r}. {cure}.")
    return Opened(*read_gguf(path, _build))


def _build(config: dict[str, Any], path: Path) -> nn.Module:

    try:
        with using_mode("holds_backlog", True):  # Or the first weights, which are about to be replaced, are computed.
            return own_format.build(own_format.sizes_in(config)) if own_format.is_own(config) else build(config)
    except (ArgumentError, ShapeError) as error:
        raise FileError(f"{path}: {error}") from None
