"""The traffic of a scatter."""

from parigrad.ir.specs import Call
from parigrad.library.cost import Traffic, traffic_rule


@traffic_rule("scatter", "scatter_add")
def _traffic(call: Call, whole: Traffic) -> Traffic:
    """In place, it touches only what it changes."""
    if not call.attr("in_place"):
        return whole
    _, index, updates = whole.reads
    return Traffic((updates if call.op == "scatter_add" else 0, index, updates), updates)
