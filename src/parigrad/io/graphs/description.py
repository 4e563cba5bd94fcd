"""A graph as plain data, which names no device."""

from typing import Any, NamedTuple

import numpy as np

from parigrad.core.errors import ArgumentError
from parigrad.graph.node import ArrayType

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

    def types_of(self, op: str) -> dict[str, ArrayType]:
        """The `input`, `param` or `stored` entries, by name."""
        return {x.attrs["name"]: x.type for x in self.entries if x.op == op and x.type is not None}


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ArgumentError(complaint)
