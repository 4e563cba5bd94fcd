"""Dtypes and values, from PyTorch to parigrad and back."""

from typing import Any

import numpy as np
import torch

from parigrad.core.dtypes import DType
from parigrad.frontends import namespace as pg

_NAMES = (
    "bool_", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float8_e4m3fn", "float8_e5m2",
    "bfloat16", "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
DTYPES: dict[Any, DType] = {getattr(torch, name.rstrip("_")): getattr(pg, name) for name in _NAMES}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def from_torch_dtype(dtype: Any) -> DType:
    if dtype not in DTYPES:
        raise pg.DTypeError(f"parigrad has no dtype like {dtype}. Cast the tensor to another.")
    return DTYPES[dtype]


def to_torch_dtype(dtype: DType) -> Any:
    return _TORCH_DTYPES[dtype]


def from_tensor(tensor: Any, device: str | None = None) -> pg.Array:
    """An array with a copy of the tensor's values."""
    dtype = from_torch_dtype(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta:
        raise pg.DTypeError("parigrad takes only dense tensors that hold values, not sparse or meta ones.")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    if not flat.numel():
        return pg.zeros(tuple(tensor.shape), dtype, device=device)
    values = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # As bytes, since NumPy has no bfloat16.
    return pg.asarray(values.view(dtype).reshape(tuple(tensor.shape)), device=device)


def to_tensor(array: pg.Array) -> Any:
    """A cpu tensor with a copy of the array's values."""
    dtype = to_torch_dtype(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.numpy().flatten().view(np.uint8)).view(dtype).reshape(array.shape)
