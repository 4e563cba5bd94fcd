"""Runs a plan on PyTorch's tensors: over their own memory, or on copies that are kept on another device."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.compiler.plan import ALL_VALID
from parigrad.core.errors import OutOfMemoryError, StateError
from parigrad.core.interrupts import Uninterrupted
from parigrad.frontends.torch.backend.layouts import InputLayout, ResultLayout
from parigrad.frontends.torch.backend.tracing import TracedSegment
from parigrad.graph.node import ArrayType
from parigrad.runtime.evaluate import upload_buffer
from parigrad.runtime.loaded_executable import LoadedExecutable
from parigrad.runtime.lock import lock

_CUDA_ALIGNMENT = 256  # What cuBLASLt is promised of every buffer.
_BAD_INDEX = "parigrad: an index is out of range. To see which, run the model on the cpu."


class SegmentLaunch:
    """A plan, and what each of its buffers is, for one set of shapes and strides."""

    def __init__(
        self,
        executable: LoadedExecutable,
        traced: TracedSegment,
        layouts: Sequence[Any],
        results: Sequence[ResultLayout],
    ) -> None:
        self.executable, self.traced, self.has_run = executable, traced, False
        self.inputs: list[tuple[int, InputLayout]] = [(place, layouts[place]) for place in traced.tensors]
        pairs = zip(results, executable.plan.outputs, strict=False)
        self.results = [(*layout.shape_and_strides(array.shape), layout.dtype) for layout, array in pairs]

    def new_results(self, home: torch.device) -> list[torch.Tensor]:
        return [torch.empty_strided(shape, steps, dtype=dtype, device=home) for shape, steps, dtype in self.results]

    def keys(self, home: torch.device) -> list[torch.Tensor]:
        """Drawn by PyTorch, so that they follow its seed, and the state that activation checkpointing restores."""
        count = self.traced.key_count
        return [torch.randint(-(1 << 31), 1 << 31, (count, 2), dtype=torch.int32, device=home)] if count else []

    def run(self, tensors: list[Buffer], keys: list[Buffer], outputs: list[Buffer], waits: bool) -> None:
        """If it `waits`, it raises for an index out of range."""
        executable, inputs = self.executable, [*tensors, *[node.buffer for node in self.traced.constants], *keys]
        backend, queue = executable.backend, executable.queue
        with lock:
            if executable.plan.bounds_checks and len(outputs) < len(executable.plan.outputs):
                outputs = [*outputs, backend.allocate(executable.output_bytes[-1])]
            executable.run(inputs, [*outputs, _arena(backend, executable.plan.arena_bytes)], "wait")
        if waits:
            queue.drain()
            for buffer in (*outputs[:1], *[inputs[slot] for slot in executable.plan.updated[:1]]):
                queue.check(buffer)


def _arena(backend: Backend, nbytes: int) -> Buffer:
    try:
        return backend.arena(nbytes)
    except OutOfMemoryError:
        torch.cuda.empty_cache()  # PyTorch may hold much that it does not use.
        return backend.arena(nbytes)


def _lent(tensor: torch.Tensor) -> Buffer:
    return Buffer(None, tensor.data_ptr(), tensor.nbytes, tensor)


def launch_in_place(launch: SegmentLaunch, inputs: Sequence[Any], home: torch.device) -> list[torch.Tensor]:
    """PyTorch allocates the results, so its own order of streams decides when their memory is used again."""
    buffers: list[Buffer] = []
    is_cuda, copies = home.type == "cuda", {}
    for place, layout in launch.inputs:
        x = inputs[place]
        address = x.data_ptr()  # A tensor that is known to be all zeros has none.
        is_apart = not address or address % (_CUDA_ALIGNMENT if is_cuda else x.itemsize) or x.is_cuda != is_cuda
        if is_apart or layout.has_gaps or x.is_neg() or x.is_conj():
            base = layout.base(x)
            x = copies[len(buffers)] = base if base.data_ptr() != address and not is_apart else _copy_on(home, base)
            address = x.data_ptr()
        buffers.append(Buffer(None, address, x.nbytes, x))
    results, keys = launch.new_results(home), list(map(_lent, launch.keys(home)))
    if is_cuda:
        _run_in_stream(launch, buffers, keys, results, home)
    else:
        launch.run(buffers, keys, list(map(_lent, results)), waits=True)
    for slot in launch.traced.updates.values() if copies else ():
        if slot in copies:
            inputs[(each := launch.inputs[slot])[0]].permute(each[1].order).copy_(copies[slot])
    return results


def _copy_on(home: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=home).copy_(tensor, non_blocking=home.type == "cuda")


def _run_in_stream(
    launch: SegmentLaunch, buffers: list[Buffer], keys: list[Buffer], results: list[torch.Tensor], home: torch.device
) -> None:
    """Only a plan's first run waits to hear of a bad index. Later ones assert on the device, as PyTorch does."""
    if torch.cuda.is_current_stream_capturing():
        raise StateError("the parigrad back end makes CUDA graphs of its own. Call it outside torch.cuda.graph.")
    backend: Any = launch.executable.backend
    checks, stream = len(launch.executable.plan.bounds_checks), torch.cuda.current_stream(home).cuda_stream
    reports = [torch.empty(checks, dtype=torch.int64, device=home)] if checks else []
    with lock, Uninterrupted(), backend.in_order_with(stream):
        launch.run(buffers, keys, list(map(_lent, results + reports)), waits=bool(checks) and not launch.has_run)
    if checks and launch.has_run:
        torch._assert_async(reports[0].max() == ALL_VALID, _BAD_INDEX)
    launch.has_run = True


class _Resident(NamedTuple):
    bits: torch.Tensor
    buffer: Buffer


# For the storage of each parameter, the parts of it that are on other devices.
_residents: weakref.WeakKeyDictionary[Any, dict[Any, _Resident]] = weakref.WeakKeyDictionary()


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a dense tensor, in the order in which they lie."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _moved(tensor: torch.Tensor, backend: Backend, is_parameter: bool) -> Buffer:
    """A parameter stays there until it changes. A write through `.data` leaves no sign, so its bits are compared."""
    bits, storage = _memory(tensor), tensor.untyped_storage()
    kept = _residents.setdefault(storage, {}) if is_parameter else _residents.get(storage)
    if kept is None or not tensor.numel():
        return upload_buffer(bits.numpy(), backend.device)
    key = backend, tensor.storage_offset(), tensor.nbytes
    words = bits if tensor.itemsize % 4 else bits.view(torch.int32)  # They compare faster.
    if key not in kept or not torch.equal(kept[key].bits, words):
        kept[key] = _Resident(words.clone(), upload_buffer(bits.numpy(), backend.device))
    return kept[key].buffer


def launch_elsewhere(launch: SegmentLaunch, inputs: Sequence[Any], home: torch.device) -> list[torch.Tensor]:
    backend = launch.executable.backend
    bases = [(layout.base(x := inputs[place]), isinstance(x, torch.nn.Parameter)) for place, layout in launch.inputs]
    buffers = [_moved(base, backend, is_parameter) for base, is_parameter in bases]
    results, keys = launch.new_results(home), [_moved(x, backend, False) for x in launch.keys(home)]
    with lock:
        outputs = [backend.allocate(x.nbytes) for x in results]
    launch.run(buffers, keys, outputs, waits=True)
    with lock:
        for tensor, buffer in zip(results, outputs, strict=True):
            if tensor.numel():
                values = np.from_dlpack(_memory(tensor))
                values[:] = backend.read(buffer, 0, ArrayType(values.shape, values.dtype))
    return results
