"""Evaluates lazy nodes, and moves values between the host and devices."""

import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import as_dtype, bool_
from parigrad.core.errors import LEFT_BEHIND, TraceError
from parigrad.core.modes import modes, user_source, using_mode
from parigrad.core.sizes.assumptions import current
from parigrad.core.sizes.named import unfinished
from parigrad.core.sources import source_text
from parigrad.core.thread_settings import using_setting
from parigrad.graph.node import ArrayType, ancestors, serial_of
from parigrad.graph.op import Node
from parigrad.graph.structure import Structure
from parigrad.ops.sources import CONSTANT, DATA, IOTA, PLACEHOLDER, RESULT, TRANSFER, constant_value, data, placeholder
from parigrad.ops.views import RESHAPE, SLICE
from parigrad.runtime.extract import KEEP_THE_BYTES, Subgraph, extracted
from parigrad.runtime.faults import running
from parigrad.runtime.lazy_loops import reads_stoppable_work, replaces_its_input
from parigrad.runtime.loaded_executable import Intent
from parigrad.runtime.lock import lock
from parigrad.runtime.lost_writes import check_lost_writes
from parigrad.runtime.pinning import pin_sizes, refuse_named_sizes
from parigrad.runtime.plan_cache import executable_for
from parigrad.runtime.queues import queue_of
from parigrad.runtime.recurring import matchers, note_walk

_MAX_SCALARS = 256
MAX_COPIED_BYTES = 1 << 22  # Beyond it a kernel, which has all of a processor's cores, is faster.
_scalars: dict[tuple[Device, bytes], Buffer] = {}  # The latest Python numbers that were uploaded.
_UPLOAD_SOURCE = "<upload>", 0  # No message names it, and finding the line would be a fifth of a small upload.
_NO_UPDATES: dict[int, int] = {}
_UNUSUAL = frozenset([*KEEP_THE_BYTES, "result", "slice", "constant", "transfer", "placeholder"])


def upload_buffer(values: np.ndarray, device: Device) -> Buffer:
    backend = backend_for(device)
    with lock:
        buffer = backend.allocate(nbytes := values.nbytes)
        if nbytes:
            backend.write(buffer, 0, np.ascontiguousarray(values))
    return buffer


def upload(values: np.ndarray, device: Device) -> Node:
    if (dtype := as_dtype(values.dtype)) is not values.dtype:
        values = values.astype(dtype, copy=False)
    node = Node(DATA, (), {}, values.shape, dtype, device, _UPLOAD_SOURCE)
    node.buffer = upload_buffer(values, device)
    return node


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
    evaluate((node,), "wait")
    is_finished = queue.check(node.buffer)
    if 0 in node.shape:
        values = np.empty(node.shape, node.dtype)
    else:
        if not backend.reads_at_once(node.buffer, is_finished):
            queue.drain()  # Here, and not in the read, where it would hold up other threads.
        with lock:
            if (buffer := node.buffer).backend is None:  # It is borrowed, and its owner may have queued a write.
                backend.wait_for_other_libraries()
            values = backend.read_finished(buffer, node.type) if is_finished else backend.read(buffer, 0, node.type)
    values.setflags(write=False)
    return values


def evaluate(nodes: Iterable[Node], intent: Intent = "chain") -> None:
    """`submit`, for values that the user has asked for. It is here that a lost write is reported."""
    if not running.is_saving:
        check_lost_writes()
    submit(nodes, intent)


def submit(nodes: Iterable[Node], intent: Intent) -> None:
    """Submits the work that gives each node a buffer."""
    if unfinished:
        refuse_named_sizes(nodes := list(nodes))
    if modes.replace_constant is not None or current.assumptions is not None:
        _submit_during_trace(list(nodes), intent)
        return
    roots = []
    for node in nodes:
        if node.buffer is None and not (node.op.kind == "view" and _copy_slice(node)):
            roots.append(node)
    if not roots:
        return
    device = roots[0].device
    is_on_one_device = len(roots) == 1 or {node.device for node in roots} == {device}
    if is_on_one_device and _submit_on(backend_for(device), roots, intent):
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
        _submit_on(backend_for(device), [node for node in roots if node.device is device], intent)


