"""Ops that change no value, but say how derivatives are taken. Their rules are in autodiff/custom.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parigrad.graph.op import Op, define_op
from parigrad.ops.elementwise import WHERE


@dataclass(frozen=True)
class CustomRule:
    """A function on nodes that only derivatives call. All compare equal, since a plan is the same for any."""

    apply: Callable[..., Any] = field(compare=False)


def _define_marker(name: str) -> Op:
    return define_op(
        name,
        "composite",
        lambda *inputs, count, **_: [x.type for x in inputs[:count]],
        decomposition=lambda *inputs, count, **_: inputs[:count],
    )


# Both give their first `count` inputs. The first `held` inputs get no derivative, and `rule` gives those of the rest.

# Takes results, residuals, arguments, and last the `closed` values that the function reached by itself.
# `rule(residuals, cotangents)` gives a cotangent or `None` for each argument.
CUSTOM_VJP = _define_marker("custom_vjp")
# Takes results, and the values from which `rule(values)` computes them again.
CHECKPOINT = _define_marker("checkpoint")

# Gives `x` as a value that no rewrite knows to be `x`. With a bool scalar `after`, kernels that read it wait for that.
BARRIER = define_op(
    "barrier",
    "composite",
    lambda x, *after: x.type,
    vjp=lambda grad, out, x, *after: (grad, *[None] * len(after)),
    decomposition=lambda x, *after: WHERE(after[0], x, x) if after else x,
)
