"""The arithmetic of a product with a quantized matrix. Dequantizing is not counted."""

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, gemm_cost


@cost_rule("packed_dots")
def _packed_dots(call: Call) -> Cost:
    return gemm_cost(call)._replace(suits_tensor_cores=False)
