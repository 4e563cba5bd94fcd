"""What the templates of matrix products share: where each matrix starts, and the epilogue."""

import math

from parigrad.graph.op import named_operands
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import rounded
from parigrad.ir.specs import Call, Fused, Term
from parigrad.ir.terms import Terms


class Product:
    """Declares the arguments of a matmul, or of a gathered one, whose last two operands pick its matrices."""

    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder, self.call = builder, call
        ((shape, self.dtype),) = call.results
        self.batch, self.m, self.n, self.k = math.prod(shape[:-2]), *shape[-2:], call.operands[0].shape[-1]
        self.memories: list[Memory] = [builder.argument(operand.dtype) for operand in call.operands]
        size = math.prod(shape)
        self.terms = Terms(builder, call.epilogue or Fused((Term("product", (), self.dtype, size),), (0,), size, None))
        (self.term,) = (number for number, term in enumerate(self.terms.spec.terms) if term.op == "product")

    def origin(self, operand: int, matrix: Index) -> Value:
        """Where the left (0) or right (1) factor of this matrix of the result starts."""
        builder, (shape, strides, offset) = self.builder, self.call.operands[operand].layout
        if self.call.op == "gathered_matmul":
            places = named_operands(self.call, range(len(self.memories)))
            picks = (places.left, places.right)[operand]
            place = matrix.through(self.call.operands[picks].layout).emit(builder)
            picked = builder.load(self.memories[picks], place, fixed=True).convert(builder.index_dtype)
            matrix = Index.of(picked, shape[0])
        return matrix.through(Layout(shape[:-2], strides[:-2], offset)).emit(builder)

    def finish(self, matrix: Index, row: Value, column: Index, totals: Value) -> None:
        """Runs the epilogue on these totals, and stores what it gives."""
        terms = self.terms
        terms.given[self.term] = rounded(totals, self.dtype)
        terms.store(terms.outputs, (matrix * self.m + Index.of(row, self.m)) * self.n + column)
