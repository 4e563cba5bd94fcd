"""Devices, evaluation, statistics and the per-thread modes."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import chosen_device
from parigrad.arrays.scopes import active
from parigrad.backends import available, backend_for, loaded_backends, present_devices
from parigrad.backends import is_available as is_available
from parigrad.core.devices import Device
from parigrad.core.dtypes import HALF_FLOATS, as_dtype, float32
from parigrad.core.errors import ArgumentError
from parigrad.core.modes import using_mode
from parigrad.core.trees import Stateful, flatten
from parigrad.graph.op import Node
from parigrad.runtime.evaluate import evaluate
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of


def devices() -> list[Device]:
    """The devices present, best first."""
    return present_devices()


def default_device(device: str) -> AbstractContextManager[None]:
    """Within the `with` block, this thread's new arrays go to `device`."""
    return using_mode("device", available(device))


def autocast(dtype: Any) -> AbstractContextManager[None]:
    """Within the `with` block, matmul and attention cast their inputs to `dtype`, unless it is float32 or `None`.

    As in PyTorch, losses, sums, powers, exponentials, logarithms, softmax and vector norms then give float32.
    """
    dtype = float32 if dtype is None else as_dtype(dtype)
    if dtype is not float32 and dtype not in HALF_FLOATS:
        raise ArgumentError(f"autocast: cannot compute in {dtype}. Use bfloat16 or float16, or float32 for none.")
    return using_mode("autocast", None if dtype is float32 else dtype)


def matmul_precision(precision: str) -> AbstractContextManager[None]:
    """Within the `with` block, "tf32" lets float32 matmuls use tensor cores, and "highest" does not.

    "int8" lets a `linear` with a quantized weight round its input to 8 bits, block by block, where that is faster.
    """
    if precision not in ("highest", "tf32", "int8"):
        raise ArgumentError(f"matmul_precision: {precision!r} is unknown. Use 'highest', 'tf32' or 'int8'.")
    return using_mode("matmul_precision", precision)


def exact() -> AbstractContextManager[None]:
    """Ops recorded in the `with` block, and their derivatives, give the same bits on any CPU and any CUDA GPU."""
    return using_mode("exact", True)


def _nodes_in(trees: tuple[Any, ...]) -> list[Node]:
    if len(trees) == 1 and type(trees[0]) is Array:
        return [trees[0]._value]
    leaves = [
        x for leaf in flatten(trees)[0] for x in (leaf._state().values() if isinstance(leaf, Stateful) else [leaf])
    ]
    return [leaf._value for leaf in leaves if isinstance(leaf, Array)]


def async_eval(*trees: Any) -> None:
    """Submits the arrays' work and returns, unless the device's queue is full. Under `compile` it does nothing."""
    if active.tracer is None:
        evaluate(_nodes_in(trees), "leave")


def eval(*trees: Any) -> None:
    """Computes the arrays in tuples, lists, dicts, modules and optimizers. Under `compile` it does nothing."""
    if active.tracer is None:
        evaluate(nodes := _nodes_in(trees), "wait")
        for node in nodes:
            if node.buffer.origin is not None:
                queue_of(backend_for(node.device)).check(node.buffer)


def synchronize(device: str | None = None) -> None:
    """Waits for the work submitted to one device, or to all."""
    for backend in loaded_backends() if device is None else [backend_for(available(device))]:
        queue_of(backend).synchronize()


@dataclass(frozen=True)
class Stats:
    """Three running totals, then three levels. `peak_bytes` includes the working memory of plans."""

    kernels_launched: int
    kernels_compiled: int
    host_fallbacks: int
    in_flight: int
    live_bytes: int
    peak_bytes: int


def stats(device: str | None = None) -> Stats:
    backend = backend_for(chosen_device(device))
    with lock:
        queue_of(backend).poll()
        backend.collect()
        return Stats(in_flight=len(queue_of(backend).in_flight), **asdict(backend.counters))
