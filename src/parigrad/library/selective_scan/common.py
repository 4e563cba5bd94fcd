"""One step of the selective scan and of its derivative, for one state of some channels, as all templates take them."""

from typing import NamedTuple

from parigrad.core.dtypes import float32
from parigrad.ir.elementary.exponentials import exp, exp_of_weight
from parigrad.ir.kernel import Value

_OVERFLOWS = 89  # Its exponential's power of two has the bits of infinity.


class Cotangents(NamedTuple):
    """Of the state after a step, of the state before it, and of the step's `delta * a`."""

    after: Value
    before: Value
    exponent: Value


def decay(delta: Value, a: Value) -> Value:
    exponent = delta * a
    return exp_of_weight(exponent.minimum(_OVERFLOWS)) if exponent.dtype is float32 else exp(exponent)


def advance(state: Value, kept: Value, scaled_input: Value, b: Value) -> Value:
    return state.builder.fma(kept, state, scaled_input * b)


def retreat(carried: Value, before: Value, kept: Value, of_y: Value, c: Value) -> Cotangents:
    """`carried` is what later steps add to the cotangent of the state after this one."""
    of_after = carried.builder.fma(of_y, c, carried)
    of_before = of_after * kept
    return Cotangents(of_after, of_before, of_before * before)
