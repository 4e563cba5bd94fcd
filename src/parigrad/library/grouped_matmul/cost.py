"""The arithmetic of experts' products."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, gemm_cost, products_cost


@cost_rule("matmul_by_expert")
def _matmul_by_expert(call: Call) -> Cost:
    return gemm_cost(call)


@cost_rule("outer_runs", "outer_by_expert")
def _outer_runs(call: Call) -> Cost:
    """Each row adds one outer product, to the matrix of its own expert."""
    return products_cost(call, math.prod(call.results[0].shape[1:]) * call.operands[0].shape[1])
