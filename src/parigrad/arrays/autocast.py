"""The side of `autocast` that widens. Products run in low precision, and so give values with little range."""

from typing import Any

from parigrad.arrays.operands import as_float
from parigrad.core.dtypes import DType, widened
from parigrad.core.modes import modes
from parigrad.graph.op import Node


def wide_under_autocast(dtype: DType) -> DType:
    """The dtype of a result that can overflow, or needs its precision, such as a loss, a sum or an exponential."""
    return dtype if modes.autocast is None else widened(dtype)


def sensitive_float(value: Any) -> Node:
    """The operand of a function with such a result."""
    node = as_float(value)
    return node.astype(wide_under_autocast(node.dtype))
