"""For the few functions on nodes that record other ops for run-time sizes than for plain ones, to the same effect.

A trace with run-time sizes is compared with a plain one, so it must be known what such ops stand for.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from parigrad.core.sizes import is_sized
from parigrad.graph.op import Node

Function = TypeVar("Function", bound=Callable[..., Node])


class SizedCall(NamedTuple):
    function: Callable[..., Node]
    x: Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


sized_calls: weakref.WeakKeyDictionary[Node, SizedCall] = weakref.WeakKeyDictionary()  # By their results.


def differs_for_sizes(function: Function) -> Function:
    """For a function of one node, and of other arguments that are no nodes."""

    @functools.wraps(function)
    def noted(x: Node, *args: Any, **kwargs: Any) -> Node:
        if (result := function(x, *args, **kwargs)) is not x and is_sized(*x.shape, *args):
            sized_calls[result] = SizedCall(function, x, args, kwargs)
        return result

    return noted  # type: ignore[return-value]
