"""`vmap`: a function for one example, applied to a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import Examples
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.trees import flatten, flatten_up_to, unflatten
from parigrad.graph.op import Node
from parigrad.ops.random import RANDOM_WORDS
from parigrad.tracing.context import entered, mapping_over
from parigrad.transforms.recording import NUMERIC

_MATCH = "Give one axis for all, or a tuple with an entry for each, in the same tuples, lists and dicts."


class VmapScope:
    """The scope in which the mapped function runs. It keeps values of one example from getting out."""

    refusal = (
        "vmap: a value that differs between examples cannot be written to the {}, which comes from outside the mapped "
        "function. Return the value, or change a copy made inside the function."
    )

    def __init__(self, examples: Examples) -> None:
        self.examples, self.outer = examples, active.scope
        self.made: set[int] = set()

    def read(self, array: Array) -> Node:
        return array._node if self.outer is None else self.outer.read(array)

    def write(self, array: Array, node: Node) -> None:
        self.check_write(array, array, node)
        if self.outer is None:
            array._node = node
        else:
            self.outer.write(array, node)

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        if id(target) in self.made:
            return
        nodes = [leaf._value if isinstance(leaf, Array) else leaf for leaf in flatten(value)[0]]
        if any(isinstance(node, Node) and self.examples in node.tapes for node in nodes):
            raise TraceError(self.refusal.format(type(target).__name__))

    def check_host_effect(self) -> None:
        """It happens once."""

    def own_key(self, key: Node) -> Node:
        count = self.examples.count
        return self.examples.one_of(RANDOM_WORDS(key, count=2 * count).reshape((count, 2)))


def _is_axis(value: Any) -> bool:
    return value is None or (isinstance(value, int | np.integer) and not isinstance(value, bool))


def _checked_axis(axis: Any, ndim: int, name: str) -> int:
    if not _is_axis(axis):
        raise ShapeError(f"vmap: {name} has {axis!r} for one array. Give it one integer, or None.")
    if not -ndim <= axis < ndim:
        raise ShapeError(f"vmap: {name} names axis {axis} of an array with {ndim} axes. Give a valid axis, or None.")
    return int(axis) % ndim


def _examples_first(leaf: Any, axis: Any, others: Sequence[Any]) -> Node:
    if not isinstance(leaf, NUMERIC):
        raise DTypeError(
            f"vmap cannot map over a {type(leaf).__name__}. Give it None in in_axes, and pass it by position."
        )
    node = as_node(leaf, device_among(*others))
    axis = _checked_axis(axis, node.ndim, "in_axes")
    return node.permute(axis, *range(axis), *range(axis + 1, node.ndim))


def _count(mapped: Sequence[Node], axis_size: int | None) -> int:
    sizes = [node.shape[0] for node in mapped] + ([] if axis_size is None else [axis_size])
    if not sizes:
        raise ArgumentError("vmap has nothing to map over. Give some array an axis in in_axes, or pass axis_size.")
    if len(set(sizes)) > 1:
        raise ShapeError(
            f"vmap: the mapped axes have sizes {', '.join(map(str, sizes))}, in the order of the arguments. Make them "
            "equal, or give an argument that all examples share None in in_axes."
        )
    return sizes[0]


def _stacked(examples: Examples, nodes: dict[int, Node], axes: Sequence[Any]) -> dict[int, Array]:
    """The outputs, by their places among the leaves, with the examples along their axes."""
    arrays = {place: Array(node) for place, node in nodes.items() if axes[place] is None}
    if any(examples in nodes[place].tapes for place in arrays):
        raise ShapeError("vmap: out_axes is None for an output that differs between examples. Give it an axis.")
    places = [place for place in nodes if place not in arrays]
    for place, node in zip(places, examples.stack([nodes[place] for place in places]), strict=True):
        axis = _checked_axis(axes[place], node.ndim, "out_axes")
        arrays[place] = Array(node.permute(*range(1, axis + 1), 0, *range(axis + 1, node.ndim)))
    return arrays


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `f` to each example along `in_axes`, and stacks the results along `out_axes`.

    Each is an axis, `None` for what all examples share, or a pytree of those that is a prefix of the arguments or
    results. Keyword arguments are mapped along axis 0. `f` runs once, and each of its ops then works on all examples.
    """
    if not callable(f):
        raise DTypeError(f"vmap needs a function, not a {type(f).__name__}.")
    if not all(map(_is_axis, flatten((in_axes, out_axes, axis_size))[0])):
        raise DTypeError("vmap: axes must be integers or None, alone or in tuples, lists and dicts.")
    if axis_size is not None and axis_size < 0:
        raise ArgumentError(f"vmap: axis_size must be 0 or more, not {axis_size}.")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        mismatch = f"vmap: in_axes={in_axes} does not match the {len(args)} arguments given by position. {_MATCH}"
        values = {
            place: _examples_first(leaves[place], axis, leaves)
            for place, axis in enumerate(flatten_up_to(structure, (in_axes, 0), mismatch, _is_axis))
            if axis is not None and leaves[place] is not None
        }
        with Examples(_count(list(values.values()), axis_size)) as examples:
            scope = VmapScope(examples)
            with entered(scope, active.tracer), mapping_over(scope):
                given = [Array(examples.one_of(values[n])) if n in values else x for n, x in enumerate(leaves)]
                args, kwargs = unflatten(structure, given)
                results, out_structure = flatten(f(*args, **kwargs))
                mismatch = f"vmap: out_axes={out_axes} does not match the results. {_MATCH}"
                axes = flatten_up_to(out_structure, out_axes, mismatch, _is_axis)
                nodes = {
                    place: _output(result, [*results, *leaves])
                    for place, result in enumerate(results)
                    if isinstance(result, Array) or not (result is None or axes[place] is None)
                }
            arrays = _stacked(examples, nodes, axes)
        return unflatten(out_structure, [arrays.get(place, result) for place, result in enumerate(results)])

    return mapped


def _output(result: Any, others: Sequence[Any]) -> Node:
    if not isinstance(result, NUMERIC):
        raise DTypeError(f"vmap cannot stack the {type(result).__name__} that the function returned. Return arrays.")
    return as_node(result, device_among(*others))
