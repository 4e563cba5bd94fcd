"""The elementwise primitives of arithmetic and logic, and the functions that other ops are built from."""

import math
import operator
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
from parigrad.graph.op import OPS, Node, Op, define_op
from parigrad.graph.samples import Sample, booleans, edge_pairs, edge_values, integers, positive, sample, values
from parigrad.graph.schema import MARK, Range, check_dtype, check_same_dtype, hull
from parigrad.ops.complex import imag, real
from parigrad.ops.complex_forms import as_holomorphic, four_products, on_each_part, without_order

_SHAPES = [(3, 37), (), (0, 4)]
_BITS = (*INTEGERS, bool_)
_MAY_APPROXIMATE = {"fast_math": MARK}


def elementwise_samples(arity: int, draw: Callable[..., Any] = values) -> list[Sample]:
    edges = [edge_values] if arity == 1 else [edge_pairs(0), edge_pairs(1)]
    return [*(sample(*[draw(*shape)] * arity) for shape in _SHAPES), sample(*edges, smooth=False)]


def define_elementwise(
    name: str, arity: int, reference: Callable[..., Any], dtypes: tuple[DType, ...], *, test: bool = False, **rules: Any
) -> Op:
    def type_rule(first: Node, /, *others: Node) -> tuple[Any, DType]:
        dtype = first.dtype
        if dtype not in dtypes:
            check_dtype(name, dtype, dtypes)
        for other in others:
            if other.dtype is not dtype:
                check_same_dtype(name, first, other)
        return first.shape, bool_ if test else dtype

    rules.setdefault("samples", elementwise_samples(arity))
    operands = ("x", "a b", "a b c")[arity - 1]
    return define_op(name, "elementwise", type_rule, operands=operands, reference=reference, dtypes=dtypes, **rules)


def _at_corners(combine: Callable[[int, int], int]) -> Callable[..., Range]:
    """The range of a function that only rises or only falls along each operand."""

    def value_range(node: Node, a: Range, b: Range) -> Range:
        corners = [combine(x, y) for x in a for y in b]
        return min(corners), max(corners)

    return value_range


def _check_where(condition: Node, a: Node, b: Node) -> None:
    check_dtype("where's condition", condition.dtype, (bool_,))
    check_same_dtype("where", a, b)


def _no_gradient(grad: Node, out: Node, *inputs: Node) -> tuple[None, ...]:
    return (None,) * len(inputs)


COPY = define_elementwise(
    "copy", 1, np.copy, ALL_DTYPES, vjp=lambda grad, out, x: (grad,), value_range=lambda node, x: x
)
STOP_GRADIENT = define_elementwise(
    "stop_gradient",
    1,
    np.copy,
    ALL_DTYPES,
    vjp=_no_gradient,
    value_range=lambda node, x: x,
    samples=[sample(values(5), smooth=False)],
)
WHERE: Op = define_op(
    "where",
    "elementwise",
    lambda condition, a, b: (a.shape, a.dtype),
    operands="condition a b",
    check=_check_where,
    value_range=lambda node, condition, a, b: hull(a, b),
    reference=np.where,
    vjp=lambda grad, out, condition, a, b: (None, WHERE(condition, grad, 0), WHERE(condition, 0, grad)),
    samples=[sample(booleans(*shape), values(*shape), values(*shape)) for shape in _SHAPES],
)


def _chain_of_either(a: Node, b: Node) -> Node:
    """A zero on either side wins. Both branches are the whole product, so its derivatives are the plain ones."""
    return WHERE(b.equals(0), CHAIN(b, a), CHAIN(a, b))


# A product in which a zero on the left wins over infinity and NaN. Derivative rules multiply with it, so that a
# branch that `where` did not take cannot poison a gradient. Its own derivative is that of the plain product.
CHAIN: Op = define_elementwise(
    "chain",
    2,
    lambda a, b: np.where(a == 0, np.zeros_like(a), a * b),
    FLOATS,
    vjp=lambda grad, out, a, b: (CHAIN(grad, b), _chain_of_either(grad, a)),
    complex_form=four_products,
)


