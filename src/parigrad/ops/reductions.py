"""The reduction primitives. They keep the reduced axes, with extent 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, NUMBERS, DType, Scalar, int64, is_float, limits
from parigrad.core.errors import AxisError, ShapeError
from parigrad.core.shapes import Shape, replaced
from parigrad.graph.op import OPS, Node, Op, along_next_axis, define_op
from parigrad.graph.samples import Draw, edge_pairs, sample, values
from parigrad.graph.schema import AXES, AXIS, Range, check_axis, check_dtype, one_of
from parigrad.ops.complex_forms import on_each_part, without_order
from parigrad.ops.elementwise import CHAIN, WHERE
from parigrad.ops.sources import positions
from parigrad.ops.views import concat

# For each reduction, the elementwise op that it repeats.
COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}

_SAMPLES = [
    sample(values(5, 37), axes=(1,)),
    sample(values(37, 21), axes=(0,)),
    sample(values(3, 4, 5, 6), axes=(0, 2)),
    sample(values(2, 9, 32), axes=(1,)),
    sample(values(0, 3), axes=(1,)),
    sample(values(20011), axes=(0,), smooth=False),
    sample(values(1031, 24), axes=(0,), smooth=False),
    sample(values(70, 5000), axes=(1,), smooth=False),
]


def identity(name: str, dtype: DType) -> Scalar:
    """The value that leaves the other operand of this reduction unchanged."""
    return limits(dtype)[name == "min"] if name in ("max", "min") else int(name == "prod")


def near_one(*shape: int) -> Draw:
    """Factors whose product stays in range. Integers are odd, so that it does not wrap to zero."""
    draw = values(*shape, low=0.9, high=1.1)
    return lambda generator, dtype: draw(generator, dtype) | 1 if dtype.kind in "iu" else draw(generator, dtype)


def _define(name: str, reference: Callable[..., Any], dtypes: tuple[DType, ...], **rules: Any) -> Op:
    def type_rule(x: Node, axes: tuple[int, ...]) -> tuple[Shape, DType]:
        check_dtype(name, x.dtype, dtypes)
        if name in ("max", "min") and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{name}: shape {x.shape} is empty along axes {axes}. Reduce at least one element.")
        shape = list(x.shape)
        for axis in axes:
            shape[axis] = 1
        return tuple(shape), x.dtype

    def check(x: Node, axes: tuple[int, ...]) -> None:
        for axis in axes:
            check_axis(name, x, axis)
        if not axes or list(axes) != sorted(set(axes)):
            raise AxisError(f"{name}: axes {axes} must be one or more, in rising order.")

    return define_op(
        name,
        "reduce",
        type_rule,
        operands="x",
        attrs={"axes": AXES},
        check=check,
        reference=reference,
        batch=along_next_axis(name),
        dtypes=dtypes,
        **rules,
    )


def _share_among_extremes(grad: Node, out: Node, x: Node, axes: tuple[int, ...]) -> tuple[Node]:
    chosen = x.equals(out)
    count = chosen.astype(grad.wide().dtype).sum(axes, keepdims=True)
    return (WHERE(chosen, (grad.wide() / count).astype(x.dtype), 0),)


def _product_of_others(grad: Node, out: Node, x: Node, axes: tuple[int, ...]) -> tuple[Node]:
    """Multiplies what lies before and after each element, since dividing it out would fail at zero."""
    rest, others = x.wide(), x.wide().filled(1)
    for axis in axes:
        for reverse in (False, True):
            others = others * OPS["cumprod"](rest, axis=axis, reverse=reverse, exclusive=True)
        rest = rest.reduce("prod", axis, keepdims=True)
    return (CHAIN(grad.wide(), others).astype(x.dtype),)


def _complex_product(op: Op, z: Node, axes: tuple[int, ...]) -> Node:
    """Multiplies one half by the other until one element is left."""
    for axis in axes:
        if z.shape[axis] == 0:
            z = z.filled(1, replaced(z.shape, axis, 1))
        while (half := z.shape[axis] // 2) > 0:
            products = z.slice(axis, 0, half) * z.slice(axis, half, half)
            z = concat([products, z.slice(axis, 2 * half, z.shape[axis] % 2)], axis)
    return z


SUM = _define(
    "sum",
    lambda x, axes: x.sum(axes, keepdims=True, dtype=x.dtype),
    NUMBERS,
    vjp=lambda grad, out, x, axes: (grad.broadcast_to(x.shape),),
    samples=[*_SAMPLES, sample(values(0, 3), axes=(0,))],
    complex_form=on_each_part,
    accuracy="accumulated",
)
PROD = _define(
    "prod",
    lambda x, axes: x.prod(axes, keepdims=True, dtype=x.dtype),
    NUMBERS,
    vjp=_product_of_others,
    complex_form=_complex_product,
    samples=[
        sample(near_one(5, 37), axes=(1,)),
        sample(near_one(3, 4, 5, 6), axes=(0, 2)),
        sample(near_one(0, 3), axes=(0,)),
    ],
    accuracy="accumulated",
)
_EXTREMES = [*_SAMPLES, *(sample(edge_pairs(0), axes=(axis,), smooth=False) for axis in (0, 1))]
MAX = _define(
    "max",
    lambda x, axes: x.max(axes, keepdims=True),
    ALL_DTYPES,
    vjp=_share_among_extremes,
    value_range=lambda node, x: x,
    complex_form=without_order,
    samples=_EXTREMES,
)
MIN = _define(
    "min",
    lambda x, axes: x.min(axes, keepdims=True),
    ALL_DTYPES,
    vjp=_share_among_extremes,
    value_range=lambda node, x: x,
    complex_form=without_order,
    samples=_EXTREMES,
)


def position_along_axis(node: Node, x: Range) -> Range:
    return 0, node.inputs[0].shape[node.attrs["axis"]] - 1


def _arg_extreme_type(x: Node, axis: int, extreme: str) -> tuple[Shape, DType]:
    check_axis(f"arg{extreme}", x, axis)
    return OPS[extreme].type_rule(x, (axis,))[0], int64


def _arg_extreme_decomposition(x: Node, axis: int, extreme: str) -> Node:
    chosen = x.equals(x.reduce(extreme, axis, keepdims=True))
    if is_float(x.dtype):
        chosen = chosen | x.differs(x)  # With a NaN present nothing equals the extreme, so the first NaN wins.
    return WHERE(chosen, positions(x.shape, axis, x.device), x.shape[axis]).reduce("min", axis, keepdims=True)


ARG_EXTREME = define_op(
    "arg_extreme",
    "composite",
    _arg_extreme_type,
    operands="x",
    attrs={"axis": AXIS, "extreme": one_of("max", "min")},
    value_range=position_along_axis,
    complex_form=without_order,
    reference=lambda x, axis, extreme: getattr(np, f"arg{extreme}")(x, axis, keepdims=True),
    decomposition=_arg_extreme_decomposition,
    samples=[
        sample(values(5, 37), axis=1, extreme="max"),
        sample(values(37, 5), axis=0, extreme="min"),
        sample(edge_pairs(0), axis=1, extreme="max"),
    ],
)
