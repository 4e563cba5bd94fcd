"""Pytrees of arrays on their way into a loop's body and out of it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS, as_node
from parigrad.core.dtypes import promote_weak
from parigrad.core.errors import DTypeError, ShapeError
from parigrad.core.trees import flatten, flatten_up_to, unflatten
from parigrad.graph.op import Node
from parigrad.transforms.recording import NUMERIC

T = TypeVar("T")


class ArrayTree:
    """A pytree of arrays and `None`, as nodes and back. Errors open with `name`, and call the pytree `what`."""

    def __init__(self, name: str, tree: Any, what: str, device: Any) -> None:
        self.name = name
        self.leaves, self.structure = flatten(tree)
        if strays := [leaf for leaf in self.leaves if not (leaf is None or isinstance(leaf, NUMERIC))]:
            raise DTypeError(f"{name}: {what} holds a {type(strays[0]).__name__}. Use arrays, and close over the rest.")
        given = [leaf for leaf in self.leaves if leaf is not None]
        self.nodes = [as_node(leaf, device) for leaf in given]
        self._numbers = {n: x for n, x in enumerate(given) if x.__class__ in SCALARS}

    def filled(self, nodes: Sequence[Node]) -> Any:
        arrays = map(Array, nodes)
        return unflatten(self.structure, [None if leaf is None else next(arrays) for leaf in self.leaves])

    def nodes_of(self, tree: Any, mismatch: str) -> list[Node]:
        """Those of a pytree that must be like this one, whose dtypes its Python numbers take."""
        leaves = flatten_up_to(self.structure, tree, mismatch)
        pairs = zip(leaves, self.leaves, strict=True)
        if not all(new is None if old is None else isinstance(new, NUMERIC) for new, old in pairs):
            raise ShapeError(mismatch)
        return [
            x.scalar(new) if _fits(new, x) else as_node(new, x.device)
            for new, x in zip([leaf for leaf in leaves if leaf is not None], self.nodes, strict=True)
        ]

    def take_dtypes(self, others: Sequence[Node]) -> bool:
        """Gives its Python numbers the dtypes of their counterparts. Whether any has changed."""
        weak = [
            n for n, x in self._numbers.items() if others[n].dtype is not self.nodes[n].dtype and _fits(x, others[n])
        ]
        for number in weak:
            self.nodes[number] = others[number].scalar(self._numbers.pop(number))
        return bool(weak)


def _fits(value: Any, like: Node) -> bool:
    return value.__class__ in SCALARS and promote_weak(like.dtype, value) is like.dtype


class _Retyped(Exception):
    """A Python number in `init` met a step of another dtype, and takes that dtype."""


def next_carries(init: ArrayTree, carry: Any) -> list[Node]:
    """The nodes of what a step returned. Call it within `retyping`."""
    mismatch = f"{init.name}: the function must return a carry with the same tuples, lists and dicts as `init`."
    ends = init.nodes_of(carry, mismatch)
    if init.take_dtypes(ends):
        raise _Retyped
    for start, end in zip(init.nodes, ends, strict=True):
        if start.type != end.type:
            error = ShapeError if start.shape != end.shape else DTypeError
            raise error(
                f"{init.name}: a carry enters as {start.type} and leaves as {end.type}. Give `init` the shape and "
                "dtype that each step makes."
            )
    return ends


def retyping(record: Callable[[], T]) -> T:
    """Records a loop again for as long as the Python numbers in `init` change their dtypes."""
    while True:
        try:
            return record()
        except _Retyped:
            continue
