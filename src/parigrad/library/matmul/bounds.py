"""The reference for a matmul, with the roundings that our kernels and cuBLASLt's may make."""

from collections.abc import Callable

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, undecided_unless_finite, underflow, unit
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import STRAYING, Straying, reference_of
from parigrad.bounds.sums import product, tensor_core_depth
from parigrad.core.dtypes import HALF_FLOATS, DType, float32, widened
from parigrad.ir.specs import Call
from parigrad.library.matmul.common import may_use_dots

_TF32_UNIT = 2.0**-10  # Tensor cores may cut the operands' last bits off, without rounding.


def matrix_product(
    call: Call,
    model: ErrorModel,
    a: Bounded,
    b: Bounded,
    dtype: DType,
    depth: int,
    f: Callable[..., np.ndarray] = np.matmul,
) -> Bounded:
    """A processor's bfloat16 dot instructions take subnormal operands and sums as zero. AMX adds in blocks."""
    if model.has_bounds and may_use_dots(call, model.dots):
        model = model._replace(flushes=True)
        a, b = (_flushed(x, underflow(float32, model)) for x in (a, b))
        depth = tensor_core_depth(depth) if model.dots == "amx" else depth
    return product(a, b, dtype, model, depth, f)


def _flushed(x: Bounded, least: float) -> Bounded:
    size = np.abs(x.value)
    may_vanish = (size - x.slack < least) & (size > 0)
    return Bounded(x.value, np.maximum(x.slack, np.where(may_vanish, size, 0))) if may_vanish.any() else x


@reference_of("matmul", by_rows=True)
def _matmul(call: Call, model: ErrorModel, a: Bounded, b: Bounded, bias: Bounded | None = None) -> list[Bounded]:
    given, dtype, depth = call.operands[0].dtype, call.results[0].dtype, a.value.shape[-1]
    in_tf32 = model.has_library and model.has_bounds and given is float32 and call.attr("tf32")
    if in_tf32:
        a, b = (x.loosened(np.abs(x.value) * _TF32_UNIT) for x in (a, b))
    if in_tf32 or (model.has_library and given in HALF_FLOATS):
        depth = tensor_core_depth(depth)
    if bias is None:
        return [matrix_product(call, model, a, b, dtype, depth)]
    total = matrix_product(call, model, a, b, widened(dtype), depth)
    if model.has_bounds:
        # The library may start a sum from the bias, or add it in a second kernel, to a product that it has rounded.
        early = np.abs(bias.value) * (depth * unit(widened(dtype)))
        late = (np.abs(total.value) + total.slack) * unit(dtype) + underflow(dtype, model)
        total = undecided_unless_finite(total.loosened(early + late), model)
    return [apply("add", [total, bias], dtype, model)]


@reference_of("split_matmul", part_of="matmul")
def _split_matmul(call: Call, model: ErrorModel, a: Bounded, b: Bounded) -> list[Bounded]:
    chunk = call.attr("chunk")

    def by_chunks(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        starts = range(0, x.shape[-1], chunk)
        return np.stack([x[..., at : at + chunk] @ y[..., at : at + chunk, :] for at in starts], -3)

    return [matrix_product(call, model, a, b, call.results[0].dtype, chunk, by_chunks)]


STRAYING["matmul"] = Straying(only_reorders=True)
