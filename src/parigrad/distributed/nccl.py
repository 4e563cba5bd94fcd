"""NCCL's collectives, on a stream of their own beside the one that computes."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from parigrad.backends.cuda.libraries import in_wheel
from parigrad.core.errors import RankError
from parigrad.graph.node import ArrayType

_FILE = "libnccl.so.2"
SUM = 0
# Of ncclDataType_t, those that are summed. Whatever is only moved goes as bytes.
TYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


_MOVE = [c_void_p, c_void_p, c_size_t, c_int]  # From, to, count and type.
_WHERE = [c_void_p, c_void_p]  # The communicator and the stream.
SIGNATURES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclAllReduce": [*_MOVE, c_int, *_WHERE],
    "ncclReduceScatter": [*_MOVE, c_int, *_WHERE],
    "ncclBroadcast": [*_MOVE, c_int, *_WHERE],
    "ncclAllGather": [*_MOVE, *_WHERE],
    "ncclGetErrorString": [c_int],
}


@functools.cache
def library() -> Any:
    """That of NVIDIA's wheel, or else the system's, or `None`."""
    try:
        loaded = ctypes.CDLL(str(in_wheel("nccl") or _FILE))
    except OSError:
        return None
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    loaded.ncclGetErrorString.restype = c_char_p
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RankError(
            f"{name} failed: {library().ncclGetErrorString(status).decode()}. Set NCCL_DEBUG=WARN to see why, or "
            "PARIGRAD_COLLECTIVES=host to do without NCCL."
        )


def unique_id() -> bytes:
    _call("ncclGetUniqueId", ctypes.byref(made := UniqueId()))
    return bytes(made)


class Communicator:
    """All ranks make theirs together. `stream` is the GPU's second stream."""

    def __init__(self, stream: Any, identity: bytes, rank: int, size: int) -> None:
        self._stream, self._size, self._handle = stream, size, c_void_p()
        with stream.context:
            _call("ncclCommInitRank", ctypes.byref(self._handle), size, UniqueId.from_buffer_copy(identity), rank)

    def start(
        self, kind: str, root: int, types: Sequence[ArrayType], operands: Sequence[int], results: Sequence[int]
    ) -> Callable[[], None]:
        """Queues it behind the device's work so far. Gives the call that makes later work wait for it."""
        self._stream.branch()
        with self._stream.context:
            _call("ncclGroupStart")  # The arrays of a bucket then share their kernels.
            try:
                for array_type, operand, result in zip(types, operands, results, strict=True):
                    name, *arguments = self._arguments(kind, root, array_type)
                    _call(name, operand, result, *arguments, self._handle, self._stream.address)
            finally:
                _call("ncclGroupEnd")
        return self._stream.mark()

    def _arguments(self, kind: str, root: int, operand: ArrayType) -> tuple[Any, ...]:
        if kind == "broadcast":
            return "ncclBroadcast", operand.nbytes, TYPES["uint8"], root
        if kind == "all_gather":
            return "ncclAllGather", operand.nbytes, TYPES["uint8"]
        count, dtype = operand.nbytes // operand.dtype.itemsize, TYPES[operand.dtype.name]
        if kind == "reduce_scatter":
            return "ncclReduceScatter", count // self._size, dtype, SUM
        return "ncclAllReduce", count, dtype, SUM
