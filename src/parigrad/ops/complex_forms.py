"""What is recorded when an arithmetic op meets complex operands: real ops on their parts, as a rule."""

import functools
from collections.abc import Callable
from typing import Any

from parigrad.core.dtypes import is_complex
from parigrad.core.errors import DTypeError
from parigrad.core.shapes import replaced
from parigrad.graph.op import COMPLEX_FORMS, OPS, Node, Op
from parigrad.ops.complex import complex_of, imag, real
from parigrad.ops.complex_functions import FUNCTIONS, HOLOMORPHIC
from parigrad.ops.elementwise import ABS, STOP_GRADIENT, WHERE
from parigrad.ops.views import concat, pad

_NEED_ORDER = (
    "less", "less_equal", "maximum", "minimum", "max", "min", "arg_extreme", "cummax", "cummin", "argsort",
    "searchsorted",
)  # fmt: skip


def takes_complex(op: Op) -> bool:
    return op.name not in _NEED_ORDER and (op.name in COMPLEX_FORMS or any(map(is_complex, op.dtypes)))


def _form(*names: str) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Registers a function of the op's name, its operands and its attributes."""

    def register(form: Callable[..., Node]) -> Callable[..., Node]:
        COMPLEX_FORMS.update({name: functools.partial(form, name) for name in names})
        return form

    return register


@_form("add", "subtract", "negative", "round", "sum", "cumsum", "scatter_add")
def _on_each_part(name: str, *inputs: Node, **attrs: Any) -> Node:
    re, im = (OPS[name](*[part(x) if is_complex(x.dtype) else x for x in inputs], **attrs) for part in (real, imag))
    return complex_of(re, im)


@_form("multiply", "chain", "gather_mm")
def _product(name: str, z: Node, w: Node, *indices: Node, **attrs: Any) -> Node:
    def times(x: Node, y: Node) -> Node:
        return OPS[name](x, y, *indices, **attrs)

    a, b, c, d = real(z), imag(z), real(w), imag(w)
    return complex_of(times(a, c) - times(b, d), times(a, d) + times(b, c))


@_form("matmul")
def _matmul(name: str, z: Node, w: Node, bias: Node | None = None, **attrs: Any) -> Node:
    product = _product(name, z, w, **attrs)
    return product if bias is None else product + bias


@_form("equal")
def _equal(name: str, z: Node, w: Node) -> Node:
    return real(z).equals(real(w)) & imag(z).equals(imag(w))


@_form("not_equal")
def _not_equal(name: str, z: Node, w: Node) -> Node:
    return ~z.equals(w)


@_form(*FUNCTIONS)
def _holomorphic(name: str, *operands: Node) -> Node:
    return HOLOMORPHIC(*operands, function=name)


@_form("abs")
def _abs(name: str, z: Node) -> Node:
    return OPS["hypot"](real(z), imag(z))


def sign(z: Node) -> Node:
    """`z / abs(z)`, and 0 at 0."""
    larger = STOP_GRADIENT(ABS(real(z)).maximum(ABS(imag(z))))  # Dividing by it first keeps abs in range.
    is_zero = larger.equals(0)
    x, y = (part(z) / WHERE(is_zero, 1, larger) for part in (real, imag))
    size = OPS["hypot"](WHERE(is_zero, 1, x), y)
    return WHERE(is_zero, 0, complex_of(x / size, y / size))


@_form("prod")
def _prod(name: str, z: Node, axes: tuple[int, ...]) -> Node:
    """Multiplies one half by the other until one element is left."""
    for axis in axes:
        if z.shape[axis] == 0:
            z = z.filled(1, replaced(z.shape, axis, 1))
        while (half := z.shape[axis] // 2) > 0:
            products = z.slice(axis, 0, half) * z.slice(axis, half, half)
            z = concat([products, z.slice(axis, 2 * half, z.shape[axis] % 2)], axis)
    return z


@_form("cumprod")
def _cumprod(name: str, z: Node, axis: int, reverse: bool, exclusive: bool) -> Node:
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


@_form(*_NEED_ORDER)
def _refuse(name: str, *inputs: Node, **attrs: Any) -> Node:
    raise DTypeError(f"{name}: complex numbers have no order. Compare pg.abs(x) or pg.real(x) instead.")
