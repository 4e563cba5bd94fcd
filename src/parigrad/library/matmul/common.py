"""What the templates of matrix products share: where each matrix starts, how K is cut up, and the epilogue."""

import math

from parigrad.core.dtypes import bfloat16
from parigrad.core.host import Dots
from parigrad.core.sizes import is_at_least, is_same, minimum
from parigrad.graph.op import named_operands
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, IntLike, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.low_precision import rounded
from parigrad.ir.specs import Call, Fused, Term
from parigrad.ir.terms import Terms

CHUNK_UNIT = 16  # Chunks of K are multiples of this, so only the last one ends within a vector or a tile.
EXACT_CHUNKS_FROM = 2048


def exact_chunk(inner: int) -> int:
    """In exact mode, each chunk of a long inner axis is summed apart. This decides results' bits."""
    return 512 if inner <= 1 << 14 else 2048


def all_within(*ranges: tuple[int, int, int | None]) -> bool:
    """Whether each size lies from its least to its most. It takes one guard, which fails only if the answer changes."""
    margins = [size - least for size, least, _ in ranges]
    margins += [most - size for size, _, most in ranges if most is not None]
    if any(is_at_least(-1, margin) for margin in margins):
        return False
    unsure = [margin for margin in margins if not is_at_least(margin, 0)]
    return not unsure or minimum(*unsure) >= 0


def may_use_dots(call: Call, dots: Dots) -> bool:
    """Whether a processor's bfloat16 dot instructions may make this product. Exact mode's never qualifies."""
    return dots != "none" and call.operands[0].dtype is bfloat16 and not call.attr("ordered")


class Product:
    """Declares the arguments of a matmul, a split one, or a gathered one, whose last two operands pick its matrices.

    A program sums `depth` steps of K at most. If `chunk` is set, it sums each chunk apart, and adds up their totals.
    """

    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder, self.call = builder, call
        ((shape, self.dtype),) = call.results
        self.batch, self.m, self.n, self.k = math.prod(shape[:-2]), *shape[-2:], call.operands[0].shape[-1]
        self.is_split = call.op == "split_matmul"
        self.parts = shape[-3] if self.is_split else 1
        self.depth: int = call.attr("chunk", self.k)
        self.chunk: int | None = None
        if call.attr("ordered") and not self.is_split and self.k >= EXACT_CHUNKS_FROM:
            self.chunk = exact_chunk(self.k)
        self.memories: list[Memory] = [builder.argument(operand.dtype) for operand in call.operands]
        size = math.prod(shape)
        self.terms = Terms(builder, call.epilogue or Fused((Term("product", (), self.dtype, size),), (0,), size, None))
        (self.term,) = (number for number, term in enumerate(self.terms.spec.terms) if term.op == "product")

    def part(self, matrix: Index) -> Value:
        """Which `depth` steps of K this matrix of the result sums."""
        return matrix.divmod(self.parts)[1].emit(self.builder) if self.is_split else self.builder.lift(0)

    def steps(self, matrix: Index) -> tuple[IntLike, IntLike]:
        """Where those steps start and stop."""
        start = self.part(matrix) * self.depth if self.is_split else 0
        return start, (start + self.depth).minimum(self.k) if isinstance(start, Value) else self.k

    def ends_chunk(self, step: Value) -> Value:
        """Whether a chunk's steps are done once those before this one are."""
        assert self.chunk is not None
        return (step & (self.chunk - 1)).equals(0) | (step >= self.k)

    def origin(self, operand: int, matrix: Index) -> Value:
        """Where the left (0) or right (1) factor of this matrix of the result starts."""
        builder, (shape, strides, offset) = self.builder, self.call.operands[operand].layout
        if self.is_split:
            matrix = matrix.divmod(self.parts)[0]
        if self.call.op == "gathered_matmul":
            places = named_operands(self.call, range(len(self.memories)))
            picks = (places.left, places.right)[operand]
            place = matrix.through(self.call.operands[picks].layout).emit(builder)
            picked = builder.load(self.memories[picks], place, fixed=True).convert(builder.index_dtype)
            matrix = Index.of(picked, shape[0])
        return matrix.through(Layout(shape[:-2], strides[:-2], offset)).emit(builder)

    def whole_arrays(self) -> list[Memory]:
        """Those of the result's size that the epilogue reads or writes."""
        terms, spec = self.terms, self.terms.spec
        loaded = [terms.inputs[term.attr] for term in spec.terms if term.op == "load" and is_same(term.size, spec.size)]
        return [*loaded, *terms.outputs.values()]

    def finish(self, matrix: Index, row: Value, column: Index, totals: Value) -> None:
        """Runs the epilogue on these totals, and stores what it gives."""
        terms = self.terms
        terms.given[self.term] = rounded(totals, self.dtype)
        terms.store(terms.outputs, (matrix * self.m + Index.of(row, self.m)) * self.n + column)
