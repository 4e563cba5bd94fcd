"""Memory, kernels and launches on one NVIDIA GPU."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from cuda.bindings import driver

from parigrad.backends import disk_cache
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Fence, Speed, TimedSegment
from parigrad.backends.commands import CommandList, Segment, SizedSegment
from parigrad.backends.cuda import compiler, libraries
from parigrad.backends.cuda.blas import WORKSPACE_BYTES, Blas, Gemm, Matmul, describe_gemm
from parigrad.backends.cuda.context import OUT_OF_MEMORY, Context, checked
from parigrad.backends.cuda.cudnn import Convolution, Cudnn
from parigrad.backends.cuda.graphs import BoundGraph, PlacedGraphs, StagedGraph
from parigrad.backends.cuda.recurring import MIN_STEPS, RecurringLaunches
from parigrad.backends.cuda.segments import GeneratedKernel, KernelAtSizes, Launcher, Launches, NestedPlan
from parigrad.backends.cuda.side_stream import SideStream
from parigrad.backends.cuda.sized import ChainedLaunches, LaunchTable
from parigrad.backends.cuda.stopwatch import EventTimer
from parigrad.backends.cuda.target import CudaSource, generate, make_target, table_sets
from parigrad.backends.cuda.transfers import Fences, Uploads
from parigrad.backends.executable import KernelCode, KernelTable
from parigrad.backends.kernel_cache import KernelCache
from parigrad.backends.submission_thread import ThreadedBackend, sleep_until
from parigrad.compiler.plan import Plan, Step, step_at
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.core.sizes import Assumptions, Values
from parigrad.graph.node import ArrayType
from parigrad.ir.gpu.hardware import power_of_two_above
from parigrad.ir.specs import Call, Fused, Spec
from parigrad.library.convolution.vendor import as_problem, without_library
from parigrad.library.target import CUBLAS, CUDNN

_BYTES_IN_A_LAUNCH = 1 << 22  # Copied in about half the time that a launch from Python takes.
_MIN_PLACED, _MIN_PLACED_BYTES = 3, 1 << 20
_LAUNCHES_AT_ONCE = 256  # A stream takes about 1,000, and then a launch blocks within the driver.
_MAX_KERNEL_BYTES = 1 << 26  # Of kernels that no executable holds.

_Key: TypeAlias = tuple[Spec, int]  # With the sets of arguments that the kernel has room for.
_Compiling: TypeAlias = tuple[CudaSource, Future[bytes]]


def _compiling_order(spec: Spec) -> tuple[bool, bool]:
    """Templates take NVRTC the longest, and then reductions, so those start first."""
    return isinstance(spec, Fused), isinstance(spec, Fused) and spec.space is None


class CudaBackend(ThreadedBackend):
    segments_ahead = 1
    copies_parts = takes_sizes = True
    retires_in_batches = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._context = context = Context(device.ordinal)
        self.target = make_target(context.architecture, context.gpu, libraries.has_cudnn())
        self.description, self.compiler_identity = context.name, compiler.identity()
        major, minor = divmod(checked(driver.cuDriverGetVersion()), 1000)
        self.driver = f"CUDA {major}.{minor // 10}"
        self.features = [context.architecture, *["tensor cores"] * context.gpu.has_tensor_cores, "float64"]
        flops = 4e11 * context.multiprocessors  # 128 fused multiply-adds in each, at about 1.5 GHz.
        self.speed = Speed(flops, flops * (8 if context.gpu.has_tensor_cores else 1), 1.5e10 * context.multiprocessors)
        self.cache_limit = context.total_bytes // 4
        with context:
            self._uploads, self._fences = Uploads(context), Fences(context)
            self._handoff = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        self._launchers: KernelCache[_Key, Launcher] = KernelCache(_MAX_KERNEL_BYTES)
        self._precompiling: LruCache[_Key, _Compiling] = LruCache(_MAX_KERNEL_BYTES)
        self._gemms: KernelCache[Hashable, Gemm] = KernelCache(0)  # Plans with run-time sizes share theirs.
        self._blas: Blas | None = None
        self._workspace: Buffer | None = None
        self._cudnn = Cudnn(int(context.stream))
        self._cudnn_workspace: Buffer | None = None

    def total_bytes(self) -> int:
        return self._context.total_bytes

    def reserve(self, nbytes: int) -> tuple[int, Any] | None:
        with self._context:
            if nbytes > self._context.total_bytes or (result := driver.cuMemAlloc(nbytes))[0] == OUT_OF_MEMORY:
                return None
        address = int(checked(result))
        return address, address

    def free(self, handle: int) -> None:
        self._after_queued_work(lambda: checked(driver.cuMemFree(handle)))

    def _after_queued_work(self, release: Callable[[], object]) -> None:
        """Gives up something that the work in the queue may still use."""

        def in_turn() -> None:
            self._wait_for_device()
            with self._context:
                release()

        self._in_turn(in_turn)

    def _wait_for_device(self) -> None:
        self._context.synchronize()

    def wait_for_other_libraries(self) -> None:
        with self._context:
            checked(driver.cuCtxSynchronize())

    @contextlib.contextmanager
    def in_order_with(self, stream: int) -> Iterator[None]:
        """What is launched within the block runs as if it were queued in that other stream. The host does not wait."""
        self._follow(self._context.stream, stream)
        try:
            yield
        finally:
            self.finish_on_host()
            self._follow(stream, self._context.stream)

    def _follow(self, stream: Any, earlier: Any) -> None:
        with self._context:
            checked(driver.cuEventRecord(self._handoff, earlier))
            checked(driver.cuStreamWaitEvent(stream, self._handoff, 0))  # It keeps the record that it was given.

    def _write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        with self._context:
            self._uploads.send(buffer.address + offset, values.reshape(-1).view(np.uint8))

    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        self.finish_on_host()
        self._check_failure()
        self._wait_for_device()  # The copy would wait too, but deaf to Ctrl-C.
        return self._download(buffer.address + offset, array_type, self._context.stream)

    def read_finished(self, buffer: Buffer, array_type: ArrayType) -> np.ndarray:
        return self._download(buffer.address, array_type, self._context.side_stream)

    def reads_at_once(self, buffer: Buffer, is_finished: bool) -> bool:
        return is_finished

    def _download(self, address: int, array_type: ArrayType, stream: Any) -> np.ndarray:
        values = np.empty(*array_type)
        with self._context:
            checked(driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, stream))
            checked(driver.cuStreamSynchronize(stream))
        return values

    def copy_part(self, target: Buffer, to: int, source: Buffer, start: int, nbytes: int) -> None:
        into = Buffer(None, target.address + to, nbytes, target.handle)
        self.copy(into, Buffer(None, source.address + start, nbytes, source.handle), nbytes)

    def _copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        with self._context:
            checked(driver.cuMemcpyDtoDAsync(target.address, source.address, nbytes, self._context.stream))

    def _mark(self, report: Buffer | None, count: int) -> Fence:
        with self._context:
            return self._fences.mark(0 if report is None else report.address, count)

    def _issue(self, segment: Segment, buffers: Sequence[Buffer], bounds_checks: int) -> Fence:
        with self._context:
            if isinstance(segment, Launches):  # Nearly all are, and need not enter the context again.
                segment.run(buffers)
            else:
                segment(buffers)
            return self._fences.mark(buffers[-2].address if bounds_checks else 0, bounds_checks)

    def _for_thread(self, segment: Segment) -> Segment:
        """Never a graph: capturing one allocates, which needs the runtime's lock."""
        return functools.partial(self._launch_in_parts, segment) if isinstance(segment, Launches) else segment

    def _launch_in_parts(self, segment: Launches, buffers: Sequence[Buffer]) -> None:
        """Waits for room in Python. Blocked within a library, the thread would hold its locks, even during exit."""
        segment.run_part(buffers, 0, _LAUNCHES_AT_ONCE)
        for start in range(_LAUNCHES_AT_ONCE, segment.count, _LAUNCHES_AT_ONCE):
            earlier = self._mark(None, 0)
            segment.run_part(buffers, start, _LAUNCHES_AT_ONCE)
            sleep_until(earlier)

    def new_side_stream(self) -> SideStream:
        return SideStream(self._context)

    def catch_up(self) -> None:
        self._worker.drain()

    def source(self, step: Step) -> str:
        if (library := self.library_of(step)) is not None:
            return "// cublasLtMatmul" if library == CUBLAS else "// cudnnBackendExecute"
        return generate(step.kernel_spec, table_sets(step), self.target).text

    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool, table: KernelTable | None = None) -> Segment:
        context, launchers = self._context, self._launchers_of(steps, {} if table is None else table)
        if not replayed and len(steps) >= MIN_STEPS:
            return RecurringLaunches(context, steps, launchers)
        # Copying a graph's results out can cost more than the launches that it saves.
        result_bytes = sum(array_type.nbytes for array_type in plan.outputs)
        is_staged = replayed and result_bytes < (len(steps) - 1) * _BYTES_IN_A_LAUNCH
        usual = StagedGraph(self, context, plan, steps, launchers) if is_staged else Launches(context, steps, launchers)
        if replayed and len(steps) >= _MIN_PLACED and result_bytes >= _MIN_PLACED_BYTES:
            return PlacedGraphs(context, steps, launchers, usual)
        return usual

    def load_sized(self, plan: Plan, steps: Sequence[Step], table: KernelTable, assumed: Assumptions) -> SizedSegment:
        self.precompile(steps, table)
        pieces = [
            functools.partial(self._convolutions_at, list(group), table)
            if is_cudnn
            else self._launch_table(list(group), table, assumed)
            for is_cudnn, group in itertools.groupby(steps, lambda step: self.library_of(step) == CUDNN)
        ]
        return pieces[0] if len(pieces) == 1 else lambda values: ChainedLaunches([piece(values) for piece in pieces])

    def _launch_table(
        self, steps: list[Step], table: KernelTable, assumed: Assumptions
    ) -> Callable[[Values], Launches]:
        kernels: Any = iter(self._launchers_of([step for step in steps if not self.library_of(step)], table))
        runners: list[GeneratedKernel | Gemm] = []
        gemms: dict[Gemm, Sequence[int]] = {}
        with self._context:
            for step in steps:
                if not self.library_of(step):
                    runners.append(next(kernels))
                    continue
                assert isinstance(step.spec, Call)
                with assumed.active():
                    kind, numbers = key = describe_gemm(step.spec)
                if (gemm := self._gemms.get(key)) is None:
                    self._gemms[key] = gemm = Gemm(self._library(), kind)
                runners.append(gemm)
                gemms[gemm] = numbers
            return LaunchTable(self._context, steps, runners, gemms)

    def _convolutions_at(self, steps: list[Step], table: KernelTable, values: Values) -> Launches:
        """cuDNN needs a plan for each size, and perhaps more workspace. Only the holder of the lock can allocate."""
        steps = [step_at(step, values) for step in steps]
        return Launches(self._context, steps, self._launchers_of(steps, table))

    def bind(self, commands: CommandList, buffers: Sequence[Buffer], moving: Sequence[int]) -> tuple[CommandList, None]:
        if isinstance(graph := commands.segments[0], StagedGraph):
            return dataclasses.replace(commands, segments=[BoundGraph(graph, moving)]), None
        return commands, None

    def for_recurring_buffers(self, commands: CommandList) -> CommandList:
        segments = [
            PlacedGraphs(self._context, x.steps, x.launchers, x) if isinstance(x, RecurringLaunches) else x
            for x in commands.segments
        ]
        return dataclasses.replace(commands, segments=segments)

    def load_timed(self, plan: Plan, steps: Sequence[Step]) -> TimedSegment:
        return functools.partial(self._stopwatch.time, [self.load(plan, [step], replayed=False) for step in steps])

    @functools.cached_property
    def _stopwatch(self) -> EventTimer:
        with self._context:
            return EventTimer(self._context)

    def library_of(self, step: Step) -> str | None:
        return self.target.library_of(step.spec)

    def precompile(self, steps: Iterable[Step], table: KernelTable) -> None:
        keys = {(step.kernel_spec, table_sets(step)): None for step in steps if not step.on_host and not step.body}
        new = [key for key in keys if key not in table and self._launchers.get(key) is None]
        for key, (source, job) in self._start_compiling(new).items():
            self._precompiling.put(key, (source, job), len(source.text) + self.kernel_bytes)

    def _start_compiling(self, keys: list[_Key]) -> dict[_Key, _Compiling]:
        """NVRTC runs in threads, while this one prints the next kernel and then goes on to other work."""
        keys = [key for key in keys if self.target.library_of(key[0]) is None]
        jobs = {key: job for key in keys if (job := self._precompiling.pop(key)) is not None}
        if new := [key for key in keys if key not in jobs]:
            compiler.version()
            pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
            try:
                for key in sorted(new, key=lambda key: _compiling_order(key[0])):
                    source = generate(*key, self.target)
                    jobs[key] = source, compiler.start_compiling(source.text, self._context.architecture, pool)
            finally:
                pool.shutdown(wait=False)
        return jobs

    def _launchers_of(self, steps: Sequence[Step], table: KernelTable) -> list[Launcher]:
        keys = [(step.kernel_spec, table_sets(step)) for step in steps]
        widths = {key: len(step.arguments[0]) for key, step in zip(keys, steps, strict=True)}
        launchers = {key: launcher for key in widths if (launcher := self._launchers.get(key)) is not None}
        new = [key for key in widths if key not in launchers]
        cubins = {key: cubin for key in new if key in table and (cubin := disk_cache.recall(table[key].binary))}
        jobs = self._start_compiling([key for key in new if key not in cubins])
        with self._context:
            for key in sorted(new, key=jobs.__contains__):  # The libraries load while NVRTC works.
                if key in jobs:
                    source, job = jobs[key]
                    cubins[key], binary = job.result(), compiler.binary_key(source.text, self._context.architecture)
                    table[key] = KernelCode(binary, *source[1:])
                if key in cubins:
                    made = self._generated(table[key], cubins[key], widths[key], key[1])
                else:
                    made = self._from_library(key[0], table)
                made.unload = made.unload and functools.partial(self._after_queued_work, made.unload)
                self._launchers[key] = launchers[key] = made
        for key, launcher in launchers.items():
            if isinstance(launcher, GeneratedKernel):
                table.setdefault(key, launcher.code)
        return [
            KernelAtSizes(launcher, step) if step.general and isinstance(launcher, GeneratedKernel) else launcher
            for step, launcher in zip(steps, map(launchers.__getitem__, keys), strict=True)
        ]

    def _generated(self, code: KernelCode, cubin: bytes, width: int, sets: int) -> Launcher:
        kernel = GeneratedKernel(self._context, code, cubin, width, sets, self._context.gpu.has_dependent_launch)
        self.counters.kernels_compiled += 1
        return kernel

    def _from_library(self, call: Spec, table: KernelTable) -> Launcher:
        assert isinstance(call, Call)
        return Matmul(self._library(), call) if call.impl == CUBLAS else self._convolution(call, table)

    def _library(self) -> Blas:
        if self._blas is None:
            self._workspace = self.allocate(WORKSPACE_BYTES)
            self._blas = Blas(int(self._context.stream), self._workspace.address)
        return self._blas

    def _convolution(self, call: Call, table: KernelTable) -> Launcher:
        """Planning knows only that cuDNN is installed. What it then refuses runs as a small plan of our own kernels."""
        choice = self._cudnn.choose(as_problem(call.operands[0].dtype, dict(call.attrs)))
        if not isinstance(choice, str):
            return Convolution(self._cudnn, choice, self._convolution_workspace(choice.workspace_bytes))
        from parigrad.compiler.lower import lower  # Only now, as a plan from the disk needs no compiler.

        plan = lower(without_library(call, self.device), dataclasses.replace(self.target, libraries=(CUBLAS,)))
        launches = Launches(self._context, plan.steps, self._launchers_of(plan.steps, table))
        return NestedPlan(launches, self._convolution_workspace(plan.arena_bytes))

    def _convolution_workspace(self, nbytes: int) -> Buffer:
        if self._cudnn_workspace is None or self._cudnn_workspace.capacity < nbytes:
            # Earlier calls keep theirs, whose address graphs hold. Doubling keeps the total below twice the last.
            self._cudnn_workspace = self.allocate(power_of_two_above(max(nbytes, 1)))
        return self._cudnn_workspace
