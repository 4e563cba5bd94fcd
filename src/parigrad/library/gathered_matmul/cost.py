"""The arithmetic and the traffic of a gathered matmul."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, Traffic, cost_rule, gemm_cost, traffic_rule


@cost_rule("gathered_matmul")
def _cost(call: Call) -> Cost:
    return gemm_cost(call)._replace(suits_tensor_cores=bool(call.impl))


@traffic_rule("gathered_matmul")
def _traffic(call: Call, whole: Traffic) -> Traffic:
    """It reads only the matrices that are picked."""
    picked = [call.results[0].shape[0] * math.prod(x.shape[1:]) * x.dtype.itemsize for x in call.operands[:2]]
    return whole._replace(reads=(*map(min, whole.reads, picked), *whole.reads[2:]))
