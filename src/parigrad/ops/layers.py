"""What activations, softmax, norms and cross-entropy share. They are composites that fuse into row kernels.

Each computes in float32 or wider and rounds once. Their derivatives are composites too, which recompute what is
cheap from the layer's input, so that the forward pass stores nothing of the input's size for them.
"""

from collections.abc import Callable
from typing import Any

from parigrad.core.dtypes import FLOATS, DType, widened
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, Op, define_op
from parigrad.graph.schema import check_dtype, check_type
from parigrad.ops.batch_rules import unchanged


def define_layer(name: str, decomposition: Callable[..., Any], type_rule: Any = None, **rules: Any) -> Op:
    """Without a type rule, its operands and its result are floats of one type."""

    def all_alike(x: Node, /, *others: Node, **_: Any) -> tuple[Shape, DType]:
        check_dtype(name, x.dtype, FLOATS)
        for other in others:
            check_type(name, "every operand", other, x.shape, x.dtype)
        return x.shape, x.dtype

    rules = {"batch": unchanged(name), "dtypes": FLOATS, "accuracy": "accumulated", **rules}
    return define_op(name, "composite", type_rule or all_alike, decomposition=decomposition, **rules)


def row_statistic(x: Node) -> tuple[Shape, DType]:
    return (*x.shape[:-1], 1), widened(x.dtype)
