"""The reference for a matmul, with the roundings that our kernels and cuBLASLt's may make."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, undecided_unless_finite, underflow, unit
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import STRAYING, Straying, reference_of
from parigrad.bounds.sums import product, tensor_core_depth
from parigrad.core.dtypes import HALF_FLOATS, float32, widened
from parigrad.ir.specs import Call

_TF32_UNIT = 2.0**-10  # Tensor cores may cut the operands' last bits off, without rounding.


@reference_of("matmul", by_rows=True)
def _matmul(call: Call, model: ErrorModel, a: Bounded, b: Bounded, bias: Bounded | None = None) -> list[Bounded]:
    given, dtype, depth = call.operands[0].dtype, call.results[0].dtype, a.value.shape[-1]
    in_tf32 = model.has_library and model.has_bounds and given is float32 and call.attr("tf32")
    if in_tf32:
        a, b = (x.loosened(np.abs(x.value) * _TF32_UNIT) for x in (a, b))
    if in_tf32 or (model.has_library and given in HALF_FLOATS):
        depth = tensor_core_depth(depth)
    if bias is None:
        return [product(a, b, dtype, model, depth)]
    total = product(a, b, widened(dtype), model, depth)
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

    return [product(a, b, call.results[0].dtype, model, chunk, by_chunks)]


STRAYING["matmul"] = Straying(only_reorders=True)
