"""Clipping by the norm of all gradients together."""

from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.arrays.elementwise import minimum, sqrt
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.trees import flatten, map_leaves


def global_norm(grads: Any) -> Array:
    leaves = [leaf for leaf in flatten(grads)[0] if leaf is not None]
    if odd := [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Array)]:
        raise DTypeError(f"gradients must be arrays, not {odd[0]}. Pass what pg.grad gave, and use what comes back.")
    wide = [Array(leaf._value.wide()) for leaf in leaves]
    squares = [(x * x).sum() for x in wide]
    return sqrt(sum(squares[1:], squares[0])) if squares else zeros(())


def clip_grad_norm(grads: Any, max_norm: float) -> tuple[Any, Array]:
    """Gives the gradients, scaled so that their joint 2-norm is at most `max_norm`, and the norm that they had."""
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ArgumentError(f"clip_grad_norm: max_norm must be 0 or more, not {max_norm}.")
    norm = global_norm(grads)
    factor = minimum(max_norm / (norm + 1e-6), 1)
    return map_leaves(lambda x: None if x is None else (x * factor).astype(x.dtype), grads), norm
