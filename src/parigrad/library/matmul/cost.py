"""A GEMM of [M, K] by [K, N] takes 2 M N K operations."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, gemm_cost, products_cost

cost_rule("matmul")(gemm_cost)


@cost_rule("split_matmul")
def _split_matmul(call: Call) -> Cost:
    return products_cost(call, math.prod(call.operands[0].shape) * call.operands[1].shape[-1])
