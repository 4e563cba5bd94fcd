"""Evaluates lazy nodes, and moves values between the host and devices."""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.core.cache import LruCache
from parigrad.core.devices import Device
from parigrad.core.dtypes import as_dtype
from parigrad.core.errors import LEFT_BEHIND, TraceError
from parigrad.core.modes import modes, user_source, using_mode
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node, results_of
from parigrad.ops.elementwise import COPY, STOP_GRADIENT
from parigrad.ops.sources import CONSTANT, IOTA, PLACEHOLDER, RESULT, TRANSFER, constant_value, data
from parigrad.ops.views import RESHAPE, SLICE
from parigrad.runtime.extract import Subgraph
from parigrad.runtime.faults import running
from parigrad.runtime.lazy_loops import reads_stoppable_work, replaces_its_input
from parigrad.runtime.loaded_executable import Intent
from parigrad.runtime.lock import lock
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.offsets import is_contiguous, movable_slices, row_bytes, starts_of
from parigrad.runtime.plan_cache import executable_for
from parigrad.runtime.queues import queue_of

_SCALAR_BYTES = 1024  # Its buffer, and what the host holds for it.
MAX_COPIED_BYTES = 1 << 22  # Beyond it a kernel, which has all of a processor's cores, is faster.
_scalars: LruCache[Hashable, Buffer] = LruCache(256 * _SCALAR_BYTES)
_AS_IT_IS = contextlib.nullcontext()  # Otherwise a trace is open, and the compiler's own constants are none of its.


def upload_buffer(values: np.ndarray, device: Device) -> Buffer:
    backend = backend_for(device)
    with lock:
        buffer = backend.allocate(values.nbytes)
        if values.size:
            backend.write(buffer, 0, np.ascontiguousarray(values))
    return buffer


def upload(values: np.ndarray, device: Device) -> Node:
    dtype = as_dtype(values.dtype)
    return data(upload_buffer(values.astype(dtype, copy=False), device), ArrayType(values.shape, dtype), device)


def upload_runs(runs: Iterable[np.ndarray], array_type: ArrayType, device: Device) -> Node:
    """From consecutive runs of the values, each but the last of whole words. The host holds one at a time."""
    backend, offset, nbytes = backend_for(device), 0, math.prod(array_type.shape) * array_type.dtype.itemsize
    with lock:
        buffer = backend.allocate(nbytes)
    for run in runs:
        assert run.dtype == array_type.dtype and offset + run.nbytes <= nbytes
        with lock:
            backend.write(buffer, offset, np.ascontiguousarray(run))
            backend.finish_on_host()  # Or copies of the runs would pile up in its queue.
        offset += run.nbytes
    assert offset == nbytes
    return data(buffer, array_type, device)


def read(node: Node) -> np.ndarray:
    """The node's values, read-only."""
    backend = backend_for(node.device)
    queue = queue_of(backend)
    evaluate([node], "wait")
    is_finished = queue.check(node.buffer)
    if not node.size:
        values = np.empty(node.shape, node.dtype)
    else:
        if not backend.reads_at_once(node.buffer, is_finished):
            queue.drain()  # Here, and not in the read, where it would hold up other threads.
        with lock:
            if (buffer := node.buffer).backend is None:  # It is borrowed, and its owner may have queued a write.
                backend.wait_for_other_libraries()
            values = backend.read_finished(buffer, node.type) if is_finished else backend.read(buffer, 0, node.type)
    values.flags.writeable = False
    return values


def evaluate(nodes: Iterable[Node], intent: Intent = "chain") -> None:
    """`submit`, for values that the user has asked for. It is here that a lost write is reported."""
    if not running.is_saving:
        check_lost_writes()
    submit(nodes, intent)


def submit(nodes: Iterable[Node], intent: Intent) -> None:
    """Submits the work that gives each node a buffer."""
    if not (roots := [x for x in nodes if x.buffer is None and not (x.op.kind == "view" and _copy_slice(x))]):
        return
    with lock:
        crossings = [node for node in ancestors(roots) if node.op is TRANSFER or node.op is PLACEHOLDER]
    for node in crossings:
        if node.op is PLACEHOLDER:
            raise _unreadable(node)
    crossings.reverse()
    while crossings:  # Each is let go once it is done, and its buffer with it.
        _transfer(crossings.pop())
    for device in dict.fromkeys(node.device for node in roots):
        queue_of(backend_for(device)).wait_for_room()
        with lock, using_mode("replace_constant", None) if modes.replace_constant else _AS_IT_IS:
            own = [node for node in roots if node.device is device]
            while first := _evaluate_on(device, own, intent):
                _evaluate_on(device, first, "chain", must_finish=True)
                first.clear()  # Or they would count as held elsewhere.


def _copy_slice(root: Node) -> bool:
    """Gives a contiguous slice of an evaluated array its buffer by one copy, which needs no plan."""
    with lock:
        node, offset = root, 0
        while (source := node.buffer) is None:
            if node.op is SLICE and is_contiguous(node):
                offset += node.attrs["start"] * row_bytes(node)
            elif node.op is not RESHAPE:
                return False
            node = node.inputs[0]
        backend, nbytes = backend_for(root.device), root.size * root.dtype.itemsize
        is_small_part = 0 < nbytes <= MAX_COPIED_BYTES and root.size < node.size
        if not (is_small_part and backend.copies_parts and source.backend is not None):
            return False
        buffer, origin = backend.allocate(nbytes), source.origin
        backend.copy_part(buffer, 0, source, offset, nbytes)
        buffer.origin = queue_of(backend).origin_of_copy(origin)
        _settle(root, buffer)
    return True


