"""The steps of a plan as the table that the thread pool walks."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.commands import Segment
from parigrad.backends.cpu.pool import STEP_WORDS, BoundSteps, Pool
from parigrad.compiler.plan import Step
from parigrad.core.sizes import Values, evaluator, is_sized, maximum, variable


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
                for (slot, offset), _ in regions:
                    arguments.append(self._pointer(len(arguments), slot, offset))
                arguments += kernel.sizes
        self._bases = dict.fromkeys(self._uses, 0)
        self._words = np.zeros(len(arguments) + STEP_WORDS * len(steps), np.int64)
        self._pointers = (ctypes.c_uint64 * len(arguments)).from_buffer(self._words.data)
        self._table = (ctypes.c_uint64 * (STEP_WORDS * len(steps))).from_buffer(self._words.data, 8 * len(arguments))
        self._fill(arguments + _step_words(steps, kernels, ctypes.addressof(self._pointers)), kernels)

    def _pointer(self, number: int, slot: int, offset: int) -> int:
        """What the table holds at first for an argument."""
        self._uses.setdefault(slot, []).append((number, offset))
        return 0

    def _fill(self, words: list[int], kernels: Sequence[NativeKernel]) -> None:
        self._words[:] = words
        self._call = ctypes.addressof(self._table), len(kernels), max(x.shared_memory_bytes for x in kernels)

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


class SizedStepTable(StepTable):
    """Each call also writes the words that depend on run-time sizes, from formulas of those and of some addresses."""

    def __init__(self, pool: Pool, steps: Sequence[Step], kernels: Sequence[NativeKernel], owners: object) -> None:
        self._slots: dict[int, int] = {}  # Each with the variable for its address. Those count from the end.
        super().__init__(pool, steps, kernels, owners)

    def _pointer(self, number: int, slot: int, offset: int) -> int:
        if not is_sized(offset):
            return super()._pointer(number, slot, offset)
        return self._slots.setdefault(slot, variable(-1 - len(self._slots), 0)) + offset

    def _fill(self, words: list[int], kernels: Sequence[NativeKernel]) -> None:
        places = [place for place, word in enumerate(words) if is_sized(word)]
        numbers: dict[int, int] = {}
        picks = [numbers.setdefault(words[place], len(numbers)) for place in places]
        self._places, self._picks = np.array(places, np.intp), np.array(picks, np.intp)
        self._evaluate = evaluator([*numbers, maximum(*[kernel.shared_memory_bytes for kernel in kernels])])
        self._words[:] = [0 if is_sized(word) else word for word in words]
        self._call = ctypes.addressof(self._table), len(kernels), 0

    def at(self, values: Values) -> Segment:
        return functools.partial(self._run, values)

    def _run(self, values: Values, buffers: Sequence[Buffer]) -> None:
        numbers = self._evaluate([*values, *[buffers[slot].address for slot in reversed(self._slots)]])
        self._words[self._places] = np.array(numbers, np.int64)[self._picks]
        self._call = *self._call[:2], numbers[-1]
        self(buffers)
