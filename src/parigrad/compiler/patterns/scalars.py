"""The scalars that a pattern reads: Python numbers, run-time sizes, and arithmetic on them.

A pattern decides by a scalar's value, and gives its fused op the arithmetic and not the value. So it does the same
whether a number is a constant or an input of the plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parigrad.compiler.patterns.ratios import Ratio
from parigrad.core.dtypes import DType, bfloat16, float32, float64, int32, int64
from parigrad.core.symbols import Symbol, applied, pinned
from parigrad.graph.closed import copy_node
from parigrad.graph.op import Node, constant, scalar_bits
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import DIVIDE, MULTIPLY
from parigrad.ops.sources import CONSTANT, SIZE, number_bits

_ROUNDINGS = {float64: 2.0**-53, float32: 2.0**-24, bfloat16: 2.0**-8}


def from_bits(bits: bytes, dtype: DType) -> np.ndarray:
    return np.frombuffer(bits, dtype).reshape(())


def _computed(reference: Callable[..., Any], attrs: dict[str, Any], dtype: DType, *values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(reference(*values, **attrs)).astype(dtype)


def in_numpy(node: Node) -> Callable[..., np.ndarray]:
    """An elementwise node's op, as a function that does not keep the node alive."""
    assert node.op.reference is not None
    return functools.partial(_computed, node.op.reference, node.attrs, node.dtype)


class KnownScalar(NamedTuple):
    """`node` has its op, which has these operands. Without any it is a number, a size, or an array of one number.

    `value` is a NumPy scalar, or a symbol for one. It is `None` if it depends on run-time sizes, which it would pin.
    """

    node: Node
    operands: Sequence[KnownScalar]
    value: Any

    @staticmethod
    def of_leaf(node: Node) -> KnownScalar | None:
        if node.op is SIZE:
            return KnownScalar(node, (), None)
        if "symbol" in node.attrs:
            value = node.attrs["symbol"]()
        else:
            value = (bits := number_bits(node)) and from_bits(bits, node.dtype)
        return None if value is None else KnownScalar(node, (), value)

    @staticmethod
    def of_constant(value: Any, dtype: DType, like: Node) -> KnownScalar:
        node = constant(value, dtype, like.device)
        return KnownScalar(node, (), from_bits(node.attrs["bits"], dtype))

    @staticmethod
    def of_op(node: Node, operands: Sequence[KnownScalar]) -> KnownScalar:
        values = [x.value for x in operands]
        if any(value is None for value in values):
            return KnownScalar(node, operands, None)
        symbol = next((value for value in values if type(value) is Symbol), None)
        value = in_numpy(node)(*values) if symbol is None else symbol.formulas.step(in_numpy(node), *values)
        return KnownScalar(node, operands, value)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def needs_inputs(self) -> bool:
        return any(x.needs_inputs for x in self.operands) if self.operands else self.node.op not in (CONSTANT, SIZE)

    def exact(self) -> np.ndarray:
        """Its value, which pins whatever it depends on."""
        if self.value is not None:
            return pinned(self.value)
        if self.node.op is SIZE:
            return from_bits(scalar_bits(int(self.node.attrs["value"]), self.dtype), self.dtype)
        return in_numpy(self.node)(*[x.exact() for x in self.operands])

    def without_inputs(self) -> KnownScalar:
        """The same arithmetic on constants, which pins the numbers."""
        if self.operands:
            return KnownScalar.of_op(self.node, [x.without_inputs() for x in self.operands])
        return KnownScalar.of_constant(self.exact().item(), self.dtype, self.node) if self.needs_inputs else self

    def integer(self) -> int:
        """A size, a symbol or a plain int."""
        if self.value is not None:
            return applied(int, self.value)
        if self.node.op is SIZE:
            return self.node.attrs["value"]
        first = self.operands[0]
        is_widened = self.node.op is CAST and first.dtype.kind == "i" and self.dtype.itemsize >= first.dtype.itemsize
        return first.integer() if is_widened else int(self.exact())

    def number(self) -> Any:
        """A `Ratio`, a symbol or a plain float. It is only for comparisons, which take guards."""
        if self.value is not None:
            return applied(float, self.value)
        node = self.node
        number: Any = None

        def exact() -> float:
            return float(self.exact())

        if node.op is SIZE and node.dtype in (*_ROUNDINGS, int32, int64) and node.attrs["value"] > 0:
            number = Ratio(1.0, node.attrs["value"], 1, 0, exact)
        elif node.op in (CAST, MULTIPLY, DIVIDE) and node.dtype in _ROUNDINGS:
            a, *others = [x.number() for x in self.operands]
            if all(x > 0 for x in (a, *others)):
                number = a if node.op is CAST else a * others[0] if node.op is MULTIPLY else a / others[0]
        error = _ROUNDINGS.get(node.dtype, _ROUNDINGS[float64])
        return number.rounded(error, exact) if isinstance(number, Ratio) else exact()

    def as_node(self) -> Node:
        """With no axes."""
        node = self.node
        if self.operands:
            inputs = tuple([x.as_node() for x in self.operands])
            return Node(node.op, inputs, node.attrs, (), node.dtype, node.device)
        if not self.needs_inputs:  # It may be from outside a loop's body.
            return copy_node(node, ())
        return node.reshape((node.size,)).slice(0, 0, 1).reshape(()) if node.shape else node

    def apply(self, op: Any, *others: KnownScalar, dtype: DType | None = None) -> KnownScalar:
        attrs = {} if dtype is None else {"dtype": dtype}
        return KnownScalar.of_op(
            Node(op, (), attrs, (), self.dtype if dtype is None else dtype, self.node.device), [self, *others]
        )

    def astype(self, dtype: DType) -> KnownScalar:
        return self if dtype is self.dtype else self.apply(CAST, dtype=dtype)
