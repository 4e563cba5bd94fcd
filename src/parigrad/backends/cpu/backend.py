"""Memory, kernels and launches on the cpu."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import llvm_version_info

from parigrad.backends.base import Backend, Buffer, Fence, Segment
from parigrad.backends.cpu import host
from parigrad.backends.cpu.jit import Jit
from parigrad.backends.cpu.pool import Pool, aligned_bytes
from parigrad.backends.cpu.printer import print_module
from parigrad.compiler.plan import Plan, Step
from parigrad.compiler.target import Target
from parigrad.core.devices import Device
from parigrad.core.dtypes import float32, int64, widened
from parigrad.core.node import ArrayType
from parigrad.kernels.cpu import TEMPLATES, build_kernel
from parigrad.kernels.cpu.processor import Processor
from parigrad.kernels.specs import Spec
from parigrad.ops.registry import Node

_LARGE_BYTES = 1 << 26


def _claims(node: Node) -> bool:
    if node.op.name not in TEMPLATES:
        return False
    return node.op.kind == "opaque" or all(widened(x.dtype) is float32 for x in node.inputs[:3])


class _Compiled(NamedTuple):
    address: int
    tasks: int
    scratch_bytes: int


class _Done(NamedTuple):
    report: Sequence[int]

    def is_done(self) -> bool:
        return True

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


class _Steps:
    """A table of steps for the pool. Between calls only the pointers into buffers that have moved are rewritten."""

    def __init__(self, pool: Pool, steps: Sequence[Step], kernels: Sequence[_Compiled]) -> None:
        addresses = [region.address for step in steps for regions in step.arguments for region in regions]
        self._pool, self._pointers = pool, (ctypes.c_uint64 * len(addresses))()
        self._uses: dict[int, list[tuple[int, int]]] = {}
        for number, (slot, offset) in enumerate(addresses):
            self._uses.setdefault(slot, []).append((number, offset))
        self._bases = dict.fromkeys(self._uses, 0)
        words, first = [], ctypes.addressof(self._pointers)
        for step, kernel in zip(steps, kernels, strict=True):
            sets, width = len(step.arguments), len(step.arguments[0])
            words += [kernel.address, first, kernel.tasks * sets, kernel.tasks, width]
            first += 8 * sets * width
        self._table = (ctypes.c_uint64 * len(words))(*words)
        self._call = ctypes.addressof(self._table), len(steps), max(kernel.scratch_bytes for kernel in kernels)

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        for slot, base in self._bases.items():
            if (address := buffers[slot].address) != base:
                self._bases[slot] = 0  # Stays so if Ctrl-C lands in the loop.
                for number, offset in self._uses[slot]:
                    self._pointers[number] = address + offset
                self._bases[slot] = address
        self._pool.run(*self._call)


class CpuBackend(Backend):
    is_synchronous = True
    target = Target(_claims, reads_layout=lambda node, position, layout: True, matmul_epilogues=True)

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        isa, threads = host.instruction_set(), host.thread_count()
        self.processor = Processor(isa.lanes, isa.registers, threads)
        self.description = f"{threads} thread{'s' * (threads > 1)}, {32 * isa.lanes}-bit vectors"
        self.driver = f"LLVM {'.'.join(map(str, llvm_version_info))} for {isa.cpu}"
        self.features = [f"{32 * isa.lanes}-bit vectors", "float64"]
        self._total = host.memory_bytes()
        self._reserved = 0
        self.cache_limit = min(self._total // 16, 1 << 30)
        self._jit = Jit(isa)
        self._pool = Pool(self._jit, isa, threads)
        self._kernels: dict[Spec, _Compiled] = {}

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
        buffer.handle[offset : offset + values.nbytes] = values.reshape(-1).view(np.uint8)

    def read(self, buffer: Buffer, offset: int, array_type: ArrayType) -> np.ndarray:
        return np.asarray(_Exported(buffer, offset, array_type.nbytes)).view(array_type.dtype).reshape(array_type.shape)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(target.address, source.address, nbytes)

    def fence(self, report: Buffer | None, count: int) -> Fence:
        return _Done(() if report is None else self.read(report, 0, ArrayType((count,), int64)).tolist())

    def source(self, step: Step) -> str:
        kernel = build_kernel(step.spec, self.processor)
        return print_module({kernel.name: kernel}, 32 * self.processor.lanes)

    def load(self, plan: Plan, steps: Sequence[Step], replayed: bool) -> Segment:
        self._compile([spec for spec in dict.fromkeys(step.spec for step in steps) if spec not in self._kernels])
        return _Steps(self._pool, steps, [self._kernels[step.spec] for step in steps])

    def _compile(self, specs: list[Spec]) -> None:
        """As one module, since each module has a cost of its own."""
        if not specs:
            return
        built = [build_kernel(spec, self.processor) for spec in specs]
        kernels = {f"{kernel.name}_{number}": kernel for number, kernel in enumerate(built)}
        addresses = self._jit.load(print_module(kernels, 32 * self.processor.lanes), kernels)
        for spec, kernel, address in zip(specs, built, addresses, strict=True):
            self._kernels[spec] = _Compiled(address, kernel.tasks, kernel.scratch_bytes)
        self.counters.kernels_compiled += len(specs)
