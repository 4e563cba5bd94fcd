"""A graph as plain data, which names no device."""

from typing import Any, NamedTuple

import numpy as np

from parigrad.graph.node import ArrayType

EXACT = "exact"  # An attribute that any op may have: true if it was recorded in exact mode.


class NodeEntry(NamedTuple):
    """One node. `inputs` number earlier entries; `type` is `None` for an op with several results."""

    op: str
    inputs: tuple[int, ...]
    attrs: dict[str, Any]
    type: ArrayType | None


class Description(NamedTuple):
    name: str
    entries: tuple[NodeEntry, ...]
    outputs: tuple[int, ...]
    arrays: dict[str, np.ndarray]  # The values of the `stored` entries, by name.

    def types_of(self, op: str) -> dict[str, ArrayType]:
        """The `input`, `param` or `stored` entries, by name."""
        return {x.attrs["name"]: x.type for x in self.entries if x.op == op and x.type is not None}
