"""Gives a GGUF file's tensors the names and the layouts that they had before llama.cpp's converter."""

import functools
from collections.abc import Iterable
from typing import Any

import gguf
import numpy as np

from parigrad.core.dtypes import float32, is_float
from parigrad.core.errors import FileError
from parigrad.io.gguf import GgufFile, GgufTensor
from parigrad.models.checkpoint import StoredTensor
from parigrad.models.gguf.config import ROPE_DIVISORS


def tensors_of(file: GgufFile, config: dict[str, Any], wanted: Iterable[str]) -> dict[str, StoredTensor]:
    """The package maps many models' names to each of the file's, so it is asked for those that this model wants."""
    kind, found = config["model_type"], {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], file.metadata[f"{kind}.block_count"])
    # GPT-2's own checkpoint has no prefix.
    originals = {names.get_name(x.removeprefix("transformer."), (".weight", ".bias")): x for x in wanted}
    for name, tensor in file.tensors.items():
        if name == ROPE_DIVISORS:
            continue
        if name not in originals:
            raise FileError(
                f"{file.path} has the tensor {name!r:.80}, which is unknown in a {kind} model with its options. "
                "Use a model without it."
            )
        if tensor.format is None and not is_float(tensor.dtype):
            raise FileError(f"{name!r:.80} in {file.path} is {tensor.dtype}, not weights. Convert the model again.")
        found[originals[name]] = _restored(tensor, name.split(".")[2] if name.startswith("blk.") else "", config)
    return found


def _restored(tensor: GgufTensor, stem: str, config: dict[str, Any]) -> StoredTensor:
    """A misshapen tensor is left as it is, for the loader to refuse."""
    kind, shape = config["model_type"], tensor.shape
    stored = StoredTensor(tensor.path, shape, tensor.chunks, tensor.format)
    if kind == "llama" and stem in ("attn_q", "attn_k"):
        return stored._replace(read=functools.partial(_unpermuted, tensor, config["head_dim"]))
    if tensor.format is not None or len(shape) != 2:
        return stored
    if kind == "gpt2" and stem.startswith(("attn_", "ffn_")):
        return stored._replace(shape=shape[::-1], read=lambda: tensor.read().T)
    if stem == "ssm_conv1d":
        return stored._replace(shape=(shape[0], 1, shape[1]))
    if stem == "ssm_a":
        return stored._replace(read=functools.partial(_log_of_negation, tensor))
    return stored


def _unpermuted(tensor: GgufTensor, head_width: int) -> np.ndarray:
    """The converter interleaves the two halves of each head's rows. Packed rows move whole."""
    rows = tensor.read()
    return rows.reshape(-1, head_width // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _log_of_negation(tensor: GgufTensor) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.log(-tensor.read().astype(float32))
