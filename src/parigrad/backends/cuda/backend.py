"""Memory, kernels and launches on one NVIDIA GPU."""

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from cuda.bindings import driver

from parigrad.backends.base import Buffer, Fence, Segment, Speed, TimedSegment, Work
from parigrad.backends.cuda import compiler
from parigrad.backends.cuda.blas import WORKSPACE_BYTES, Blas, Matmul
from parigrad.backends.cuda.context import OUT_OF_MEMORY, Context, checked
from parigrad.backends.cuda.convolution import Problem, as_problem
from parigrad.backends.cuda.cudnn import Convolution, Cudnn
from parigrad.backends.cuda.graphs import PlacedGraphs, StagedGraph
from parigrad.backends.cuda.lane import Lane
from parigrad.backends.cuda.segments import GeneratedKernel, Launcher, Launches
from parigrad.backends.cuda.stopwatch import Stopwatch
from parigrad.backends.cuda.target import Source, generate, is_library_call, make_target, table_sets
from parigrad.backends.cuda.transfers import Fences, Uploads
from parigrad.backends.feeder import FedBackend
from parigrad.compiler.plan import Plan, Step
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError
from parigrad.core.node import ArrayType
from parigrad.kernels.gpu.hardware import power_of_two_above
from parigrad.kernels.specs import Call, Fused, Spec
from parigrad.ops.matmul import MATMUL

_BYTES_IN_A_LAUNCH = 1 << 22  # Copied in about half the time that a launch from Python takes.
_FEWEST_PLACED, _LEAST_PLACED_BYTES = 3, 1 << 20


def _compiling_order(spec: Spec) -> tuple[bool, bool]:
    """Templates take NVRTC the longest, and then reductions, so those start first."""
    return isinstance(spec, Fused), isinstance(spec, Fused) and spec.space is None


