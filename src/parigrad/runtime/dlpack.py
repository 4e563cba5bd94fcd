"""DLPack capsules, as descriptions of memory on any device.

NumPy makes and consumes every capsule, as if it held unsigned integers on the cpu, and never reads the memory. So the
deleters are its C code: Python callbacks would be unsafe while an exception is in flight, and at exit.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, DType, complex128
from parigrad.core.errors import SharingError
from parigrad.core.shapes import contiguous_strides
from parigrad.graph.node import ArrayType

CPU_TYPE, CUDA_TYPE, PINNED_TYPE, WEBGPU_TYPE = 1, 2, 3, 15
# NumPy knows the versioned capsule from 2.1 on.
VERSION = (1, 0) if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else None
_READ_ONLY, _IS_COPIED = 1, 2
_CODES_BY_NAME = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_CODES_BY_KIND = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_CODES = {dtype: _CODES_BY_NAME.get(dtype.name) or _CODES_BY_KIND[dtype.kind] for dtype in ALL_DTYPES}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    ]


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> tuple[_DLTensor, _Versioned | None]:
    if _is_named(capsule, b"dltensor"):
        return _DLTensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise SharingError(f"{capsule!r:.60} is not an unused DLPack capsule. Pass the array that made it.")
    header = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if header.major != 1:
        raise SharingError(f"DLPack {header.major}.{header.minor} is unknown. Copy the values with pg.asarray.")
    return header.tensor, header


def _stand_in(dtype: DType) -> DType:
    """A dtype of the same size that NumPy can collective."""
    return dtype if dtype is complex128 else np.dtype(f"u{dtype.itemsize}")


class Lease:
    """Memory on loan to another library. It dies when that library lets go."""

    def __init__(self, address: int, array_type: ArrayType, owner: object) -> None:
        self.owner, self.dtype = owner, array_type.dtype
        typestr = _stand_in(array_type.dtype).str
        self.__array_interface__ = {
            "version": 3,
            "shape": array_type.shape,
            "typestr": typestr,
            "data": (address, False),
        }


def make_capsule(lease: Lease, device: tuple[int, int], versioned: bool, is_copy: bool) -> Any:
    """Only a versioned capsule can say that memory which is not a copy is read-only."""
    carrier = np.asarray(lease)
    capsule = carrier.__dlpack__(max_version=VERSION) if versioned and VERSION else carrier.__dlpack__()
    del carrier  # A debugger that printed it would read device memory.
    tensor, header = _contents(capsule)
    (tensor.device_type, tensor.device_id), tensor.code = device, _CODES[lease.dtype]
    if header is not None:
        header.flags = _IS_COPIED if is_copy else _READ_ONLY
    return capsule


class Foreign(NamedTuple):
    """Another library's array. Its memory is there while `owner` lives."""

    address: int
    type: ArrayType
    strides: tuple[int, ...]  # In elements.
    device: tuple[int, int]
    owner: object


class _Offer(NamedTuple):
    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def consume_capsule(capsule: Any) -> Foreign:
    tensor, _ = _contents(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise SharingError(
            f"from_dlpack: no dtype here has DLPack's code {tensor.code} with {tensor.bits} bits. Cast it to float32."
        )
    shape, device = tuple(tensor.shape[: tensor.ndim]), (tensor.device_type, tensor.device_id)
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    tensor.device_type, tensor.device_id, tensor.code = CPU_TYPE, 0, _CODES_BY_KIND[_stand_in(dtype).kind]
    try:
        owner = np.from_dlpack(_Offer(capsule)).base  # It calls the producer's deleter when it dies.
    finally:
        (tensor.device_type, tensor.device_id), tensor.code = device, _CODES[dtype]
    return Foreign((tensor.data or 0) + tensor.byte_offset, ArrayType(shape, dtype), strides, device, owner)
