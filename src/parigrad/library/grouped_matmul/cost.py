"""The arithmetic of the gradient of experts' matrices."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, products_cost


@cost_rule("outer_runs")
def _outer_runs(call: Call) -> Cost:
    """Each row adds one outer product, to the matrix of its own expert."""
    return products_cost(call, math.prod(call.results[0].shape[1:]) * call.operands[0].shape[1])
