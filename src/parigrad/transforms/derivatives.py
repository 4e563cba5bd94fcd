"""`vjp`, `jvp`, `grad` and `value_and_grad`, and whole Jacobians."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.autodiff.batching import batch_through
from parigrad.autodiff.cached import cached_pull_back
from parigrad.autodiff.forward import push_forward
from parigrad.autodiff.reverse import pull_back
from parigrad.core.dtypes import is_complex, is_float
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.heap import collector_paused
from parigrad.core.modes import modes
from parigrad.core.trees import flatten_up_to, unflatten
from parigrad.graph.op import Node
from parigrad.ops.sources import PLACEHOLDER, iota
from parigrad.runtime.lock import lock
from parigrad.transforms.pullbacks import Backward, Pullback
from parigrad.transforms.recording import Recording, direction_for, lazy, or_zeros, record

ArgumentNumbers = int | Sequence[int]


@collector_paused
def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `(out, pullback)`, and `aux` after them if `f` returns `(out, aux)`.

    `pullback(cotangent)` takes a pytree like `out`, and gives a tuple with a gradient for each primal. The gradient for
    a module is a dict keyed like its `parameters()`.
    """
    entries, inputs, outputs, layout, out_structure, aux = recording = record(f, primals, has_aux, fuses=True)

    def pull(seeds: list[Node]) -> list[Node]:
        if _is_outside_transforms(seeds):
            return or_zeros(cached_pull_back(entries, inputs, outputs, seeds, lock), inputs)
        return or_zeros(pull_back(entries, inputs, zip(outputs, seeds, strict=True)), inputs)

    def arrange(gradients: list[Node]) -> tuple[Any, ...]:
        return layout.filled([lazy(gradient) for gradient in gradients])

    pullback = Pullback(Backward(outputs, pull, arrange, functools.partial(_seeds, out_structure)))
    return recording.like_output(outputs), pullback, *aux


def _is_outside_transforms(seeds: list[Node]) -> bool:
    """A rule that is being differentiated or batched has no scope, but it has the source line of its op."""
    is_open = active.scope is not None or active.tracer is not None or active.mappings or modes.source is not None
    return not is_open and all(seed.op is not PLACEHOLDER for seed in seeds)


def _seeds(structure: Any, cotangent: Any, outputs: list[Node]) -> list[Node]:
    mismatch = "vjp: the cotangent must have the same tuples, lists and dicts as the output."
    values = flatten_up_to(structure, cotangent, mismatch)
    return [direction_for(output, value, "vjp: a cotangent") for output, value in zip(outputs, values, strict=True)]


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """Gives `f(*primals)` and its derivative along `tangents`, and `aux` after them if `f` returns `(out, aux)`.

    The tangent for a module is a dict keyed like its `parameters()`.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError("jvp takes primals and tangents as tuples, with one of each for each argument: (x,), (v,).")
    entries, inputs, outputs, layout, _, aux = recording = record(f, primals, has_aux)
    mismatch = "jvp: the tangents must have the same tuples, lists and dicts as the primals, and a dict for a module."
    values = itertools.compress(flatten_up_to(layout.structure, tangents, mismatch), layout.is_given)
    directions = [direction_for(node, value, "jvp: a tangent") for node, value in zip(inputs, values, strict=True)]
    pushed = or_zeros(push_forward(entries, inputs, directions, outputs), outputs)
    return recording.like_output(outputs), recording.like_output(pushed), *aux


def _of_chosen(
    f: Callable[..., Any], argnums: ArgumentNumbers, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`f` as a function of the arguments at `argnums` alone, and those arguments."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= n < len(args) for n in chosen) or len({n % len(args) for n in chosen}) < len(chosen):
        raise ArgumentError(f"argnums={argnums} must name distinct arguments among the {len(args)} given by position.")

    def of_chosen(*values: Any) -> Any:
        filled = list(args)
        for number, value in zip(chosen, values, strict=True):
            filled[number] = value
        return f(*filled, **kwargs)

    return of_chosen, [args[number] for number in chosen]


def value_and_grad(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives `(f(...), gradients)` for the arguments at `argnums`. `f` must return a float scalar."""

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        of_chosen, primals = _of_chosen(f, argnums, args, kwargs)
        out, pullback, *aux = vjp(of_chosen, *primals, has_aux=has_aux)
        if not isinstance(out, Array) or not is_float(out.dtype):
            raise DTypeError("grad needs a function that returns one float scalar. To return more, pass has_aux=True.")
        if out.shape:
            raise ShapeError(f"grad needs a scalar, but the function returned shape {out.shape}. Sum it, or use vjp.")
        gradients = pullback(Array(out._value.scalar(1)))
        return (out, *aux) if has_aux else out, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradients of `f`, or `(gradients, aux)` with `has_aux`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _basis(node: Node, refusal: str) -> Node:
    """Each array like the node that has a single 1, along a new first axis."""
    if is_complex(node.dtype):
        raise DTypeError(f"{refusal}. Split them into real and imaginary parts.")
    places = iota(node.size, node.device)
    return places.reshape((node.size, 1)).equals(places).astype(node.dtype).reshape((node.size, *node.shape))


def _rows(recording: Recording) -> list[list[Node]]:
    """The Jacobian's blocks, by output and then by input, from a batch of cotangents for each output."""
    entries, inputs, outputs, *_ = recording

    def row(output: Node) -> list[Node]:
        basis = _basis(output, "jacrev needs real outputs")
        pulled = batch_through(lambda x: or_zeros(pull_back(entries, inputs, [(output, x)]), inputs), [basis], [True])
        return [block.reshape(output.shape + block.shape[1:]) for block in pulled]

    return [row(output) for output in outputs]


def _columns(recording: Recording) -> list[list[Node]]:
    """The same blocks, from a batch of tangents for each input."""
    entries, inputs, outputs, *_ = recording

    def column(node: Node) -> list[Node]:
        basis = _basis(node, "jacfwd needs real inputs")
        pushed = batch_through(
            lambda x: or_zeros(push_forward(entries, [node], [x], outputs), outputs), [basis], [True]
        )
        return [x.permute(*range(1, x.ndim), 0).reshape(x.shape[1:] + node.shape) for x in pushed]

    columns = [column(node) for node in inputs]
    return [[blocks[number] for blocks in columns] for number in range(len(outputs))]


def _jacobian(
    blocks_of: Callable[[Recording], list[list[Node]]], f: Callable[..., Any], argnums: ArgumentNumbers, has_aux: bool
) -> Callable[..., Any]:
    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        recording = record(*_of_chosen(f, argnums, args, kwargs), has_aux)
        rows = [recording.layout.filled([lazy(block) for block in row]) for row in blocks_of(recording)]
        tree = unflatten(recording.out_structure, [row[0] if isinstance(argnums, int) else row for row in rows])
        return (tree, *recording.aux) if has_aux else tree

    return jacobian


def jacrev(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the Jacobian of `f`, of shape `out.shape + x.shape`. It suits few outputs."""
    return _jacobian(_rows, f, argnums, has_aux)


def jacfwd(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the Jacobian of `f`, of shape `out.shape + x.shape`. It suits few inputs."""
    return _jacobian(_columns, f, argnums, has_aux)


def hessian(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the second derivatives of `f`, of shape `out.shape + x.shape + x.shape`."""
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)
