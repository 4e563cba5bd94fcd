"""What reproducers call: the compiler's own ops by name, with none of the rewriting that public functions do."""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.backends import current_device
from parigrad.core.dtypes import DType
from parigrad.core.node import ArrayType
from parigrad.core.shapes import Shape
from parigrad.ops import registry, sources
from parigrad.ops.loops import Body


def op(name: str, /, *operands: Array, **attrs: Any) -> Any:
    """An array, or a tuple for an op with several results."""
    node = registry.OPS[name](*(x._value for x in operands), **attrs)
    return tuple(map(Array, registry.results_of(node))) if node.results else Array(node)


def constant(value: complex, dtype: DType) -> Array:
    return Array(registry.constant(value, dtype, current_device()))


def iota(length: int, dtype: DType) -> Array:
    return Array(sources.iota(length, current_device(), dtype))


def body(step: Callable[..., Sequence[Array]], types: Sequence[tuple[Shape, DType]], carries: int, slices: int) -> Body:
    """One round of a loop."""
    inputs = [sources.placeholder(ArrayType(*each), current_device()) for each in types]
    return Body(inputs, [x._value for x in step(*map(Array, inputs))], carries, slices)
