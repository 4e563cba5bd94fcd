"""Runs a function once with its arguments watched, which is how every derivative starts."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.scopes import active, note_written_state
from parigrad.autodiff.tapes import Entries, leading_to, watch
from parigrad.compiler.patterns import rewrite_tape
from parigrad.core.dtypes import is_inexact
from parigrad.core.errors import DTypeError, IndexingError, ShapeError
from parigrad.core.modes import modes, using_mode
from parigrad.core.trees import Stateful, flatten, map_leaves, unflatten
from parigrad.graph.node import Tape, next_serial
from parigrad.graph.op import Node
from parigrad.runtime.backlog import submit_backlog
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.runtime.lock import lock
from parigrad.tracing.context import entered

NUMERIC = Array, int, float, complex, np.ndarray, np.generic


class _GradScope:
    """Shows this thread a watched node in place of each parameter of a module. Writes go through, once."""

    def __init__(self) -> None:
        self.outer, self.start = active.scope, next_serial()
        self.shown: dict[int, tuple[Array, Node]] = {}
        self.overwritten: dict[int, tuple[weakref.ref[Array], Node]] = {}

    def read(self, array: Array) -> Node:
        if (entry := self.shown.get(id(array))) is not None:
            return entry[1]
        return array._node if self.outer is None else self.outer.read(array)

    def write(self, array: Array, node: Node) -> None:
        if (key := id(array)) in self.shown:
            self.shown[key] = array, node
        if self.outer is not None:
            self.outer.write(array, node)
            return
        if array._node.serial < self.start:
            self.overwritten.setdefault(id(array), (weakref.ref(array), array._node))
        array._node = node

    def undo_if_invalid(self, outputs: Sequence[Node]) -> None:
        """A bad label must spoil no weights by way of gradients, nor move statistics that the forward pass wrote."""
        try:
            require_valid_indices(outputs if self.outer is None else ())
        except IndexingError:
            for reference, node in self.overwritten.values():
                if (array := reference()) is not None:
                    array._node = node
            raise


class PrimalTrees(NamedTuple):
    """The pytrees of the primals, with a dict of parameters for each module, and which leaves are not `None`."""

    structure: Hashable
    is_given: list[bool]

    def filled(self, values: Sequence[Any]) -> tuple[Any, ...]:
        remaining = iter(values)
        return unflatten(self.structure, [next(remaining) if given else None for given in self.is_given])


class Recording(NamedTuple):
    entries: Entries
    inputs: list[Node]
    outputs: list[Node]
    layout: PrimalTrees
    out_structure: Hashable
    aux: list[Any]  # Empty without `has_aux`.

    def like_output(self, nodes: Sequence[Node]) -> Any:
        return unflatten(self.out_structure, map(lazy, nodes))


def record(f: Callable[..., Any], primals: Sequence[Any], has_aux: bool, fuses: bool = False) -> Recording:
    """With `fuses`, layers that are written in plain ops become fused ops, whose reverse rules store less."""
    tape, scope = Tape(), _GradScope()
    leaves, structure = flatten(tuple(primals))

    def watched(value: Any) -> Node:
        if not isinstance(value, NUMERIC):
            raise DTypeError(f"cannot differentiate with respect to a {type(value).__name__}. Pass arrays or modules.")
        node = value._value if isinstance(value, Array) else as_node(value, device_among(*leaves))
        if not is_inexact(node.dtype):
            raise DTypeError(
                f"cannot differentiate with respect to {node.dtype}. Cast it to a float, or leave it out of argnums."
            )
        if active.scope is None:
            submit_backlog(node)
        return watch(tape, node)

    def parameter(array: Array) -> Node:
        if (key := id(array)) not in scope.shown:
            scope.shown[key] = array, watched(array)
        return scope.shown[key][1]

    # The gradients' pytree, with a watched node at each leaf.
    slots = [
        map_leaves(parameter, x._trainable()) if isinstance(x, Stateful) else x if x is None else watched(x)
        for x in leaves
    ]
    arguments = [lazy(slot) if isinstance(slot, Node) else leaf for leaf, slot in zip(leaves, slots, strict=True)]
    try:
        with entered(scope, active.tracer), using_mode("derivatives", modes.derivatives + 1):
            result = f(*unflatten(structure, arguments))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError("with has_aux=True the function must return a pair (output, aux).")
            out, *aux = result if has_aux else (result,)
            out_leaves, out_structure = flatten(out)
            outputs = [leaf._value for leaf in map(_checked_output, out_leaves)]
    finally:
        entries: Entries = tape.close()
    scope.undo_if_invalid(outputs)
    if scope.overwritten and not active.mappings:
        note_written_state({key: reference for key, (reference, _) in scope.overwritten.items()})
    nodes, slot_structure = flatten(unflatten(structure, slots))
    layout = PrimalTrees(slot_structure, [node is not None for node in nodes])
    if fuses:
        entries = rewrite_tape(entries, [*outputs, *(x._value for x in flatten(aux)[0] if isinstance(x, Array))], lock)
    # Whatever the tape holds is stored when the output is read, so it must let go of a checkpoint's insides.
    entries = list(leading_to(entries, outputs, for_derivatives=True))
    return Recording(entries, [node for node in nodes if node is not None], outputs, layout, out_structure, aux)


def _checked_output(leaf: Any) -> Array:
    if not isinstance(leaf, Array):
        raise DTypeError(
            f"the function to differentiate returned a {type(leaf).__name__}. Return an Array: a number read with "
            ".item() or through NumPy has no derivative."
        )
    return leaf


def lazy(node: Node) -> Array:
    """Submitted now, the work would store every value on the tape."""
    with using_mode("holds_backlog", True):
        return Array(node)


def or_zeros(derivatives: Sequence[Node | None], nodes: Sequence[Node]) -> list[Node]:
    return [derivative or node.filled(0) for derivative, node in zip(derivatives, nodes, strict=True)]


def direction_for(node: Node, value: Any, what: str) -> Node:
    """A tangent or cotangent that the user gave, in the node's dtype. `what` names it in errors."""
    if not isinstance(value, (*NUMERIC, list, tuple)):
        raise DTypeError(f"{what} is a {type(value).__name__}. Give an array of shape {node.shape}.")
    if (type(value) is float or type(value) is complex) and is_inexact(node.dtype):
        direction = node.scalar(value)  # By way of float32, a float64 value would lose bits.
    else:
        direction = as_node(value, node.device).astype(node.dtype)
    if direction.shape != node.shape:
        raise ShapeError(f"{what} has shape {direction.shape}. Give it the shape of its array, {node.shape}.")
    return direction
