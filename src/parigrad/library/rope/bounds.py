"""The reference for rotary embedding, with its error bound."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, rounded
from parigrad.bounds.elementwise import apply
from parigrad.bounds.references import reference_of
from parigrad.core.dtypes import widened
from parigrad.graph.op import named_operands
from parigrad.ir.specs import Call
from parigrad.library.rope.op import pair_columns


@reference_of("rope")
def _rope(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    given, dtype = named_operands(call, operands), call.results[0].dtype
    x, (first, second) = given.x, pair_columns(given.cos.value.shape[2], call.attr("interleaved"))
    a, b = x.moved(lambda values: values[first]), x.moved(lambda values: values[second])

    def by_head(*tables: Bounded) -> tuple[Bounded, Bounded]:
        cos, sin = (table.moved(lambda values: values[:, :, None]) for table in tables)
        return cos, Bounded(-sin.value, sin.radius) if call.attr("backwards") else sin

    cos, sin = by_head(given.cos, given.sin)
    second_cos, second_sin = (cos, sin) if given.second_cos is None else by_head(given.second_cos, given.second_sin)
    of_first, of_second = ((a, cos), (b, sin)), ((a, second_sin), (b, second_cos))
    value, radius = x.value.copy(), np.zeros(x.value.shape) + x.slack
    for place, op, pairs in ((first, "subtract", of_first), (second, "add", of_second)):
        terms = [rounded(apply("multiply", pair, widened(dtype), model), widened(dtype), model) for pair in pairs]
        turned = apply(op, terms, dtype, model)
        value[place], radius[place] = turned.value, turned.slack
    return [Bounded(value, radius if model.has_bounds else None)]
