"""PyTorch's tensors as our arrays and back, over the same memory."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.backends.allocator import Buffer
from parigrad.core.devices import CPU, Device
from parigrad.frontends.torch.conversion import DTYPES
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import data
from parigrad.runtime.dlpack import CPU_TYPE
from parigrad.runtime.evaluate import upload

_CUDA_ALIGNMENT = 256  # What cuBLASLt is promised of every buffer.


def example(size: Any) -> Any:
    """The value that a symbolic number had when it was traced, or `None` if it depends on a tensor's values."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


class InputLayout(NamedTuple):
    """How a tensor follows from a contiguous one."""

    order: tuple[int, ...]
    expanded: tuple[int, ...]  # The axes whose stride is 0.


def contiguous_base(tensor: torch.Tensor) -> tuple[torch.Tensor, InputLayout | None]:
    """Only a tensor with gaps or overlaps is copied. Transposes and broadcasts are redone inside our kernels."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor, None
    expanded = tuple(axis for axis, stride in enumerate(tensor.stride()) if stride == 0 and tensor.shape[axis] > 1)
    for axis in expanded:
        tensor = tensor.narrow(axis, 0, 1)
    order = memory_order(tensor.stride())
    return tensor.permute(order).contiguous(), InputLayout(order, expanded)


def borrowed(tensor: torch.Tensor, device: Device) -> Array:
    """Over a contiguous tensor's memory, for one compiled call. Such a call ends before it returns."""
    array_type = ArrayType(tuple(tensor.shape), DTYPES[tensor.dtype])
    if not (nbytes := tensor.nbytes):
        return zeros(*array_type, device=device)
    if tensor.data_ptr() % (array_type.dtype.alignment if device is CPU else _CUDA_ALIGNMENT) or not tensor.data_ptr():
        tensor = tensor.clone()  # A tensor that is known to be all zeros has no memory.
    return Array(data(Buffer(None, tensor.data_ptr(), nbytes, tensor), array_type, device))


class _Resident(NamedTuple):
    bits: torch.Tensor
    array: Array


# For the storage of each parameter, the parts of it that are on other devices.
_residents: weakref.WeakKeyDictionary[Any, dict[Any, _Resident]] = weakref.WeakKeyDictionary()


def _uploaded(tensor: torch.Tensor, device: Device) -> Array:
    return Array(upload(borrowed(tensor, CPU).numpy().copy(), device))


def moved(tensor: torch.Tensor, device: Device, is_parameter: bool) -> Array:
    """A contiguous cpu tensor on another device. A parameter stays there until it changes.

    A write through `.data` leaves a tensor's version as it was, so the bits themselves are compared.
    """
    storage = tensor.untyped_storage()
    kept = _residents.setdefault(storage, {}) if is_parameter else _residents.get(storage)
    if kept is None or not tensor.numel():
        return _uploaded(tensor, device)
    key = device, tensor.storage_offset(), tensor.shape, tensor.dtype
    bits = tensor.detach().as_strided((tensor.numel(),), (1,))
    bits = bits.view(torch.uint8 if tensor.element_size() % 4 else torch.int32)
    if key not in kept or not torch.equal(kept[key].bits, bits):
        kept[key] = _Resident(bits.clone(), _uploaded(tensor, device))
    return kept[key].array


def tensor_of(array: Array, home: torch.device, taken: set[int]) -> torch.Tensor:
    """PyTorch may write to it, so it is copied if its address is among those `taken` by other tensors."""
    tensor = from_dlpack(array.__dlpack__(dl_device=(CPU_TYPE, 0) if home.type == "cpu" else None))
    if tensor.data_ptr() in taken:
        return tensor.clone()
    taken.add(tensor.data_ptr())
    return tensor
