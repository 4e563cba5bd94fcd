"""The arithmetic of the selective scan's kernels, for each element of the state at each step."""

from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule

_STEP = 5  # exp(delta * a) * state + input * b, where the exponential counts as one.
_OUTPUT = 2  # The sum with c.
# The state's cotangent takes 3 and those of the exponent and the input 2. The sums for a, x, b and c take 2 each, and
# that for delta 4.
_STEP_BACK = 17


def _state_steps(call: Call) -> int:
    x, _, a, *_ = call.operands
    return x.layout.size * a.shape[2]


@cost_rule("selective_steps")
def _steps(call: Call) -> Cost:
    return Cost(_state_steps(call) * (_STEP if call.attr("marks") else _STEP + _OUTPUT))


@cost_rule("selective_steps_back")
def _steps_back(call: Call) -> Cost:
    """It first makes each chunk's states again."""
    return Cost(_state_steps(call) * (_STEP + _STEP_BACK))
