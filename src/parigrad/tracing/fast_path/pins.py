"""Pins arrays, such as a model's parameters, to their buffers: one native call then shows that none has changed.

It looks at the objects themselves, so no code that changes an array has to tell it. And it holds them only weakly, so
it keeps no model alive, and does not make a buffer count as shared.
"""

import functools
import weakref
from collections.abc import Callable, Container
from typing import NamedTuple

from parigrad.arrays.array import Array
from parigrad.backends.allocator import Buffer
from parigrad.backends.cpu.word_checks import is_supported, offset_of, word_check
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ops.sources import data
from parigrad.runtime.faults import STATE


class _Offsets(NamedTuple):
    referent: int
    kind: int
    node: int
    buffer: int
    origin: int


@functools.cache
def _offsets() -> _Offsets | None:
    if not is_supported():
        return None
    buffer = Buffer(None, 0, 0, None)
    buffer.origin, array = STATE, Array(node := data(buffer, ArrayType((), bool_), CPU))
    pairs = (weakref.ref(array), array), (array, Array), (array, node), (node, buffer), (buffer, STATE)
    found = [offset for pair in pairs if (offset := offset_of(*pair)) is not None]
    return _Offsets(*found) if len(found) == len(pairs) else None


def can_pin() -> bool:
    return _offsets() is not None


def is_settled(node: Node) -> bool:
    """Whether it has memory of its own, and no fault that a result could inherit. That then stays so."""
    if (buffer := node.buffer) is None or buffer.backend is None or node.is_unchecked:
        return False
    return buffer.origin is None or buffer.origin is STATE


def pin(
    arrays: dict[int, tuple[Array, Node]], read: Container[int], updated: Container[int]
) -> Callable[[], tuple[Buffer, ...] | None]:
    """Gives a check, which gives `None` after a change, and otherwise buffers to hold until the plan is launched.

    Those arrays that are `read`, by their numbers, must be settled. Nothing but the array may hold the node of one
    that is `updated`, and nothing but the node its buffer, just as in `donation.py`.
    """
    at = _offsets()
    assert at is not None
    words, buffers, references = [], [], []
    for number, (array, node) in arrays.items():
        # While a weak reference points at an object, that lives, and no other has its address.
        references.append((to_array := weakref.ref(array), to_node := weakref.ref(node)))
        words += [(id(to_array) + at.referent, id(array)), (id(array) + at.kind, id(Array))]
        words += [(id(array) + at.node, id(node)), (id(to_node) + at.referent, id(node))]
        if number in read:
            buffer = node.buffer
            origin = STATE if number in updated or buffer.origin is STATE else None
            words += [(id(node) + at.buffer, id(buffer)), (id(buffer) + at.origin, id(origin))]
            words += [(id(node), 1), (id(buffer), 1)] if number in updated else []
            buffers.append(id(buffer))
    return word_check(words, buffers, references)
