"""Arrays over memory that another library owns, which comes as a buffer or through DLPack."""

import importlib
import weakref
from typing import Any

from parigrad.arrays.array import Array
from parigrad.backends import available, backend_for, is_available
from parigrad.backends.allocator import Buffer
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import int64
from parigrad.core.errors import DTypeError, SharingError
from parigrad.core.shapes import contiguous_strides
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import data, positions
from parigrad.runtime import dlpack
from parigrad.runtime.borrowed import borrow, copied, finish
from parigrad.runtime.evaluate import evaluate, upload
from parigrad.runtime.lock import lock

_DEVICE_TYPES = {"cpu": dlpack.CPU_TYPE, "cuda": dlpack.CUDA_TYPE, "webgpu": dlpack.WEBGPU_TYPE}


def borrowing(buffer: Buffer, array_type: ArrayType, device: Device) -> Array:
    """An array that shows what another library's memory holds at each moment, until it is assigned to."""
    array = Array(data(buffer, array_type, device))
    array._node = _loan_to(weakref.ref(array), buffer, array_type, device)
    array._base = object  # Its base always counts as alive, since the lender cannot be watched.
    return array


def _loan_to(holder: weakref.ref[Array], buffer: Buffer, array_type: ArrayType, device: Device) -> Node:
    def renew(copied: Node) -> None:
        if (array := holder()) is not None and array._node is copied:
            array._node = _loan_to(holder, buffer, array_type, device)

    return borrow(buffer, array_type, device, renew)


def dlpack_device(device: Device) -> tuple[int, int]:
    return _DEVICE_TYPES[device.kind], device.ordinal


def _cuda_sharing() -> Any:
    return importlib.import_module("parigrad.backends.cuda.sharing")  # Its bindings are optional.


def guarded(owner: object, device: Device) -> object:
    """On cuda, queued work may still read shared memory after its last user has let go."""
    return owner if device is CPU else _cuda_sharing().Guarded(backend_for(device), lock, owner)


def from_producer(x: Any, device: str | None, copy: bool | None) -> Array:
    """`from_dlpack` of another library's array."""
    if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} does not speak DLPack. Use pg.asarray.")
    kind, ordinal = map(int, x.__dlpack_device__())
    if kind == dlpack.CUDA_TYPE and (device is None or is_available(f"cuda:{ordinal}")):
        home = available(f"cuda:{ordinal}")
        request: dict[str, Any] = {"stream": _cuda_sharing().stream_handle(backend_for(home))}
    elif kind in (dlpack.CPU_TYPE, dlpack.PINNED_TYPE):
        home, request = CPU, {}
    elif device is None or copy is False:
        raise SharingError(f"from_dlpack: cannot share DLPack device {kind}. Pass device='cpu', and allow a copy.")
    else:
        home, request = CPU, {"dl_device": dlpack_device(CPU)}
    moves = device is not None and available(device) is not home
    if moves and copy is False:
        raise needs_copy(f"the values are on {home}")
    with lock:  # The producer makes our stream wait, which it must not do while another thread captures a graph.
        foreign = dlpack.consume_capsule(_capsule_of(x, request))
    if (foreign.device[0] == dlpack.CUDA_TYPE) != (home is not CPU):
        raise SharingError(f"from_dlpack: asked for memory on {home}, and got another. Move the values there first.")
    result = _imported(foreign, home, copy)
    return Array(upload(result.numpy(), available(device))) if device is not None and moves else result


def needs_copy(reason: str) -> SharingError:
    return SharingError(f"from_dlpack: {reason}, so they need a copy. Leave copy=False out.")


def _capsule_of(x: Any, request: dict[str, Any]) -> Any:
    try:
        try:
            return x.__dlpack__(max_version=dlpack.VERSION, **request)
        except TypeError:  # A producer from before DLPack 1.0.
            return x.__dlpack__(**request)
    except (BufferError, RuntimeError) as refusal:
        raise SharingError(f"from_dlpack: the {type(x).__name__} cannot be shared: {refusal}") from None


def _imported(foreign: dlpack.Foreign, device: Device, copy: bool | None) -> Array:
    shape, dtype = foreign.type
    if 0 in shape:
        return Array(constant(0.0, dtype, device).broadcast_to(shape))
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, foreign.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = ArrayType((sum(map(abs, reaches)) + 1,), dtype)
    buffer = Buffer(None, foreign.address - before * dtype.itemsize, span.nbytes, guarded(foreign.owner, device))
    is_contiguous = reaches == [(n - 1) * stride for n, stride in zip(shape, contiguous_strides(shape), strict=True)]
    is_aligned = buffer.address % (dtype.alignment if device is CPU else _cuda_sharing().ALIGNMENT) == 0
    if copy is False and not (is_contiguous and is_aligned):
        raise needs_copy("the values are not contiguous and aligned")
    if is_contiguous and is_aligned and not copy:
        return borrowing(buffer, foreign.type, device)
    if is_contiguous or not is_aligned:
        buffer = copied(backend_for(device), buffer, span.nbytes)
    if is_contiguous:
        return Array(data(buffer, foreign.type, device))
    places = constant(before, int64, device)
    for axis, stride in enumerate(foreign.strides):
        places = places + positions(shape, axis, device) * stride
    gathered = TAKE(data(buffer, span, device), places, axis=0)
    del places  # Or evaluation would store it.
    evaluate([gathered], "wait")
    finish(backend_for(device))
    return Array(gathered)
