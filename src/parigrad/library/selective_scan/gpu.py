"""The selective scan on a GPU. A block takes some channels and states through time, a few states in each thread.

A chunk's inputs come through shared memory, so that steps do not wait for loads, and so do all sums, in a fixed order.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable

from parigrad.core.dtypes import float32
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import divides
from parigrad.ir.gpu.hardware import Gpu, barrier
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.selective_scan.common import advance, decay, retreat

HELD = 4  # States in a thread.
CHANNELS, MAX_STATES, CHUNK = 32, 16, 16  # Of a block.
_SPACING = CHANNELS + 1  # Between rows that different threads sum, so that they start in different banks.


def steps_between_sums(gpu: Gpu) -> int:
    """How many steps' terms the backward kernel has room for, beside a chunk's inputs."""
    inputs, terms = CHUNK * (3 * CHANNELS + 2 * MAX_STATES), 2 * MAX_STATES * (_SPACING + CHANNELS // HELD)
    return next((steps for steps in (4, 2) if (inputs + steps * terms) * float32.itemsize <= gpu.shared_bytes), 1)


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _lanes(value: Value) -> list[Value]:
    return [value.shuffle([lane]) for lane in range(value.lanes)]


class _StateBlock:
    def __init__(self, call: Call, gpu: Gpu) -> None:
        self.builder = builder = gpu.builder(call)
        self.operands, self.results = declare_tensors(builder, call)
        batch, self.length, channels = self.operands[0].shape
        self.states = call.attr("states")
        self.parts = self.states // HELD  # Threads that share a channel.
        self.threads, grid = (
            self.parts * CHANNELS,
            (batch, self.operands[2].shape[2] // self.states, channels // CHANNELS),
        )
        self.programs = grid[0] * grid[1] * grid[2]
        self.sequence, self.slice, self.number = coordinates(builder.program_id(), grid)
        self.first_channel, self.first_state = self.number * CHANNELS, self.slice * self.states
        self.part, self.channel = divide(builder.thread(), CHANNELS)
        self.a = self.read_own(self.operands[2])

    def _own_place(self, tensor: Tensor) -> Value:
        return tensor.place(self.sequence, self.first_channel + self.channel, self.first_state + self.part * HELD)

    def read_own(self, tensor: Tensor) -> Value:
        """This thread's states of a [B,C,N] array."""
        return read(tensor.memory, self._own_place(tensor), HELD, tensor.strides[2], tensor.vector_lanes(HELD))

    def write_own(self, tensor: Tensor, value: Value) -> None:
        write(tensor.memory, self._own_place(tensor), value, HELD)

    def mark_place(self, marks: Tensor, chunk: Value) -> Value:
        return marks.place(self.builder.program_id(), chunk, self.builder.thread() * HELD)

    def share_out(self, rows: int, width: int, visit: Callable[[Value, Value], None]) -> None:
        """Calls `visit(row, column)` for each cell of a table, in one thread each."""
        for first in range(0, rows * width, self.threads):
            cell = self.builder.thread() + first
            with self.builder.when(first + self.threads <= rows * width or cell < rows * width):
                visit(*divide(cell, width))

    def fetch(self, tensors: Iterable[tuple[Tensor, bool]], first_step: Value) -> list[Memory]:
        """Copies a chunk of the block's channels, or else states, to shared memory. Zeros follow the last step."""
        assert CHUNK * self.states % self.threads == CHUNK * CHANNELS % self.threads == 0
        tables, cells = [], []
        for tensor, has_channels in tensors:
            first, width = (self.first_channel, CHANNELS) if has_channels else (self.first_state, self.states)
            tables.append(self.builder.shared_memory(float32, CHUNK * width))
            for start in range(0, CHUNK * width, self.threads):
                cell = self.builder.thread() + start
                row, column = divide(cell, width)
                step = first_step + row
                place = tensor.place(self.sequence, step.minimum(self.length - 1), first + column)
                cells.append((tables[-1], cell, (step < self.length).select(read(tensor.memory, place), 0)))
        barrier(self.builder)  # Others may still be reading the chunk before.
        for table, cell, value in cells:
            self.builder.store(table, cell, value)
        barrier(self.builder)
        return tables

    def of_channel(self, table: Memory, row: IntLike) -> Value:
        return self.builder.load(table, self.channel + row * CHANNELS)

    def of_states(self, table: Memory, row: IntLike) -> Value:
        return self.builder.load(table, self.part * HELD + row * self.states, HELD, align=HELD)

    def advanced(self, state: Value, xs: Memory, deltas: Memory, bs: Memory, row: IntLike) -> tuple[Value, Value]:
        """The states after a step, and their decays."""
        delta = self.of_channel(deltas, row)
        kept = decay(delta, self.a)
        return advance(state, kept, delta * self.of_channel(xs, row), self.of_states(bs, row)), kept

    def give(self, terms: Memory, row: IntLike, value: Value) -> None:
        """Leaves this thread's share of a sum over its channel's states."""
        self.builder.store(terms, self.builder.thread() + row * self.threads, _total(_lanes(value)))

    def gathered(self, terms: Memory, row: Value, channel: Value) -> Value:
        first = row * self.threads + channel
        return _total(self.builder.load(terms, first + part * CHANNELS) for part in range(self.parts))

    def write_channel(self, tensor: Tensor, step: Value, channel: Value, value: Value) -> None:
        with self.builder.when(divides(CHUNK, self.length) or step < self.length):
            place = tensor.place(
                self.slice * self.operands[0].shape[0] + self.sequence, step, self.first_channel + channel
            )
            write(tensor.memory, place, value)