class CudaBackend(FedBackend):
    slices_ahead = 1
    retires_in_batches = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._context = context = Context(device.ordinal)
        self.target, self.description = make_target(context.gpu, self._cudnn_accepts), context.name
        major, minor = divmod(checked(driver.cuDriverGetVersion()), 1000)
        self.driver = f"CUDA {major}.{minor // 10}"
        self.features = [context.architecture, *["tensor cores"] * context.gpu.has_tiles, "float64"]
        flops = 4e11 * context.multiprocessors  # 128 fused multiply-adds in each, at about 1.5 GHz.
        self.speed = Speed(flops, flops * (8 if context.gpu.has_tiles else 1), 1.5e10 * context.multiprocessors)
        self.cache_limit = context.total_bytes // 4
        self._uploads, self._fences = Uploads(context), Fences(context)
        self._launchers: dict[tuple[Spec, int], Launcher] = {}
        self._compiling: dict[tuple[Spec, int], tuple[Source, Future[bytes]]] = {}
        self._blas: Blas | None = None
        self._workspace: Buffer | None = None
        self._cudnn = Cudnn(int(context.stream))
        self._cudnn_workspace: Buffer | None = None

    def total_bytes(self) -> int:
        return self._context.total_bytes

    def reserve(self, nbytes: int) -> tuple[int, Any] | None:
        self._context.enter()
        if nbytes > self._context.total_bytes or (result := driver.cuMemAlloc(nbytes))[0] == OUT_OF_MEMORY:
            return None
        address = int(checked(result))
        return address, address

    def free(self, handle: int) -> None:
        def release() -> None:
            self._wait_for_device()  # Queued work may still use it.
            checked(driver.cuMemFree(handle))

        self._in_turn(release)

    def _wait_for_device(self) -> None:
        self._context.enter()
        self._context.synchronize()

    def _write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        self._context.enter()
        self._uploads.send(buffer.address + offset, values.reshape(-1).view(np.uint8))

    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        self.finish_on_host()
        self._check_transfers()
        self._wait_for_device()  # The copy would wait too, but deaf to Ctrl-C.
        return self._download(buffer.address + offset, array_type, self._context.stream)

    def read_finished(self, buffer: Buffer, array_type: ArrayType) -> np.ndarray:
        return self._download(buffer.address, array_type, self._context.side_stream)

    def reads_at_once(self, buffer: Buffer, is_finished: bool) -> bool:
        return is_finished

    def _download(self, address: int, array_type: ArrayType, stream: Any) -> np.ndarray:
        self._context.enter()
        values = np.empty(*array_type)
        checked(driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, stream))
        checked(driver.cuStreamSynchronize(stream))
        return values

    def _copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        self._context.enter()
        checked(driver.cuMemcpyDtoDAsync(target.address, source.address, nbytes, self._context.stream))

    def _mark(self, report: Buffer | None, count: int) -> Fence:
        self._context.enter()
        return self._fences.mark(0 if report is None else report.address, count)

    def _issue(self, segment: Segment, buffers: Sequence[Buffer], guards: int) -> Fence:
        segment(buffers)  # It enters the context.
        return self._fences.mark(buffers[-2].address if guards else 0, guards)

    def _queued_segments(self, work: Work) -> Sequence[Segment]:
        """Never a graph: capturing one allocates, which needs the runtime's lock."""
        return work.slices().segments

    def new_lane(self) -> Lane:
        return Lane(self._context)

    def catch_up(self) -> None:
        self._worker.drain()

    def source(self, step: Step) -> str:
        if is_library_call(step.spec):
            assert isinstance(step.spec, Call)
            return "// cublasLtMatmul" if step.spec.op == MATMUL.name else "// cudnnBackendExecute"
        return generate(step.spec, table_sets(step), self._context.gpu).text

    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool) -> Segment:
        context = self._context
        context.enter()
        keys = [(step.spec, table_sets(step)) for step in steps]
        self._compile({key: step for key, step in zip(keys, steps, strict=True) if key not in self._launchers})
        launchers = [self._launchers[key] for key in keys]
        # Copying a graph's results out can cost more than the launches that it saves.
        result_bytes = sum(array_type.nbytes for array_type in plan.outputs)
        is_staged = replayed and result_bytes < (len(steps) - 1) * _BYTES_IN_A_LAUNCH
        usual = StagedGraph(self, context, plan, steps, launchers) if is_staged else Launches(context, steps, launchers)
        if replayed and len(steps) >= _FEWEST_PLACED and result_bytes >= _LEAST_PLACED_BYTES:
            return PlacedGraphs(context, steps, launchers, usual)
        return usual

    def load_timed(self, plan: Plan, steps: Sequence[Step]) -> TimedSegment:
        return functools.partial(self._stopwatch.time, [self.load(plan, [step], replayed=False) for step in steps])

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._context)

    def library_of(self, step: Step) -> str | None:
        if not isinstance(step.spec, Call) or not is_library_call(step.spec):
            return None
        return "cuBLASLt" if step.spec.op == MATMUL.name else "cuDNN"

    def foresee(self, steps: Iterable[Step]) -> None:
        """NVRTC runs in threads, while this one prints the next kernel and then goes on to other work."""
        keys = {(step.spec, table_sets(step)): None for step in steps if not step.on_host and not step.body}
        new = [x for x in keys if not is_library_call(x[0]) and x not in self._launchers and x not in self._compiling]
        if not new:
            return
        compiler.version()
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            for key in sorted(new, key=lambda key: _compiling_order(key[0])):
                source = generate(*key, self._context.gpu)
                self._compiling[key] = source, compiler.start_compiling(source.text, self._context.architecture, pool)
        finally:
            pool.shutdown(wait=False)

    def _compile(self, steps: dict[tuple[Spec, int], Step]) -> None:
        self.foresee(steps.values())
        jobs = {key: self._compiling.pop(key) for key in steps if not is_library_call(key[0])}
        for key in steps:
            if key not in jobs:
                call = key[0]
                assert isinstance(call, Call)
                is_matmul = call.op == MATMUL.name
                self._launchers[key] = Matmul(self._library(), call) if is_matmul else self._convolution(call)
        for key, (source, job) in jobs.items():
            arguments = len(steps[key].arguments[0])
            self._launchers[key] = GeneratedKernel(self._context, source, job.result(), arguments, key[1])
            self.counters.kernels_compiled += 1

    def _library(self) -> Blas:
        if self._blas is None:
            self._workspace = self.allocate(WORKSPACE_BYTES)
            self._blas = Blas(int(self._context.stream), self._workspace.address)
        return self._blas

    def _cudnn_accepts(self, problem: Problem) -> bool:
        self._context.enter()
        return self._cudnn.choose(problem) is not None

    def _convolution(self, call: Call) -> Convolution:
        images = call.operands[0]
        problem = as_problem(images.shape, images.dtype, dict(call.attrs))
        if (choice := self._cudnn.choose(problem)) is None:  # A reproducer from another machine.
            raise DeviceError(self._cudnn.refusals[problem])
        if self._cudnn_workspace is None or self._cudnn_workspace.capacity < choice.workspace_bytes:
            # Earlier calls keep theirs, whose address graphs hold. Doubling keeps the total below twice the last.
            self._cudnn_workspace = self.allocate(power_of_two_above(max(choice.workspace_bytes, 1)))
        return Convolution(self._cudnn, choice, self._cudnn_workspace)
