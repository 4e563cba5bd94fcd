"""The arithmetic of a convolution: a multiply-add for each tap of each window, padding included."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, gemm_cost

cost_rule("patch_matmul")(gemm_cost)
cost_rule("shifted_matmul")(gemm_cost)


@cost_rule("library_convolution")
def _library_convolution(call: Call) -> Cost:
    places = math.prod(slide.taps * slide.windows for slide in call.attr("slides"))
    return Cost(2 * call.attr("batch") * math.prod(call.attr("channels")) * places, call.attr("low_precision"))
