"""Which elements dropout keeps, in a form that a kernel's inner loop can afford.

Threefry gives each row and each column an odd 32-bit seed. An element is kept if the product of its two seeds, modulo
2**32, lies above a threshold. That is multiply-shift hashing with a new multiplier for each row. It costs one
multiplication for each element, whichever way a tile lies, so the backward pass finds the mask again and stores none.
"""

import math
from typing import Any

from parigrad.core.shapes import Shape
from parigrad.core.symbols import applied
from parigrad.graph.op import Node
from parigrad.ops.random import RANDOM_WORDS


def seeds(key: Node, rows: Shape, columns: Shape) -> tuple[Node, Node]:
    first, second = math.prod(rows), math.prod(columns)
    words = RANDOM_WORDS(key, count=first + second) | 1  # An odd factor loses none of the other's bits.
    return words.slice(0, 0, first).reshape(rows), words.slice(0, first, second).reshape(columns)


def _threshold(rate: float) -> int:
    return min(int(rate * 2**32), 2**32 - 1)


def survives(row_seed: Any, column_seed: Any, rate: float) -> Any:
    """For nodes, a kernel's values or NumPy's arrays."""
    return row_seed * column_seed > applied(_threshold, rate)


def survivor_mask(key: Node, shape: Shape, rate: float) -> Node:
    """The last axis has the columns."""
    rows, columns = seeds(key, (*shape[:-1], 1) if shape else (), shape[-1:])
    return survives(rows, columns, rate)