def chained(grad: Node, slope: Node) -> Node:
    """For a slope that is worked out wide, since in low precision it may overflow where the product does not."""
    return CHAIN(grad.wide(), slope).astype(grad.dtype)


ADD = define_elementwise(
    "add",
    2,
    np.add,
    NUMBERS,
    vjp=lambda grad, out, a, b: (grad, grad),
    value_range=_at_corners(operator.add),
    complex_form=on_each_part,
)
SUBTRACT = define_elementwise(
    "subtract",
    2,
    np.subtract,
    NUMBERS,
    vjp=lambda grad, out, a, b: (grad, -grad),
    value_range=_at_corners(operator.sub),
    complex_form=on_each_part,
)
MULTIPLY = define_elementwise(
    "multiply",
    2,
    np.multiply,
    NUMBERS,
    vjp=lambda grad, out, a, b: (CHAIN(grad, b), CHAIN(grad, a)),
    value_range=_at_corners(operator.mul),
    complex_form=four_products,
)
DIVIDE = define_elementwise(
    "divide",
    2,
    np.divide,
    FLOATS,
    vjp=lambda grad, out, a, b: (chained(grad, 1 / b.wide()), chained(grad, -out.wide() / b.wide())),
    samples=elementwise_samples(2, positive),
    complex_form=as_holomorphic,
)
FLOOR_DIVIDE = define_elementwise(
    "floor_divide",
    2,
    np.floor_divide,
    NUMBERS,
    vjp=_no_gradient,
    value_range=lambda node, a, b: _at_corners(operator.floordiv)(node, a, b) if b[0] > 0 else None,
)
REMAINDER = define_elementwise(
    "remainder",
    2,
    np.remainder,
    NUMBERS,
    vjp=lambda grad, out, a, b: (grad, CHAIN(grad, -FLOOR_DIVIDE(a, b))),
    value_range=lambda node, a, b: (0, b[1] - 1) if b[0] > 0 else None,
)
NEGATIVE = define_elementwise(
    "negative", 1, np.negative, NUMBERS, vjp=lambda grad, out, x: (-grad,), complex_form=on_each_part
)
ABS = define_elementwise(
    "abs",
    1,
    np.abs,
    NUMBERS,
    vjp=lambda grad, out, x: (WHERE(x > 0, grad, WHERE(x < 0, -grad, 0)),),
    complex_form=lambda op, z: OPS["hypot"](real(z), imag(z)),
)
FLOOR = define_elementwise("floor", 1, np.floor, FLOATS, vjp=_no_gradient)
ROUND = define_elementwise("round", 1, np.rint, FLOATS, vjp=_no_gradient, complex_form=on_each_part)
FMOD = define_elementwise(
    "fmod", 2, np.fmod, FLOATS, vjp=lambda grad, out, a, b: (grad, CHAIN(grad, -ROUND((a - out) / b)))
)
SIGNBIT = define_elementwise("signbit", 1, np.signbit, FLOATS, test=True)
COPYSIGN = define_elementwise(
    "copysign", 2, np.copysign, FLOATS, vjp=lambda grad, out, a, b: (WHERE(SIGNBIT(a) ^ SIGNBIT(b), -grad, grad), None)
)
NEXTAFTER = define_elementwise(
    "nextafter", 2, np.nextafter, FLOATS, vjp=lambda grad, out, a, b: (grad, None), reference_needs_dtype=True
)


