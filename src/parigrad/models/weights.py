"""Gives a model the weights of a checkpoint, with little more memory than they take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.control import eval as evaluate
from parigrad.arrays.creation import asarray
from parigrad.arrays.operands import cast_on_host
from parigrad.arrays.quantized import Quantized, dequantize
from parigrad.arrays.quantized import quantize as quantize_array
from parigrad.core.blocks import BlockFormat, block_format
from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, float16, float32, uint8
from parigrad.core.errors import FileError
from parigrad.core.heap import trim_heap
from parigrad.core.shapes import Shape
from parigrad.graph.node import ArrayType
from parigrad.models.architectures.base import Pretrained, Slot
from parigrad.models.checkpoint import StoredModel, StoredTensor
from parigrad.runtime.evaluate import upload_runs

_HEAD = "lm_head.weight"
_CHUNK_VALUES = 1 << 18
_MIN_TRIMMED_VALUES = 1 << 16  # A trim walks the whole heap, and a smaller weight leaves little in it.
_CURE = "Use the config and the weights of one model."


class _StoredWeight(NamedTuple):
    name: str
    tensor: StoredTensor
    is_transposed: bool = False


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """A model of `parigrad train` is stored as it is held."""
    if isinstance(model, Pretrained):
        return model.slots()
    return {x.name: Slot(x.owner, x.attribute, getattr(x.owner, x.attribute).shape) for x in model._entries()}


def fill(model: nn.Module, checkpoint: StoredModel, device: Device, dtype: DType, quantize: str | None = None) -> None:
    """Checks every name and shape, and only then reads the weights, one at a time."""
    for slot, stored in _paired(model, checkpoint):
        tensor, shape = stored.tensor, getattr(slot.owner, slot.attribute).shape
        weight: Array | Quantized
        if tensor.format is not None:
            weight = _blocks(stored, block_format(tensor.format), device)
            weight = weight if slot.is_quantizable else dequantize(weight, dtype).reshape(shape)
        elif quantize is not None and slot.is_quantizable and shape[1] % block_format(quantize).length == 0:
            weight = _quantized(stored, shape, block_format(quantize), device)
        else:
            weight = _floats(stored, shape, device, dtype)
        evaluate(weight)
        setattr(slot.owner, slot.attribute, weight)
        if math.prod(shape) >= _MIN_TRIMMED_VALUES:
            trim_heap()  # Of what its chunks left, and the tokenizer's parser.


def _paired(model: nn.Module, checkpoint: StoredModel) -> list[tuple[Slot, _StoredWeight]]:
    slots, tensors = slots_of(model), checkpoint.tensors
    names = {name: model.slot_name(name) if isinstance(model, Pretrained) else name for name in tensors}
    stored_as = {own: name for name, own in names.items()}
    pairs = []
    for own, slot in slots.items():
        if (name := stored_as.get(own)) is None:
            files = {tensor.file for tensor in tensors.values()}
            where = files.pop() if len(files) == 1 else f"the weights beside {checkpoint.path}"
            raise FileError(f"the tensor {own} is missing from {where}. {_CURE}")
        tensor = tensors[name]
        shape = slot.shape[::-1] if slot.is_transposed and tensor.format else slot.shape  # Blocks lie along inputs.
        if tuple(tensor.shape) != shape:
            raise FileError(f"{name} in {tensor.file} has shape {tensor.shape}, but the config needs {shape}. {_CURE}")
        pairs.append((slot, _StoredWeight(name, tensor, slot.is_transposed and not tensor.format)))
    for name, place in names.items():
        if place is not None and (place not in slots or stored_as[place] != name):
            raise FileError(f"{tensors[name].file} holds {name}, which the config has no place for. {_CURE}")
    if _HEAD in names and names[_HEAD] is None:
        _check_tie(tensors[_HEAD], next(stored for slot, stored in pairs if isinstance(slot.owner, nn.Embedding)))
    return pairs


def _check_tie(head: StoredTensor, embedding: _StoredWeight) -> None:
    chunks = zip(_chunks(head), _chunks(embedding.tensor), strict=False)
    if head.shape != embedding.tensor.shape or not all(np.array_equal(a, b) for a, b in chunks):
        raise FileError(
            f"{_HEAD} in {head.file} differs from {embedding.name}, though the config ties them. "
            "Set tie_word_embeddings to false."
        )


def _chunks(tensor: StoredTensor) -> Iterator[np.ndarray]:
    if not isinstance(values := tensor.read(), np.ndarray):
        return values
    flat = values.reshape(-1)
    return (flat[start : start + _CHUNK_VALUES] for start in range(0, flat.size, _CHUNK_VALUES))


def _whole(tensor: StoredTensor) -> np.ndarray:
    return values if isinstance(values := tensor.read(), np.ndarray) else np.concatenate(list(values))


def _floats(stored: _StoredWeight, shape: Shape, device: Device, dtype: DType) -> Array:
    tensor = stored.tensor
    if stored.is_transposed:
        return asarray(_finite(stored, _whole(tensor), dtype).reshape(tensor.shape).T, device=device)
    chunks = (_finite(stored, chunk, dtype) for chunk in _chunks(tensor))
    return Array(upload_runs(chunks, ArrayType(shape, dtype), device))


def _quantized(stored: _StoredWeight, shape: Shape, form: BlockFormat, device: Device) -> Quantized:
    """Chunk by chunk, since an embedding in float32 can outweigh the whole quantized model."""
    if stored.is_transposed:
        return quantize_array(_floats(stored, shape, device, float32), form.name)
    floats = (asarray(_finite(stored, chunk, float32), device=device) for chunk in _chunks(stored.tensor))
    chunks = (quantize_array(values.reshape(-1, form.length), form.name).data.numpy() for values in floats)
    array_type = ArrayType((shape[0], shape[1] // form.length * form.nbytes), uint8)
    return Quantized(Array(upload_runs(chunks, array_type, device)), form.name)


def _blocks(stored: _StoredWeight, form: BlockFormat, device: Device) -> Quantized:
    def checked(chunk: np.ndarray) -> np.ndarray:
        halves = chunk.reshape(-1).view(float16).reshape(-1, form.nbytes // 2)
        _finite(stored, halves[:, [at // 2 for at in (form.scale, form.minimum) if at is not None]], float16)
        return chunk.reshape(-1)

    *leading, width = stored.tensor.shape
    chunks = [values] if isinstance(values := stored.tensor.read(), np.ndarray) else values
    array_type = ArrayType((*leading, width // form.length * form.nbytes), uint8)
    return Quantized(Array(upload_runs(map(checked, chunks), array_type, device)), form.name)


def _finite(stored: _StoredWeight, values: np.ndarray, dtype: DType) -> np.ndarray:
    """Other programs' files have no checksums, so this is the one sign of damage that their values can give."""
    cast = cast_on_host(values, dtype)
    with np.errstate(invalid="ignore"):
        if np.isfinite(cast).all():
            return cast
        if np.isfinite(values).all():
            raise FileError(f"{stored.name} in {stored.tensor.file} overflows {dtype}. Use a dtype of wider range.")
    raise FileError(f"{stored.name} in {stored.tensor.file} holds NaN or infinity, so it is corrupt. Get it again.")
