"""`vjp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.scopes import active, entered
from parigrad.autodiff.reverse import pull_back
from parigrad.autodiff.tapes import watch
from parigrad.core.dtypes import is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.modes import using_mode
from parigrad.core.node import Tape
from parigrad.core.trees import Stateful, flatten, map_leaves, unflatten
from parigrad.ops.registry import Node
from parigrad.runtime.backlog import submit_backlog
from parigrad.transforms.pullbacks import Backward, Pullback


class _Watching:
    """Shows this thread a watched node in place of each parameter of a module. Writes go through, once."""

    def __init__(self) -> None:
        self.outer = active.scope
        self.shown: dict[int, tuple[Array, Node]] = {}

    def key(self, array: Array) -> int:
        """A parameter is the same one when it also arrives as an argument of a compiled function."""
        return id(array if active.tracer is None else active.tracer.original(array))

    def read(self, array: Array) -> Node:
        if (entry := self.shown.get(self.key(array))) is not None:
            return entry[1]
        return array._node if self.outer is None else self.outer.read(array)

    def write(self, array: Array, node: Node) -> None:
        if (key := self.key(array)) in self.shown:
            self.shown[key] = array, node
        if self.outer is None:
            array._node = node
        else:
            self.outer.write(array, node)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `(out, pullback)`, and `aux` after them if `f` returns `(out, aux)`.

    `pullback(cotangent)` takes a tree like `out`, and gives a tuple with a gradient for each primal. The gradient for
    a module is a dict keyed like its `parameters()`.
    """
    tape, scope = Tape(), _Watching()
    leaves, structure = flatten(primals)
    device = device_among(*leaves)

    def watched(value: Any) -> Node:
        if not isinstance(value, Array | float | int | np.ndarray | np.generic):
            raise DTypeError(f"cannot differentiate with respect to a {type(value).__name__}. Pass arrays or modules.")
        node = as_node(value, device)
        if not is_float(node.dtype):
            raise DTypeError(
                f"cannot differentiate with respect to {node.dtype}. Cast it to a float, or leave it out of argnums."
            )
        if active.scope is None:
            submit_backlog(node)
        return watch(tape, node)

    def parameter(array: Array) -> Node:
        if (key := scope.key(array)) not in scope.shown:
            scope.shown[key] = array, watched(array)
        return scope.shown[key][1]

    # The gradients' tree, with a watched node at each leaf.
    slots = [
        map_leaves(parameter, x._trainable()) if isinstance(x, Stateful) else x if x is None else watched(x)
        for x in leaves
    ]
    arguments = [_lazy(slot) if isinstance(slot, Node) else leaf for leaf, slot in zip(leaves, slots, strict=True)]
    try:
        with entered(scope, active.tracer):
            result = f(*unflatten(structure, arguments))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError("with has_aux=True the function must return a pair (output, aux).")
            out, *aux = result if has_aux else (result,)
            out_leaves, out_structure = flatten(out)
            outputs = [as_node(leaf, device) for leaf in map(_checked_output, out_leaves)]
    finally:
        entries = tape.close()
    nodes, gradient_structure = flatten(unflatten(structure, slots))

    is_given = [node is not None for node in nodes]
    inputs = [node for node in nodes if node is not None]

    def pull(seeds: list[Node]) -> list[Node]:
        pulled = pull_back(entries, inputs, zip(outputs, seeds, strict=True))
        return [node.filled(0) if gradient is None else gradient for node, gradient in zip(inputs, pulled, strict=True)]

    def arrange(gradients: list[Node]) -> tuple[Any, ...]:
        arrays = map(_lazy, gradients)
        return unflatten(gradient_structure, [next(arrays) if given else None for given in is_given])

    pullback = Pullback(Backward(outputs, pull, arrange, functools.partial(_seeds, out_structure)))
    return unflatten(out_structure, map(_lazy, outputs)), pullback, *aux


def _lazy(node: Node) -> Array:
    """Submitted now, the work would store every value on the tape."""
    with using_mode("holds_backlog", True):
        return Array(node)


def _seeds(structure: Any, cotangent: Any, outputs: list[Node]) -> list[Node]:
    seeds = [_seed(value, output) for value, output in zip(_in_order_of(structure, cotangent), outputs, strict=True)]
    for seed, output in zip(seeds, outputs, strict=True):
        if seed.shape != output.shape:
            raise ShapeError(f"vjp: a cotangent has shape {seed.shape}. Give it its output's shape, {output.shape}.")
    return seeds


def _seed(cotangent: Any, output: Node) -> Node:
    if type(cotangent) is float and is_float(output.dtype):
        return output.scalar(cotangent)  # By way of float32, a float64 output's would lose bits.
    return as_node(cotangent, output.device).astype(output.dtype)


def _checked_output(leaf: Any) -> Any:
    if not isinstance(leaf, Array):
        raise DTypeError(
            f"the function to differentiate returned a {type(leaf).__name__}. Return an Array: a number read with "
            ".item() or through NumPy has no derivative."
        )
    return leaf


def _in_order_of(structure: Any, tree: Any) -> list[Any]:
    """The leaves of a tree that must be like `structure`, whatever the order of its dicts' keys."""
    if structure is None:
        return [tree]
    _, keys, children = structure
    fits = isinstance(tree, dict) and set(tree) == set(keys) if keys is not None else isinstance(tree, tuple | list)
    if not fits or len(tree) != len(children):
        raise ShapeError("vjp: the cotangent must have the same tuples, lists and dicts as the output.")
    items = tree if keys is None else [tree[key] for key in keys]
    return [leaf for child, item in zip(children, items, strict=True) for leaf in _in_order_of(child, item)]


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `(f(...), gradients)` for the arguments at `argnums`. `f` must return a float scalar."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= n < len(args) for n in chosen) or len({n % len(args) for n in chosen}) < len(chosen):
            raise ArgumentError(
                f"argnums={argnums} must name distinct arguments among the {len(args)} given by position."
            )

        def of_chosen(*values: Any) -> Any:
            filled = list(args)
            for number, value in zip(chosen, values, strict=True):
                filled[number] = value
            return f(*filled, **kwargs)

        out, pullback, *aux = vjp(of_chosen, *(args[number] for number in chosen), has_aux=has_aux)
        if not isinstance(out, Array) or not is_float(out.dtype):
            raise DTypeError("grad needs a function that returns one float scalar. To return more, pass has_aux=True.")
        if out.shape:
            raise ShapeError(f"grad needs a scalar, but the function returned shape {out.shape}. Sum it, or use vjp.")
        gradients = pullback(Array(out._value.scalar(1)))
        return (out, *aux) if has_aux else out, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradients of `f`, or `(gradients, aux)` with `has_aux`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
