"""What the templates of rotary embedding share: the work on one vector of pairs."""

from collections.abc import Sequence

from parigrad.core.dtypes import float64
from parigrad.graph.op import Node, named_operands
from parigrad.ir.kernel import Builder, IntLike, Value
from parigrad.ir.low_precision import read, write
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.target import Target


class Rotation:
    def __init__(self, builder: Builder, call: Call, aligned: bool) -> None:
        """`aligned` promises that every vector starts at a multiple of its lanes."""
        (self.x, *self.tables), (self.out,) = declare_tensors(builder, call)
        self._given = named_operands(call, [self.x, *self.tables])
        self.pairs, self.turned = self.x.shape[3] // 2, self._given.cos.shape[2]
        self._interleaved, self._backwards, self._aligned = call.attr("interleaved"), call.attr("backwards"), aligned

    def _read(self, tensor: Tensor, at: Sequence[IntLike], lanes: int) -> Value:
        return read(tensor.memory, tensor.place(*at), lanes, tensor.strides[-1], lanes if self._aligned else 1)

    def _write(self, at: Sequence[IntLike], value: Value) -> None:
        write(self.out.memory, self.out.place(*at), value, value.lanes if self._aligned else 1)

    def turn(self, head: Sequence[Value], pair: IntLike, lanes: int) -> None:
        """Turns `lanes` pairs of one head, which is (batch, position, number)."""

        def angle(*tables: Tensor) -> tuple[Value, Value]:
            cos, sin = (self._read(table, (*head[:2], pair), lanes) for table in tables)
            return cos, -sin if self._backwards else sin

        given = self._given
        cos, sin = angle(given.cos, given.sin)
        second_cos, second_sin = (cos, sin) if given.second_cos is None else angle(given.second_cos, given.second_sin)
        columns = (2 * pair, 2 * pair + lanes) if self._interleaved else (pair, pair + self.turned)
        a, b = (self._read(self.x, (*head, column), lanes) for column in columns)
        if shuffles := self._interleaved and lanes > 1:
            a, b = (a.shuffle(range(side, 2 * lanes, 2), b) for side in (0, 1))
        a, b = a * cos - b * sin, a * second_sin + b * second_cos
        if shuffles:
            picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            a, b = a.shuffle(picks[:lanes], b), a.shuffle(picks[lanes:], b)
        for column, value in zip(columns, (a, b), strict=True):
            self._write((*head, column), value)

    def copy(self, head: Sequence[Value], pair: IntLike, lanes: int) -> None:
        for column in (2 * pair, 2 * pair + lanes):
            self._write((*head, column), self._read(self.x, (*head, column), lanes))


def has_whole_pairs(node: Node, target: Target) -> bool:
    """The kernels work in float32, on heads whose features all come in pairs."""
    return node.dtype is not float64 and node.shape[3] % 2 == 0
