"""What is recorded when an arithmetic op meets complex operands: real ops on their parts, as a rule."""

import functools
from collections.abc import Callable
from typing import Any

from parigrad.core.dtypes import is_complex
from parigrad.ops.complex import complex_of, imag, real
from parigrad.ops.registry import COMPLEX_FORMS, OPS, Node


def _form(*names: str) -> Callable[[Callable[..., Node]], None]:
    """Registers a function of the op's name, its operands and its attributes."""
    return lambda form: COMPLEX_FORMS.update({name: functools.partial(form, name) for name in names})


@_form("add", "subtract", "negative", "round", "sum", "scatter_add")
def _on_each_part(name: str, *inputs: Node, **attrs: Any) -> Node:
    re, im = (OPS[name](*[part(x) if is_complex(x.dtype) else x for x in inputs], **attrs) for part in (real, imag))
    return complex_of(re, im)


@_form("multiply", "chain", "matmul")
def _product(name: str, z: Node, w: Node, *bias: Node, **attrs: Any) -> Node:
    times = functools.partial(OPS[name], **attrs)
    a, b, c, d = real(z), imag(z), real(w), imag(w)
    product = complex_of(times(a, c) - times(b, d), times(a, d) + times(b, c))
    return product + bias[0] if bias else product


@_form("equal")
def _equal(name: str, z: Node, w: Node) -> Node:
    return real(z).equals(real(w)) & imag(z).equals(imag(w))


@_form("not_equal")
def _not_equal(name: str, z: Node, w: Node) -> Node:
    return ~z.equals(w)
