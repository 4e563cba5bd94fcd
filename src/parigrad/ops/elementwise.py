"""The elementwise primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import (
    ALL_DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    DType,
    bool_,
)
from parigrad.core.errors import DTypeError
from parigrad.ops.registry import Node, Op, check_dtype, define_op
from parigrad.ops.samples import Sample, booleans, edge_pairs, edge_values, integers, positive, sample, values

_SHAPES = [(3, 37), (), (0, 4)]
_BITS = (*INTEGERS, bool_)


def _samples(arity: int, draw: Callable[..., Any] = values) -> list[Sample]:
    edges = [edge_values] if arity == 1 else [edge_pairs(0), edge_pairs(1)]
    return [*(sample(*[draw(*shape)] * arity) for shape in _SHAPES), sample(*edges, smooth=False)]


def _define(
    name: str, arity: int, reference: Callable[..., Any], dtypes: tuple[DType, ...], *, test: bool = False, **rules: Any
) -> Op:
    def type_rule(*inputs: Node) -> tuple[Any, DType]:
        first = inputs[0]
        check_dtype(name, first.dtype, dtypes)
        if inputs[-1].dtype is not first.dtype:
            raise DTypeError(f"{name}: operands are {first.dtype} and {inputs[-1].dtype}. Cast one with astype.")
        return first.shape, bool_ if test else first.dtype

    rules.setdefault("samples", _samples(arity))
    return define_op(name, "elementwise", type_rule, reference=reference, dtypes=dtypes, **rules)


def _no_gradient(grad: Node, out: Node, *inputs: Node) -> tuple[None, ...]:
    return (None,) * len(inputs)


COPY = _define("copy", 1, np.copy, ALL_DTYPES, vjp=lambda grad, out, x: (grad,))
STOP_GRADIENT = _define(
    "stop_gradient", 1, np.copy, ALL_DTYPES, vjp=_no_gradient, samples=[sample(values(5), smooth=False)]
)
WHERE: Op = define_op(
    "where",
    "elementwise",
    lambda condition, a, b: (a.shape, a.dtype),
    reference=np.where,
    vjp=lambda grad, out, condition, a, b: (None, WHERE(condition, grad, 0), WHERE(condition, 0, grad)),
    samples=[sample(booleans(*shape), values(*shape), values(*shape)) for shape in _SHAPES],
)

# A product in which a zero on the left wins over infinity and NaN. Derivative rules multiply with it, so that a
# branch that `where` did not take cannot poison a gradient. Its own derivative is that of the plain product.
CHAIN: Op = _define(
    "chain",
    2,
    lambda a, b: np.where(a == 0, np.zeros_like(a), a * b),
    FLOATS,
    vjp=lambda grad, out, a, b: (CHAIN(grad, b), CHAIN(grad, a)),
)

ADD = _define("add", 2, np.add, NUMBERS, vjp=lambda grad, out, a, b: (grad, grad))
SUBTRACT = _define("subtract", 2, np.subtract, NUMBERS, vjp=lambda grad, out, a, b: (grad, -grad))
MULTIPLY = _define("multiply", 2, np.multiply, NUMBERS, vjp=lambda grad, out, a, b: (CHAIN(grad, b), CHAIN(grad, a)))
DIVIDE = _define(
    "divide",
    2,
    np.divide,
    FLOATS,
    vjp=lambda grad, out, a, b: (CHAIN(grad, 1 / b), CHAIN(grad, -out / b)),
    samples=_samples(2, positive),
)
FLOOR_DIVIDE = _define("floor_divide", 2, np.floor_divide, NUMBERS, vjp=_no_gradient)
REMAINDER = _define(
    "remainder", 2, np.remainder, NUMBERS, vjp=lambda grad, out, a, b: (grad, CHAIN(grad, -FLOOR_DIVIDE(a, b)))
)
NEGATIVE = _define("negative", 1, np.negative, NUMBERS, vjp=lambda grad, out, x: (-grad,))
ABS = _define("abs", 1, np.abs, NUMBERS, vjp=lambda grad, out, x: (WHERE(x > 0, grad, WHERE(x < 0, -grad, 0)),))
FLOOR = _define("floor", 1, np.floor, FLOATS, vjp=_no_gradient)
ROUND = _define("round", 1, np.rint, FLOATS, vjp=_no_gradient)


def _share_ties(grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = WHERE(a.equals(b), grad * 0.5, grad)
    return WHERE(a.equals(out), share, 0), WHERE(b.equals(out), share, 0)


MAXIMUM = _define("maximum", 2, np.maximum, ALL_DTYPES, vjp=_share_ties)
MINIMUM = _define("minimum", 2, np.minimum, ALL_DTYPES, vjp=_share_ties)

LESS = _define("less", 2, np.less, ALL_DTYPES, test=True)
LESS_EQUAL = _define("less_equal", 2, np.less_equal, ALL_DTYPES, test=True)
EQUAL = _define("equal", 2, np.equal, ALL_DTYPES, test=True)
NOT_EQUAL = _define("not_equal", 2, np.not_equal, ALL_DTYPES, test=True)

BITWISE_AND = _define("bitwise_and", 2, np.bitwise_and, _BITS)
BITWISE_OR = _define("bitwise_or", 2, np.bitwise_or, _BITS)
BITWISE_XOR = _define("bitwise_xor", 2, np.bitwise_xor, _BITS)
_SHIFTS = [sample(values(5, 37), integers((5, 37), 0, 70, dtype=None)), *_samples(2)]
LEFT_SHIFT = _define("left_shift", 2, np.left_shift, INTEGERS, samples=_SHIFTS)
RIGHT_SHIFT = _define("right_shift", 2, np.right_shift, INTEGERS, samples=_SHIFTS)

SQRT = _define(
    "sqrt", 1, np.sqrt, FLOATS, vjp=lambda grad, out, x: (CHAIN(grad, 0.5 / out),), samples=_samples(1, positive)
)
EXP = _define("exp", 1, np.exp, FLOATS, vjp=lambda grad, out, x: (CHAIN(grad, out),), accuracy="elementary")
LOG = _define(
    "log",
    1,
    np.log,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, 1 / x),),
    samples=_samples(1, positive),
    accuracy="elementary",
)
TANH = _define(
    "tanh", 1, np.tanh, FLOATS, vjp=lambda grad, out, x: (CHAIN(grad, 1 - out * out),), accuracy="elementary"
)
SIGMOID = _define(
    "sigmoid",
    1,
    lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, out * (1 - out)),),
    accuracy="elementary",
)
ERF = _define(
    "erf",
    1,
    np.vectorize(math.erf, otypes=[float]),
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, EXP(-x * x) * (2 / math.sqrt(math.pi))),),
    accuracy="elementary",
)
SIN = _define("sin", 1, np.sin, FLOATS, vjp=lambda grad, out, x: (CHAIN(grad, COS(x)),), accuracy="elementary")
COS: Op = _define("cos", 1, np.cos, FLOATS, vjp=lambda grad, out, x: (CHAIN(grad, -SIN(x)),), accuracy="elementary")
LOG1P = _define(
    "log1p",
    1,
    np.log1p,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, 1 / (1 + x)),),
    samples=_samples(1, positive),
    accuracy="elementary",
)


def _power_vjp(grad: Node, out: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    return CHAIN(grad, CHAIN(exponent, POWER(base, exponent - 1))), CHAIN(grad, CHAIN(out, LOG(base)))


POWER = _define("power", 2, np.power, FLOATS, vjp=_power_vjp, samples=_samples(2, positive), accuracy="elementary")
