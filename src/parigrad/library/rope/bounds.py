"""The reference for rotary embedding, with its error bound."""

from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, rounded
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import reference_of
from parigrad.core.dtypes import widened
from parigrad.ir.specs import Call


@reference_of("rope")
def _rope(call: Call, model: ErrorModel, x: Bounded, *tables: Bounded) -> list[Bounded]:
    count, dtype = tables[0].value.shape[2], call.results[0].dtype
    first: Any
    second: Any
    first, second = np.s_[..., :count], np.s_[..., count : 2 * count]
    if call.attr("interleaved"):
        first, second = np.s_[..., : 2 * count : 2], np.s_[..., 1 : 2 * count : 2]
    a, b = x.moved(lambda values: values[first]), x.moved(lambda values: values[second])
    spread = [table.moved(lambda values: values[:, :, None]) for table in tables]
    if call.attr("backwards"):
        spread[1::2] = [Bounded(-sin.value, sin.radius) for sin in spread[1::2]]
    of_first, of_second = zip((a, b), spread[:2], strict=True), zip((a, b), spread[:-3:-1], strict=True)
    value, radius = x.value.copy(), np.zeros(x.value.shape) + x.slack
    for place, op, pairs in ((first, "subtract", of_first), (second, "add", of_second)):
        terms = [rounded(apply("multiply", pair, widened(dtype), model), widened(dtype), model) for pair in pairs]
        turned = apply(op, terms, dtype, model)
        value[place], radius[place] = turned.value, turned.slack
    return [Bounded(value, radius if model.has_bounds else None)]
