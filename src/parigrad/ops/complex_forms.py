"""What ops record in their place when they meet complex operands. Each function is the `complex_form` of some ops."""

from typing import Any

from parigrad.core.dtypes import is_complex
from parigrad.core.errors import DTypeError
from parigrad.graph.op import OPS, Node, Op
from parigrad.ops.complex import complex_of, imag, real


def takes_complex(op: Op) -> bool:
    return any(map(is_complex, op.dtypes)) if op.complex_form is None else op.complex_form is not without_order


def on_each_part(op: Op, *inputs: Node, **attrs: Any) -> Node:
    re, im = (op(*[part(x) if is_complex(x.dtype) else x for x in inputs], **attrs) for part in (real, imag))
    return complex_of(re, im)


def four_products(op: Op, z: Node, w: Node, *indices: Node, **attrs: Any) -> Node:
    def times(x: Node, y: Node) -> Node:
        return op(x, y, *indices, **attrs)

    a, b, c, d = real(z), imag(z), real(w), imag(w)
    return complex_of(times(a, c) - times(b, d), times(a, d) + times(b, c))


def as_holomorphic(op: Op, *operands: Node) -> Node:
    """For a function that has a formula in complex_functions.py."""
    return OPS["holomorphic"](*operands, function=op.name)


def without_order(op: Op, *inputs: Node, **attrs: Any) -> Node:
    raise DTypeError(f"{op.name}: complex numbers have no order. Compare pg.abs(x) or pg.real(x) instead.")
