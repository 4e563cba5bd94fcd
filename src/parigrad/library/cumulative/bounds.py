"""The reference for a scan, with its error bound."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, joined
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import combined
from parigrad.core.dtypes import is_float
from parigrad.core.shapes import ceil_div
from parigrad.ir.specs import Call
from parigrad.ops.reductions import identity


@reference_of("running", part_of=lambda call: f"cum{call.attr('how')}")
def _running(call: Call, model: ErrorModel, x: Bounded, *carries: Bounded) -> list[Bounded]:
    (outer, length, inner), chunk, how, dtype = (
        x.value.shape,
        call.attr("chunk"),
        call.attr("how"),
        call.results[0].dtype,
    )
    step, chunks, held = -1 if call.attr("reverse") else 1, ceil_div(length, chunk), float if is_float(dtype) else dtype

    def chunked(parts: list[np.ndarray]) -> np.ndarray:
        """[outer, chunks, 1 + chunk, inner], in the order of the scan, with each chunk's carry first."""
        values, *carried = (part[:, ::step] for part in parts[1:])
        body = np.pad(values, [(0, 0), (0, -length % chunk), (0, 0)]).reshape(outer, chunks, chunk, inner)
        return np.concatenate([np.concatenate([parts[0], *carried], 1)[:, :, None], body], 2)

    def fold(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        return ufunc.accumulate(values, 2, dtype=values.dtype)

    start = Bounded(np.full((outer, 1, inner), identity(how, dtype), held))
    terms = joined([Bounded(part.value.astype(held), part.radius) for part in (start, x, *carries)], chunked)
    running = combined(how, terms, fold, np.arange(chunk + 1.0)[:, None], dtype, model)
    kept = np.s_[:, :, :-1] if call.attr("exclusive") else np.s_[:, :, 1:]
    return [running.moved(lambda values: values[kept].reshape(outer, -1, inner)[:, :length][:, ::step])]
