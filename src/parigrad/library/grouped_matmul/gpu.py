"""Experts' products on a GPU. They find their rows through `order` as they load and store, so no row is copied."""

import functools
from collections.abc import Callable

from parigrad.core.sizes import by_bit_length, is_sized
from parigrad.graph.op import Node
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import read, rounded
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.gathered_matmul.gpu import LineProduct, suits_tensor_cores, tensor_core_matmul
from parigrad.library.impl import define_impl
from parigrad.library.matmul.gpu import KTile, tiled_matmul
from parigrad.library.sort.common import bisect

_TILE_ROWS = 128


class _ByExpert(LineProduct):
    def __init__(self, builder: Builder, call: Call, by_rows: tuple[bool | None, ...]) -> None:
        super().__init__(builder, call, by_rows)
        self.chunk = None  # In exact mode too, a sum over rows is one chain.
        self.order, self.bounds = (Tensor(builder, call.operands[n].layout, self.memories[n]) for n in (2, 3))

    def at(self, indices: Tensor, number: Value) -> Value:
        return self.builder.load(indices.memory, indices.place(number), fixed=True).convert(self.builder.index_dtype)

    def sorted_row(self, position: Value, stop: Value) -> tuple[Value, Value]:
        """The row at this position of the order, and whether that comes before `stop`."""
        return self.at(self.order, position.minimum(self.order.shape[0] - 1)), position < stop


class _RowsProduct(_ByExpert):
    """Its matrices are tiles of one expert's rows. Those of expert e start at tile `bounds[e] // m + e`, which leaves
    room for each last one that is not full, and needs no running sum."""

    def __init__(self, builder: Builder, call: Call) -> None:
        super().__init__(builder, call, (True, None))
        self.rows, self.count = self.m, call.operands[1].shape[0]
        self.m = _TILE_ROWS if is_sized(self.rows) or self.rows >= _TILE_ROWS * self.count else _TILE_ROWS // 2
        self.batch = self.rows // self.m + self.count
        self._runs: dict[Index, tuple[Value, Value, Value]] = {}

    def run(self, matrix: Index) -> tuple[Value, Value, Value]:
        """The tile's expert, and where in the order its rows start and stop."""

        def first_tile(expert: Value) -> Value:
            return divide(self.at(self.bounds, expert), self.m)[0] + expert

        if matrix not in self._runs:
            builder, tile = self.builder, matrix.emit(self.builder)
            steps = by_bit_length(self.count, 32)
            expert = bisect(builder.lift(1), builder.lift(self.count), steps, lambda e: first_tile(e) <= tile) - 1
            start = self.at(self.bounds, expert) + (tile - first_tile(expert)) * self.m
            self._runs[matrix] = expert, start, self.at(self.bounds, expert + 1)
        return self._runs[matrix]

    def steps(self, matrix: Index) -> tuple[IntLike, IntLike]:
        _, start, stop = self.run(matrix)
        return 0, (start < stop).select(self.builder.lift(self.k), 0)

    def origin(self, operand: int, matrix: Index) -> Value:
        return self.factors[operand].place(*self.run(matrix)[:operand])

    def line(self, operand: int, matrix: Index, number: Value) -> tuple[Value, Value | bool]:
        _, start, stop = self.run(matrix)
        return super().line(operand, matrix, number) if operand else self.sorted_row(start + number, stop)

    def finish(self, matrix: Index, row: Value, column: Index, totals: Value) -> None:
        row, exists = self.line(0, matrix, row)
        with self.builder.when(exists):
            self.terms.given[self.term] = rounded(totals, self.dtype)
            self.terms.store(self.terms.outputs, Index.of(row, self.rows) * self.n + column)


class _OuterProduct(_ByExpert):
    """Each matrix takes the steps of K that are its expert's rows."""

    def __init__(self, builder: Builder, call: Call) -> None:
        super().__init__(builder, call, (False, True))

    def steps(self, matrix: Index) -> tuple[Value, Value]:
        expert = matrix.emit(self.builder)
        return self.at(self.bounds, expert), self.at(self.bounds, expert + 1)

    def origin(self, operand: int, matrix: Index) -> Value:
        return self.factors[operand].place()

    def line(self, operand: int, matrix: Index, number: Value) -> tuple[Value, Value | bool]:
        return self.sorted_row(number, self.steps(matrix)[1])


class _LineKTile(KTile):
    def __init__(self, product: LineProduct, number: int, matrix: Index, first: Value, side: int) -> None:
        super().__init__(product, number, matrix, first, side)
        self.along_k, self.tensor = product.along_k[number], product.factors[number]
        self.place = functools.partial(product.place, number, matrix)

    def fetch(self, mover: Value, k0: IntLike) -> None:
        position, k = self.corner(mover)
        first, at = (position + self.first, k + k0)[:: 1 if self.along_k else -1]
        lanes = 4 if self.tensor.vector_lanes(4) == 4 else 1

        def elements(line: int, step: int) -> Value:
            place, exists = self.place(first + line, at + step, lanes)
            value = read(self.tensor.memory, place, lanes, align=lanes)
            return exists.select(value, self.padding) if isinstance(exists, Value) else value

        for line, held in enumerate(self.held):
            held.set(elements(line, 0) if lanes == 4 else self.builder.pack([elements(line, n) for n in range(4)]))


def _define(op: str, product: Callable[[Builder, Call], LineProduct], row_axes: dict[int, int]) -> None:
    """`row_axes` gives the axis that runs along a row, for each operand whose rows are picked."""

    def with_fma(call: Call, gpu: Gpu) -> Kernel:
        return tiled_matmul(op, product(gpu.builder(call), call), gpu, _LineKTile, _LineKTile)

    def on_tensor_cores(call: Call, gpu: Gpu) -> Kernel:
        return tensor_core_matmul(op, product(gpu.builder(call), call), gpu)

    def reads_layout(node: Node, position: int, layout: Layout) -> bool:
        return position not in row_axes or layout.strides[row_axes[position]] in (0, 1)

    define = functools.partial(define_impl, op, "gpu", reads_layout=reads_layout, takes_epilogue=True)
    define(with_fma)
    define(on_tensor_cores, name="tensor cores", priority=1, supports=suits_tensor_cores)


_define("matmul_by_expert", _RowsProduct, {0: 1})
_define("outer_by_expert", _OuterProduct, {0: 0, 1: 1})
