"""`custom_vjp`: a function with a reverse derivative that its author gives."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.autodiff.tapes import Entries, leading_to, watch
from parigrad.core.dtypes import is_inexact
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, StateError
from parigrad.core.modes import modes, using_mode
from parigrad.core.trees import flatten, flatten_up_to, unflatten
from parigrad.graph.node import ArrayType, Tape
from parigrad.graph.op import Node
from parigrad.ops.custom import CUSTOM_VJP, CustomRule
from parigrad.ops.sources import placeholder
from parigrad.transforms.recording import NUMERIC, direction_for


class _Outline:
    """A pytree without its arrays, so that a rule can hold it and no memory."""

    def __init__(self, leaves: Sequence[Any], structure: Hashable) -> None:
        self.structure = structure
        self.leaves = [Array if isinstance(leaf, Array) else leaf for leaf in leaves]

    def filled(self, nodes: Sequence[Node]) -> Any:
        arrays = map(Array, nodes)
        return unflatten(self.structure, [next(arrays) if leaf is Array else leaf for leaf in self.leaves])


def _taken_apart(tree: Any) -> tuple[list[Node], _Outline]:
    leaves, structure = flatten(tree)
    return [leaf._value for leaf in leaves if isinstance(leaf, Array)], _Outline(leaves, structure)


class _InForward(Tape):
    """Follows the arguments of a `fwd`."""


def _open_derivatives(args: Any) -> int:
    if modes.derivatives:
        return modes.derivatives
    # A function that is being differentiated may hand work to another thread, whose count is 0.
    kinds = {type(tape) for node in _taken_apart(args)[0] for tape in node.tapes if tape.is_open}
    return int(Tape in kinds and _InForward not in kinds)


def _closed_over(tape: Tape, entries: Entries, outputs: Sequence[Node]) -> list[Node]:
    """The values in the outputs that some transform follows, and that did not come by way of the tape's arguments."""
    used = [*outputs, *(x for _, inputs in leading_to(entries, outputs) for x in inputs)]
    followed = [x for x in used if tape not in x.tapes and any(other.is_open for other in x.tapes)]
    return [x for x in dict.fromkeys(followed) if is_inexact(x.dtype)]


class custom_vjp:
    """A function whose backward pass you write yourself, and give to `defvjp`.

    The arguments at `nondiff_argnums` get no gradient, and may be any Python values.
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(f):
            raise DTypeError(f"custom_vjp needs a function, not a {type(f).__name__}.")
        functools.update_wrapper(self, f, updated=())
        self._function, self._name = f, getattr(f, "__name__", "the function")
        self._fixed = [nondiff_argnums] if isinstance(nondiff_argnums, int) else list(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(out, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives a tuple with a
        cotangent, or `None` for zeros, for each of the other arguments."""
        if not (callable(fwd) and callable(bwd)):
            raise DTypeError("defvjp needs two functions, fwd and bwd.")
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise StateError(f"{self._name} has no derivative yet. Call its defvjp(fwd, bwd) first.")
        args = self._by_position(args, kwargs)
        if not all(-len(args) <= number < len(args) for number in self._fixed):
            raise ArgumentError(f"nondiff_argnums={self._fixed} must name arguments among the {len(args)} given.")
        return self._with_rule(args, *self._rules) if _open_derivatives(args) else self._function(*args)

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # Some built-in functions have none.
            signature = inspect.signature(lambda *args: None)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{self._name}: {error}.") from None
        if bound.kwargs.keys() - {
            name for name, x in signature.parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD
        }:
            raise DTypeError(f"custom_vjp: {self._name} got a keyword-only argument. Let it take that by position.")
        bound.apply_defaults()
        return bound.args

    def _with_rule(self, args: tuple[Any, ...], fwd: Callable[..., Any], bwd: Callable[..., Any]) -> Any:
        fixed = sorted({number % len(args) for number in self._fixed})
        varying, varying_outline = _taken_apart(tuple(x for number, x in enumerate(args) if number not in fixed))
        nodes, outline = _taken_apart(args)
        tape = _InForward()
        try:
            # This derivative is taken care of. `fwd` may call the function itself, for those further out.
            with using_mode("derivatives", _open_derivatives(args) - 1):
                result = fwd(*outline.filled([watch(tape, node) for node in nodes]))
        finally:
            entries = tape.close()
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise DTypeError(f"custom_vjp: the fwd of {self._name} must return a pair (output, residuals).")
        leaves, structure = flatten(result[0])
        device = device_among(*leaves, *flatten(args)[0])
        leaves = [Array(as_node(leaf, device)) if isinstance(leaf, NUMERIC) else leaf for leaf in leaves]
        outputs, out_outline = _taken_apart(unflatten(structure, leaves))
        if not outputs:
            return result[0]
        residuals, kept_outline = _taken_apart(([args[number] for number in fixed], result[1]))
        closed = _closed_over(tape, entries, outputs)
        rule = _UserBackward(self._name, bwd, kept_outline, out_outline, varying_outline, [x.type for x in varying])
        held = [*outputs, *residuals]
        attrs = {"count": len(outputs), "held": len(held), "closed": len(closed), "rule": CustomRule(rule)}
        return out_outline.filled(CUSTOM_VJP.all(*held, *varying, *closed, **attrs))


@dataclass(frozen=True)
class _UserBackward:
    """A user's `bwd` as a function on nodes, with its results checked."""

    name: str
    bwd: Callable[..., Any]
    kept: _Outline
    output: _Outline
    arguments: _Outline
    types: Sequence[ArrayType]

    def __call__(self, residuals: Sequence[Node], cotangents: Sequence[Node]) -> list[Node | None]:
        fixed, kept = self.kept.filled(residuals)
        result = self.bwd(*fixed, kept, self.output.filled(cotangents))
        mismatch = (
            f"custom_vjp: the bwd of {self.name} must return a tuple with one entry for each argument that is not in "
            "nondiff_argnums: None, or the same tuples, lists and dicts as the argument. For one, write (gradient,)."
        )
        if result is None:
            raise ShapeError(mismatch)
        leaves = flatten_up_to(self.arguments.structure, result, mismatch, lambda value: value is None)
        values = [value for value, leaf in zip(leaves, self.arguments.leaves, strict=True) if leaf is Array]
        what, device = f"custom_vjp: a cotangent from the bwd of {self.name}", cotangents[0].device
        return [
            direction_for(placeholder(like, device), value, what)
            if value is not None and is_inexact(like.dtype)
            else None
            for value, like in zip(values, self.types, strict=True)
        ]
