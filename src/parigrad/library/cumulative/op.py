"""Running sums, products and extremes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, FLOATS, NUMBERS, DType, Scalar, int64, widened
from parigrad.core.shapes import Shape
from parigrad.core.sizes import is_sized
from parigrad.graph.op import Node, Op, along_next_axis, constant, define_op
from parigrad.graph.plain_forms import differs_for_sizes
from parigrad.graph.samples import Draw, Sample, edge_pairs, sample, values
from parigrad.graph.schema import AXIS, BOOL, check_axis, check_dtype, check_shape, check_widens_to
from parigrad.ops.complex_forms import on_each_part, without_order
from parigrad.ops.elementwise import CHAIN, WHERE
from parigrad.ops.reductions import identity, near_one
from parigrad.ops.views import concat, pad


def cumulative(x: Node, how: str, axis: int, reverse: bool = False, exclusive: bool = False) -> Node:
    """The running "sum", "prod", "max" or "min", in the dtype of `x`. An exclusive one starts with the identity."""
    return SCANS[how](x, axis=axis % x.ndim, reverse=reverse, exclusive=exclusive)


@differs_for_sizes
def _delayed(x: Node, axis: int, reverse: bool, fill: Scalar = 0, steps: int = 1) -> Node:
    """At each place, the element that a scan meets `steps` earlier."""
    if is_sized(length := x.shape[axis]):  # Padding first takes no guard on what is left.
        padded = pad(x, axis, 0, steps, fill) if reverse else pad(x, axis, steps, 0, fill)
        return padded.slice(axis, steps * reverse, length)
    steps = min(steps, length)
    kept = x.slice(axis, steps * reverse, length - steps)
    return pad(kept, axis, 0, steps, fill) if reverse else pad(kept, axis, steps, 0, fill)


def _product_unless_zero(a: Node, b: Node) -> Node:
    return WHERE(a.equals(0) | b.equals(0), 0, a * b)


def _recurrence_decomposition(factors: Node, terms: Node, axis: int, reverse: bool) -> Node:
    """Each round doubles the number of terms that every place has taken in."""
    factor, total, steps = factors.wide(), terms.wide(), 1
    length = shortest = longest = terms.shape[axis]
    if is_sized(length):  # Lengths in a wide range share a plan, whose last rounds may then change nothing.
        shortest, longest = 1, 16
        while length > longest:
            shortest, longest = longest + 1, 4 * longest
    while steps < longest:
        longer = total + _product_unless_zero(factor, _delayed(total, axis, reverse, steps=steps))
        total = longer if steps < shortest else WHERE(constant(length, int64, terms.device) > steps, longer, total)
        factor = _product_unless_zero(factor, _delayed(factor, axis, reverse, steps=steps))
        steps *= 2
    return total.astype(terms.dtype)


def _recurrence_reference(factors: np.ndarray, terms: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    result = terms.copy()
    factor, total = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in (factors, result))
    for step in range(1, len(total)):
        total[step] += np.where((factor[step] == 0) | (total[step - 1] == 0), 0, factor[step] * total[step - 1])
    return result


def _carried_back(grad: Node, factors: Node, axis: int, reverse: bool) -> Node:
    """The cotangent of the terms of a recurrence."""
    return RECURRENCE(_delayed(factors, axis, not reverse), grad, axis=axis, reverse=not reverse)


def _recurrence_vjp(grad: Node, out: Node, factors: Node, terms: Node, axis: int, reverse: bool) -> tuple[Node, Node]:
    carried = _carried_back(grad, factors, axis, reverse)
    return CHAIN(carried, _delayed(out, axis, reverse)), carried


def _recurrence_type(factors: Node, terms: Node, axis: int, reverse: bool) -> tuple[Shape, DType]:
    check_widens_to("recurrence", widened(terms.dtype), terms, factors)
    check_shape("recurrence", "factors", factors, terms.shape)
    check_axis("recurrence", terms, axis)
    return terms.shape, terms.dtype


# out[i] = factors[i] * out[i - 1] + terms[i]. It gives running products a derivative that never divides.
RECURRENCE: Op = define_op(
    "recurrence",
    "composite",
    _recurrence_type,
    operands="factors terms",
    attrs={"axis": AXIS, "reverse": BOOL},
    reference=_recurrence_reference,
    vjp=_recurrence_vjp,
    decomposition=_recurrence_decomposition,
    batch=along_next_axis("recurrence"),
    dtypes=FLOATS,
    samples=[
        sample(values(3, 7, low=-1, high=1), values(3, 7), axis=1, reverse=False),
        sample(values(4, 5, low=-1, high=1), values(4, 5), axis=0, reverse=True),
    ],
    accuracy="accumulated",
)


def _cumprod_vjp(grad: Node, out: Node, x: Node, axis: int, reverse: bool, exclusive: bool) -> tuple[Node]:
    grad = _delayed(grad, axis, not reverse) if exclusive else grad
    before = cumulative(x.wide(), "prod", axis, reverse, exclusive=True)
    return (CHAIN(_carried_back(grad.wide(), x.wide(), axis, reverse), before).astype(x.dtype),)


def _extreme_vjp(how: str) -> Callable[..., tuple[Node]]:
    def vjp(grad: Node, out: Node, x: Node, axis: int, reverse: bool, exclusive: bool) -> tuple[Node]:
        """Each cotangent goes to the latest element that reached the running extreme."""
        if exclusive:
            grad, out = _delayed(grad, axis, not reverse), cumulative(x, how, axis, reverse)
        leads = x.equals(out) | x.differs(x)
        return (WHERE(leads, _carried_back(grad, (~leads).astype(x.dtype), axis, reverse), 0),)

    return vjp


def _complex_cumprod(op: Op, z: Node, axis: int, reverse: bool, exclusive: bool) -> Node:
    if (length := z.shape[axis]) == 0:
        return z
    if reverse:
        flipped = z.slice(axis, length - 1, length, -1)
        return _running_product(flipped, axis, exclusive).slice(axis, length - 1, length, -1)
    return _running_product(z, axis, exclusive)


def _running_product(z: Node, axis: int, exclusive: bool) -> Node:
    """Each round doubles the number of factors that every place has taken in."""
    length, steps = z.shape[axis], 1
    if exclusive:
        z = pad(z.slice(axis, 0, length - 1), axis, 1, 0, fill=1)
    while steps < length:
        later = z.slice(axis, 0, length - steps) * z.slice(axis, steps, length - steps)
        z, steps = concat([z.slice(axis, 0, steps), later], axis), 2 * steps
    return z


def _samples(draw: Callable[..., Draw], long: int, finite_identity: bool = True) -> list[Sample]:
    return [
        sample(draw(3, 21), axis=1, reverse=False, exclusive=False),
        sample(draw(2, 7, 20), axis=1, reverse=True, exclusive=finite_identity),
        sample(draw(0, 3), axis=1, reverse=False, exclusive=True),
        sample(draw(2, long), axis=1, reverse=True, exclusive=False, smooth=False),
    ]


def _define(how: str, combine: np.ufunc, dtypes: tuple[DType, ...], **rules: Any) -> Op:
    name = f"cum{how}"

    def type_rule(x: Node, axis: int, reverse: bool, exclusive: bool) -> tuple[Shape, DType]:
        check_dtype(name, x.dtype, dtypes)
        check_axis(name, x, axis)
        return x.shape, x.dtype

    def reference(x: np.ndarray, axis: int, reverse: bool, exclusive: bool) -> np.ndarray:
        step = -1 if reverse else 1
        # One term at a time in double precision would lose more than the kernels' trees do.
        precise = np.result_type(x, np.longdouble) if x.dtype.char in "dD" else x.dtype
        running = combine.accumulate(np.moveaxis(x, axis, 0)[::step], dtype=precise).astype(x.dtype)
        if exclusive:
            running = np.concatenate([np.full_like(running[:1], identity(how, x.dtype)), running[:-1]])
        return np.moveaxis(running[::step], 0, axis)

    return define_op(
        name,
        "opaque",
        type_rule,
        operands="x",
        attrs={"axis": AXIS, "reverse": BOOL, "exclusive": BOOL},
        reference=reference,
        batch=along_next_axis(name),
        dtypes=dtypes,
        **rules,
    )


_EXTREMES = [
    *_samples(values, 40001, finite_identity=False),
    sample(edge_pairs(0), axis=1, reverse=False, exclusive=True, smooth=False),
]
SCANS: dict[str, Op] = {
    "sum": _define(
        "sum",
        np.add,
        NUMBERS,
        vjp=lambda grad, out, x, axis, reverse, exclusive: (cumulative(grad, "sum", axis, not reverse, exclusive),),
        complex_form=on_each_part,
        samples=_samples(values, 40001),
        accuracy="accumulated",
    ),
    "prod": _define(
        "prod",
        np.multiply,
        NUMBERS,
        vjp=_cumprod_vjp,
        complex_form=_complex_cumprod,
        samples=_samples(near_one, 150),
        accuracy="accumulated",
    ),
    "max": _define(
        "max",
        np.maximum,
        ALL_DTYPES,
        vjp=_extreme_vjp("max"),
        samples=_EXTREMES,
        reference_needs_dtype=True,
        complex_form=without_order,
    ),
    "min": _define(
        "min",
        np.minimum,
        ALL_DTYPES,
        vjp=_extreme_vjp("min"),
        samples=_EXTREMES,
        reference_needs_dtype=True,
        complex_form=without_order,
    ),
}
