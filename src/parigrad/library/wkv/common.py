"""What the templates of RWKV-7's recurrence share.

A sweep walks through time, and in it the rows of a state are independent. Each step does

    state = state * exp(w) + outer(recalled, b) + outer(v, k);  y = state @ r;  recalled = state @ a

with the `a` of the next step. The state's cotangent follows the same rule backwards, with other arrays in these roles.
Once both sweeps have kept `recalled`, and a state for each chunk of steps, all chunks and all columns are independent.
The other gradients are sums down the columns, from states that are recomputed forwards, so nothing divides by a decay.
"""

from collections.abc import Sequence

from parigrad.core.shapes import ceil_div
from parigrad.graph.op import named_operands
from parigrad.ir.elementary.exponentials import exp
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, IntLike, Value
from parigrad.ir.low_precision import from_storage, read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors

SHARE_LANES = 4  # A share of a row takes runs of this many columns, in turn with the others.
_MAX_COLUMNS = 12


def shares_per_row(width: int) -> int:
    """Among how many threads a GPU shares out the sums along a row."""
    return max(4, 1 << (ceil_div(width, _MAX_COLUMNS) - 1).bit_length())


def read_along(tensor: Tensor, *at: IntLike, lanes: int = 1) -> Value:
    return read(tensor.memory, tensor.place(*at), lanes, tensor.strides[-1], tensor.vector_lanes(lanes))


class _Head:
    """One head's part of the arguments. Steps outside the sequence read as zeros, which change no state."""

    def __init__(self, builder: Builder, call: Call, programs_per_head: int) -> None:
        self.builder, self.chunk = builder, call.attr("chunk")
        self.operands, self.results = declare_tensors(builder, call)
        batch, self.length, heads, self.width = self.operands[0].shape
        self.chunks, self.programs = ceil_div(self.length, self.chunk), batch * heads * programs_per_head
        number, self.part = divide(builder.program_id(), programs_per_head)
        self.example, self.head = divide(number, heads)

    def is_inside(self, time: Value) -> Value:
        return (time >= 0) & (time < self.length)

    def fetch(self, tensor: Tensor, time: Value, column: IntLike, lanes: int) -> Value:
        """The stored bits. Nothing waits for them until `value` is taken."""
        place = tensor.place(self.example, time.maximum(0).minimum(self.length - 1), self.head, column)
        if lanes > 1 and tensor.strides[-1] != 1:
            return self.builder.load(tensor.memory, place + self.builder.lane_numbers(lanes) * tensor.strides[-1])
        return self.builder.load(tensor.memory, place, lanes, align=tensor.vector_lanes(lanes))

    def value(self, tensor: Tensor, time: Value, fetched: Value) -> Value:
        """For the first operand, which is `w`, it is the decay."""
        value = self.is_inside(time).select(from_storage(fetched, tensor.memory.dtype), 0)
        return exp(value) if tensor is self.operands[0] else value

    def read(self, tensor: Tensor, time: Value, column: IntLike, lanes: int = 1) -> Value:
        return self.value(tensor, time, self.fetch(tensor, time, column, lanes))

    def prefetch(self, tensor: Tensor, time: Value, column: IntLike) -> None:
        """A head's steps lie far apart in memory, so a processor does not prefetch them by itself."""
        self.builder.prefetch(tensor.memory, tensor.place(self.example, time, self.head, column))

    def write(self, tensor: Tensor, time: Value, column: IntLike, value: Value, wanted: Value | bool = True) -> None:
        with self.builder.when(self.is_inside(time) & wanted):
            write(tensor.memory, tensor.place(self.example, time, self.head, column), value, value.lanes)


class Sweep(_Head):
    """Steps count in the order of the walk. Step -1 only begins `recalled`, or takes in the last cotangent of `y`."""

    def __init__(self, builder: Builder, call: Call, programs_per_head: int = 1) -> None:
        super().__init__(builder, call, programs_per_head)
        self.reverse = call.attr("reverse")
        given = named_operands(call, self.operands)
        w, b, a, self.v, self.first = given.w, given.b, given.a, given.v, given.state
        self.factors = [w, b, given.k, a, *([] if given.r is None else [given.r])]
        self.last, self.sums = self.results[0], self.results[1:]
        # The results that follow `a` and `r`: `recalled`, or None where it is not kept, and `y` if there is an `r`.
        self.kept = self.sums.pop(0) if call.attr("keeps") else None
        self.outputs: list[Tensor | None] = [*self.sums] if self.kept else [None, *self.sums]
        self._ahead = [w, b] if self.reverse else [a, self.outputs[0]]

    def time(self, tensor: Tensor, step: Value) -> Value:
        time = self.chunks * self.chunk - 2 - step if self.reverse else step
        return time + 1 if tensor in self._ahead else time

    def kept_place(self, step: Value, row: IntLike, column: IntLike) -> Value:
        """Where the state goes that this step, the first of a chunk, begins with."""
        assert self.kept is not None
        chunk = step // self.chunk
        return self.kept.place(self.example, self.head, self.chunks - 1 - chunk if self.reverse else chunk, row, column)


class Columns(_Head):
    """One chunk of one head. A kept cotangent already holds the part that comes from the chunk's last `y`."""

    def __init__(self, builder: Builder, call: Call) -> None:
        super().__init__(builder, call, ceil_div(call.operands[0].shape[1], call.attr("chunk")))
        self.start = self.part * self.chunk
        self.by_column = self.operands[:5]  # w, b, k, a and r, whose gradients are the results.
        self.by_row = self.operands[5:9]  # recalled and v, and the cotangents of recalled and y.
        self.kept = self.operands[9:]  # States, and their cotangents.

    def read_kept(self, row: IntLike, column: IntLike, lanes: int = 1) -> list[Value]:
        return [read_along(x, self.example, self.head, self.part, row, column, lanes=lanes) for x in self.kept]

    def write_gradients(self, step: IntLike, column: IntLike, decay: Value, totals: Sequence[Value]) -> None:
        for result, total in zip(self.results, [totals[0] * decay, *totals[1:]], strict=True):
            self.write(result, self.start + step, column, total)


def advanced(state: Value, recalled: Value, v: Value, decay: Value, b: Value, k: Value) -> Value:
    fma = state.builder.fma
    return fma(recalled, b, fma(state, decay, v * k))


def pulled_back(
    grad: Value, states: Sequence[Value], by_row: Sequence[Value], by_column: Sequence[Value], totals: Sequence[Value]
) -> Value:
    """Adds a row's share of one step to the variables `totals`, and gives the cotangent of the state before it."""
    fma, (before, after) = grad.builder.fma, states
    (recalled, v, for_recalled, for_y), (decay, a, r) = by_row, by_column
    grad = fma(for_y, r, grad)
    pairs = (grad, before), (grad, recalled), (grad, v), (before, for_recalled), (after, for_y)
    for total, pair in zip(totals, pairs, strict=True):
        total.set(fma(*pair, total.get()))
    return fma(grad, decay, for_recalled * a)
