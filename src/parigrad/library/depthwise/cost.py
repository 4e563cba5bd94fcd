"""The arithmetic of a depthwise convolution: a multiply-add for each tap of each window, padding included."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule


@cost_rule("depthwise", "depthwise_weights")
def _depthwise(call: Call) -> Cost:
    x, other = call.operands
    channels = other.shape[3 if call.op == "depthwise" else 1]
    return Cost(2 * x.shape[0] * x.shape[2] * channels * math.prod(s.taps * s.windows for s in call.attr("slides")))
