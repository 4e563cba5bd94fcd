"""The table in which each op's bounds.py registers what its kernels should give."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parigrad.bounds.bounded import Bounded
from parigrad.graph.op import Op
from parigrad.ir.specs import Call

# `evaluate(call, model, *operands)` gives the results. Operands have their shapes, and results any with that order.
Evaluate: TypeAlias = Callable[..., Sequence[Bounded]]


class Reference(NamedTuple):
    evaluate: Evaluate
    part_of: str | Callable[[Call], str] | None = None  # The op that users know, if only lowering makes this one.
    # Where a kernel is free in the form of its flat outputs, `comparable(call, *outputs)` gives the reference's form.
    comparable: Callable[..., list[np.ndarray]] | None = None
    by_rows: bool = False  # Whether, on two matrices, each row of the result needs only that row of the first.
    replaces_op_reference: bool = False  # Whether graphs are run by it too, as the op's own needs too much memory.


REFERENCES: dict[str, Reference] = {}


def reference_of(*names: str, **facts: Any) -> Callable[[Evaluate], Evaluate]:
    def register(evaluate: Evaluate) -> Evaluate:
        REFERENCES.update(dict.fromkeys(names, Reference(evaluate, **facts)))
        return evaluate

    return register


def by_op_reference(op: Op, call: Call, operands: Sequence[Bounded]) -> list[np.ndarray]:
    """The values that an op's NumPy reference gives, with the call's attributes."""
    assert op.reference is not None
    results = op.reference(*(x.value for x in operands), **dict(call.attrs))
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


class Straying(NamedTuple):
    """How a right plan's results for a recorded op may differ from its reference, where that is not as usual."""

    only_reorders: bool = False  # Its kernels add the reference's own terms, and use no other formula.
    is_normwise: bool = False  # Each result errs in proportion to the largest, and not to itself.


STRAYING: dict[str, Straying] = {}
