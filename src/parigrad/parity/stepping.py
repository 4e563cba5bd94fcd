"""Runs a plan one step at a time on memory of its own, and shows what each launch read and wrote."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.commands import CommandList, Segment
from parigrad.compiler.plan import ALIGNMENT, Address, Plan, Region, Step, kernels_of
from parigrad.core.dtypes import DType, bool_, int32, is_complex, part_dtype, uint8
from parigrad.core.modes import Source
from parigrad.core.shapes import round_up
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Call, Fused, Spec
from parigrad.runtime.loaded_executable import run_on_host
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of

_WORD = 4  # WebGPU moves whole words.
_POISON = 0xFF  # NaN in every float dtype, so an element that is never written cannot pass for right.


class PlacedArray(NamedTuple):
    """A flat array in a plan's memory."""

    address: Address
    size: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Visit(NamedTuple):
    """One run of a kernel on one set of arguments."""

    kernel: int
    step: Step
    lines: tuple[Source, ...]
    reads: list[PlacedArray]
    inputs: list[np.ndarray]
    writes: list[PlacedArray]
    outputs: list[np.ndarray]
    has_overrun: bool  # Whether it changed the memory that follows an output.


def fused_part(spec: Spec) -> Fused | None:
    return spec if isinstance(spec, Fused) else spec.epilogue


def output_types(spec: Spec) -> list[ArrayType]:
    """Flat."""
    if (fused := fused_part(spec)) is not None:
        return [ArrayType((fused.terms[number].size,), fused.terms[number].dtype) for number in fused.outputs]
    assert isinstance(spec, Call)
    return [ArrayType((math.prod(shape),), dtype) for shape, dtype in spec.results]


