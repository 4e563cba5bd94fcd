"""Gives a GGUF file's tensors the names and the layouts that they had before llama.cpp's converter."""

import functools
import re
from typing import Any

import numpy as np

from parigrad.core.dtypes import float32, is_float
from parigrad.core.errors import FileError
from parigrad.io.gguf import GgufFile, GgufTensor
from parigrad.models.checkpoint import StoredTensor
from parigrad.models.gguf.config import ROPE_DIVISORS

# "#" stands for the number of a layer.
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    **{f"blk.#.attn_{part}": f"model.layers.#.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.#.attn_{part}_norm": f"model.layers.#.self_attn.{part}_norm" for part in "qk"},
    **{f"blk.#.ffn_{part}": f"model.layers.#.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "blk.#.attn_norm": "transformer.h.#.ln_1",
    "blk.#.attn_qkv": "transformer.h.#.attn.c_attn",
    "blk.#.attn_output": "transformer.h.#.attn.c_proj",
    "blk.#.ffn_norm": "transformer.h.#.ln_2",
    "blk.#.ffn_up": "transformer.h.#.mlp.c_fc",
    "blk.#.ffn_down": "transformer.h.#.mlp.c_proj",
}
_MAMBA = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "blk.#.attn_norm": "backbone.layers.#.norm",
    "blk.#.ssm_conv1d": "backbone.layers.#.mixer.conv1d",
    "blk.#.ssm_a": "backbone.layers.#.mixer.A_log",
    "blk.#.ssm_d": "backbone.layers.#.mixer.D",
    **{f"blk.#.ssm_{part}": f"backbone.layers.#.mixer.{part}_proj" for part in ("in", "x", "dt", "out")},
}
_NAMES = {"llama": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA, "gpt2": _GPT2, "mamba": _MAMBA}
_PARTS = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)


def tensors_of(file: GgufFile, config: dict[str, Any]) -> dict[str, StoredTensor]:
    names, found = _NAMES[config["model_type"]] | {"output": "lm_head"}, {}
    for name, tensor in file.tensors.items():
        if name == ROPE_DIVISORS:
            continue
        layer, stem, suffix = _PARTS.fullmatch(name).groups("")  # type: ignore[union-attr]
        if (original := names.get(f"blk.#.{stem}" if layer else stem)) is None:
            raise FileError(f"{file.path} has the tensor {name!r:.80}, which is unknown. Use a model without it.")
        if tensor.format is None and not is_float(tensor.dtype):
            raise FileError(f"{name!r:.80} in {file.path} is {tensor.dtype}, not weights. Convert the model again.")
        found[original.replace("#", layer) + suffix] = _restored(tensor, stem, config)
    return found


def _restored(tensor: GgufTensor, stem: str, config: dict[str, Any]) -> StoredTensor:
    """A misshapen tensor is left as it is, for the loader to refuse."""
    kind, shape = config["model_type"], tensor.shape
    stored = StoredTensor(tensor.path, shape, tensor.runs, tensor.format)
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
