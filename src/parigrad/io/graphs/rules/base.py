"""The table of rules, and the checks that several of them make."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from parigrad.core.devices import Device
from parigrad.core.dtypes import int64
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import Shape
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ops.indexing import CHECK_INDEX, checked

MAX_AXES = 32
MAX_ELEMENTS = 1 << 40
_MAX_PRODUCTS = 1 << 56  # A product without a kernel is composed from an array of them all, whose bytes must count.


class Site(NamedTuple):
    """What a rule knows beside the operands and attributes."""

    type: ArrayType  # As declared.
    device: Device
    leaves: Mapping[tuple[str, str], Node]  # The inputs, parameters and stored arrays, by op and name.


class StorageRule(NamedTuple):
    """`build(site, *operands, **attrs)` checks them and makes the node."""

    operands: range
    attrs: dict[str, type]
    build: Callable[..., Node]
    has_results: bool
    optional: tuple[str, ...]  # Attributes that the op gained later, which a file may lack.


RULES: dict[str, StorageRule] = {}


def rule(
    names: str, least: int, most: int | None = None, *, has_results: bool = False, optional: str = "", **attrs: type
) -> Any:
    """Registers `build(name, site, ...)` for each of the names."""

    def register(build: Callable[..., Node]) -> Callable[..., Node]:
        operands = range(least, (most or least) + 1)
        for name in names.split():
            RULES[name] = StorageRule(
                operands, attrs, functools.partial(build, name), has_results, tuple(optional.split())
            )
        return build

    return register


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ArgumentError(complaint)


def check_shape(shape: Shape) -> None:
    require(len(shape) <= MAX_AXES, f"a shape may have at most {MAX_AXES} axes, not {len(shape)}.")
    require(min(shape, default=0) >= 0, f"shape {shape} has a negative extent.")
    require(math.prod(n or 1 for n in shape) <= MAX_ELEMENTS, f"shape {shape} spans more than 2**40 elements.")


def check_type(role: str, node: Node, shape: Shape, dtype: Any) -> None:
    require(node.type == (shape, dtype), f"{role} must be {ArrayType(shape, dtype)}, not {node.type}.")


def check_axis(x: Node, axis: int) -> None:
    require(0 <= axis < x.ndim, f"{x.type} has no axis {axis}.")


def check_products(*extents: int) -> None:
    require(math.prod(n or 1 for n in extents) <= _MAX_PRODUCTS, "it needs more than 2**56 multiplications.")


def safe_index(x: Node, index: Node, axis: int) -> Node:
    """Kernels use indices as they are. Nothing in a file is proof that they are in range, except a check."""
    check_axis(x, axis)
    check_type("the indices", index, index.shape, int64)
    if index.op is CHECK_INDEX and index.attrs["size"] <= x.shape[axis]:
        return index
    return checked(index, x.shape[axis], wrap=False)
