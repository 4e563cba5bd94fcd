"""A graph as plain data, which names no device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.graph.node import ArrayType
from parigrad.io.graphs.formulas import SizeCondition, check_conditions, sizes_text, with_sizes

NAMED = ("input", "param", "stored")  # The entries that stand for an array of some name, and for no op.
STEP_INPUT = "step_input"  # The entry that stands for an operand of a loop, in one step.


class NodeEntry(NamedTuple):
    """One node. `inputs` number earlier entries, and `type` is `None` for an op with several results.

    `attrs` are as a file holds them, with tuples for lists.
    """

    op: str
    inputs: tuple[int, ...]
    attrs: dict[str, Any]
    type: ArrayType | None
    exact: bool = False  # Whether it was recorded in exact mode.


class Description(NamedTuple):
    name: str
    entries: tuple[NodeEntry, ...]
    outputs: tuple[int, ...]
    arrays: dict[str, np.ndarray]  # The values of the `stored` entries, by name.
    # The named sizes, each with a value that the graph can run with. Types and attributes may hold formulas of them.
    sizes: Mapping[str, int] = {}
    conditions: tuple[SizeCondition, ...] = ()

    def types_of(self, op: str) -> dict[str, ArrayType]:
        """The `input`, `param` or `stored` entries, by name. A named size is its name."""
        return {
            x.attrs["name"]: x.type._replace(shape=tuple([getattr(n, "name", n) for n in x.type.shape]))
            for x in self.entries
            if x.op == op and x.type is not None
        }

    def at(self, sizes: Mapping[str, int]) -> "Description":
        """With no names and no formulas. It raises if the sizes break a condition."""
        check_conditions(self.name, self.conditions, sizes)
        try:
            return self._replace(entries=with_sizes(self.entries, sizes), sizes={}, conditions=())
        except ZeroDivisionError:
            raise ShapeError(f"graph {self.name!r} divides by 0 with {sizes_text(sizes)}. Use other sizes.") from None


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ArgumentError(complaint)
