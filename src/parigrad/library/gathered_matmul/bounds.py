"""The reference for a gathered matmul, with its error bound."""

from typing import Any

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import tensor_core_depth
from parigrad.ir.specs import Call
from parigrad.library.matmul.bounds import matrix_product


def depth_of(call: Call, steps: Any) -> Any:
    """The roundings in a sum of so many products. Only the implementations on tensor cores have a name."""
    return tensor_core_depth(steps) if call.impl else steps


@reference_of("gathered_matmul", part_of="gather_mm")
def _gathered(call: Call, model: ErrorModel, a: Bounded, b: Bounded, left: Bounded, right: Bounded) -> list[Bounded]:
    a, b = a.moved(lambda x: x[left.value.ravel()]), b.moved(lambda x: x[right.value.ravel()])
    return [matrix_product(call, model, a, b, call.results[0].dtype, depth_of(call, a.value.shape[-1]))]
