"""The arithmetic of RWKV-7's kernels, for each element of a head's state at each step."""

from parigrad.graph.op import named_operands
from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule

_STEP = 5  # A multiplication by the decay, and a multiply-add for each of two outer products.
_DOT = 2  # The state times a vector.


def _state_steps(call: Call) -> int:
    w = call.operands[0]
    return w.layout.size * w.shape[-1]


@cost_rule("wkv_sweep")
def _sweep(call: Call) -> Cost:
    """The state meets `a`, and `r` if that is given."""
    return Cost(_state_steps(call) * (_STEP + _DOT * (1 if named_operands(call).r is None else 2)))


@cost_rule("wkv_columns")
def _columns(call: Call) -> Cost:
    """It steps both the state and its cotangent, and takes five sums."""
    return Cost(_state_steps(call) * (2 * _STEP + 5 * _DOT))