def _transfer(node: Node) -> None:
    if inputs := node.inputs:  # Another thread may settle it at any time.
        values = read(inputs[0])
        with lock:
            if node.buffer is None:
                _settle(node, upload_buffer(values, node.device))


def _unreadable(node: Node) -> TraceError:
    (file, line), (made_file, made_line) = user_source(), node.source
    if reason := node.attrs.get("unreadable"):
        return TraceError(f"{file}:{line} reads an array that comes from {made_file}:{made_line}. {reason}")
    return TraceError(
        f"{file}:{line} reads a value that exists only while a compiled function is traced or a Graph is built "
        f"(it depends on an array used at {made_file}:{made_line}). Return the array from the function and read the "
        f"result, branch with pg.where, or print it at each call with pg.debug_print. {LEFT_BEHIND}"
    )


def _settle(node: Node, buffer: Any) -> None:
    node.buffer, node.inputs = buffer, ()


def _needs_no_kernel(node: Node) -> bool:
    """Gives the node a buffer if one already holds its values."""
    if node.buffer is None and node.inputs and (held := node.inputs[0].buffer) is not None:
        if node.op is RESULT:
            _settle(node, held[node.attrs["index"]])
        elif isinstance(held, Buffer) and held.backend is None:
            return False  # Borrowed memory may be refilled.
        elif node.op is COPY or node.op is STOP_GRADIENT or node.op.name in ("reshape", "pairs", "from_pairs"):
            _settle(node, held)
    return node.buffer is not None


def _held_elsewhere(nodes: list[Node]) -> set[Node]:
    """The nodes that something outside this list refers to: an array, a tape, or other lazy work.

    They are kept, or whoever holds them would compute them again. The count of references decides only that.
    """
    uses = Counter([id(operand) for node in nodes for operand in node.inputs])
    probes: list[object] = [*nodes, object()]  # The last has an unshared count, but for not being in `nodes`.
    *counts, unshared = [sys.getrefcount(probe) - uses[id(probe)] for probe in probes]
    return {node for node, count in zip(nodes, counts, strict=True) if count > unshared + 1}


def _evaluate_on(device: Device, roots: list[Node], intent: Intent, must_finish: bool = False) -> list[Node]:
    """Gives, instead of running, any nodes that must be evaluated first, lest they share a stopped loop's fault."""
    nodes = ancestors(roots)
    wanted = _held_elsewhere(nodes)
    if any([node.buffer is None and _needs_no_kernel(node) for node in nodes]):  # noqa: C419 - every node is tried.
        nodes = ancestors(roots)
    for node in roots:
        if node.op is CONSTANT and node.buffer is None:
            _settle(node, upload_buffer(np.asarray(constant_value(node)), device))
    kept = {node: None for node in roots if node.buffer is None}
    if not kept:
        return []
    for node in reversed(nodes):
        if node in wanted and node.buffer is None and node.op is not CONSTANT and node.op is not IOTA:
            if node.op.kind == "view":
                wanted.add(node.inputs[0])
            else:
                kept[node] = None

    # Scalars are inputs, so that a loop over changing numbers compiles once.
    scalars: dict[Hashable, Node] = {}
    same: dict[Node, Node] = {}
    inputs, pending = [], []
    for node in nodes:
        if node.buffer is None and node.op is not CONSTANT:
            pending.append(node)
        elif node.buffer is None and scalars.setdefault(key := (node.dtype, node.attrs["bits"]), node) is not node:
            same[node] = scalars[key]
        else:
            inputs.append(node)
    results = {node: results_of(node) for node in kept}
    pending += [result for node in kept if node.results for result in results[node]]
    outputs = [result for node in kept for result in results[node]]

    if (slices := [node for node in pending if node.op is SLICE]) and (slices := movable_slices(slices)):
        inputs.append(starts_of(slices))

    executable = executable_for(backend_for(device), work := Subgraph(inputs, pending, outputs, same), {}, slices)
    stop_flag = executable.new_stop_flag() if executable.has_stoppable_loop and not must_finish else None
    if stop_flag is not None and replaces_its_input(work, wanted):
        stop_flag = None
    may_stop = executable.queue.has_had_stoppable_work and (stop_flag is not None or reads_stoppable_work(inputs))
    if may_stop and not must_finish and (first := [node for node in kept if not node.is_unchecked]):
        return first
    held = [node.buffer or _scalar_buffer(node) for node in inputs]
    index_free = [n for n, node in enumerate(outputs) if not node.is_unchecked] if len(kept) > 1 else ()
    buffers = iter(executable.run(held, executable.reserve(), intent, None, stop_flag, index_free))
    for node in kept:
        _settle(node, tuple(next(buffers) for _ in node.results) if node.results else next(buffers))
        if node.results:
            _settle_pickers(node)
    return []


def _settle_pickers(node: Node) -> None:
    """Lazy work on one small result, such as a batch norm's running mean, must not keep the large ones alive."""
    for reference in getattr(node, "pickers", ()):
        if (picker := reference()) is not None and picker.op is RESULT:
            _needs_no_kernel(picker)


def _scalar_buffer(node: Node) -> Buffer:
    key = (node.device, node.dtype, node.attrs["bits"])
    if (buffer := _scalars.get(key)) is None:
        buffer = upload_buffer(np.frombuffer(node.attrs["bits"], node.dtype), node.device)
        if not node.shape:  # Otherwise it has the starts of slices, which would only push numbers out.
            _scalars.put(key, buffer, _SCALAR_BYTES)
    return buffer
