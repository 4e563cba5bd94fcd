"""The selective scan on a processor. A program takes a block of channels through time, a channel in each lane."""

from parigrad.core.dtypes import int64, widened
from parigrad.ir.combine import fold_lanes
from parigrad.ir.cpu.fused import LANES
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Memory, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.selective_scan.common import advance, decay, retreat

_STEPS_AHEAD = 4  # A block's rows lie too far apart for the processor's own prefetcher.


class _ChannelBlock:
    """Its tables in scratch have a row for each state, and a column for each channel."""

    def __init__(self, call: Call) -> None:
        self.builder = builder = Builder(int64)
        self.operands, self.results = declare_tensors(builder, call)
        self.x, self.delta, a, self.b = self.operands[:4]
        batch, self.length, channels = self.x.shape
        self.states, self.span, self.chunk = a.shape[2], call.attr("channels"), call.attr("chunk")
        self.dtype, self.programs = widened(self.x.memory.dtype), batch * (channels // self.span)
        self.sequence, self.number = divide(builder.program_id(), channels // self.span)
        self.first, self.columns = self.number * self.span, range(0, self.span, LANES)
        self.zero = builder.const(0, self.dtype, LANES)
        self.a = self.table_of(a)

    def table(self, count: int = 1) -> Memory:
        return self.builder.shared_memory(self.dtype, count * self.states * self.span)

    def table_of(self, tensor: Tensor) -> Memory:
        table = self.table()
        with self.builder.loop(0, self.span) as channel, self.builder.loop(0, self.states) as state:
            value = read(tensor.memory, tensor.place(self.sequence, self.first + channel, state))
            self.builder.store(table, state * self.span + channel, value)
        return table

    def write_table(self, table: Memory, tensor: Tensor) -> None:
        with self.builder.loop(0, self.span) as channel, self.builder.loop(0, self.states) as state:
            value = self.builder.load(table, state * self.span + channel)
            write(tensor.memory, tensor.place(self.sequence, self.first + channel, state), value)

    def load(self, table: Memory, row: IntLike) -> list[Value]:
        return [self.builder.load(table, row * self.span + column, LANES) for column in self.columns]

    def store(self, table: Memory, row: IntLike, vectors: list[Value]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            self.builder.store(table, row * self.span + column, vector)

    def channels_at(self, tensor: Tensor, step: Value, ahead: int = _STEPS_AHEAD) -> list[Value]:
        places = [tensor.place(self.sequence, step, self.first + column) for column in self.columns]
        for place in places:
            self.builder.prefetch(tensor.memory, place + ahead * tensor.strides[1])
        return [read(tensor.memory, place, LANES, tensor.strides[2]) for place in places]

    def write_channels(self, tensor: Tensor, step: Value, vectors: list[Value]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            write(tensor.memory, tensor.place(self.sequence, step, self.first + column), vector)

    def state_at(self, tensor: Tensor, step: Value, state: Value) -> Value:
        return read(tensor.memory, tensor.place(self.sequence, step, state)).splat(LANES)

    def inputs_at(self, step: Value) -> tuple[list[Value], list[Value], list[Value]]:
        """x, delta, and their product."""
        xs, deltas = self.channels_at(self.x, step), self.channels_at(self.delta, step)
        return xs, deltas, [x * delta for x, delta in zip(xs, deltas, strict=True)]

    def advanced(
        self, before: list[Value], step: Value, state: Value, deltas: list[Value], inputs: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """One state after a step, and the decays."""
        decays, b = list(map(decay, deltas, self.load(self.a, state))), self.state_at(self.b, step, state)
        return [advance(*column, b) for column in zip(before, decays, inputs, strict=True)], decays

    def first_row(self, marks: Tensor, chunk: Value) -> Value:
        """Where a chunk's first states are, with the marks read as one table."""
        return (self.builder.program_id() * marks.shape[1] + chunk) * self.states

    def sums(self) -> list[Value]:
        return [self.builder.variable(self.zero) for _ in self.columns]


def scan_kernel(call: Call, processor: Processor) -> Kernel:
    """Gives the last state, after y or, with `marks`, after the state at the start of each chunk."""
    block = _ChannelBlock(call)
    builder, (c, start), (out, last) = block.builder, block.operands[4:], block.results
    held, is_marking = block.table_of(start), call.attr("marks")
    with builder.loop(0, block.length) as step:
        if is_marking:
            chunk, within = divide(step, block.chunk)
            with builder.when(within.equals(0)), builder.loop(0, block.states) as state:
                block.store(out.memory, block.first_row(out, chunk) + state, block.load(held, state))
        (_, deltas, inputs), totals = block.inputs_at(step), [] if is_marking else block.sums()
        with builder.loop(0, block.states) as state:
            after, _ = block.advanced(block.load(held, state), step, state, deltas, inputs)
            block.store(held, state, after)
            for total, value in zip(totals, after, strict=False):
                total.set(builder.fma(value, block.state_at(c, step, state), total.get()))
        if totals:
            block.write_channels(out, step, [total.get() for total in totals])
    block.write_table(held, last)
    return builder.finish(call.op, block.programs)


def scan_backward_kernel(call: Call, processor: Processor) -> Kernel:
    """Chunk by chunk from the end, it makes the states again from their mark, and walks back through them."""
    block = _ChannelBlock(call)
    builder, states, (c, marks, of_y, of_last) = block.builder, block.states, block.operands[4:]
    of_x, of_delta, of_a, of_mixing, of_start = block.results
    carried, rate_sums = block.table_of(of_last), block.table()
    history, decays = block.table(block.chunk + 1), block.table(block.chunk)
    with builder.loop(0, states) as state:
        block.store(rate_sums, state, [block.zero for _ in block.columns])

    def walk_back(step: Value, first_row: Value) -> None:
        (xs, deltas, inputs), grads = block.inputs_at(step), block.channels_at(of_y, step, -_STEPS_AHEAD)
        of_inputs, of_steps = block.sums(), block.sums()
        with builder.loop(0, states) as state:
            row, of_b, of_c = first_row + state, block.zero, block.zero
            into, out_of = block.state_at(block.b, step, state), block.state_at(c, step, state)
            columns = block.load(carried, state), block.load(history, row), block.load(decays, row), grads
            pulled = [retreat(*column, out_of) for column in zip(*columns, strict=True)]
            sums, rates, after = (
                block.load(rate_sums, state),
                block.load(block.a, state),
                block.load(history, row + states),
            )
            for n, of in enumerate(pulled):
                of_inputs[n].set(builder.fma(of.after, into, of_inputs[n].get()))
                of_steps[n].set(builder.fma(of.exponent, rates[n], of_steps[n].get()))
                sums[n] = builder.fma(of.exponent, deltas[n], sums[n])
                of_b, of_c = builder.fma(of.after, inputs[n], of_b), builder.fma(grads[n], after[n], of_c)
            block.store(carried, state, [of.before for of in pulled])
            block.store(rate_sums, state, sums)
            for side, total in enumerate((of_b, of_c)):
                place = of_mixing.place(block.number, block.sequence, step, side, state)
                write(of_mixing.memory, place, fold_lanes("sum", total))
        totals = [total.get() for total in of_inputs]
        block.write_channels(of_x, step, [total * delta for total, delta in zip(totals, deltas, strict=True)])
        block.write_channels(of_delta, step, list(map(builder.fma, totals, xs, [total.get() for total in of_steps])))

    with builder.loop(0, marks.shape[1]) as done:
        chunk = marks.shape[1] - 1 - done
        first = chunk * block.chunk
        count = (block.length - first).minimum(block.chunk)
        with builder.loop(0, states) as state:
            block.store(history, state, block.load(marks.memory, block.first_row(marks, chunk) + state))
        with builder.loop(0, count) as within:
            _, deltas, inputs = block.inputs_at(first + within)
            with builder.loop(0, states) as state:
                row = within * states + state
                after, kept = block.advanced(block.load(history, row), first + within, state, deltas, inputs)
                block.store(history, row + states, after)
                block.store(decays, row, kept)
        with builder.loop(0, count) as undone:
            within = count - 1 - undone
            walk_back(first + within, within * states)
    block.write_table(rate_sums, of_a)
    block.write_table(carried, of_start)
    return builder.finish(call.op, block.programs)


define_impl("selective_steps", "cpu", scan_kernel)
define_impl("selective_steps_back", "cpu", scan_backward_kernel)
