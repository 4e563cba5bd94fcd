"""Names a graph in two parts, its sizes and its skeleton, and makes graphs of that skeleton with other sizes."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from parigrad.core.dtypes import bool_
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS, Node

# The skeleton has the ops, their wiring and their other attributes, and the inputs' dtypes and ranks. The sizes are
# the extents of the nodes that have no operands, and the attributes that are declared as sizes. Type rules give all
# other shapes and dtypes. Both are flat, since they are built and hashed at every uncompiled step.
Skeleton: TypeAlias = tuple[Hashable, ...]
Structure: TypeAlias = tuple[Skeleton, tuple[int, ...]]


def structure_of(
    inputs: list[Node],
    nodes: Sequence[Node],
    outputs: Iterable[Node],
    with_sources: bool,
    same: dict[Node, Node] | None = None,
    looped: Collection[Node] = (),
    operands: Mapping[Node, Sequence[Node]] | None = None,
) -> Structure:
    """Of the nodes, in this order. Any other operand is added to `inputs` at its first use.

    Given `same`, a constant that equals an earlier one is added there instead. The starts of the `looped` slices are
    left out. `operands` is for nodes that may have been evaluated, and so have let go of their inputs.
    """
    words: list[Hashable] = []
    sizes: list[int] = []
    numbers = dict(zip(inputs, itertools.count(-1, -1))) if inputs else {}
    scalars: dict[Hashable, Node] = {}
    for number, node in enumerate(nodes):
        words.append(op := node.op)
        if node.exact:
            words.append(None)
        if attrs := node.attrs:
            if not (size_attrs := op.size_attrs):
                words += attrs.items()
            elif "shape" in attrs and op.kind == "view":  # Half of all nodes are a reshape or a broadcast.
                words.append(len(node.shape))
                sizes += node.shape
            else:
                for name, value in attrs.items():
                    if name == "start" and node in looped:
                        value = "looped"
                    elif name in size_attrs:
                        own, value = size_attrs[name].split(value)
                        sizes += own
                    words.append((name, value))
                if op.checks_indices:  # Its error names the line.
                    words.append(node.source)
        if not (used := node.inputs if operands is None else operands[node]):
            words += "source", node.dtype, len(node.shape)
            sizes += node.shape
        for x in used:
            if x not in numbers:
                first = x
                if x.buffer is None and same is not None:  # By rank too, or more counts would be equal by chance.
                    first = scalars.setdefault((x.dtype, x.attrs["bits"], len(node.shape)), x)
                    if first is not x:
                        numbers[x], same[x] = numbers[first], first
                if first is x:
                    numbers[x] = ~len(inputs)
                    inputs.append(x)
            words.append(numbers[x])
        numbers[node] = number
    words.append("outputs")
    for node in outputs:
        words.append(numbers[node])
    extents: list[int] = []
    for node in inputs:
        words += node.dtype, len(node.shape)
        extents += node.shape
    if with_sources:
        words += [node.source for node in nodes]
    return tuple(words), (*extents, *sizes)


class Resizer:
    """Copies a graph with other sizes. It must be given the inputs, and then the nodes, that `structure_of` saw."""

    def __init__(self, sizes: Iterable[int], looped: Collection[Node] = ()) -> None:
        self._sizes, self._looped = iter(sizes), looped

    def _take(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._sizes, count))

    def type_of(self, leaf: Node) -> ArrayType:
        return ArrayType(self._take(len(leaf.shape)), leaf.dtype)

    def attrs_of(self, node: Node) -> dict[str, object]:
        attrs = dict(node.attrs)
        for name, value in node.attrs.items():
            if (parts := node.op.size_attrs.get(name)) and not (name == "start" and node in self._looped):
                attrs[name] = parts.join(value, self._take(len(parts.split(value)[0])))
        return attrs

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        """With run-time sizes, whatever the op requires of its operands becomes a guard."""
        op, attrs = node.op, self.attrs_of(node)
        if not inputs:
            result: Any = self.type_of(node)
        elif op is OPS["slice"]:  # That it stays inside its operand is known, and decides nothing.
            result = op.type_rule(*inputs, **attrs)
        else:
            result = op.verified_types(inputs, attrs)
        shape, dtype = ((), bool_) if node.results else result
        copy = Node(op, tuple(inputs), attrs, shape, dtype, node.device, node.source, node.exact)
        copy.results = tuple(map(ArrayType._make, result)) if node.results else ()
        return copy
