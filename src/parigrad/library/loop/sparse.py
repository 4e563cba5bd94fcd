"""Lists of derivatives in which `None` stands for zeros."""

from collections.abc import Iterable, Sequence

from parigrad.autodiff.tapes import is_differentiable
from parigrad.graph.op import Node

Sparse = Sequence[Node | None]


def present(items: Iterable[Node | None]) -> list[Node]:
    return [item for item in items if item is not None]


def spread(items: Iterable[Node], like: Sparse) -> list[Node | None]:
    """Undoes `present`. It takes only as many items as it needs."""
    remaining = iter(items)
    return [None if place is None else next(remaining) for place in like]


def or_zeros(items: Sparse, like: Sparse) -> list[Node]:
    return [item or place.filled(0) for item, place in zip(items, like, strict=True) if place is not None]


def differentiable(nodes: Sequence[Node]) -> Sparse:
    return [node if is_differentiable(node) else None for node in nodes]
