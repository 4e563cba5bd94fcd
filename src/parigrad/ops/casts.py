"""Conversions between dtypes."""

import numpy as np

from parigrad.core.dtypes import (
    ALL_DTYPES,
    LOW_PRECISION_FLOATS,
    DType,
    bool_,
    float32,
    float64,
    int32,
    is_complex,
    is_float,
    is_integer,
    limits,
    rounded_once,
    uint32,
)
from parigrad.core.errors import DTypeError
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import edge_values, sample, values
from parigrad.graph.schema import DTYPE, check_dtype


def _cast_reference(x: np.ndarray, dtype: DType) -> np.ndarray:
    if is_complex(x.dtype) and not is_complex(dtype) and dtype is not bool_:
        x = x.real
    if dtype in LOW_PRECISION_FLOATS:
        return rounded_once(x, dtype)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.astype(dtype)
    least, most = limits(dtype)
    wide = np.nan_to_num(x.astype(float64), nan=0.0)
    inside = (wide > least) & (wide < float(most))
    outside = np.where(wide > 0, dtype.type(most), dtype.type(least))
    return np.where(inside, np.where(inside, wide, 0).astype(dtype), outside)


def _check_words(x: Node, dtype: DType) -> None:
    for each in (x.dtype, dtype):
        check_dtype("bitcast", each, (float32, int32, uint32))
    if dtype is x.dtype:
        raise DTypeError(f"bitcast: its operand is {dtype} already.")


CAST = define_op(
    "cast",
    "elementwise",
    lambda x, dtype: (x.shape, dtype),
    operands="x",
    attrs={"dtype": DTYPE},
    value_range=lambda node, x: x,
    reference=_cast_reference,
    reference_needs_dtype=True,
    vjp=lambda grad, out, x, dtype: (grad.astype(x.dtype),),
    samples=[
        sample(draw, smooth=draw is not edge_values and dtype is float64, dtype=dtype)
        for dtype in ALL_DTYPES
        for draw in (values(3, 37, low=-300, high=300), edge_values)
    ],
)
BITCAST = define_op(
    "bitcast",
    "elementwise",
    lambda x, dtype: (x.shape, dtype),
    operands="x",
    attrs={"dtype": DTYPE},
    check=_check_words,
    reference=lambda x, dtype: x.view(dtype),
    reference_needs_dtype=True,
    vjp=lambda grad, out, x, dtype: (None,),
    dtypes=(float32, uint32),
    samples=[sample(values(3, 37), smooth=False, dtype=int32)],
)
