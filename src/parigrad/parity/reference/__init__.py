"""What a kernel should give: its ops in float64 NumPy, each value with a bound on what rounding may do to it."""

from collections.abc import Iterator, Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.ir.specs import Fused, Spec
from parigrad.parity.reference.calls import call_results
from parigrad.parity.reference.fused import term_values
from parigrad.parity.reference.row_chunks import call_in_row_chunks, fused_in_row_chunks


def expected(spec: Spec, inputs: Sequence[np.ndarray], model: ErrorModel, on_host: bool = False) -> list[Bounded]:
    """Inputs and outputs are flat."""
    with np.errstate(all="ignore"):
        if isinstance(spec, Fused):
            return fused_in_row_chunks(spec, inputs, model)
        results = call_in_row_chunks(spec, inputs, model, on_host)
        if spec.epilogue is None:
            return results
        return fused_in_row_chunks(spec.epilogue, inputs[len(spec.operands) :], model, results[0])


def term_values_of(spec: Spec, inputs: Sequence[np.ndarray], model: ErrorModel) -> Iterator[Bounded]:
    """Of a fused kernel, or of a matmul's epilogue."""
    with np.errstate(all="ignore"):
        if isinstance(spec, Fused):
            values = term_values(spec, inputs, model)
        else:
            assert spec.epilogue is not None
            (product,) = call_results(spec, inputs, model, on_host=False)
            values = term_values(spec.epilogue, inputs[len(spec.operands) :], model, product)
    while True:
        with np.errstate(all="ignore"):  # Not around the yield, where it would reach into the caller.
            value = next(values, None)
        if value is None:
            return
        yield value
