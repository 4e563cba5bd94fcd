"""The steps of a plan as the table that the thread pool walks."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import Segment
from parigrad.backends.cpu.pool import BoundSteps, Pool
from parigrad.compiler.plan import ARENA, Step
from parigrad.core.sizes import Values, evaluator, maximum, variable


class NativeKernel(NamedTuple):
    address: int
    programs: int
    shared_memory_bytes: int
    sizes: tuple[int, ...] = ()


def _step_words(steps: Sequence[Step], kernels: Sequence[NativeKernel], first: int) -> list[int]:
    """The steps' arguments lie end to end from the address `first` on, each set followed by its kernel's sizes."""
    words = []
    for step, kernel in zip(steps, kernels, strict=True):
        sets, width = len(step.arguments), len(step.arguments[0]) + len(kernel.sizes)
        words += [kernel.address, first, kernel.programs * sets, kernel.programs, width]
        first += 8 * sets * width
    return words


class StepTable:
    """Between calls only the pointers into buffers that have moved are rewritten."""

    def __init__(self, pool: Pool, steps: Sequence[Step], kernels: Sequence[NativeKernel], owners: object) -> None:
        self._pool, self._owners = pool, owners  # Those own the kernels' code.
        kernels = [step.bound(kernel) for step, kernel in zip(steps, kernels, strict=True)]
        self._uses: dict[int, list[tuple[int, int]]] = {}
        arguments: list[int] = []
        for step, kernel in zip(steps, kernels, strict=True):
            for regions in step.arguments:
                for number, ((slot, offset), _) in enumerate(regions, len(arguments)):
                    self._uses.setdefault(slot, []).append((number, offset))
                arguments += [*[0] * len(regions), *kernel.sizes]
        self._pointers = (ctypes.c_uint64 * len(arguments))(*arguments)
        self._bases = dict.fromkeys(self._uses, 0)
        words = _step_words(steps, kernels, ctypes.addressof(self._pointers))
        self._table = (ctypes.c_uint64 * len(words))(*words)
        self._call = ctypes.addressof(self._table), len(steps), max(kernel.shared_memory_bytes for kernel in kernels)

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        for slot, base in self._bases.items():
            if (address := buffers[slot].address) != base:
                self._bases[slot] = 0  # Stays so if Ctrl-C lands in the loop.
                for number, offset in self._uses[slot]:
                    self._pointers[number] = address + offset
                self._bases[slot] = address
        self._pool.run(*self._call)

    def bound(self, buffers: Sequence[Buffer], moving: Sequence[int]) -> BoundSteps:
        return BoundSteps(self._pool, self._table, self._pointers, self._uses, self._call[2], buffers, moving, self)


class SizedStepTable:
    """For steps with run-time sizes. Each call writes the whole table, from formulas of the sizes and the addresses."""

    def __init__(self, pool: Pool, steps: Sequence[Step], kernels: Sequence[NativeKernel], owners: object) -> None:
        self._pool, self._owners, self._count = pool, owners, len(steps)
        used = {region.address.slot for step in steps for regions in step.arguments for region in regions}
        self._slots = sorted(used | {ARENA})
        bases = {slot: variable(number, 0) for number, slot in enumerate(self._slots, -len(self._slots))}
        arguments: list[int] = []
        for step, kernel in zip(steps, kernels, strict=True):
            for regions in step.arguments:
                arguments += [*[bases[slot] + offset for (slot, offset), _ in regions], *kernel.sizes]
        self._table = (ctypes.c_int64 * (1 + len(arguments) + 5 * len(steps)))()
        first = ctypes.addressof(self._table) + 8
        self._address = first + 8 * len(arguments)
        scratch = maximum(*[kernel.shared_memory_bytes for kernel in kernels])
        self._words = evaluator([scratch, *arguments, *_step_words(steps, kernels, first)])
        self._pack = struct.Struct(f"{len(self._table)}q").pack_into

    def __call__(self, values: Values) -> Segment:
        return functools.partial(self._run, values)

    def _run(self, values: Values, buffers: Sequence[Buffer]) -> None:
        words = self._words([*values, *[buffers[slot].address for slot in self._slots]])
        self._pack(self._table, 0, *words)
        self._pool.run(self._address, self._count, words[0])
