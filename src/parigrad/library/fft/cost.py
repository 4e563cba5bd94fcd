"""The arithmetic of a Fourier transform, by the usual count of 5 N log2(N) for N complex points."""

import math

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule


@cost_rule("fft_pass")
def _fft_pass(call: Call) -> Cost:
    """The lengths of a transform's passes multiply to its own, so their counts add up to that of the whole."""
    (operand,) = call.operands
    return Cost(round(5 * (operand.layout.size // 2) * math.log2(operand.shape[1])))