def scan_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Gives the last state, after y or, with `marks`, after the state at the start of each chunk."""
    block = _StateBlock(call, gpu)
    builder, (x, delta, _, b, c, start), (out, last) = block.builder, block.operands, block.results
    state, is_marking = builder.variable(block.read_own(start)), call.attr("marks")
    terms = None if is_marking else builder.shared_memory(float32, CHUNK * block.threads)
    with builder.loop(0, ceil_div(block.length, CHUNK)) as chunk:
        first = chunk * CHUNK
        xs, deltas, bs, *cs = block.fetch(
            [(x, True), (delta, True), (b, False), *[(c, False)] * (not is_marking)], first
        )
        if is_marking:
            write(out.memory, block.mark_place(out, chunk), state.get(), HELD)
        count = CHUNK if divides(CHUNK, block.length) else (block.length - first).minimum(CHUNK)
        with builder.loop(0, count, unroll=4) as row:
            state.set(block.advanced(state.get(), xs, deltas, bs, row)[0])
            if terms is not None:
                block.give(terms, row, state.get() * block.of_states(cs[0], row))
        if terms is not None:
            barrier(builder)
            block.share_out(
                CHUNK,
                CHANNELS,
                lambda row, at: block.write_channel(out, first + row, at, block.gathered(terms, row, at)),
            )
    block.write_own(last, state.get())
    return builder.finish(call.op, block.programs, block.threads)


def scan_backward_kernel(call: Call, gpu: Gpu) -> Kernel:
    """Chunk by chunk from the end, it makes the states again from their mark, and walks back through them."""
    block, at_once = _StateBlock(call, gpu), steps_between_sums(gpu)
    builder, states, (x, delta, _, b, c, marks, of_y, of_last) = block.builder, block.states, block.operands
    of_x, of_delta, of_a, of_mixing, of_start = block.results
    carried, rate_sums = builder.variable(block.read_own(of_last)), builder.variable(builder.const(0, float32, HELD))
    input_terms, step_terms = (builder.shared_memory(float32, at_once * block.threads) for _ in range(2))
    mixing_terms = builder.shared_memory(float32, at_once * 2 * states * _SPACING)

    def walk_back(row: Value, slot: int) -> None:
        step_size, grad = block.of_channel(deltas, row), block.of_channel(grads, row)
        of = retreat(carried.get(), history[slot], decays[slot], grad, block.of_states(cs, row))
        carried.set(of.before)
        rate_sums.set(builder.fma(of.exponent, step_size, rate_sums.get()))
        block.give(input_terms, slot, of.after * block.of_states(bs, row))
        block.give(step_terms, slot, of.exponent * block.a)
        own = block.part * (HELD * _SPACING) + block.channel
        for side, terms in enumerate((of.after * (step_size * block.of_channel(xs, row)), history[slot + 1] * grad)):
            for lane, term in enumerate(_lanes(terms)):
                builder.store(mixing_terms, own + ((2 * slot + side) * states + lane) * _SPACING, term)

    def sum_states(slot: Value, channel: Value) -> None:
        of_input, cell = block.gathered(input_terms, slot, channel), (slot + top) * CHANNELS + channel
        of_step = builder.fma(of_input, builder.load(xs, cell), block.gathered(step_terms, slot, channel))
        block.write_channel(of_x, first + top + slot, channel, of_input * builder.load(deltas, cell))
        block.write_channel(of_delta, first + top + slot, channel, of_step)

    def sum_channels(slot: Value, column: Value) -> None:
        own, step = (slot * (2 * states) + column) * _SPACING, first + top + slot
        total = _total(builder.load(mixing_terms, own + channel) for channel in range(CHANNELS))
        side, state = divide(column, states)
        with builder.when(divides(CHUNK, block.length) or step < block.length):
            place = of_mixing.place(block.number, block.sequence, step, side, block.first_state + state)
            write(of_mixing.memory, place, total)

    with builder.loop(0, marks.shape[1]) as done:
        chunk = marks.shape[1] - 1 - done
        first, mark = chunk * CHUNK, read(marks.memory, block.mark_place(marks, chunk), HELD, align=HELD)
        xs, deltas, grads, bs, cs = block.fetch([(x, True), (delta, True), (of_y, True), (b, False), (c, False)], first)
        # Registers cannot be indexed, so the states at which the groups of steps start are a stack.
        starts = [builder.variable(mark) for _ in range(CHUNK // at_once)]
        with builder.loop(0, CHUNK - at_once, at_once) as top:
            for lower, upper in itertools.pairwise(reversed(starts)):
                lower.set(upper.get())
            with builder.loop(0, at_once, unroll=at_once) as slot:
                starts[0].set(block.advanced(starts[0].get(), xs, deltas, bs, top + slot)[0])
        with builder.loop(0, CHUNK, at_once) as undone:
            top, history = CHUNK - at_once - undone, [starts[0].get()]
            decays: list[Value] = []
            for upper, lower in itertools.pairwise(starts):
                upper.set(lower.get())
            for n in range(at_once):
                after, kept = block.advanced(history[-1], xs, deltas, bs, top + n)
                history, decays = [*history, after], [*decays, kept]
            for n in reversed(range(at_once)):
                walk_back(top + n, n)
            barrier(builder)
            block.share_out(at_once, CHANNELS, sum_states)
            block.share_out(at_once, 2 * states, sum_channels)
            barrier(builder)
    block.write_own(of_a, rate_sums.get())
    block.write_own(of_start, carried.get())
    return builder.finish(call.op, block.programs, block.threads)


define_impl("selective_steps", "gpu", scan_kernel)
define_impl("selective_steps_back", "gpu", scan_backward_kernel)
