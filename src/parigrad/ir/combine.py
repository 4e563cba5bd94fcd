"""How reductions and scans combine two values, and the lanes of one."""

from parigrad.core.dtypes import DType, int32, is_float, widened
from parigrad.ir.arithmetic import apply_elementwise
from parigrad.ir.kernel import Value
from parigrad.ops.reductions import COMBINERS

# An ordered reduction of a row keeps this many totals, each from the identity. Element i joins total i % ROW_TOTALS,
# and `fold_lanes` then joins them. One of a column has a single total. A processor's reductions are all like that.
ROW_TOTALS = 16


def accumulator(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are combined."""
    return widened(dtype) if is_float(dtype) or dtype.itemsize >= 4 else int32


def combine(how: str, a: Value, b: Value) -> Value:
    return apply_elementwise(COMBINERS[how], list(a.builder.unify(a, b)), a.dtype, None)


def fold_pairs(how: str, value: Value) -> Value:
    """Combines a power of two of lanes into one, neighbours first."""
    while value.lanes > 1:
        value = combine(how, value.shuffle(range(0, value.lanes, 2)), value.shuffle(range(1, value.lanes, 2)))
    return value


def fold_lanes(how: str, value: Value) -> Value:
    """Combines a power of two of lanes into one, by halves."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(how, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value
