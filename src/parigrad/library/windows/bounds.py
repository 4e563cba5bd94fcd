"""References for padding and folding, with their error bounds."""

from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import by_op_reference, reference_of
from parigrad.bounds.sums import added_up
from parigrad.ir.specs import Call
from parigrad.library.windows.op import FOLD


@reference_of("bordered", part_of="pad")
def _bordered(call: Call, model: ErrorModel, x: Bounded) -> list[Bounded]:
    widths: Any = call.attr("widths")
    widths = ((0, 0),) * (x.value.ndim - len(widths)) + widths
    return [Bounded(np.pad(x.value, widths, constant_values=call.attr("fill")))]


@reference_of("fold_planes", part_of="fold")
def _fold(call: Call, model: ErrorModel, x: Bounded) -> list[Bounded]:
    return [added_up(lambda values: by_op_reference(FOLD, call, [Bounded(values)])[0], x, call.results[0].dtype, model)]
