"""Batching rules that keep a composite whole, and with it its tuned kernels and its own derivative."""

from collections.abc import Callable
from typing import Any

from parigrad.graph.op import OPS, Node


def unchanged(name: str) -> Callable[..., tuple[Node, ...]]:
    """The rule of an op that takes any leading axes."""
    return lambda *inputs, **attrs: OPS[name].all(*inputs, **attrs)


def folding_examples(name: str) -> Callable[..., tuple[Node, ...]]:
    """The rule of an op whose inputs and results all have a batch axis of their own, in front."""

    def batch(*inputs: Node, **attrs: Any) -> tuple[Node, ...]:
        count, own = inputs[0].shape[:2]
        results = OPS[name].all(*[x and x.reshape((count * own, *x.shape[2:])) for x in inputs], **attrs)
        return tuple(x.reshape((count, own, *x.shape[1:])) for x in results)

    return batch
