"""The arguments of a scan as its templates see them: in the order of the scan, and in the dtype that accumulates."""

from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides
from parigrad.ir.arithmetic import apply_elementwise
from parigrad.ir.combine import accumulator, combine
from parigrad.ir.kernel import Builder, IntLike, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.ops.reductions import identity


class Scan:
    """A `step` counts from where the scan starts. Lanes run along the scan if `inner` is 1, else along columns."""

    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder = builder
        (self._source, *self._carries), (self._result,) = declare_tensors(builder, call)
        self.outer, self.length, self.inner = self._source.shape
        self.how, self.chunk, self.exclusive = call.attr("how"), call.attr("chunk"), call.attr("exclusive")
        self.chunks = ceil_div(self.length, self.chunk) if self._carries else 1
        self.dtype = accumulator(self._result.memory.dtype)
        self.narrowest_bytes = min(tensor.memory.dtype.itemsize for tensor in (self._source, self._result))
        self.reverse: bool = call.attr("reverse")
        self._lane_axis = 1 if self.inner == 1 else 2
        # What is known to divide the extent along the lanes. Within a branch on that extent, a template knows more.
        self.extent_factor = constant_factor(self._source.shape[self._lane_axis])

    def combine(self, earlier: Value, later: Value) -> Value:
        return combine(self.how, earlier, later)

    def neutral(self, lanes: int = 1) -> Value:
        """The identity. A sum's is -0.0 where no result shows it, because adding 0.0 would lose the sign of a zero."""
        number = -0.0 if self.how == "sum" and not self.exclusive else identity(self.how, self._result.memory.dtype)
        return self.builder.const(number, self.dtype, lanes)

    def carried(self, outer_index: IntLike, chunk: Value, column: IntLike = 0, lanes: int = 1) -> Value:
        """The total of all chunks before this one."""
        if not self._carries:
            return self.neutral(lanes)
        (carries,) = self._carries
        row = (self.chunks - 1 - chunk).minimum(self.chunks - 2) if self.reverse else (chunk - 1).maximum(0)
        total = read(carries.memory, carries.place(outer_index, row, column), lanes, carries.strides[2])
        return chunk.equals(0).select(self.neutral(lanes), total)

    def read(self, outer_index: IntLike, step: IntLike, column: IntLike, lanes: int) -> Value:
        """The first lane is a multiple of `lanes` along its axis, or of their common divisor with its extent."""
        source = self._source
        place, stride = self._place(source, outer_index, step, column, lanes), source.strides[self._lane_axis]
        value = read(source.memory, place, lanes, stride, self._alignment(source, lanes))
        value, mask = apply_elementwise("cast", [value], self.dtype, None), self.builder.mask
        return self._turned(value if mask is None else mask.select(value, self.neutral()))

    def write(self, outer_index: IntLike, step: IntLike, column: IntLike, value: Value) -> None:
        result, lanes = self._result, value.lanes
        value = apply_elementwise("cast", [self._turned(value)], result.memory.dtype, None)
        write(
            result.memory, self._place(result, outer_index, step, column, lanes), value, self._alignment(result, lanes)
        )

    def _place(self, tensor: Tensor, outer_index: IntLike, step: IntLike, column: IntLike, lanes: int) -> Value:
        span = lanes if self.inner == 1 else 1
        return tensor.place(outer_index, self.length - span - step if self.reverse else step, column)

    def _turned(self, value: Value) -> Value:
        return value.shuffle(range(value.lanes)[::-1]) if self.reverse and self.inner == 1 else value

    def _alignment(self, tensor: Tensor, lanes: int) -> int:
        others = (tensor.strides[n] for n in range(self._lane_axis) if tensor.shape[n] > 1)
        extent, places = tensor.shape[self._lane_axis], (tensor.layout.offset, *others)
        return constant_factor(lanes, self.extent_factor, *[place for place in places if not divides(extent, place)])
