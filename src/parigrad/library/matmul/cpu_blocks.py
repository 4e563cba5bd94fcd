"""What a processor's packed GEMMs share: their operands as matrices, and how the result is cut among threads."""

from dataclasses import dataclass

from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import maximum, minimum
from parigrad.ir.cpu.tiles import shares_along
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Memory, Value
from parigrad.library.matmul.common import Product

MIN_PROGRAM_PRODUCTS = 1 << 18


def thread_shares(product: Product, column_unit: int, threads: int) -> tuple[int, int]:
    """How many threads go down one matrix and across it. Squares need the least packing.

    It is a short formula, since the host works it out for each new size.
    """
    m, n = product.m, product.n
    count = maximum(1, minimum(ceil_div(threads, product.batch), m * n * product.depth // MIN_PROGRAM_PRODUCTS))
    across = minimum(shares_along(n, m, threads), count, ceil_div(n, column_unit))
    return ceil_div(count, across), across


def block_size(extent: int, most: int, unit: int, shares: int) -> int:
    """The size of equal blocks of about `most` at most, of which each share gets as many."""
    return ceil_div(ceil_div(extent, unit), round_up(ceil_div(extent, most), shares)) * unit


@dataclass(frozen=True)
class Side:
    """One operand as a matrix [extent, depth], where extent is M or N."""

    memory: Memory
    origin: Value
    extent: int
    stride: int
    depth: int
    depth_stride: int

    def place(self, position: Value, k: Value | int) -> Value:
        return self.origin + position * self.stride + k * self.depth_stride


def sides_of(product: Product, matrix: Index) -> tuple[Side, Side]:
    """The left and the right factor of this matrix of the result."""

    def side(operand: int, axis: int, depth_axis: int) -> Side:
        shape, strides, _ = product.call.operands[operand].layout
        memory, origin = product.memories[operand], product.origin(operand, matrix)
        return Side(memory, origin, shape[axis], strides[axis], shape[depth_axis], strides[depth_axis])

    return side(0, -2, -1), side(1, -1, -2)
