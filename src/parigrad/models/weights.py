"""Moves weights between a model and a checkpoint, whose names and layouts may differ a little from the model's."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.control import eval as evaluate
from parigrad.arrays.creation import asarray
from parigrad.arrays.operands import cast_on_host
from parigrad.arrays.quantized import Quantized
from parigrad.arrays.quantized import quantize as packed
from parigrad.core.blocks import block_format
from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, float32
from parigrad.core.errors import FileError
from parigrad.core.node import ArrayType
from parigrad.models.checkpoint import Checkpoint, StoredTensor
from parigrad.nn.module import _Entry
from parigrad.runtime.evaluate import upload_runs

_HEAD = "lm_head.weight"
_RUN_VALUES = 1 << 18
_CURE = "Use the config and the weights of one model."


class _Stored(NamedTuple):
    name: str
    tensor: StoredTensor
    is_transposed: bool


def fill(model: nn.Module, checkpoint: Checkpoint, device: Device, dtype: DType, quantize: str | None = None) -> None:
    """Checks every name and shape, and only then reads the weights, one at a time."""
    for entries, stored in _paired(model, checkpoint):
        tensor, array = stored.tensor, entries[0].array
        is_matrix = array.ndim == 2 and all(isinstance(x.owner, nn.Linear | nn.Embedding) for x in entries)
        if tensor.format is not None:
            weight = Quantized(_whole(tensor), tensor.format, tensor.shape, device=device)
        elif quantize is not None and is_matrix and array.shape[1] % block_format(quantize).length == 0:
            weight = packed(_floats(stored, device, float32), quantize)
            evaluate(weight.data)
        else:
            array._value = _floats(stored, device, dtype)._value
            continue
        for entry in entries:
            setattr(entry.owner, entry.attribute, weight)


def as_stored(model: nn.Module, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The model's weights in the layouts of the hub's files."""
    return {name: x.T if _matches(model, "transposed", name) else x for name, x in weights.items()}


def _matches(model: nn.Module, kind: str, name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in getattr(model, kind, ()))


def _paired(model: nn.Module, checkpoint: Checkpoint) -> list[tuple[list[_Entry], _Stored]]:
    """Each of the model's arrays, under all its names, with its tensor."""
    prefix = getattr(model, "prefix", "")
    unused = {name.removeprefix(prefix): name for name in checkpoint.tensors}
    tied: dict[int, list[_Entry]] = {}
    for entry in model._entries():
        if entry.attribute not in entry.owner._transient:
            tied.setdefault(id(entry.array), []).append(entry)
    pairs, copies = [], []
    for entries in tied.values():
        own, shape = entries[0].name, entries[0].array.shape
        if not (names := [name for x in entries if (name := unused.pop(x.name.removeprefix(prefix), None))]):
            files = sorted({str(tensor.file) for tensor in checkpoint.tensors.values()})
            where = files[0] if len(files) == 1 else f"the weights beside {checkpoint.path}"
            raise FileError(f"the tensor {own} is missing from {where}. {_CURE}")
        tensor = checkpoint.tensors[names[0]]
        stored = _Stored(names[0], tensor, tensor.format is None and _matches(model, "transposed", own))
        if tuple(tensor.shape) != (shape := shape[::-1] if stored.is_transposed else shape):
            raise FileError(
                f"{names[0]} in {tensor.file} has shape {tensor.shape}, but the config asks for {shape}. {_CURE}"
            )
        pairs.append((entries, stored))
        copies += [(name, stored) for name in names[1:]]
    embeddings = [stored for entries, stored in pairs if isinstance(entries[0].owner, nn.Embedding)]
    if _HEAD in unused and embeddings:  # The model has no head of its own, so it uses its first embedding.
        copies.append((unused.pop(_HEAD), embeddings[0]))
    for short, name in unused.items():
        if not _matches(model, "ignored", short) and not _matches(model, "ignored", prefix + short):
            raise FileError(f"{checkpoint.tensors[name].file} holds {name}, which the config has no place for. {_CURE}")
    for name, stored in copies:
        _check_copy(_Stored(name, checkpoint.tensors[name], False), stored)
    return pairs


def _check_copy(copy: _Stored, original: _Stored) -> None:
    runs = zip(_runs(copy.tensor), _runs(original.tensor), strict=False)
    if copy.tensor.shape != original.tensor.shape or not all(np.array_equal(a, b) for a, b in runs):
        raise FileError(
            f"{copy.name} in {copy.tensor.file} differs from {original.name}, though the config ties them. "
            "Set tie_word_embeddings to false."
        )


def _runs(tensor: StoredTensor) -> Iterator[np.ndarray]:
    if not isinstance(values := tensor.read(), np.ndarray):
        return values
    flat = values.reshape(-1)
    return (flat[start : start + _RUN_VALUES] for start in range(0, flat.size, _RUN_VALUES))


def _whole(tensor: StoredTensor) -> np.ndarray:
    return values if isinstance(values := tensor.read(), np.ndarray) else np.concatenate(list(values))


def _floats(stored: _Stored, device: Device, dtype: DType) -> Array:
    tensor = stored.tensor
    if stored.is_transposed:
        return asarray(_finite(stored, _whole(tensor), dtype).reshape(tensor.shape).T, device=device)
    runs = (_finite(stored, run, dtype) for run in _runs(tensor))
    return Array(upload_runs(runs, ArrayType(tuple(tensor.shape), dtype), device))


def _finite(stored: _Stored, values: np.ndarray, dtype: DType) -> np.ndarray:
    """The files have no checksums, so this is the one sign of damage that their values can give."""
    cast = cast_on_host(values, dtype)
    with np.errstate(invalid="ignore"):
        if np.isfinite(cast).all():
            return cast
        if np.isfinite(values).all():
            raise FileError(f"{stored.name} in {stored.tensor.file} overflows {dtype}. Use a dtype of wider range.")
    raise FileError(f"{stored.name} in {stored.tensor.file} holds NaN or infinity, so it is corrupt. Get it again.")
