"""A collective as a step of a plan: it starts on NCCL or on a thread of the host, and is awaited later."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.cuda.libraries import how_to_install
from parigrad.backends.worker import Task, Worker
from parigrad.core.devices import CPU
from parigrad.core.errors import DTypeError, RankError
from parigrad.core.modes import modes
from parigrad.distributed import host, nccl, world
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, results_of
from parigrad.library.collective.op import COLLECTIVE
from parigrad.runtime.evaluate import evaluate

Kind: TypeAlias = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
BufferOffset: TypeAlias = tuple[Buffer, int]

_TRANSPOSES: dict[Kind, Kind] = {
    "all_reduce": "all_reduce",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "broadcast": "all_reduce",
}
_thread = Worker(CPU)  # MPI moves data only while a thread is in it.
_pending: deque[Callable[[], None]] = deque()


@dataclass(frozen=True)
class CollectiveCall:
    """Its operands are flat. `call` says all that the ranks must agree on."""

    kind: Kind
    call: str
    op: str = "sum"
    root: int = 0
    is_ordered: bool = False

    @property
    def works_in_place(self) -> bool:
        return self.kind in ("all_reduce", "broadcast")

    def result_type(self, operand: ArrayType) -> ArrayType:
        (length,), ranks = operand.shape, world.world_size()
        lengths = {"all_gather": length * ranks, "reduce_scatter": length // ranks}
        return ArrayType((lengths.get(self.kind, length),), operand.dtype)

    def pull_back(self, cotangents: Sequence[Node]) -> Sequence[Node]:
        """Each rank gets the gradient of the sum of all ranks' losses."""
        if self.op != "sum":
            raise DTypeError(f"the {self.op} over ranks has no derivative. Pass its input through pg.stop_gradient.")
        wide = [x.wide() for x in cotangents]
        pulled = run_collective(_TRANSPOSES[self.kind], f"of the gradient of {self.call}", wide)
        if self.kind == "broadcast" and world.rank() != self.root:
            keep_in_trace(*pulled)
            return [x.filled(0) for x in cotangents]
        return [x.astype(like.dtype) for x, like in zip(pulled, cotangents, strict=True)]

    def poll(self) -> "CollectiveCall":
        return CollectiveCall("all_reduce", "all_reduce of whether a compiled step's indices are in range")

    def claim(self, backend: Backend) -> None:
        world.claim(backend)

    def start(
        self,
        backend: Backend,
        types: Sequence[ArrayType],
        operands: Sequence[BufferOffset],
        results: Sequence[BufferOffset],
    ) -> None:
        _fatal_on_error(lambda: _pending.append(self._start(backend, types, operands, results)))

    def finish(self) -> None:
        _fatal_on_error(_pending.popleft())

    def _start(
        self,
        backend: Backend,
        types: Sequence[ArrayType],
        operands: Sequence[BufferOffset],
        results: Sequence[BufferOffset],
    ) -> Callable[[], None]:
        if self._suits_nccl(types) and (communicator := _communicator(backend)) is not None:
            _agree_here(self.call)
            sources, targets = ([buffer.address + offset for buffer, offset in x] for x in (operands, results))
            return communicator.start(self.kind, self.root, types, sources, targets)
        result_types = [self.result_type(operand) for operand in types]
        if backend.runs_on_host:
            given, made = list(map(_in_memory, operands, types)), list(map(_in_memory, results, result_types))
        else:
            given = [backend.read(*place, operand) for place, operand in zip(operands, types, strict=True)]
            made = [np.empty(*result) for result in result_types]
        cores = _cores_for_thread(backend)
        job = _thread.submit(Task(lambda: self._on_host(given, made, cores)))
        lent = [] if backend.runs_on_host else [(buffer.lent(), offset) for buffer, offset in results]

        def finish() -> None:
            job.wait()
            for place, values in zip(lent, made, strict=False):
                backend.write(*place, values)

        return finish

    def _suits_nccl(self, types: Sequence[ArrayType]) -> bool:
        """NCCL sums in an order of its own, and its maximum drops a NaN."""
        if self.kind in ("all_gather", "broadcast"):
            return True
        return self.op == "sum" and not self.is_ordered and all(x.dtype.name in nccl.TYPES for x in types)

    def _on_host(self, operands: host.Arrays, results: host.Arrays, cores: set[int] | None) -> None:
        if cores is not None:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cores)
        (group := world.process_group()).agree(self.call)
        if self.kind == "all_reduce":
            host.all_reduce(group, operands, results, self.op)
        elif self.kind == "reduce_scatter":
            host.reduce_scatter(group, operands, results, self.op)
        elif self.kind == "all_gather":
            host.all_gather(group, operands, results)
        else:
            host.broadcast(group, operands, results, self.root)


