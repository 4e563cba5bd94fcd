"""Memory, kernels and launches on the cpu."""

import ctypes
import dataclasses
import functools
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import llvm_version_info

from parigrad.backends import disk_cache
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend, Fence, Speed, TimedSegment
from parigrad.backends.commands import CommandList, DirectLaunch, Segment, SizedSegment, StopFlag
from parigrad.backends.cpu import clock
from parigrad.backends.cpu.jit import Jit, Library, keep_forever
from parigrad.backends.cpu.pool import Pool, aligned_bytes
from parigrad.backends.cpu.printer import print_module
from parigrad.backends.cpu.step_tables import NativeKernel, SizedStepTable, StepTable
from parigrad.backends.cpu.target import make_target
from parigrad.backends.executable import KernelCode, KernelTable
from parigrad.backends.kernel_cache import KernelCache
from parigrad.backends.worker import Task, Worker
from parigrad.compiler.plan import ALL_VALID, Plan, Step
from parigrad.core import host
from parigrad.core.devices import Device
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.sizes import Assumptions
from parigrad.graph.node import ArrayType
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Spec
from parigrad.library.impl import build_kernel

_LARGE_BYTES = 1 << 26
_MAX_KERNEL_BYTES = 1 << 26  # Of kernels that no executable holds.
# Work that last took less runs on the caller's thread, where it holds the lock and cannot be interrupted.
_SHORT_SECONDS = 0.05
_HANDOVER_SECONDS = 1e-4  # The same for a caller in a hurry: about what it costs to wake the worker.


class _NativeLibrary:
    """Kernels that were compiled together, and are unloaded together. A job holds those that it is to run."""

    def __init__(self, library: Library, table: dict[Spec, KernelCode]) -> None:
        self.table, self.nbytes = table, library.nbytes + len(table) * CpuBackend.kernel_bytes
        self.kernels = {
            spec: NativeKernel(address, code.programs, code.shared_memory_bytes, code.sizes)
            for (spec, code), address in zip(table.items(), library.addresses, strict=True)
        }
        # It owns the code, whose finalizers then run at the next load, and not wherever the last executable dies.
        self.unload: Callable[[], None] | None = [library].clear


class _Done(NamedTuple):
    report: Sequence[int]

    def is_done(self) -> bool:
        return True

    def block(self) -> None:
        return

    def wait(self) -> Sequence[int]:
        return self.report


class _Exported:
    """Lends a buffer to NumPy, read-only. While it lives, the buffer counts as shared."""

    def __init__(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (buffer.address + offset, True),
        }


def _report(buffer: Buffer, count: int) -> Sequence[int]:
    return struct.unpack_from(f"{count}q", buffer.handle)


