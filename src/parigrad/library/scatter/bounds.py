"""References for scatters, with the error bounds of those that add."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, joined
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import added_up
from parigrad.ir.specs import Call


def _scattered(
    call: Call, model: ErrorModel, base: Bounded, index: np.ndarray, updates: Bounded, adds: bool
) -> Bounded:
    extent = base.value.shape[1]

    def scatter(both: np.ndarray) -> np.ndarray:
        result = both[:, : extent + 1].copy()  # The spare row takes the updates that are skipped.
        if adds:
            order = np.argsort(index, kind="stable")
            places, starts = np.unique(index[order], return_index=True)
            result[:, places] += np.add.reduceat(both[:, extent + order], starts, 1, dtype=both.dtype)
        else:
            places, from_end = np.unique(index[::-1], return_index=True)
            result[:, places] = both[:, -1 - from_end]
        return result[:, :extent]

    both = joined([base, updates], lambda parts: np.concatenate(parts, 1))
    return added_up(scatter, both, call.results[0].dtype, model) if adds else both.moved(scatter)


@reference_of("scatter", "scatter_add")
def _scatter(call: Call, model: ErrorModel, base: Bounded, index: Bounded, updates: Bounded) -> list[Bounded]:
    return [_scattered(call, model, base, index.value, updates, call.op == "scatter_add")]


@reference_of("scatter_runs", part_of="scatter")
def _scatter_runs(call: Call, model: ErrorModel, base: Bounded, keys: Bounded, *rest: Bounded) -> list[Bounded]:
    """The other operands are bounds and partial sums that follow from these, and that earlier kernels answer for."""
    return [_scattered(call, model, base, keys.value.astype(np.int64), rest[1], call.attr("adds"))]