def run_collective(kind: Kind, subject: str, operands: list[Node], op: str = "sum", root: int = 0) -> tuple[Node, ...]:
    """Flat results. Outside `compile` it runs at once: left lazy, it would run when each rank happened to read it."""
    combines = kind in ("all_reduce", "reduce_scatter")
    is_ordered = combines and modes.exact
    settings = f" ({'exact ' * is_ordered}{op})" if combines else f" from rank {root}" * (kind == "broadcast")
    collective = CollectiveCall(kind, f"{kind}{settings} on {operands[0].device.kind} {subject}", op, root, is_ordered)
    node = COLLECTIVE(*[x.reshape((x.size,)) for x in operands], collective=collective)
    if active.tracer is not None:
        return results_of(node)
    evaluate([node], "wait")
    world.claim(None)  # An error then comes from this call.
    evaluate(results := results_of(node))
    return results


def keep_in_trace(*results: Node) -> None:
    """Even if this rank drops them, the others need its part."""
    if active.tracer is not None:
        active.tracer.after_each_call(lambda _: None, [Array(x) for x in results])


def _fatal_on_error(action: Callable[[], None]) -> None:
    """After a failure the plan ends, so nothing may still write to its memory, and no later collective may start."""
    try:
        action()
    except BaseException as error:
        group = world.process_group()
        group.failure = group.failure or f"a collective failed: {error}"
        _thread.drain()
        _pending.clear()
        raise


def _cores_for_thread(backend: Backend) -> set[int] | None:
    """With every core computing, it shares the caller's. Left free, it draws two ranks onto one core."""
    if sys.platform != "linux":
        return None
    core = _libc().sched_getcpu() if backend.runs_on_host else -1
    return {core} if core >= 0 else os.sched_getaffinity(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _in_memory(place: BufferOffset, array_type: ArrayType) -> np.ndarray:
    content = (ctypes.c_uint8 * array_type.nbytes).from_address(place[0].address + place[1])
    return np.frombuffer(memoryview(content), np.uint8).view(array_type.dtype)


def _agree_here(call: str) -> None:
    _thread.drain()
    world.process_group().agree(call)


@functools.cache
def _communicator(backend: Backend) -> nccl.Communicator | None:
    """NCCL's, if every rank has the library and a GPU of its own."""
    transport, group = world.chosen_transport(), world.process_group()
    if transport == "host" or (side_stream := _side_stream(backend)) is None:
        return None
    _agree_here("the first collective on cuda")
    gpus, have_library = zip(*group.all_gather_object((side_stream.gpu, nccl.library() is not None)), strict=True)
    if len(set(gpus)) < len(gpus):
        if transport == "nccl":
            raise RankError("NCCL needs a GPU for each rank. Start fewer ranks, or unset PARIGRAD_COLLECTIVES.")
        return None
    if not all(have_library):
        missing = f"rank {have_library.index(False)} cannot load NCCL. {how_to_install('nccl')}"
        if transport == "nccl":
            raise RankError(missing)
        if group.rank == 0:
            warnings.warn(f"The GPUs exchange through the host, which is slow, since {missing}", stacklevel=1)
        return None
    identity = group.broadcast_object(nccl.unique_id() if group.rank == 0 else None)
    return nccl.Communicator(side_stream, identity, group.rank, group.size)


def _side_stream(backend: Any) -> Any:
    return backend.new_side_stream() if hasattr(backend, "new_side_stream") else None
