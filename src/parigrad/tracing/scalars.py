"""Makes the Python numbers that change between calls into inputs of the plan, so that they compile nothing."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parigrad.arrays.scopes import host_input
from parigrad.core.dtypes import DType
from parigrad.core.symbols import Symbol, applied, later
from parigrad.graph.op import Node, scalar_bits
from parigrad.runtime.evaluate import upload


@dataclass
class ScalarHistory:
    """The constants of a function's traces. Each is known by its line, its dtype and its turn among those there."""

    firsts: dict[Hashable, bytes] = field(default_factory=dict)
    varying: set[Hashable] = field(default_factory=set)

    def replacer(self, made: dict[Node, bytes]) -> Callable[[Node, Any], Node]:
        """For one trace. It gives what to use for a constant node, which was made from this Python value.

        `made` gains the bits of each input that it gives in place of one.
        """
        turns: Counter[Hashable] = Counter()

        def replace(node: Node, value: Any) -> Node:
            turns[line := (node.source, node.exact, node.dtype)] += 1
            key, bits = (line, turns[line]), node.attrs["bits"]
            if type(value) is Symbol:
                node = host_input(later(applied(_as_array, value, node.dtype)), node.type, node.device)
            elif self.firsts.setdefault(key, bits) == bits and key not in self.varying:
                return node
            else:
                node = upload(_as_array(value, node.dtype), node.device)
            self.varying.add(key)
            made[node] = bits
            return node

        return replace


def _as_array(value: Any, dtype: DType) -> np.ndarray:
    return np.frombuffer(scalar_bits(value, dtype), dtype).reshape(())
