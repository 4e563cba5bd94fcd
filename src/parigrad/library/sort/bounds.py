"""References for sorting, searching and the passes of a radix sort, all of which are exact."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import by_op_reference, reference_of
from parigrad.core.dtypes import bool_, is_float, unsigned_like
from parigrad.ir.specs import Call
from parigrad.library.sort.common import key_bits, key_dtype
from parigrad.library.sort.op import ARGSORT, SEARCHSORTED


@reference_of("argsort", "searchsorted")
def _ordering(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    return [Bounded(*by_op_reference(ARGSORT if call.op == ARGSORT.name else SEARCHSORTED, call, operands))]


def _keys_and_digits(call: Call, x: Bounded) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned keys that order as the values do, and the digit of each by which this pass goes."""
    dtype, descending = call.operands[0].dtype, call.attr("descending")
    wide, stored = key_dtype(dtype).type, x.value.astype(dtype)
    bits = (stored if dtype is bool_ else stored.view(unsigned_like(dtype))).astype(wide)
    sign, greatest = wide(1 << key_bits(dtype) - 1), wide((1 << key_bits(dtype)) - 1)
    if is_float(dtype):
        size = bits & (sign - wide(1))
        keys = np.where(np.isnan(x.value), greatest, np.where((bits >= sign) != descending, sign - size, sign + size))
    else:
        keys = bits ^ (sign if dtype.kind == "i" else wide(0)) ^ (greatest if descending else wide(0))
    return keys, ((keys >> wide(call.attr("shift"))) & wide((1 << call.attr("bits")) - 1)).astype(np.int16)


@reference_of("count_digits", part_of="argsort")
def _count_digits(call: Call, model: ErrorModel, x: Bounded) -> list[Bounded]:
    (shape, dtype), (rows, length) = call.results[0], x.value.shape
    bins = (np.arange(rows)[:, None] * shape[1] + _keys_and_digits(call, x)[1]) * shape[2]
    bins += np.arange(length) // call.attr("span")
    return [Bounded(np.bincount(bins.ravel(), minlength=np.prod(shape)).astype(dtype))]


@reference_of("distribute", part_of="argsort")
def _distribute(call: Call, model: ErrorModel, x: Bounded, starts: Bounded, *cargo: Bounded) -> list[Bounded]:
    keys, digits = _keys_and_digits(call, x)
    order = np.argsort(digits, 1, kind="stable")

    def ordered(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, order, 1)

    moved = cargo[0].moved(ordered) if cargo else Bounded(order.astype(call.results[0].dtype))
    return [moved, Bounded(ordered(keys))][: len(call.results)]
