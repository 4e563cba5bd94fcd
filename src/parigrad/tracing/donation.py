"""Decides whether a plan may overwrite an array's buffer, and copies the buffer first if anything else can see it."""

from sys import getrefcount

from parigrad.arrays.array import Array
from parigrad.backends import backend_for
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import data
from parigrad.runtime.queues import queue_of

# The counts of references when nothing but an array holds its node, and nothing but the node its buffer.
_ALONE = Array(data(object(), ArrayType((), bool_), CPU))
_UNSHARED_NODE, _UNSHARED_BUFFER = getrefcount(_ALONE._node), getrefcount(_ALONE._node.buffer)


def not_writable(arrays: list[Array], numbers: list[int]) -> list[int]:
    """Those without a checked buffer of their own."""
    return [
        number
        for number in numbers
        if getrefcount((array := arrays[number])._node) != _UNSHARED_NODE
        or getrefcount(array._node.buffer) != _UNSHARED_BUFFER
        or array._node.buffer.backend is None
        or array._node.is_unchecked
    ]


def take_own_copy(array: Array) -> None:
    node = array._node
    backend = backend_for(node.device)
    queue = queue_of(backend)
    origin = node.buffer.origin
    buffer = backend.allocate(node.type.nbytes)
    backend.copy(buffer, node.buffer, node.type.nbytes)
    buffer.origin = queue.origin_of_copy(origin)
    array._node = data(buffer, node.type, node.device)
