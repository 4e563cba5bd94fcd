"""Ops that change no value, but say how derivatives are taken. Their rules are in autodiff/custom.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parigrad.core.dtypes import bool_
from parigrad.core.errors import ArgumentError
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op, define_op
from parigrad.graph.schema import BOOL, COUNT, POSITIVE, Attr, check_type, instance_of, tuple_of
from parigrad.ops.elementwise import WHERE


@dataclass(frozen=True)
class CustomRule:
    """A function on nodes that only derivatives call. All compare equal, since a plan is the same for any."""

    apply: Callable[..., Any] = field(compare=False)


def _define_marker(name: str, **attrs: Attr) -> Op:
    def type_rule(*values: Node, count: int, held: int, **_: Any) -> list[ArrayType]:
        if not count <= held <= len(values):
            raise ArgumentError(f"{name}: {len(values)} operands cannot hold {count} results among {held} values.")
        return [x.type for x in values[:count]]

    return define_op(
        name,
        "composite",
        type_rule,
        operands="values*",
        is_stored=False,
        attrs={"count": POSITIVE, "held": POSITIVE, "rule": instance_of(CustomRule), **attrs},
        decomposition=lambda *inputs, count, **_: inputs[:count],
    )


def _barrier_type(x: Node, after: Node | None = None) -> ArrayType:
    if after is not None:
        check_type("barrier", "after", after, (), bool_)
    return x.type


# Both give their first `count` inputs. The first `held` inputs get no derivative, and `rule` gives those of the rest.

# Takes results, residuals, arguments, and last the `closed` values that the function reached by itself.
# `rule(residuals, cotangents)` gives a cotangent or `None` for each argument.
CUSTOM_VJP = _define_marker("custom_vjp", closed=COUNT)
# Takes results, and the values from which `rule(values)` computes them again. `waits` says of each value whether that
# work waits for a cotangent.
CHECKPOINT = _define_marker("checkpoint", waits=tuple_of(BOOL))

# Gives `x` as a value that no rewrite knows to be `x`. With a bool scalar `after`, kernels that read it wait for that.
BARRIER = define_op(
    "barrier",
    "composite",
    _barrier_type,
    operands="x after?",
    value_range=lambda node, x, after=None: x,
    vjp=lambda grad, out, x, after=None: (grad,) if after is None else (grad, None),
    decomposition=lambda x, after=None: x if after is None else WHERE(after, x, x),
)
