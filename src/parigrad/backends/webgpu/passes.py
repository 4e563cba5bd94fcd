"""Runs the steps of a plan as one compute pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.executable import KernelCode
from parigrad.backends.webgpu.loss import Monitor
from parigrad.backends.webgpu.target import Window
from parigrad.core.interrupts import uninterrupted
from parigrad.core.sizes import Values, at, evaluator, has_sizes, is_sized


@dataclass
class ComputePipeline:
    pipeline: Any
    layout: Any
    nbytes: int
    code: KernelCode
    unload: Callable[[], None] | None = None  # wgpu itself keeps what queued work uses.


@dataclass
class Dispatch:
    pipeline: ComputePipeline
    windows: list[Window]
    grid: tuple[int, int]
    table: tuple[int, int]  # Its offset and its size.
    group: Any = None


class ComputePass:
    """Keeps its bind groups, and makes anew only those whose buffers have changed."""

    def __init__(self, monitor: Monitor, dispatches: list[Dispatch], tables: Any) -> None:
        self._monitor, self._device, self._dispatches, self._tables = monitor, monitor.device, dispatches, tables
        self._users: dict[int, list[Dispatch]] = {}
        for dispatch in dispatches:
            for slot in {window.slot for window in dispatch.windows}:
                self._users.setdefault(slot, []).append(dispatch)
        self._bound: dict[int, int] = {}
        self.is_brief = False  # Whether it has been seen to end so soon that a submit may as well wait for it.

    @uninterrupted
    def __call__(self, buffers: Sequence[Buffer]) -> None:
        with self._monitor:
            self._monitor.submit(self.encoded(buffers).finish())

    @uninterrupted
    def encoded(self, buffers: Sequence[Buffer]) -> Any:
        """An encoder that holds the pass, and can take more commands."""
        with self._monitor:
            self.encode((encoder := self._device.create_command_encoder()).begin_compute_pass(), buffers)
        return encoder

    def encode(self, compute: Any, buffers: Sequence[Buffer]) -> None:
        """Fills a compute pass that has been begun, and ends it."""
        for slot, users in self._users.items():
            if self._bound.get(slot) != buffers[slot].address:
                for dispatch in users:
                    dispatch.group = None
                self._bound[slot] = buffers[slot].address
        for dispatch in self._dispatches:
            dispatch.group = dispatch.group or self._bind_group(dispatch, buffers)
            compute.set_pipeline(dispatch.pipeline.pipeline)
            compute.set_bind_group(0, dispatch.group)
            compute.dispatch_workgroups(*dispatch.grid)
        compute.end()

    def _bind_group(self, dispatch: Dispatch, buffers: Sequence[Buffer]) -> Any:
        resources = [(self._tables, *dispatch.table)]
        for slot, offset, nbytes in dispatch.windows:
            resources.append((buffers[slot].handle, offset, min(nbytes, buffers[slot].capacity - offset)))
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": nbytes}}
            for number, (buffer, offset, nbytes) in enumerate(resources)
        ]
        return self._device.create_bind_group(layout=dispatch.pipeline.layout, entries=entries)


class SizedPass(ComputePass):
    """Its dispatches, and the `words` of its tables, have run-time sizes. It takes on their values as it is encoded.

    Each pass is submitted before the next is encoded, so the queue gets the tables just ahead of their use.
    """

    def __init__(self, monitor: Monitor, dispatches: list[Dispatch], tables: Any, words: Sequence[int]) -> None:
        super().__init__(monitor, dispatches, tables)
        self._places = np.array([place for place, word in enumerate(words) if is_sized(word)], np.intp)
        self._words = np.array([0 if is_sized(word) else word for word in words], np.int64)
        self._evaluate_words = evaluator([words[place] for place in self._places])
        self._growing = [dispatch for dispatch in dispatches if is_sized(*dispatch.grid)]
        self._evaluate_grids = evaluator([extent for dispatch in self._growing for extent in dispatch.grid])
        self._moving = [(dispatch, dispatch.windows) for dispatch in dispatches if has_sizes(dispatch.windows)]
        self._values: Values | None = None

    def at(self, values: Values) -> ComputePass:
        return _PassAtSizes(self, values)

    def resize(self, values: Values) -> None:
        if values == self._values:
            return
        self._values, extents = None, self._evaluate_grids(values)
        for dispatch, columns, rows in zip(self._growing, extents[::2], extents[1::2], strict=True):
            dispatch.grid = columns, rows
        for dispatch, windows in self._moving:  # Only in buffers that one binding cannot hold.
            dispatch.windows, dispatch.group = at(windows, values), None
        self._words[self._places] = self._evaluate_words(values)
        self._monitor.check()
        self._device.queue.write_buffer(self._tables, 0, self._words.astype(np.uint32))
        self._values = values


class _PassAtSizes(ComputePass):
    def __init__(self, shared: SizedPass, values: Values) -> None:
        self._monitor, self._device, self._shared, self._values = shared._monitor, shared._device, shared, values
        self.is_brief = False

    def encode(self, compute: Any, buffers: Sequence[Buffer]) -> None:
        self._shared.resize(self._values)
        self._shared.encode(compute, buffers)
