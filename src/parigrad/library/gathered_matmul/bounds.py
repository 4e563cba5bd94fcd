"""The reference for a gathered matmul, with its error bound."""

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product
from parigrad.ir.specs import Call


@reference_of("gathered_matmul", part_of="gather_mm")
def _gathered(call: Call, model: ErrorModel, a: Bounded, b: Bounded, left: Bounded, right: Bounded) -> list[Bounded]:
    a, b = a.moved(lambda x: x[left.value.ravel()]), b.moved(lambda x: x[right.value.ravel()])
    return [product(a, b, call.results[0].dtype, model)]
