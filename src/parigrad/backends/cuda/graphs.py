"""Replays the steps of a plan as a CUDA graph, in which independent ones run side by side.

A graph has its addresses built in, and the two kinds here differ in what they do when a buffer moves.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.cuda.context import Context, checked
from parigrad.backends.cuda.dependencies import dependencies
from parigrad.backends.cuda.segments import Launcher, Launches
from parigrad.compiler.plan import ARENA, Plan, Step

_CHEAP_COPY_BYTES = 1 << 22
_MAX_PLACINGS, _MAX_REMEMBERED = 8, 64


class _GraphExec:
    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def __del__(self) -> None:
        if driver is not None:
            driver.cuGraphExecDestroy(self.handle)  # The driver lets a launch in flight finish first.


class _Capturable(Launches):
    def __init__(self, context: Context, steps: Sequence[Step], launchers: Sequence[Launcher]) -> None:
        super().__init__(context, steps, launchers)
        self._waits = dependencies(steps, [launcher.uses_workspace for launcher in launchers])
        self._slots = sorted({slot for _, addresses in self.launches for slot, _ in addresses})

    def _capture(self, buffer_in: Callable[[int], Buffer]) -> _GraphExec:
        stream, tails = self.context.stream, []  # type: ignore[var-annotated]
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for (launcher, addresses), waits in zip(self.launches, self._waits, strict=True):
                self._follow([node for earlier in waits for node in tails[earlier]])
                launcher.launch([buffer_in(slot).address + offset for slot, offset in addresses])
                checked(status := driver.cuStreamGetCaptureInfo(stream))
                tails.append(list(status[4]))
            awaited = {earlier for waits in self._waits for earlier in waits}
            self._follow([node for number, tail in enumerate(tails) if number not in awaited for node in tail])
        finally:
            ended = driver.cuStreamEndCapture(stream)
        graph = checked(ended)
        try:
            return _GraphExec(checked(driver.cuGraphInstantiate(graph, 0)))
        finally:
            driver.cuGraphDestroy(graph)

    def _follow(self, nodes: list[Any]) -> None:
        """Makes the next captured launch wait for these nodes and no others."""
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES.value
        edges = [None] * (driver.CUDA_VERSION >= 13000)  # An argument that the bindings for CUDA 12 lack.
        checked(driver.cuStreamUpdateCaptureDependencies(self.context.stream, nodes, *edges, len(nodes), replace))


class StagedGraph(_Capturable):
    """Results, and inputs that keep moving, go through buffers of its own."""

    def __init__(
        self, backend: Backend, context: Context, plan: Plan, steps: Sequence[Step], launchers: Sequence[Launcher]
    ) -> None:
        super().__init__(context, steps, launchers)
        self._backend = backend
        self._sizes = [array_type.nbytes for array_type in (*plan.inputs, *plan.outputs)]
        self._in_place = {ARENA, *plan.updated}
        self._written = {
            r.address.slot for step in steps for regions in step.arguments for r in regions[step.input_count :]
        }
        self._executable: _GraphExec | None = None
        self._captured: list[int] = []
        self._moves: Counter[int] = Counter()
        self._staged: dict[int, Buffer] = {}
        self._stage([slot for slot in self._slots if slot >= len(plan.inputs)], backend.allocate)

    def _stage(self, slots: list[int], allocate: Callable[[int], Buffer | None]) -> None:
        self._staged |= {slot: own for slot in slots if (own := allocate(self._sizes[slot])) is not None}
        self._slots = [slot for slot in self._slots if slot not in self._staged]

    def run(self, buffers: Sequence[Buffer]) -> None:
        if self._executable is None or [buffers[slot].address for slot in self._slots] != self._captured:
            self._stage_restless(buffers)
            self._executable = self._capture(lambda slot: self._staged.get(slot, buffers[slot]))
            self._captured = [buffers[slot].address for slot in self._slots]
        self.replay(buffers)

    def captured(self) -> tuple[object, list[int]]:
        """The graph, and the slots whose addresses it has built in."""
        return self._executable, self._slots

    def replay(self, buffers: Sequence[Buffer]) -> None:
        """Only while the buffers in those slots are the ones that were captured."""
        assert self._executable is not None
        stream = self.context.stream
        for slot, own in self._staged.items():
            if slot not in self._written:
                checked(driver.cuMemcpyDtoDAsync(own.address, buffers[slot].address, self._sizes[slot], stream))
        checked(driver.cuGraphLaunch(self._executable.handle, stream))
        for slot, own in self._staged.items():
            if slot in self._written:
                checked(driver.cuMemcpyDtoDAsync(buffers[slot].address, own.address, self._sizes[slot], stream))

    def _stage_restless(self, buffers: Sequence[Buffer]) -> None:
        moved = [slot for slot, old in zip(self._slots, self._captured, strict=False) if buffers[slot].address != old]
        self._moves.update(slot for slot in moved if slot not in self._in_place)
        self._captured, self._executable = [], None
        # Weights that were loaded anew move together and then stay; a batch moves alone, at every call.
        is_few = (
            sum(self._sizes[slot] for slot in moved if slot not in self._in_place) <= _CHEAP_COPY_BYTES
            and len(moved) <= 8
        )
        restless = [slot for slot in moved if self._moves[slot] >= (1 if is_few else 3)]
        self._stage(restless, self._backend.allocate_if_free)


class BoundGraph(Launches):
    """Runs a staged graph on buffers of which only those in the `moving` slots ever differ, and checks only those."""

    def __init__(self, graph: StagedGraph, moving: Sequence[int]) -> None:
        self.context, self.count, self.launches = graph.context, graph.count, graph.launches
        self._graph, self._moving = graph, set(moving)
        self._last: tuple[object, list[int], list[int]] = object(), [], []  # A capture, its slots, their addresses.

    def run(self, buffers: Sequence[Buffer]) -> None:
        graph, (capture, slots, addresses) = self._graph, self._last
        if graph.captured()[0] is capture and [buffers[slot].address for slot in slots] == addresses:
            graph.replay(buffers)
            return
        graph.run(buffers)
        capture, slots = graph.captured()
        slots = [slot for slot in slots if slot in self._moving]
        self._last = capture, slots, [buffers[slot].address for slot in slots]


class PlacedGraphs(_Capturable):
    """Writes large results where they belong. In a loop the allocator gives them a few places in turn, and each gets
    a graph. Places that do not recur are left to `otherwise`."""

    def __init__(
        self, context: Context, steps: Sequence[Step], launchers: Sequence[Launcher], otherwise: Launches
    ) -> None:
        super().__init__(context, steps, launchers)
        self._otherwise = otherwise
        self._executables: dict[tuple[int, ...], _GraphExec] = {}
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._patience = 2  # Doubles whenever a graph is dropped, so that capturing never takes over.

    def run(self, buffers: Sequence[Buffer]) -> None:
        placing = tuple([buffers[slot].address for slot in self._slots])
        if placing not in self._executables and not self._is_common(placing):
            self._otherwise.run(buffers)
            return
        if placing not in self._executables:
            if len(self._executables) == _MAX_PLACINGS:
                del self._executables[next(iter(self._executables))]
                self._patience *= 2
            self._executables[placing] = self._capture(buffers.__getitem__)
        checked(driver.cuGraphLaunch(self._executables[placing].handle, self.context.stream))

    def _is_common(self, placing: tuple[int, ...]) -> bool:
        if len(self._sightings) > _MAX_REMEMBERED:
            self._sightings.clear()
        self._sightings[placing] += 1
        return self._sightings[placing] >= self._patience and bool(self._sightings.pop(placing))
