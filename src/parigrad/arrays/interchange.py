"""Sharing arrays with other libraries."""

import importlib
import math
import os
import sysconfig
import traceback
from types import BuiltinFunctionType, FrameType
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.control import is_available
from parigrad.arrays.creation import asarray, borrowing, empty
from parigrad.autodiff.batching import Examples
from parigrad.autodiff.tapes import varies_along
from parigrad.backends import available, backend_for
from parigrad.backends.base import Buffer
from parigrad.core.callees import callee_of
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import int64
from parigrad.core.errors import ArgumentError, DTypeError, SharingError, TraceError
from parigrad.core.modes import Source, modes, user_source
from parigrad.core.shapes import contiguous_strides
from parigrad.graph.node import ArrayType, Tape
from parigrad.graph.op import Node, constant
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import data, positions
from parigrad.runtime import dlpack
from parigrad.runtime.borrowed import copied, finish, is_borrowed
from parigrad.runtime.evaluate import evaluate, read
from parigrad.runtime.queues import lock, queue_of

__all__ = ["from_dlpack"]

_DEVICE_TYPES = {"cpu": dlpack.CPU_TYPE, "cuda": dlpack.CUDA_TYPE, "webgpu": dlpack.WEBGPU_TYPE}
_WITHOUT_SLOPE = frozenset([math.isnan, math.isinf, math.isfinite, math.isclose, math.floor, math.ceil, math.trunc])


def dlpack_device(device: Device) -> tuple[int, int]:
    return _DEVICE_TYPES[device.kind], device.ordinal


def _cuda_sharing() -> Any:
    return importlib.import_module("parigrad.backends.cuda.sharing")  # Its bindings are optional.


def _guarded(owner: object, device: Device) -> object:
    """On cuda, queued work may still read shared memory after its last user has let go."""
    return owner if device is CPU else _cuda_sharing().Guarded(backend_for(device), lock, owner)


def _is_differentiated(node: Node) -> bool:
    tapes = [tape for tape in node.tapes if tape.is_open and not isinstance(tape, Examples)]
    # The other kind of tape follows the `fwd` of a custom rule, which takes care of one derivative.
    derivatives = [tape for tape in tapes if type(tape) is Tape]
    if len(derivatives) < len(tapes) and not modes.derivatives:
        return False
    return any(varies_along(tape, node) for tape in derivatives)


def check_may_leave(node: Node) -> None:
    """Refuses a value that is being differentiated, since its derivative would be lost without a sign."""
    if _is_differentiated(node):
        file, line = _line_outside_libraries()
        raise TraceError(
            f"{file}:{line} hands an array that is being differentiated to NumPy or another library, which would lose "
            "its derivative. Use parigrad's functions, or give the call a derivative with pg.custom_vjp. To treat the "
            "value as a constant, pass pg.stop_gradient(x) or x.numpy()."
        )


def check_may_be_float(node: Node, caller: FrameType) -> None:
    """The same, where the user has not asked for a Python number: as an argument of ours, or of `math`."""
    if not _is_differentiated(node):
        return
    if caller.f_globals.get("__name__", "").startswith("parigrad."):
        file, line = user_source()
        raise TraceError(
            f"{file}:{line} passes an array that is being differentiated for an option that is a plain number, which "
            "would lose its derivative. Write that step with arrays, as in attention(q * scale, k, v, scale=1) or "
            "prelu(x, slope). To treat the value as a constant, pass pg.stop_gradient(x)."
        )
    callee = callee_of(caller)
    if isinstance(callee, BuiltinFunctionType) and callee.__self__ is math and callee not in _WITHOUT_SLOPE:
        raise TraceError(
            f"{caller.f_code.co_filename}:{caller.f_lineno} passes an array that is being differentiated to "
            f"math.{callee.__name__}, which would lose its derivative. Use parigrad's functions. To treat the value as "
            "a constant, pass x.item()."
        )


def _line_outside_libraries() -> Source:
    """The line that called SciPy, and not the one in SciPy that reads the array."""
    libraries = (*map(sysconfig.get_path, ("purelib", "stdlib")), os.path.dirname(os.path.dirname(__file__)) + os.sep)
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((line for line in lines if not line[0].startswith(libraries)), user_source())


def export(node: Node, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """The values are there on return, so the consumer may read them on any stream."""
    own, host = dlpack_device(node.device), dlpack_device(CPU)
    target = own if dl_device is None else tuple(map(int, dl_device))
    if target != host and (target != own or own[0] != dlpack.CUDA_TYPE):
        raise SharingError(
            f"cannot share an array on {node.device} as DLPack device {target}. Move it with .to('cpu')."
        )
    if target != own and copy is False:
        raise SharingError(f"an array on {node.device} reaches the cpu only as a copy. Leave copy=False out.")
    if stream is not None and (target == host or not isinstance(stream, int) or stream == 0 or stream < -1):
        raise ArgumentError(
            f"__dlpack__: cannot use the stream {stream!r}. Pass None, or on cuda -1, 1, 2 or a handle."
        )
    is_copy = bool(copy) or target != own
    if target == host:
        values = np.array(read(node)) if is_copy else read(node)
        lease = dlpack.Lease(values.ctypes.data, node.type, values)
    else:
        lease = _cuda_lease(node, is_copy)
    return dlpack.make_capsule(lease, target, max_version is not None and max_version[0] >= 1, is_copy)


def _cuda_lease(node: Node, is_copy: bool) -> dlpack.Lease:
    backend = backend_for(node.device)
    evaluate([node], "wait")
    queue_of(backend).check(buffer := node.buffer)
    if is_copy:
        buffer = copied(backend, buffer, node.type.nbytes)
    else:
        finish(backend)
    return dlpack.Lease(buffer.address, node.type, _guarded(buffer, node.device))


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array on `x`'s device, over its memory if that is contiguous and aligned. The memory is never written.

    Each op on the array takes the values that the memory holds at that call.
    """
    if isinstance(x, Array):
        if copy is False and device is not None and available(device) is not x.device:
            raise _needs_copy(f"the values are on {x.device}")
        if is_borrowed(node := x._value) and not copy and (device is None or available(device) is node.device):
            return borrowing(node.buffer, node.type, node.device)
        return asarray(x, device=device)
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
        raise _needs_copy(f"the values are on {home}")
    with lock:  # The producer makes our stream wait, which it must not do while another thread captures a graph.
        foreign = dlpack.consume_capsule(_capsule_of(x, request))
    if (foreign.device[0] == dlpack.CUDA_TYPE) != (home is not CPU):
        raise SharingError(f"from_dlpack: asked for memory on {home}, and got another. Move the values there first.")
    result = _imported(foreign, home, copy)
    return asarray(result.numpy(), device=device) if moves else result


def _needs_copy(reason: str) -> SharingError:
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
        return empty(shape, dtype, device=device)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, foreign.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = ArrayType((sum(map(abs, reaches)) + 1,), dtype)
    buffer = Buffer(None, foreign.address - before * dtype.itemsize, span.nbytes, _guarded(foreign.owner, device))
    is_contiguous = reaches == [(n - 1) * stride for n, stride in zip(shape, contiguous_strides(shape), strict=True)]
    is_aligned = buffer.address % (dtype.alignment if device is CPU else _cuda_sharing().ALIGNMENT) == 0
    if copy is False and not (is_contiguous and is_aligned):
        raise _needs_copy("the values are not contiguous and aligned")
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