def _submit_during_trace(nodes: list[Node], intent: Intent) -> None:
    """The compiler's own constants and sizes are none of the trace's."""
    if current.assumptions is not None:
        pin_sizes(nodes)
    with using_mode("replace_constant", None), using_setting(current, "assumptions", None):
        submit(nodes, intent)


def _is_contiguous(node: Node) -> bool:
    """Whether a slice is one run of its operand's elements."""
    return (node.attrs["step"] == 1 or node.attrs["length"] == 1) and math.prod(node.shape[: node.attrs["axis"]]) == 1


def _copy_slice(root: Node) -> bool:
    """Gives a contiguous slice of an evaluated array its buffer by one copy, which needs no plan."""
    with lock:
        node, offset = root, 0
        while (source := node.buffer) is None:
            if node.op is SLICE and _is_contiguous(node):
                offset += node.attrs["start"] * math.prod(node.shape[node.attrs["axis"] + 1 :]) * node.dtype.itemsize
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
    reader, maker = source_text(user_source()), source_text(node.source)
    if reason := node.attrs.get("unreadable"):
        return TraceError(f"{reader} reads an array that comes from {maker}. {reason}")
    return TraceError(
        f"{reader} reads a value that exists only while a compiled function is traced or a Graph is built "
        f"(it depends on an array used at {maker}). Return the array from the function and read the "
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
        elif node.op.name in KEEP_THE_BYTES:
            _settle(node, held)
    return node.buffer is not None


def _lazy_ancestors(roots: list[Node]) -> dict[Node, int]:
    """Those that have no buffer and are no constants, each with the number of times that the others use it."""
    uses = dict.fromkeys(roots, 0)
    found = list(uses)
    for user in found:
        for node in user.inputs:
            if node.buffer is None:
                if node in uses:
                    uses[node] += 1
                elif node.op is not CONSTANT:
                    uses[node] = 1
                    found.append(node)
    return uses


def _count_references(uses: dict[Node, int]) -> tuple[list[Node], list[int]]:
    nodes = sorted(uses, key=serial_of)
    return nodes, list(map(sys.getrefcount, nodes))


_UNSHARED = _count_references({placeholder(ArrayType((), bool_), CPU): 0})[1][0]


def held_elsewhere(uses: dict[Node, int]) -> list[Node]:
    """The nodes that have more references than these counts of their uses."""
    nodes, counts = _count_references(uses)
    return [node for node, count in zip(nodes, counts, strict=True) if count - uses[node] > _UNSHARED]


def _sorted_out(roots: list[Node]) -> tuple[list[Node], dict[Node, None], list[Node], list[Node]] | None:
    """The nodes to compute, in order; those to keep; the slices; and the arrays that are held through views.

    A node is kept if an array, a tape or other lazy work refers to it, or that would compute it again. The count of
    references decides only that. `None` if the work has a transfer or a placeholder.
    """
    uses = _lazy_ancestors(roots)
    nodes, counts = _count_references(uses)
    pending, held, slices, viewed = [], [], [], []
    for node, count in zip(nodes, counts):  # noqa: B905 - `strict` would double the cost of a short loop.
        if (op := node.op).name in _UNUSUAL:
            if op is SLICE:
                slices.append(node)
            elif op is TRANSFER or op is PLACEHOLDER:
                if node.buffer is None:
                    return None
            elif op is CONSTANT:
                if node.buffer is None:
                    _settle(node, upload_buffer(np.asarray(constant_value(node)), node.device))
            elif node.inputs and node.inputs[0].buffer is not None:
                _needs_no_kernel(node)
        if node.buffer is None:
            pending.append(node)
            if count - uses[node] > _UNSHARED:
                held.append(node)
    kept: dict[Node, None] = {}
    for node in roots:
        if node.buffer is None:
            kept[node] = None
    while held:
        node = held.pop()
        if node not in kept:
            while node.op.kind == "view" and node.buffer is None and node not in kept:
                node = node.inputs[0]
            if node.buffer is not None:
                viewed.append(node)
            elif node.op is not CONSTANT and node.op is not IOTA:
                kept[node] = None
    return pending, kept, slices, viewed


def _submit_on(backend: Backend, roots: list[Node], intent: Intent, must_finish: bool = False) -> bool:
    """False, with nothing run, if the work has a transfer or a placeholder."""
    if (queue := queue_of(backend)).in_flight:
        queue.wait_for_room()
    with lock:
        match = matchers.get(roots[0].source) if len(roots) == 1 else None
        if match is not None and (found := match(roots[0])) is not None:
            viewed: Sequence[Node] = ()
        elif (sorted_out := _sorted_out(roots)) is None:
            return False
        else:
            pending, kept, slices, viewed = sorted_out
            if not kept:
                return True
            found = extracted(pending, list(kept), slices)
            if len(roots) == 1:
                note_walk(*found)
            del sorted_out, pending, kept, slices
        if not (first := _run(backend, found[0], found[1], viewed, intent, must_finish)):
            return True
        del found, viewed  # Or their nodes would count as held elsewhere.
        _submit_on(backend, first, "chain", must_finish=True)
        del first
        return _submit_on(backend, roots, intent)


def _run(
    backend: Backend, work: Subgraph, structure: Structure, viewed: Sequence[Node], intent: Intent, must_finish: bool
) -> list[Node] | None:
    """Gives, instead of running, any nodes that must be evaluated first, lest they share a stopped loop's fault."""
    outputs = work.outputs
    executable = executable_for(backend, work, structure, _NO_UPDATES)
    stop_flag = executable.new_stop_flag() if executable.has_stoppable_loop and not must_finish else None
    if stop_flag is not None and replaces_its_input(work, viewed):
        stop_flag = None
    may_stop = executable.queue.has_had_stoppable_work and (stop_flag is not None or reads_stoppable_work(work.inputs))
    if may_stop and not must_finish and (first := [node for node in outputs if not node.is_unchecked]):
        return first
    held = []
    for node in work.inputs:
        held.append(node.buffer or _scalars.get((node.device, node.attrs["bits"])) or _scalar_buffer(node))
    index_free: Sequence[int] = ()
    if len(outputs) > 1:
        are_unchecked = [node.is_unchecked for node in outputs for _ in node.results or (node,)]
        index_free = [number for number, is_unchecked in enumerate(are_unchecked) if not is_unchecked]
    buffers = iter(executable.run(held, executable.reserve(), intent, None, stop_flag, index_free))
    for node in outputs:
        if node.results:
            _settle(node, tuple(itertools.islice(buffers, len(node.results))))
            _settle_pickers(node)
        else:
            node.buffer, node.inputs = next(buffers), ()
    return None


def _settle_pickers(node: Node) -> None:
    """Lazy work on one small result, such as a batch norm's running mean, must not keep the large ones alive."""
    for reference in getattr(node, "pickers", ()):
        if (picker := reference()) is not None and picker.op is RESULT:
            _needs_no_kernel(picker)


def _scalar_buffer(node: Node) -> Buffer:
    buffer = upload_buffer(np.frombuffer(node.attrs["bits"], node.dtype), node.device)
    if not node.shape:  # Otherwise it has the starts of slices, which would only push numbers out.
        if len(_scalars) >= _MAX_SCALARS:
            del _scalars[next(iter(_scalars))]
        _scalars[node.device, node.attrs["bits"]] = buffer
    return buffer