def reads_of(spec: Spec, regions: Sequence[Region]) -> list[PlacedArray]:
    fused = fused_part(spec)
    wanted = [] if isinstance(spec, Fused) else [(operand.dtype, False) for operand in spec.operands]
    wanted += [(x.dtype, x.op == "element") for x in (fused.terms if fused else ()) if x.op in ("load", "element")]
    return [
        PlacedArray(region.address, 1 if is_element else region.nbytes // dtype.itemsize, dtype)
        for region, (dtype, is_element) in zip(regions, wanted, strict=False)
    ]


def writes_of(step: Step, regions: Sequence[Region], inputs: Sequence[np.ndarray]) -> list[PlacedArray]:
    pairs = zip(regions[step.input_count :], output_types(step.spec), strict=True)
    places = [PlacedArray(region.address, shape[0], dtype) for region, (shape, dtype) in pairs]
    if (fused := fused_part(step.spec)) is not None:
        for position, term in enumerate(fused.terms[number] for number in fused.outputs):
            if term.op == "store_row":
                while term.args:  # Down to the load of the row's number.
                    term = fused.terms[term.args[-1]]
                (slot, offset), row = places[position].address, inputs[term.attr - len(fused.input_dtypes)].item()
                places[position] = places[position]._replace(
                    address=Address(slot, offset + row * places[position].nbytes)
                )
    return places


def whole_place(slot: int, array_type: ArrayType) -> PlacedArray:
    shape, dtype = array_type
    return PlacedArray(Address(slot), math.prod(shape) * (1 + is_complex(dtype)), part_dtype(dtype))


def _read_bytes(backend: Backend, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
    with lock:
        backend.finish_on_host()
        content = backend.read(buffer, offset, ArrayType((nbytes,), uint8))
    return content.copy() if backend.runs_on_host else content


def _read(backend: Backend, buffer: Buffer, place: PlacedArray) -> np.ndarray:
    if not place.size:
        return np.empty(0, place.dtype)
    skipped = place.address.offset % _WORD
    content = _read_bytes(backend, buffer, place.address.offset - skipped, skipped + place.nbytes)[skipped:]
    return content != 0 if place.dtype is bool_ else content.view(place.dtype)


def values_of(plan: Plan, backend: Backend, inputs: Sequence[Buffer | np.ndarray]) -> list[np.ndarray]:
    """The plan's inputs on the host, flat and real."""
    queue_of(backend).drain()
    places = [whole_place(slot, array_type) for slot, array_type in enumerate(plan.inputs)]
    return [
        _read(backend, given, place) if isinstance(given, Buffer) else np.ravel(given).view(place.dtype)
        for given, place in zip(inputs, places, strict=True)
    ]


class SteppedRun:
    """It works on copies of the inputs, so state that the plan updates stays as it is."""

    def __init__(self, plan: Plan, backend: Backend, inputs: Sequence[Buffer | np.ndarray]) -> None:
        self.plan, self._backend, self.kernels = plan, backend, kernels_of(plan.steps)
        self._numbers = {id(step): number for number, step in enumerate(self.kernels)}
        self._segments: dict[int, Segment] = {}
        queue_of(backend).drain()
        with lock:
            backend.finish_on_host()
            sizes = [*(array_type.nbytes for array_type in (*plan.inputs, *plan.outputs)), plan.arena_bytes]
            self._buffers = [backend.allocate(nbytes + 2 * ALIGNMENT) for nbytes in sizes]
            for own, given, nbytes in zip(self._buffers, inputs, sizes, strict=False):
                if isinstance(given, np.ndarray) and given.size:
                    backend.write(own, 0, np.ascontiguousarray(given))
                elif isinstance(given, Buffer) and nbytes:
                    backend.copy(own, given, nbytes)
            if on_device := [step for step in self.kernels if not step.on_host]:
                backend.load(plan, on_device, replayed=False)  # Compiling them together is faster.

    def inputs(self) -> list[PlacedArray]:
        return [whole_place(slot, array_type) for slot, array_type in enumerate(self.plan.inputs)]

    def results(self) -> list[PlacedArray]:
        """Without the bounds report."""
        plan = self.plan
        places = [whole_place(slot, x) for slot, x in enumerate(plan.outputs, len(plan.inputs))]
        return places[: -1 if plan.bounds_checks else None]

    def state(self) -> list[PlacedArray]:
        return [whole_place(slot, self.plan.inputs[slot]) for slot in self.plan.updated]

    def bounds_check_report(self) -> list[int]:
        slot = len(self.plan.inputs) + len(self.plan.outputs) - 1
        return self.read(whole_place(slot, self.plan.outputs[-1]))[: len(self.plan.bounds_checks)].tolist()

    def _read_bytes(self, address: Address, nbytes: int) -> np.ndarray:
        return _read_bytes(self._backend, self._buffers[address.slot], address.offset, nbytes)

    def read(self, place: PlacedArray) -> np.ndarray:
        return _read(self._backend, self._buffers[place.address.slot], place)

    def write(self, place: PlacedArray, values: np.ndarray) -> None:
        (slot, offset), skipped = place.address, place.address.offset % _WORD
        content = np.ascontiguousarray(values).view(uint8)
        if skipped or content.size % _WORD:
            words = self._read_bytes(Address(slot, offset - skipped), round_up(skipped + content.size, _WORD))
            words[skipped : skipped + content.size], content = content, words
        if content.size:
            with lock:
                self._backend.write(self._buffers[slot], offset - skipped, content)

    def _launch(self, step: Step) -> None:
        with lock:
            self._backend.finish_on_host()
            if step.on_host:
                run_on_host(self._backend, step, self._buffers)
                return
            if id(step) not in self._segments:
                self._segments[id(step)] = self._backend.load(self.plan, [step], replayed=False)
            commands = CommandList([self._segments[id(step)]], seconds=0)
            if (fence := self._backend.launch(commands, self._buffers, is_urgent=False)) is not None:
                fence.block()
                fence.wait()

    def _visit(self, step: Step) -> Iterator[Visit]:
        reads = [reads_of(step.spec, regions) for regions in step.arguments]
        inputs = [[self.read(place) for place in places] for places in reads]
        writes = [writes_of(step, *pair) for pair in zip(step.arguments, inputs, strict=True)]
        read_from = {region.address for regions in step.arguments for region in regions[: step.input_count]}
        for place in (place for places in writes for place in places if place.address not in read_from):
            self.write(place, np.full(place.nbytes, _POISON, uint8))
        written = [regions[step.input_count :] for regions in step.arguments]
        starts = {region.address for regions in written for region in regions}
        ends = [{Address(slot, at + round_up(size, ALIGNMENT)) for (slot, at), size in x} - starts for x in written]
        beyond = [{end: self._read_bytes(end, ALIGNMENT) for end in each} for each in ends]
        self._launch(step)
        for number, places in enumerate(writes):
            has_overrun = any((self._read_bytes(end, ALIGNMENT) != old).any() for end, old in beyond[number].items())
            lines, outputs = step.lines[number] if step.lines else (), [self.read(place) for place in places]
            kernel = self._numbers[id(step)]
            yield Visit(kernel, step, lines, reads[number], inputs[number], places, outputs, has_overrun)

    def visits(self, steps: Sequence[Step] | None = None) -> Iterator[Visit]:
        """Runs the plan, as far as the caller goes."""
        for step in self.plan.steps if steps is None else steps:
            for _ in step.rounds(lambda guard: self.read(PlacedArray(guard, 1, int32))[0]):
                yield from self.visits(step.body) if step.body else self._visit(step)


def plan_of_one(spec: Spec, inputs: Sequence[np.ndarray], on_host: bool) -> Plan:
    """The kernel alone."""
    given, made = tuple(ArrayType(x.shape, x.dtype) for x in inputs), tuple(output_types(spec))
    if (fused := fused_part(spec)) is not None:
        made = tuple(ArrayType((fused.terms[n].stored_size,), fused.terms[n].dtype) for n in fused.outputs)
    regions = tuple(Region(Address(slot), array_type.nbytes) for slot, array_type in enumerate(given + made))
    updated = (0,) if isinstance(spec, Call) and spec.attr("in_place") else ()
    if updated:
        made, regions = (), (*regions[:-1], regions[0])
    return Plan(given, made, updated, (Step(spec, (regions,), len(given), (), ("<kernel>", 0), on_host),), 0, ())
