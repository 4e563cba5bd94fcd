"""Lists of derivatives in which `None` stands for zeros."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from parigrad.autodiff.tapes import is_differentiable
from parigrad.graph.op import Node
from parigrad.library.loop.op import LOOP, Body
from parigrad.ops.elementwise import STOP_GRADIENT
from parigrad.ops.sources import RESULT

Sparse = Sequence[Node | None]


def present(items: Iterable[Node | None]) -> list[Node]:
    return [item for item in items if item is not None]


def spread(items: Iterable[Node], like: Sparse) -> list[Node | None]:
    """Undoes `present`. It takes only as many items as it needs."""
    remaining = iter(items)
    return [None if place is None else next(remaining) for place in like]


def or_zeros(items: Sparse, like: Sparse) -> list[Node]:
    return [item or place.filled(0) for item, place in zip(items, like, strict=True) if place is not None]


def reached(body: Body, inputs: Sequence[Node], cotangents: Sparse, wanted: Sequence[bool]) -> Sparse:
    """The loop's inputs that need a cotangent: those that a given one leads to, if they are wanted or are carries.

    Zeros for the others would cost work, and in a matmul would turn the NaN of an unused result into a gradient.
    """
    numbers = _reached_inputs(body, {n for n, x in enumerate(cotangents) if x is not None})
    return [x if n in numbers and (wanted[n] or n < body.carries) else None for n, x in enumerate(inputs)]


def _reached_inputs(body: Body, seeded: set[int]) -> set[int]:
    while True:
        found, read = {body.outputs[n] for n in seeded}, defaultdict(set)
        for node in reversed(body.nodes):
            if node not in found or node.op is STOP_GRADIENT or not is_differentiable(node):
                continue
            if node.op is RESULT:
                read[node.inputs[0]].add(node.attrs["index"])
            if node.op is LOOP:
                found.update(node.inputs[n] for n in _reached_inputs(node.attrs["body"], read[node]))
            else:
                found.update(node.inputs)
        found.update(body.inputs[n] for n in seeded if n < body.carries)  # Each later step hands it a cotangent.
        numbers = {n for n, x in enumerate(body.inputs) if x in found and is_differentiable(x)}
        if (carried := {n for n in numbers if n < body.carries}) <= seeded:
            return numbers
        seeded = seeded | carried


def moved(body: Body, tangents: Sparse) -> Sparse:
    """The body's outputs that need a tangent: those that a given one leads to. Zeros could become NaN, as above."""
    numbers = _moved_outputs(body, {n for n, x in enumerate(tangents) if x is not None})
    return [x if n in numbers else None for n, x in enumerate(body.outputs)]


def _moved_outputs(body: Body, seeded: set[int]) -> set[int]:
    while True:
        found, of_loops = {body.inputs[n] for n in seeded}, {}
        for node in body.nodes:
            if found.isdisjoint(node.inputs) or node.op is STOP_GRADIENT or not is_differentiable(node):
                continue
            if node.op is LOOP:
                given = {n for n, x in enumerate(node.inputs) if x in found}
                of_loops[node] = _moved_outputs(node.attrs["body"], given)
            if node.inputs[0] not in of_loops or node.attrs["index"] in of_loops[node.inputs[0]]:
                found.add(node)
        numbers = {n for n, x in enumerate(body.outputs) if x in found or (n < body.carries and n in seeded)}
        numbers = {n for n in numbers if is_differentiable(body.outputs[n])}
        if (carried := {n for n in numbers if n < body.carries}) <= seeded:
            return numbers
        seeded = seeded | carried