def _view(buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
    if not array_type.shape and buffer.backend is not None:  # A scalar costs less to copy than to lend.
        return np.ndarray((), array_type.dtype, buffer.handle, offset).copy()
    return np.asarray(_Exported(buffer, offset, array_type.nbytes)).view(array_type.dtype).reshape(array_type.shape)


class CpuBackend(Backend):
    runs_on_host = True
    copies_parts = takes_sizes = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        isa, threads = host.instruction_set(), host.thread_count()
        dots = host.bfloat16_dots(isa)
        self.target, self._vector_bits = make_target(isa, threads, dots), 32 * isa.lanes
        self.description = f"{threads} thread{'s' * (threads > 1)}, {32 * isa.lanes}-bit vectors"
        self.driver = f"LLVM {'.'.join(map(str, llvm_version_info))} for {isa.cpu}"
        self.features = [f"{32 * isa.lanes}-bit vectors", "float64", *[f"bfloat16 dots ({dots})"] * (dots != "none")]
        self._total = host.memory_bytes()
        self._reserved = 0
        self.cache_limit = min(self._total // 16, 1 << 30)
        self._jit = Jit(isa)
        self.compiler_identity = self._jit.identity
        self._pool = Pool(self._jit, isa, threads)
        self.speed = Speed(2e10 * threads, 2e10 * threads, 5e9)
        self._worker = Worker(device)
        keep_forever(self._worker)  # And with it the memory of a job that is still running when the interpreter ends.
        self._transfers: dict[int, Task] = {}  # Writes and copies that had to queue, by their target's address.
        self._kernels: KernelCache[Spec, _NativeLibrary] = KernelCache(_MAX_KERNEL_BYTES)

    def total_bytes(self) -> int:
        return self._total

    def reserve(self, nbytes: int) -> tuple[int, Any] | None:
        # Linux grants memory that it does not have, and kills the process that then uses it.
        if self._reserved + nbytes > 0.95 * self._total or (nbytes > _LARGE_BYTES and nbytes > host.available_bytes()):
            return None
        try:
            block = aligned_bytes(nbytes)
        except MemoryError:
            return None
        self._reserved += nbytes
        return block.ctypes.data, block

    def free(self, handle: np.ndarray) -> None:
        self._reserved -= handle.size

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        is_own = type(buffer.handle) is np.ndarray  # Or else another library has lent it for a result.
        memory: Any = buffer.handle if is_own else (ctypes.c_char * buffer.capacity).from_address(buffer.address)
        target = np.ndarray(values.shape, values.dtype, memory, offset)
        if self._worker.is_idle() or self._worker.is_this_thread():
            target[...] = values
        else:  # Queued work may still use the memory, for the array that had it before.
            snapshot = values.copy()
            self._queue_transfer(buffer, lambda: np.copyto(target, snapshot))

    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        """The runtime has waited for the plan that wrote the values, if one did."""
        if (transfer := self._transfers.get(buffer.address)) is not None and not self._worker.is_this_thread():
            transfer.block()
        return _view(buffer, offset, array_type)

    def reads_at_once(self, buffer: Buffer, is_finished: bool) -> bool:
        return (transfer := self._transfers.get(buffer.address)) is None or transfer.is_done()

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        self._copy(target, target.handle[:nbytes], np.asarray(_Exported(source.lent(), 0, nbytes)))

    def copy_part(self, target: Buffer, to: int, source: Buffer, start: int, nbytes: int) -> None:
        self._copy(target, target.handle[to : to + nbytes], source.handle[start : start + nbytes])

    def _copy(self, target: Buffer, to: np.ndarray, content: np.ndarray) -> None:
        if self._worker.is_idle():
            to[:] = content
        else:
            self._queue_transfer(target, lambda: np.copyto(to, content))

    def _queue_transfer(self, target: Buffer, action: Callable[[], None]) -> None:
        transfers = self._transfers
        while transfers and transfers[oldest := next(iter(transfers))].is_done():
            del transfers[oldest]
        with Uninterrupted():
            transfers[target.address] = self._worker.submit(Task(action))

    def fence(self, report: Buffer | None, count: int) -> Fence:
        def fetch() -> Sequence[int]:
            return () if report is None else _report(report, count)

        return _Done(fetch()) if self._worker.is_idle() else self._worker.submit(Task(fetch))

    def launch(
        self, commands: CommandList, buffers: Sequence[Buffer], is_urgent: bool, stop_flag: StopFlag | None = None
    ) -> Fence | None:
        is_short = commands.seconds < (_HANDOVER_SECONDS if is_urgent else _SHORT_SECONDS)
        if is_short and stop_flag is None and self._worker.is_idle():
            report = self._run(commands, commands.segments, buffers, None)
            return _Done(report) if report.count(ALL_VALID) < len(report) else None
        lent = [buffer.lent() for buffer in buffers]
        return self._worker.submit(
            Task(lambda: self._run(commands, commands.polling(stop_flag, lent), lent, stop_flag))
        )

    def _run(
        self, commands: CommandList, segments: Iterable[Segment], buffers: Sequence[Buffer], stop_flag: StopFlag | None
    ) -> Sequence[int]:
        start, count = time.perf_counter(), commands.bounds_checks
        for segment in segments:
            segment(buffers)
        if stop_flag is None or not stop_flag.is_set:
            seconds = time.perf_counter() - start
            commands.seconds = max(seconds, commands.estimate) if commands.has_guards else seconds
        return _report(buffers[-2], count) if count else ()

    def bind(
        self, commands: CommandList, buffers: Sequence[Buffer], moving: Sequence[int]
    ) -> tuple[CommandList, DirectLaunch | None]:
        (table,) = commands.segments
        assert isinstance(table, StepTable)
        steps = table.bound(buffers, moving)
        is_short = max(commands.seconds, commands.estimate) < _SHORT_SECONDS  # A direct launch is not timed.
        direct = DirectLaunch(self._is_free, steps.addresses, steps.run) if is_short else None
        return dataclasses.replace(commands, segments=[steps]), direct

    def _is_free(self) -> bool:
        return self._pool.has_threads and self._worker.is_idle()

    def finish_on_host(self) -> None:
        self._worker.drain()

    def source(self, step: Step) -> str:
        return self._generate([step.kernel_spec])[0]

    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool, table: KernelTable | None = None) -> Segment:
        return StepTable(self._pool, steps, *self._kernels_of(steps, {} if table is None else table))

    def load_sized(self, plan: Plan, steps: Sequence[Step], table: KernelTable, assumed: Assumptions) -> SizedSegment:
        return SizedStepTable(self._pool, steps, *self._kernels_of(steps, table)).at

    def load_timed(self, plan: Plan, steps: Sequence[Step]) -> TimedSegment:
        """The pool reads the clock between steps. In Python, each time would include a wait for the GIL."""
        (kernels, modules), ticks = self._kernels_of(steps, {}), clock.Ticks(plan, steps)
        kernels = [self._clock, *(each for kernel in kernels for each in (kernel, self._clock))]
        return functools.partial(ticks.around, StepTable(self._pool, ticks.steps, kernels, modules))

    @functools.cached_property
    def _clock(self) -> NativeKernel:
        keep_forever(library := self._jit.load(clock.SOURCE, ["tick"]))
        return NativeKernel(library.addresses[0], programs=1, shared_memory_bytes=0)

    def _kernels_of(self, steps: Sequence[Step], table: KernelTable) -> tuple[list[NativeKernel], set[_NativeLibrary]]:
        specs = dict.fromkeys(step.kernel_spec for step in steps)
        modules = {spec: module for spec in specs if (module := self._kernels.get(spec)) is not None}
        for spec, module in modules.items():
            table.setdefault(spec, module.table[spec])
        by_binary: dict[str, dict[Spec, KernelCode]] = {}
        for spec in specs:
            if spec not in modules and (code := table.get(spec)) is not None:
                by_binary.setdefault(code.binary, {})[spec] = code
        for key, listed in by_binary.items():
            if (binary := disk_cache.recall(key)) is not None:
                modules |= dict.fromkeys(listed, self._link(binary, listed))
        if new := [spec for spec in specs if spec not in modules]:
            modules |= dict.fromkeys(new, module := self._compile(new))
            table |= module.table
        return [modules[step.kernel_spec].kernels[step.kernel_spec] for step in steps], set(modules.values())

    def _generate(self, specs: list[Spec]) -> tuple[str, dict[str, Kernel]]:
        """A module's LLVM IR, and its kernels by name."""
        built = [build_kernel(spec, self.target) for spec in specs]
        kernels = {f"{kernel.name}_{number}": kernel for number, kernel in enumerate(built)}
        return print_module(kernels, self._vector_bits), kernels

    def _compile(self, specs: list[Spec]) -> _NativeLibrary:
        """As one module, since each module has a cost of its own."""
        source, kernels = self._generate(specs)
        key, binary = self._jit.compile(source)
        codes = [
            KernelCode(key, name, x.programs, x.threads, x.shared_memory_bytes, x.sizes) for name, x in kernels.items()
        ]
        return self._link(binary, dict(zip(specs, codes, strict=True)))

    def _link(self, binary: bytes, listed: dict[Spec, KernelCode]) -> _NativeLibrary:
        module = _NativeLibrary(self._jit.link(binary, [code.name for code in listed.values()]), listed)
        with Uninterrupted():
            for spec in listed:
                self._kernels[spec] = module
        self.counters.kernels_compiled += len(listed)
        return module
