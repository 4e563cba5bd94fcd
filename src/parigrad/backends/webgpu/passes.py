"""Runs the steps of a plan as one compute pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from parigrad.backends.allocator import Buffer
from parigrad.backends.executable import KernelCode
from parigrad.backends.webgpu.loss import Monitor
from parigrad.backends.webgpu.target import Window
from parigrad.core.interrupts import uninterrupted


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
        resources += [(buffers[slot].handle, offset, nbytes) for slot, offset, nbytes in dispatch.windows]
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": offset, "size": nbytes}}
            for number, (buffer, offset, nbytes) in enumerate(resources)
        ]
        return self._device.create_bind_group(layout=dispatch.pipeline.layout, entries=entries)
