"""The traffic of storing a row of a loop's results."""

from parigrad.ir.specs import Call
from parigrad.library.cost import Traffic, traffic_rule


@traffic_rule("store_row")
def _traffic(call: Call, whole: Traffic) -> Traffic:
    """It leaves the other rows alone."""
    return whole._replace(written=whole.reads[0])
