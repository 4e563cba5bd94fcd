"""Memory that another library owns and may refill at any time, so that no work on it can be left for later."""

from collections.abc import Callable

from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.core.devices import Device
from parigrad.graph.node import BORROWED_DEPTH, ArrayType, ancestors
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER, data
from parigrad.runtime.evaluate import submit
from parigrad.runtime.lock import lock
from parigrad.runtime.queues import queue_of

_MAX_COPIED_BYTES = 1 << 20  # Up to here a copy costs less than a plan of its own, and the work stays fused.


def borrow(buffer: Buffer, array_type: ArrayType, device: Device, on_copy: Callable[[Node], None]) -> Node:
    """A node over the memory. `on_copy` gets the node when lazy work needs it, and it is given a copy instead."""
    node = data(buffer, array_type, device)
    node.depth, node.attrs = BORROWED_DEPTH, {"on_copy": on_copy}
    return node


def is_borrowed(node: Node) -> bool:
    """Whoever submits work on such a node's buffer must `finish` it before returning to the user."""
    return "on_copy" in node.attrs


def finish(backend: Backend) -> None:
    """Waits for all that is queued, copies included."""
    with lock:
        fence = backend.fence(None, 0)
    fence.block()
    with lock:
        fence.wait()


def copied(backend: Backend, source: Buffer, nbytes: int) -> Buffer:
    """Done on return, so that the source may change or go."""
    with lock:
        target = backend.allocate(nbytes)
        if nbytes:
            backend.copy(target, source, nbytes)
    finish(backend)
    return target


def detach_from_borrowed(root: Node, may_evaluate: bool) -> None:
    """Ends the root's dependence on borrowed memory: it is computed now, or else that memory is copied now."""
    work = _work_on_borrowed(root)
    loans = [node for node in work if is_borrowed(node)]
    for device in {loan.device for loan in loans}:
        with lock:
            backend_for(device).wait_for_other_libraries()  # A refill may only be queued so far.
    nbytes = sum(loan.type.nbytes for loan in loans)
    is_copy_cheaper = nbytes <= _MAX_COPIED_BYTES or (root.op.kind == "view" and root.type.nbytes >= nbytes)
    if may_evaluate and not is_copy_cheaper and _can_run(root):
        submit([root], "wait")
        queue_of(backend_for(root.device)).drain()
        root.depth = 1
        return
    for loan in loans:
        _keep_copy(loan)
    for node in work:
        node.depth = 1 + max((operand.depth for operand in node.inputs if operand.buffer is None), default=0)


def _work_on_borrowed(root: Node) -> list[Node]:
    """Inputs first. Other ancestors are left out, since they may be a whole model."""
    found, pending = {root}, [root]
    while pending:
        for node in pending.pop().inputs:
            if node.depth >= BORROWED_DEPTH and node not in found:
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.serial)


def _can_run(root: Node) -> bool:
    """A transform that follows the root will read its inputs again later."""
    if root.buffer is not None or any(tape.is_open for tape in root.tapes):
        return False
    with lock:
        return all(node.op is not PLACEHOLDER for node in ancestors([root]))


def _keep_copy(loan: Node) -> None:
    own = copied(backend_for(loan.device), loan.buffer, loan.type.nbytes)
    with lock:
        if is_borrowed(loan):  # Another thread may have been quicker.
            loan.attrs["on_copy"](loan)
            loan.buffer, loan.attrs = own, {}
