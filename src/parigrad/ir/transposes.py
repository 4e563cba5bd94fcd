"""Finds the views that a fused map reads across the grain of memory, so that its template can tile them."""

import math
from typing import NamedTuple

from parigrad.core.sizes import is_at_least
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Value
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Fused

_SHORTEST = 16  # Along a shorter axis, neighbouring gathers share their cache lines anyway.
_MAX_VIEWS = 8  # Each takes a tile of registers or of shared memory.


class Grain(NamedTuple):
    """A map's elements as [outer, rows, middle, columns], where a view's memory runs down the rows."""

    outer: int
    rows: int
    middle: int
    columns: int

    @property
    def planes(self) -> int:
        return self.outer * self.middle

    def element(self, plane: Value, row: Index, column: Index) -> Index:
        outer, middle = Index.of(plane, self.planes).divmod(self.middle)
        return ((outer * self.rows + row) * self.middle + middle) * self.columns + column


def _grain(layout: Layout) -> Grain | None:
    runs = layout.runs()
    extents, steps = [extent for extent, _ in runs], [abs(stride) for _, stride in runs]
    down = min((run for run, step in enumerate(steps) if step), key=steps.__getitem__, default=None)
    if down is None or steps[-1] <= steps[down]:
        return None
    if any(is_at_least(_SHORTEST - 1, extent) for extent in (extents[down], extents[-1])):
        return None
    return Grain(math.prod(extents[:down]), extents[down], math.prod(extents[down + 1 : -1]), extents[-1])


def transposed_views(spec: Fused) -> tuple[Grain, list[int]] | None:
    """The commonest grain among the views that are read in step with the outputs, and the terms that have it."""
    in_step = set(spec.outputs)
    found: dict[Grain, list[int]] = {}
    for number, term in reversed(list(enumerate(spec.terms))):
        if number not in in_step or term.op in ("take", "concat"):
            continue
        if term.op != "view" or term.attr.is_whole(spec.terms[term.args[0]].size):
            in_step.update(term.args)
        elif (grain := _grain(term.attr)) is not None:
            found.setdefault(grain, []).append(number)
    if not found:
        return None
    commonest = max(found, key=lambda grain: len(found[grain]))
    return commonest, found[commonest][:_MAX_VIEWS]
