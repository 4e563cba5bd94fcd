"""The reference for the gradient of experts' matrices, with its error bound."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product
from parigrad.ir.specs import Call


@reference_of("outer_runs", part_of="grouped_matmul")
def _outer_runs(call: Call, model: ErrorModel, x: Bounded, y: Bounded, bounds: Bounded) -> list[Bounded]:
    def by_expert(*panels: np.ndarray) -> np.ndarray:
        left, right = (part.swapaxes(0, 1).reshape(part.shape[1], -1) for part in panels)
        return np.stack([left[a:b].T @ right[a:b] for a, b in zip(bounds.value[:-1], bounds.value[1:], strict=True)])

    return [product(x, y, call.results[0].dtype, model, np.diff(bounds.value)[:, None, None], by_expert)]
