"""Memory, kernels and launches on one WebGPU adapter."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
import wgpu

from parigrad.backends import disk_cache
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Fence, Speed, TimedSegment
from parigrad.backends.commands import Segment, SizedSegment
from parigrad.backends.executable import KernelCode, KernelTable
from parigrad.backends.kernel_cache import KernelCache
from parigrad.backends.submission_thread import Issue, ThreadedBackend
from parigrad.backends.webgpu.adapters import OPTIONAL_FEATURES, abilities
from parigrad.backends.webgpu.loss import Monitor
from parigrad.backends.webgpu.passes import ComputePass, ComputePipeline, Dispatch, SizedPass
from parigrad.backends.webgpu.printer import TABLE_BYTES, Arguments, grid, print_kernel
from parigrad.backends.webgpu.stopwatch import QueryTimer
from parigrad.backends.webgpu.target import Window, bind, make_target
from parigrad.backends.webgpu.transfers import BRIEF_SECONDS, Readbacks
from parigrad.compiler.plan import ARENA, Plan, Step
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError, OutOfMemoryError
from parigrad.core.host import memory_bytes
from parigrad.core.interrupts import Uninterrupted, uninterrupted
from parigrad.core.pools import submit_or_run
from parigrad.core.shapes import round_up
from parigrad.core.sizes import Assumptions
from parigrad.core.text import format_bytes
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Spec
from parigrad.library.impl import build_kernel

_MAX_PIPELINE_BYTES = 1 << 28  # Of those that no executable holds.
_EXIT_SECONDS = 5.0  # The longest of each of the two waits at exit.
_PIECE_BYTES = 1 << 25  # Transfers go in pieces, since running out of staging memory loses the device.
_DISPATCH_SECONDS = 1e-5  # For Python to encode one.
# WebGPU tells nothing of speed. These are low, since a plan's own time replaces an estimate that is long.
_SPEEDS = {"CPU": (5e9, 5e9, 1e9), "DiscreteGPU": (5e12, 5e12, 3e11)}
_INTEGRATED_SPEED = 5e11, 5e11, 3e10

_Key: TypeAlias = tuple[Spec, Arguments]
_Bound: TypeAlias = tuple[Step, Arguments, list[Window], list[int]]  # One set of a step's arguments.


class WebGpuBackend(ThreadedBackend):
    """A submit waits for the one before: within Mesa's software driver, and elsewhere for wgpu-py's polling thread."""

    segments_ahead = 0
    takes_sizes = True
    max_segment_seconds = 0.5  # Drivers reset a GPU on which one submit takes some seconds.
    brief_seconds = BRIEF_SECONDS
    cache_limit = 1 << 30

    def __init__(self, device: Device, adapter: Any) -> None:
        super().__init__(device)
        self.abilities, info = abilities(adapter), adapter.info
        self.target, self.description = make_target(self.abilities), f"{info['device']}, through {info['backend_type']}"
        self.driver, self.features = f"{info['vendor']} {info['description']}".strip(), sorted(self.abilities.features)
        features = [OPTIONAL_FEATURES[name] for name in self.features]
        self.compiler_identity = f"{self.features} {self.abilities[1:]}"  # A set would print in any order.
        self._wgpu = adapter.request_device_sync(required_features=features)
        self.speed = Speed(*_SPEEDS.get(info["adapter_type"], _INTEGRATED_SPEED), _DISPATCH_SECONDS)
        self._process, self._is_software = os.getpid(), info["adapter_type"] == "CPU"
        self.kernel_bytes = 1 << (20 if self._is_software else 18)
        self._largest_buffer: int = self._wgpu.limits["max-buffer-size"]
        # WebGPU does not tell a GPU's memory. Other adapters use the host's, which Linux grants beyond what it has.
        self._total = None if info["adapter_type"] == "DiscreteGPU" else memory_bytes()
        self._reserved = self._staged = 0
        self._alive: set[Any] = set()  # Or collecting a cycle would release a buffer on its way to the cache.
        self._serials = itertools.count(1)
        self._monitor = Monitor(self._wgpu)
        self._readbacks = Readbacks(self._monitor)
        self._pipelines: KernelCache[_Key, ComputePipeline] = KernelCache(_MAX_PIPELINE_BYTES)
        self._layouts: dict[int, Any] = {}

    def _device(self) -> Any:
        if self._process != os.getpid():
            raise DeviceError(
                "webgpu cannot be used in a forked child. Start processes with multiprocessing's 'spawn'."
            )
        return self._wgpu

    def total_bytes(self) -> int | None:
        return self._total

    def reserve(self, nbytes: int) -> tuple[int, Any] | None:
        """A buffer has no address, so it gets a number that no other will have."""
        if nbytes > self._largest_buffer:
            raise OutOfMemoryError(
                f"out of memory on {self.device}: {format_bytes(nbytes)} is needed in one buffer, and this adapter "
                f"allows {self._largest_buffer:,} bytes in each. Use a smaller batch or model."
            )
        if self._total is not None and self._reserved + nbytes > 0.9 * self._total:
            return None
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        try:
            buffer = self._device().create_buffer(size=nbytes, usage=usage)
        except wgpu.GPUError:
            self._monitor.check()
            return None
        self._reserved += nbytes
        self._alive.add(buffer)
        return next(self._serials), buffer

    def free(self, handle: Any) -> None:
        def release() -> None:
            # Writes that wait for the next submit must go first, and the memory is back only when work has ended.
            self._mark(None, 0).wait()
            self._alive.remove(handle)
            handle.destroy()

        self._reserved -= handle.size
        self._in_turn(release)

    def _is_ready(self) -> bool:
        self._device()
        return self._readbacks.is_ready()

    def _wait_for_device(self) -> None:
        self._readbacks.block()

    def before_exit(self, stop_loops: Callable[[], None]) -> None:
        """Mesa compiles a kernel when it first runs it, in a thread that crashes once exit has destroyed LLVM."""
        if self._is_software and self._process == os.getpid():
            stop_loops()
            if not self._worker.is_idle(_EXIT_SECONDS):
                self._failure = "queued work was dropped, since the program is ending. Call pg.synchronize() first."
            self._readbacks.block_at_most(_EXIT_SECONDS)

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        if self._worker.is_idle() and self._staged + values.nbytes <= _PIECE_BYTES:
            self._write(buffer, offset, values)  # It needs no submit of its own, so a busy device takes it too.
        else:
            super().write(buffer, offset, values)

    def _write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        content = values.reshape(-1).view(np.uint8)
        for start in range(0, content.size, _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            if (staged := self._staged + piece.size) > _PIECE_BYTES:
                self._mark(None, 0).wait()
                staged = piece.size
            words = np.pad(piece, (0, -piece.size % 4)) if piece.size % 4 else piece
            device = self._device()
            self._monitor.check()
            with Uninterrupted():  # A traceback would keep wgpu's exported view, which crashes CPython's collector.
                device.queue.write_buffer(buffer.handle, offset + start, words)
            self._staged = staged

    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        self._device()
        self.finish_on_host()
        self._check_failure()
        content = np.empty(array_type.nbytes, np.uint8)
        for start in range(0, content.size, _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            piece[:] = self._readbacks.prepare(buffer.handle, offset + start, piece.size)().content()
        return content.view(array_type.dtype).reshape(array_type.shape)

    @uninterrupted
    def _copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        self._wait_for_device()
        with self._monitor:
            encoder = self._device().create_command_encoder()
            encoder.copy_buffer_to_buffer(source.handle, 0, target.handle, 0, nbytes + -nbytes % 4)
            self._monitor.submit(encoder.finish())

    def _mark(self, report: Buffer | None, count: int) -> Fence:
        self._staged = 0
        return self._readbacks.prepare(report and report.handle, 0, 8 * count)()

    def _prepared(self, segment: Segment, buffers: Sequence[Buffer], bounds_checks: int) -> Issue:
        """A pass and its mark are one submit. The caller comes here only while the thread is idle."""
        self._device()
        if not isinstance(segment, ComputePass):
            return super()._prepared(segment, buffers, bounds_checks)
        report = buffers[-2].handle if bounds_checks else None
        start = self._readbacks.prepare(report, 0, 8 * bounds_checks, segment.encoded(buffers), segment)

        def issue() -> Fence:
            self._staged = 0
            return start()

        return issue

    def source(self, step: Step) -> str:
        kernel = build_kernel(step.kernel_spec, self.target)
        return print_kernel(kernel, bind(step, step.arguments[0], self.abilities)[0], self.abilities)

    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool, table: KernelTable | None = None) -> ComputePass:
        bound = [(step, *bind(step, regions, self.abilities)) for step in steps for regions in step.arguments]
        dispatches, words = self._dispatches(bound, {} if table is None else table)
        return ComputePass(self._monitor, dispatches, self._uniforms(words))

    def load_sized(self, plan: Plan, steps: Sequence[Step], table: KernelTable, assumed: Assumptions) -> SizedSegment:
        used = {region.address.slot for step in steps for regions in step.arguments for region in regions}
        types = (*plan.inputs, *plan.outputs)
        with assumed.active():
            nbytes = {slot: plan.arena_bytes if slot == ARENA else types[slot].nbytes for slot in used}
            whole = {slot for slot in used if nbytes[slot] <= self.abilities.binding_bytes}
            bound = [(x, *bind(x, regions, self.abilities, whole)) for x in steps for regions in x.arguments]
        dispatches, words = self._dispatches(bound, table)
        return SizedPass(self._monitor, dispatches, self._uniforms([0] * len(words)), words).at

    def _dispatches(self, bound: Sequence[_Bound], table: KernelTable) -> tuple[list[Dispatch], list[int]]:
        """With the words of all their tables."""
        self._device()
        with self._monitor:
            pipelines = self._pipelines_for({(x.kernel_spec, arguments): None for x, arguments, _, _ in bound}, table)
        tables: dict[tuple[int, ...], tuple[int, int]] = {}
        dispatches, words = [], list[int]()
        for step, arguments, windows, skips in bound:
            pipeline = pipelines[step.kernel_spec, arguments]
            programs, sizes = step.bound((pipeline.code.programs, pipeline.code.sizes))
            extents = grid(programs, self.abilities)
            row = (0, *skips, programs, extents[0], *sizes) if arguments.skipping else (0,)
            if row not in tables:
                tables[row] = 4 * len(words), round_up(4 * len(row), TABLE_BYTES)
                words += [*row, *[0] * (tables[row][1] // 4 - len(row))]
            dispatches.append(Dispatch(pipeline, windows, extents, tables[row]))
        return dispatches, words

    def _uniforms(self, words: Sequence[int]) -> Any:
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        with self._monitor:
            return self._wgpu.create_buffer_with_data(data=np.array(words, np.int64).astype(np.uint32), usage=usage)

    def load_timed(self, plan: Plan, steps: Sequence[Step]) -> TimedSegment:
        if "timestamps" not in self.abilities.features:
            return super().load_timed(plan, steps)
        return functools.partial(self._stopwatch.time, [self.load(plan, [step], replayed=False) for step in steps])

    @functools.cached_property
    def _stopwatch(self) -> QueryTimer:
        return QueryTimer(self._device(), self._readbacks)

    def _pipelines_for(self, keys: Iterable[_Key], table: KernelTable) -> dict[_Key, ComputePipeline]:
        """The driver compiles in threads, while this one prints the next kernel."""
        pipelines, jobs = {}, {}
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            for key in keys:
                if (kept := self._pipelines.get(key)) is not None:
                    pipelines[key] = kept
                    table.setdefault(key, kept.code)
                    continue
                if key not in table or (source := disk_cache.recall(table[key].binary)) is None:
                    table[key], source = self._generate(*key)
                layout = self._layout(sum(key[1].windows))
                jobs[key] = submit_or_run(pool, self._compile, source.decode(), table[key], layout)
            for key, job in jobs.items():
                self._pipelines[key] = pipelines[key] = job.result()
                self.counters.kernels_compiled += 1
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return pipelines

    def _generate(self, spec: Spec, arguments: Arguments) -> tuple[KernelCode, bytes]:
        """WebGPU hands out no machine code, so the disk cache keeps the WGSL. The driver has a cache of its own."""
        kernel = build_kernel(spec, self.target)
        source = print_kernel(kernel, arguments, self.abilities)
        name, key = f"{kernel.name}_kernel", disk_cache.short_key(source)
        code = KernelCode(key, name, kernel.programs, kernel.threads, kernel.shared_memory_bytes, kernel.sizes)
        return code, disk_cache.cached(key, source.encode)

    def _compile(self, source: str, code: KernelCode, layout: Any) -> ComputePipeline:
        try:
            pipeline = self._wgpu.create_compute_pipeline(
                layout=self._wgpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._wgpu.create_shader_module(code=source), "entry_point": code.name},
            )
        except wgpu.GPUError as error:
            self._monitor.check()
            raise DeviceError(f"webgpu: the driver refused a kernel: {str(error)[:2000]}") from None
        return ComputePipeline(pipeline, layout, self.kernel_bytes, code)

    @uninterrupted
    def _layout(self, windows: int) -> Any:
        if windows not in self._layouts:
            entries = [
                {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for number, kind in enumerate(["uniform", *["storage"] * windows])
            ]
            self._layouts[windows] = self._wgpu.create_bind_group_layout(entries=entries)
        return self._layouts[windows]
