"""Runs the steps of a plan: one launch at a time, or replayed as one CUDA graph."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from cuda.bindings import driver

from parigrad.backends.base import Backend, Buffer
from parigrad.backends.cuda.context import Context, checked
from parigrad.backends.cuda.dependencies import dependencies
from parigrad.backends.cuda.target import Source
from parigrad.compiler.memory import ARENA
from parigrad.compiler.plan import Plan, Step

_DEFAULT_SHARED_BYTES = 48 << 10
_CHEAP_COPY_BYTES = 1 << 22


class Launcher(Protocol):
    uses_workspace: bool

    def launch(self, addresses: Sequence[int]) -> None: ...


class GeneratedKernel:
    uses_workspace = False

    def __init__(self, context: Context, source: Source, code: bytes, width: int, sets: int) -> None:
        self._function = checked(
            driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(code)), source.name.encode())
        )
        if source.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, source.shared_bytes))
        self._blocks, self._width = source.blocks, width
        self._table = (ctypes.c_uint64 * (width * sets))()
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._table))
        self._rest = (
            1,
            source.threads,
            1,
            1,
            source.shared_bytes,
            context.stream,
            ctypes.addressof(self._parameters),
            0,
        )

    def launch(self, addresses: Sequence[int]) -> None:
        self._table[: len(addresses)] = list(addresses)
        checked(driver.cuLaunchKernel(self._function, self._blocks, len(addresses) // self._width, *self._rest))


class Launches:
    def __init__(self, context: Context, steps: Sequence[Step], launchers: Sequence[Launcher]) -> None:
        self.context = context
        self.launches = [
            (launcher, [region.address for regions in step.arguments for region in regions])
            for step, launcher in zip(steps, launchers, strict=True)
        ]

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        self.context.enter()
        for launcher, addresses in self.launches:
            launcher.launch([buffers[slot].address + offset for slot, offset in addresses])


class Graph(Launches):
    """A graph has its addresses built in. Results, and inputs that keep moving, go through buffers of its own."""

    def __init__(
        self, backend: Backend, context: Context, plan: Plan, steps: Sequence[Step], launchers: Sequence[Launcher]
    ) -> None:
        self._executable: Any = None
        super().__init__(context, steps, launchers)
        self._backend = backend
        self._waits = dependencies(steps, [launcher.uses_workspace for launcher in launchers])
        self._sizes = [array_type.nbytes for array_type in (*plan.inputs, *plan.outputs)]
        self._in_place = {ARENA, *plan.updated}
        self._written = {
            r.address.slot for step in steps for regions in step.arguments for r in regions[step.input_count :]
        }
        self._fixed = sorted({slot for _, addresses in self.launches for slot, _ in addresses})
        self._captured: list[int] = []
        self._moves: Counter[int] = Counter()
        self._staged: dict[int, Buffer] = {}
        self._stage([slot for slot in self._fixed if slot >= len(plan.inputs)], backend.allocate)

    def __del__(self) -> None:
        if self._executable is not None and driver is not None:
            driver.cuGraphExecDestroy(self._executable)  # The driver lets a launch in flight finish first.

    def _stage(self, slots: list[int], allocate: Callable[[int], Buffer | None]) -> None:
        self._staged |= {slot: own for slot in slots if (own := allocate(self._sizes[slot])) is not None}
        self._fixed = [slot for slot in self._fixed if slot not in self._staged]

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        self.context.enter()
        if self._executable is None or [buffers[slot].address for slot in self._fixed] != self._captured:
            self._capture(buffers)
        stream = self.context.stream
        for slot, own in self._staged.items():
            if slot not in self._written:
                checked(driver.cuMemcpyDtoDAsync(own.address, buffers[slot].address, self._sizes[slot], stream))
        checked(driver.cuGraphLaunch(self._executable, stream))
        for slot, own in self._staged.items():
            if slot in self._written:
                checked(driver.cuMemcpyDtoDAsync(buffers[slot].address, own.address, self._sizes[slot], stream))

    def _capture(self, buffers: Sequence[Buffer]) -> None:
        moved = [slot for slot, old in zip(self._fixed, self._captured, strict=False) if buffers[slot].address != old]
        self._moves.update(slot for slot in moved if slot not in self._in_place)
        self._captured = []
        # Weights that were loaded anew move together and then stay; a batch moves alone, at every call.
        is_few = (
            sum(self._sizes[slot] for slot in moved if slot not in self._in_place) <= _CHEAP_COPY_BYTES
            and len(moved) <= 8
        )
        restless = [slot for slot in moved if self._moves[slot] >= (1 if is_few else 3)]
        self._stage(restless, self._backend.allocate_if_free)
        stream, tails = self.context.stream, []  # type: ignore[var-annotated]
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for (launcher, addresses), waits in zip(self.launches, self._waits, strict=True):
                self._follow([node for earlier in waits for node in tails[earlier]])
                launcher.launch([self._staged.get(slot, buffers[slot]).address + offset for slot, offset in addresses])
                checked(status := driver.cuStreamGetCaptureInfo(stream))
                tails.append(list(status[4]))
            awaited = {earlier for waits in self._waits for earlier in waits}
            self._follow([node for number, tail in enumerate(tails) if number not in awaited for node in tail])
        finally:
            ended = driver.cuStreamEndCapture(stream)
        graph = checked(ended)
        try:
            executable = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        self.__del__()
        self._executable, self._captured = executable, [buffers[slot].address for slot in self._fixed]

    def _follow(self, nodes: list[Any]) -> None:
        """Makes the next captured launch wait for these nodes and no others."""
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES.value
        checked(driver.cuStreamUpdateCaptureDependencies(self.context.stream, nodes, None, len(nodes), replace))
