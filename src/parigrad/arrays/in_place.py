"""Runs an uncompiled write by index over the array's own buffer, so that it costs only what it changes."""

import contextlib
import math
import weakref
from collections import deque
from sys import getrefcount

from parigrad.arrays.array import Array
from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.core.devices import CPU
from parigrad.core.dtypes import bool_
from parigrad.core.errors import OutOfMemoryError, TraceError
from parigrad.core.interrupts import Uninterrupted
from parigrad.graph.node import BORROWED_DEPTH, ArrayType
from parigrad.graph.op import Node, Op
from parigrad.ops.elementwise import COPY
from parigrad.ops.indexing import SCATTER, TAKE
from parigrad.ops.sources import data
from parigrad.ops.views import BROADCAST, RESHAPE, SLICE
from parigrad.runtime.evaluate import MAX_COPIED_BYTES, submit
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.faults import STATE
from parigrad.runtime.lock import lock
from parigrad.runtime.plan_cache import executable_for
from parigrad.runtime.queues import queue_of

_MAX_WATCHED_SLICES = 8

# The counts of references when nothing but one node holds its operand, and nothing but that operand its buffer.
_PROBE = Node(RESHAPE, (data(object(), ArrayType((), bool_), CPU),), {}, (), bool_, CPU)
_UNSHARED_NODE, _UNSHARED_BUFFER = getrefcount(_PROBE.inputs[0]), getrefcount(_PROBE.inputs[0].buffer)


def _beneath(node: Node, *views: Op) -> Node:
    while node.op in views and (inputs := node.inputs):
        node = inputs[0]
    return node


def _is_only_reader(node: Node) -> bool:
    """Whether nothing else can see the buffer behind the node's first operand, which may be reshaped."""
    while getrefcount(node.inputs[0]) == _UNSHARED_NODE:
        if node.inputs[0].buffer is not None:
            return getrefcount(node.inputs[0].buffer) == _UNSHARED_BUFFER and node.inputs[0].buffer.backend is not None
        node = node.inputs[0]
    return False


def _submit_small_slices(old: Node) -> None:
    """Those that live arrays hold. Left lazy, they would cost a copy of the whole."""
    if not (watched := old.attrs.get("slices")):
        return
    for reference in watched.copy():
        if type(array := reference()) is Array:  # Not one whose next read is being watched for.
            node = array._node
            if 2 * node.size <= old.size and _beneath(node, RESHAPE, SLICE, TAKE) is old:
                submit([node], "chain")
    watched.clear()


def watch_slice(node: Node, array: Array) -> None:
    """Notes a slice of a node that was written in place, and may be again."""
    node.attrs["slices"].append(weakref.ref(array))


def _submit_operands(scatter: Node) -> bool:
    """False for the first write to lazy work, which is better fused with it."""
    if not (inputs := scatter.inputs):
        return False
    old = _beneath(inputs[0], RESHAPE)
    if old.buffer is None and old.op is not SCATTER:
        return False
    _submit_small_slices(old)
    # One at a time, since together they would need a plan for each combination.
    for node in (old, inputs[1], _beneath(inputs[2], RESHAPE, BROADCAST)):
        if node.buffer is None:
            submit([node], "chain")
    return True


def _run(scatter: Node) -> None:
    backend, is_alone = backend_for(scatter.device), _is_only_reader(scatter)
    base, index, updates = scatter.inputs
    views, values = [], updates
    while values.buffer is None:
        views.append(values)
        values = values.inputs[0]
    if values is index or values is base or index is base or base in views:
        return
    work = Subgraph([base, index, values], [*views[::-1], scatter], [scatter])
    executable = executable_for(backend, work, work.structure(), {0: 0})
    buffer = _beneath(base, RESHAPE).buffer
    if not is_alone:
        shared, buffer = buffer, backend.allocate(base.type.nbytes)
        backend.copy(buffer, shared, base.type.nbytes)
        buffer.origin = shared.origin
    memory = executable.reserve()
    executable.queue.wait_for_room()
    with Uninterrupted():
        executable.run([buffer, index.buffer, values.buffer], memory)
        scatter.buffer, scatter.inputs = buffer, ()


def are_sound(*buffers: Buffer) -> bool:
    """Whether each is our own memory, and has no fault to pass on."""
    for buffer in buffers:
        origin = buffer.origin
        has_no_fault = origin is None or origin is STATE or origin.is_clean or not (origin.is_suspect or origin.fault)
        if buffer.backend is None or not has_no_fault:
            return False
    return True


def copy_rows(array: Array, first: int, rows: Node) -> bool:
    """Writes whole rows by one copy, which needs no plan. False if they need a scatter after all."""
    old, nbytes = array._node, math.prod(rows.shape) * rows.dtype.itemsize
    backend, offset = backend_for(old.device), first * math.prod(old.shape[1:]) * old.dtype.itemsize
    if not (backend.copies_parts and 0 < nbytes <= MAX_COPIED_BYTES) or rows.device is not old.device:
        return False
    if "slices" not in old.attrs or old.tapes or rows.tapes or rows.is_unchecked or rows.depth >= BORROWED_DEPTH:
        return False
    try:
        _submit_small_slices(old)
        if rows.buffer is None:
            submit([rows], "chain")
    except (OutOfMemoryError, TraceError):
        return False
    with lock:
        if not are_sound(old.buffer, rows.buffer):
            return False
        # A thread that comes to the array from here on finds lazy work, and so waits for the lock.
        array._node = lazy = Node(COPY, (old,), {}, old.shape, old.dtype, old.device, old.source, False)
        del old
        try:
            if is_alone := _is_only_reader(lazy):
                lazy.inputs[0].buffer.origin = STATE
                backend.copy_part(lazy.inputs[0].buffer, offset, rows.buffer, 0, nbytes)
        finally:
            array._node = lazy.inputs[0]
    return is_alone


def write_in_place(array: Array) -> None:
    """For an array that has just been given a lazy scatter into its old value.

    The array is right whether or not this ends. No thread can reach the old value through it any more, so the count
    of that value's references cannot grow.
    """
    node = array._node
    scatter = _beneath(node, RESHAPE)
    if scatter.op is not SCATTER or scatter.tapes or node.is_unchecked or not node.size:
        return
    with contextlib.suppress(OutOfMemoryError, TraceError):  # Whoever reads the array meets these again.
        if not _submit_operands(scatter):
            return
        queue_of(backend_for(node.device)).wait_for_room()
        with lock:
            if scatter.buffer is None:
                _run(scatter)
            if scatter.buffer is not None and array._node is node:
                written = data(scatter.buffer, node.type, node.device)
                written.attrs = {"slices": deque(maxlen=_MAX_WATCHED_SLICES)}
                array._node = written
