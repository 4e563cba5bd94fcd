"""The reference for a product with a quantized matrix, with its error bound."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product
from parigrad.core.blocks import FORMATS, RUN
from parigrad.ir.specs import Call
from parigrad.library.quantized.op import unpacked_reference

_MIN_INT8_BLOCK = 1e-36


@reference_of("packed_dots", part_of="quantized_matmul")
def _packed_dots(call: Call, model: ErrorModel, x: Bounded, data: Bounded) -> list[Bounded]:
    weights = unpacked_reference(data.value, FORMATS[call.attr("format")])
    if call.attr("int8") and model.has_bounds:  # The caller lets each block of a row be rounded to 127 steps.
        steps = np.abs(x.value).reshape(len(x.value), -1, RUN).max(2).clip(_MIN_INT8_BLOCK) / 127
        x = x.loosened(steps.repeat(RUN, 1) * 0.501)
    return [product(x, Bounded(weights.T), call.results[0].dtype, model)]
