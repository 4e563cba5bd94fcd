"""Names a graph in two parts: its sizes, and its skeleton, which is all the rest."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import TypeAlias

from parigrad.graph.op import Node

# The skeleton has the ops, their wiring and their other attributes, and the inputs' dtypes and ranks. The sizes are
# the extents of the nodes that have no operands, and the attributes that are declared as sizes. Type rules give all
# other shapes and dtypes. Both are flat, since they are built and hashed at every uncompiled step.
Structure: TypeAlias = tuple[tuple[Hashable, ...], tuple[int, ...]]


def structure_of(
    inputs: list[Node],
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    same: dict[Node, Node],
    with_sources: bool,
    moving: Collection[Node] = (),
) -> Structure:
    """Of the nodes, in this order. Any other operand is added to `inputs` at its first use.

    A constant that equals an earlier one is added to `same` instead. The starts of the `moving` slices are left out.
    """
    words: list[Hashable] = []
    sizes: list[int] = []
    numbers = dict(zip(inputs, itertools.count())) if inputs else {}
    count = len(inputs)
    scalars: dict[Hashable, Node] = {}
    for node in inputs:
        words += node.dtype, len(node.shape)
        sizes += node.shape
    for node in nodes:
        words.append(op := node.op)
        if node.exact:
            words.append(None)
        if attrs := node.attrs:
            if not op.size_attrs:
                words += attrs.items()
            elif "shape" in attrs and len(attrs) == 1:
                words.append(len(node.shape))
                sizes += node.shape
            else:
                for name, value in attrs.items():
                    if name not in op.size_attrs:
                        words.append((name, value))
                    elif type(value) is tuple:
                        words += name, len(value)
                        sizes += value
                    elif name != "start" or node not in moving:
                        words.append(name)
                        sizes.append(value)
                if op.checks_indices:  # Its error names the line.
                    words.append(node.source)
        if not node.inputs:
            words += "source", node.dtype, len(node.shape)
            sizes += node.shape
        for x in node.inputs:
            if x in numbers:
                words.append(numbers[x])
            elif x.buffer is None and (first := scalars.setdefault((x.dtype, x.attrs.get("bits", x)), x)) is not x:
                words.append(numbers[same.setdefault(x, first)])
            else:
                numbers[x] = count
                count += 1
                inputs.append(x)
                words += x.dtype, len(x.shape)
                sizes += x.shape
        numbers[node] = count
        count += 1
    words.append("outputs")
    for node in outputs:
        words.append(numbers[node])
    if with_sources:
        words += [node.source for node in nodes]
    return tuple(words), tuple(sizes)
