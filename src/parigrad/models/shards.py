"""Finds a folder's weights: one safetensors file, or the shards that an index names."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parigrad.core.errors import FileError
from parigrad.io.files import read_json
from parigrad.io.hub import Folder
from parigrad.io.safetensors import TensorEntry, read_chunks, read_header
from parigrad.models.checkpoint import StoredTensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


def stored_tensors(folder: Folder) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _files(folder):
        for name, entry in read_header(path).tensors.items():
            if name in tensors:
                raise FileError(f"{name} is in both {tensors[name].file} and {path}. Use the shards of one model.")
            tensors[name] = StoredTensor(path, entry.shape, functools.partial(_read, path, name, entry))
    return tensors


def _read(path: Path, name: str, entry: TensorEntry) -> Iterator[np.ndarray]:
    if entry.dtype not in _FLOATS:  # Integers and float8 mean nothing without the scales of their scheme.
        raise FileError(f"{name} in {path} is {entry.dtype}. Use weights in {', '.join(_FLOATS)}, or a GGUF file.")
    return read_chunks(path, entry)


def _files(folder: Folder) -> list[Path]:
    if (single := folder.find(WEIGHTS)) is not None:
        return [single]
    if (index := folder.find(INDEX)) is None:
        pickles = [name for name in folder.names() if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
        cure = f"{pickles[0]} is a pickle, which could run code, so it is never loaded. " if pickles else ""
        raise folder.absence(WEIGHTS, f"{cure}Get the weights as safetensors, with {INDEX} if they are in shards.")
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(x, str) for x in places.values()):
        raise FileError(f"{index} has no weight_map from tensors to files. Get it again.")
    names = sorted(set(places.values()))
    for name in names:
        if not name.endswith(".safetensors") or set(name) & set("/\\:\0"):
            raise FileError(f"{index} names {name!r}, which is not a safetensors file beside it. Get it again.")
    return [folder.get(name, f"{INDEX} names it, so get every shard.") for name in names]
