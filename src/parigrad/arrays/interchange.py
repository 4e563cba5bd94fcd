"""Sharing arrays with other libraries."""

import math
import os
from types import BuiltinFunctionType, FrameType
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.borrowing import borrowing, dlpack_device, from_producer, guarded, needs_copy
from parigrad.arrays.operands import asarray
from parigrad.autodiff.batching import Examples
from parigrad.autodiff.tapes import varies_along
from parigrad.backends import available, backend_for
from parigrad.core.callees import callee_of
from parigrad.core.devices import CPU
from parigrad.core.errors import ArgumentError, SharingError, TraceError
from parigrad.core.modes import Source, modes, user_source
from parigrad.graph.node import Tape
from parigrad.graph.op import Node
from parigrad.runtime import dlpack
from parigrad.runtime.borrowed import copied, finish, is_borrowed
from parigrad.runtime.evaluate import evaluate, read
from parigrad.runtime.queues import queue_of

__all__ = ["from_dlpack"]

_WITHOUT_SLOPE = frozenset([math.isnan, math.isinf, math.isfinite, math.isclose, math.floor, math.ceil, math.trunc])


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
    import sysconfig
    import traceback

    libraries = (*map(sysconfig.get_path, ("purelib", "stdlib")), os.path.dirname(os.path.dirname(__file__)) + os.sep)
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    installed = f"-packages{os.sep}"  # Packages may also lie in the user's or the system's folder.
    return next((x for x in lines if not x[0].startswith(libraries) and installed not in x[0]), user_source())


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
    return dlpack.Lease(buffer.address, node.type, guarded(buffer, node.device))


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array on `x`'s device, over its memory if that is contiguous and aligned. The memory is never written.

    Each op on the array takes the values that the memory holds at that call.
    """
    if isinstance(x, Array):
        if copy is False and device is not None and available(device) is not x.device:
            raise needs_copy(f"the values are on {x.device}")
        if is_borrowed(node := x._value) and not copy and (device is None or available(device) is node.device):
            return borrowing(node.buffer, node.type, node.device)
        return asarray(x, device=device)
    return from_producer(x, device, copy)
