"""`scan`: a function that is traced once, as the body of a loop on the device."""

from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import SCALARS, as_node, device_among
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import LoopSteps
from parigrad.core.dtypes import promote_weak
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.shapes import as_integer
from parigrad.core.trees import flatten, flatten_up_to, unflatten
from parigrad.graph.op import Node
from parigrad.library.loop.op import followed_loop
from parigrad.ops.indexing import TAKE
from parigrad.ops.random import RANDOM_WORDS
from parigrad.ops.sources import iota
from parigrad.tracing.context import entered, mapping_over
from parigrad.transforms.recording import NUMERIC
from parigrad.transforms.vmap import VmapScope

_CARRY_MISMATCH = "scan: the function must return a carry with the same tuples, lists and dicts as `init`."


class _ScanScope(VmapScope):
    refusal = (
        "scan: a value that differs between steps cannot be written to the {}, which comes from outside the function. "
        "Put it in the carry."
    )

    def __init__(self, steps: LoopSteps, number: Node) -> None:
        super().__init__(steps)
        self.number = number
        self.seen: set[int] = set()

    def read(self, array: Array) -> Node:
        self.seen.add(id(array))
        return super().read(array)

    def check_write(self, target: Any, old: Any, value: Any) -> None:
        """Each step would have to read what the last one wrote, and the function runs only once."""
        super().check_write(target, old, value)
        if id(target) not in self.made and old is not value:
            arrays = [id(leaf) for leaf in flatten(old)[0] if isinstance(leaf, Array)]
            if any(array in self.seen and array not in self.made for array in arrays):
                raise TraceError(
                    f"scan: the function updates the {type(target).__name__}, which comes from outside it, so the "
                    "update would happen once and not at each step. Put it in the carry."
                )

    def own_key(self, key: Node) -> Node:
        count = max(self.examples.count, 1)
        return TAKE(RANDOM_WORDS(key, count=2 * count).reshape((count, 2)), self.number, axis=0)


class _ArrayTree:
    """A pytree of arrays and `None`, as nodes and back."""

    def __init__(self, tree: Any, what: str, device: Any) -> None:
        self.leaves, self.structure = flatten(tree)
        if strays := [leaf for leaf in self.leaves if not (leaf is None or isinstance(leaf, NUMERIC))]:
            raise DTypeError(f"scan: {what} holds a {type(strays[0]).__name__}. Use arrays, and close over the rest.")
        self.nodes = [as_node(leaf, device) for leaf in self.leaves if leaf is not None]

    def filled(self, nodes: Sequence[Node]) -> Any:
        arrays = map(Array, nodes)
        return unflatten(self.structure, [None if leaf is None else next(arrays) for leaf in self.leaves])


def _length(xs: Sequence[Node], length: int | None) -> int:
    if any(x.ndim == 0 for x in xs):
        raise ShapeError("scan: an array in `xs` has no axis to step along. Close over it, or put it in the carry.")
    lengths = [x.shape[0] for x in xs] + ([] if length is None else [as_integer(length, "scan: length")])
    if not lengths or lengths[0] < 0:
        raise ArgumentError("scan needs arrays in `xs`, or a `length` of 0 or more.")
    if len(set(lengths)) > 1:
        raise ShapeError(f"scan: the first axes have lengths {', '.join(map(str, lengths))}. Make them equal.")
    return lengths[0]


def _next_carries(carry: Any, init: _ArrayTree, starts: Sequence[Node]) -> list[Node]:
    leaves = flatten_up_to(init.structure, carry, _CARRY_MISMATCH)
    if not all(
        new is None if old is None else isinstance(new, NUMERIC) for new, old in zip(leaves, init.leaves, strict=True)
    ):
        raise ShapeError(_CARRY_MISMATCH)
    return [
        x.scalar(new) if new.__class__ in SCALARS and promote_weak(x.dtype, new) is x.dtype else as_node(new, x.device)
        for new, x in zip([leaf for leaf in leaves if leaf is not None], starts, strict=True)
    ]


class _Retyped(Exception):
    """A Python number in `init` met a step of another dtype, and takes that dtype."""


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, and gives the last carry and all `y`.

    Each of them can be a pytree of arrays. `f` is traced once, and its steps are one loop on the device. `unroll` is
    JAX's hint to its compiler, and changes nothing here.
    """
    if not callable(f):
        raise DTypeError(f"scan needs a function, not a {type(f).__name__}.")
    if not isinstance(unroll, bool) and as_integer(unroll, "scan: unroll") < 0:
        raise ArgumentError(f"scan: unroll must be a bool or 0 or more, not {unroll}.")
    device = device_among(*flatten((init, xs))[0])
    first, sliced = _ArrayTree(init, "`init`", device), _ArrayTree(xs, "`xs`", device)
    count = _length(sliced.nodes, length)
    numbers = {n: x for n, x in enumerate(leaf for leaf in first.leaves if leaf is not None) if x.__class__ in SCALARS}
    outputs: list[_ArrayTree] = []

    def step(starts: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        scope = _ScanScope(steps, slices[-1])
        with entered(scope, active.tracer), mapping_over(scope):
            result = f(first.filled(starts), sliced.filled(slices))
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError("scan: the function must return a pair (carry, y). Give None for a y you do not need.")
            ends = _next_carries(result[0], first, starts)
            outputs[:] = [_ArrayTree(result[1], "a step's result", device)]
        _check_carries(first.nodes, ends, numbers)
        return ends, outputs[0].nodes

    while True:
        steps = LoopSteps(count)
        try:
            results = followed_loop(steps, step, first.nodes, [*sliced.nodes, iota(count, device)], bool(reverse))
        except _Retyped:
            continue
        return first.filled(results[: len(first.nodes)]), outputs[0].filled(results[len(first.nodes) :])


def _check_carries(starts: list[Node], ends: Sequence[Node], numbers: dict[int, Any]) -> None:
    weak = [
        n
        for n, x in numbers.items()
        if ends[n].dtype is not starts[n].dtype and promote_weak(ends[n].dtype, x) is ends[n].dtype
    ]
    for number in weak:
        starts[number] = ends[number].scalar(numbers.pop(number))
    if weak:
        raise _Retyped
    for start, end in zip(starts, ends, strict=True):
        if start.type != end.type:
            error = ShapeError if start.shape != end.shape else DTypeError
            raise error(
                f"scan: a carry enters as {start.type} and leaves as {end.type}. Give `init` the shape and dtype that "
                "each step makes."
            )
