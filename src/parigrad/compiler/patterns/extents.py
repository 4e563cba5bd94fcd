"""Compares extents for the patterns, which must match a graph with run-time sizes as they would the fixed one."""

from collections.abc import Sequence

from parigrad.core.sizes import is_at_least, is_sized


def are_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """As `a == b`, but sizes that differ only for now take a guard, since they may be equal by chance later."""
    if not is_sized(*a, *b):
        return tuple(a) == tuple(b)
    if len(a) != len(b) or any(is_at_least(x, y + 1) or is_at_least(y, x + 1) for x, y in zip(a, b, strict=True)):
        return False
    return not sum(abs(x - y) for x, y in zip(a, b, strict=True))