def _share_ties(grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = WHERE(a.equals(b), grad * 0.5, grad)
    return WHERE(a.equals(out), share, 0), WHERE(b.equals(out), share, 0)


MAXIMUM = define_elementwise(
    "maximum", 2, np.maximum, ALL_DTYPES, vjp=_share_ties, value_range=_at_corners(max), complex_form=without_order
)
MINIMUM = define_elementwise(
    "minimum", 2, np.minimum, ALL_DTYPES, vjp=_share_ties, value_range=_at_corners(min), complex_form=without_order
)

LESS = define_elementwise("less", 2, np.less, ALL_DTYPES, test=True, complex_form=without_order)
LESS_EQUAL = define_elementwise("less_equal", 2, np.less_equal, ALL_DTYPES, test=True, complex_form=without_order)
EQUAL = define_elementwise(
    "equal",
    2,
    np.equal,
    ALL_DTYPES,
    test=True,
    complex_form=lambda op, z, w: op(real(z), real(w)) & op(imag(z), imag(w)),
)
NOT_EQUAL = define_elementwise(
    "not_equal", 2, np.not_equal, ALL_DTYPES, test=True, complex_form=lambda op, z, w: ~z.equals(w)
)

BITWISE_AND = define_elementwise("bitwise_and", 2, np.bitwise_and, _BITS)
BITWISE_OR = define_elementwise("bitwise_or", 2, np.bitwise_or, _BITS)
BITWISE_XOR = define_elementwise("bitwise_xor", 2, np.bitwise_xor, _BITS)
_SHIFTS = [sample(values(5, 37), integers((5, 37), 0, 70, dtype=None)), *elementwise_samples(2)]
LEFT_SHIFT = define_elementwise("left_shift", 2, np.left_shift, INTEGERS, samples=_SHIFTS)
RIGHT_SHIFT = define_elementwise("right_shift", 2, np.right_shift, INTEGERS, samples=_SHIFTS)

SQRT = define_elementwise(
    "sqrt",
    1,
    np.sqrt,
    FLOATS,
    attrs=_MAY_APPROXIMATE,
    vjp=lambda grad, out, x: (CHAIN(grad, 0.5 / out),),
    samples=elementwise_samples(1, positive),
    complex_form=as_holomorphic,
)
EXP = define_elementwise(
    "exp",
    1,
    np.exp,
    FLOATS,
    attrs=_MAY_APPROXIMATE,
    vjp=lambda grad, out, x: (CHAIN(grad, out),),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
LOG = define_elementwise(
    "log",
    1,
    np.log,
    FLOATS,
    vjp=lambda grad, out, x: (chained(grad, 1 / x.wide()),),
    samples=elementwise_samples(1, positive),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
TANH = define_elementwise(
    "tanh",
    1,
    np.tanh,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, 1 - out * out),),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
SIGMOID = define_elementwise(
    "sigmoid",
    1,
    lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    FLOATS,
    attrs=_MAY_APPROXIMATE,
    vjp=lambda grad, out, x: (CHAIN(grad, out * (1 - out)),),
    accuracy="elementary",
)
ERF = define_elementwise(
    "erf",
    1,
    np.vectorize(math.erf, otypes=[float]),
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, EXP(-x * x) * (2 / math.sqrt(math.pi))),),
    accuracy="elementary",
)
SIN = define_elementwise(
    "sin",
    1,
    np.sin,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, COS(x)),),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
COS: Op = define_elementwise(
    "cos",
    1,
    np.cos,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, -SIN(x)),),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
LOG1P = define_elementwise(
    "log1p",
    1,
    np.log1p,
    FLOATS,
    vjp=lambda grad, out, x: (CHAIN(grad, 1 / (1 + x)),),
    samples=elementwise_samples(1, positive),
    accuracy="elementary",
    complex_form=as_holomorphic,
)


def _power_vjp(grad: Node, out: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    by_exponent = CHAIN(out, LOG(WHERE(base.equals(0) & exponent.equals(0), 1, base)))  # Flat at 0 ** 0, as just above.
    return CHAIN(grad, CHAIN(exponent, POWER(base, exponent - 1))), CHAIN(grad, by_exponent)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # NumPy refuses a negative integer exponent. A kernel cannot, so it gives the whole part of the power.
    return np.where(
        (exponent < 0) & (np.abs(base) != 1), 0, np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    )


POWER = define_elementwise(
    "power",
    2,
    _power,
    NUMBERS,
    vjp=_power_vjp,
    samples=elementwise_samples(2, positive),
    accuracy="elementary",
    complex_form=as_holomorphic,
)
