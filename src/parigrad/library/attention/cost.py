"""The arithmetic of attention. A mask or a length is known only at run time, so neither lessens it."""

from parigrad.core.sizes import maximum, minimum
from parigrad.ir.specs import Call
from parigrad.library.cost import Cost, cost_rule, products_cost


def _visible_pairs(call: Call, rows: int, keys: int) -> int:
    """The pairs of a query and a key that `causal` and `window` allow."""
    if not call.attr("causal"):
        return rows * keys
    window, packed_heads = call.attr("window") or keys, call.attr("packed_heads", 1)

    def up_to(places: int) -> int:
        """For a query at each of the first places, where that at place n sees the lesser of n and `window` keys."""
        growing = minimum(places, window)
        return growing * (growing + 1) // 2 + (places - growing) * window

    return packed_heads * (up_to(keys) - up_to(maximum(keys - rows // packed_heads, 0)))


@cost_rule("attention_mask_backward")
def _mask_backward(call: Call) -> Cost:
    """It makes every score again, and the gradient of every weight."""
    (batch, rows, heads, width), (_, keys, _, value_width) = call.operands[0].shape, call.operands[2].shape
    return products_cost(call, batch * heads * rows * keys * (width + value_width))


@cost_rule("attention", "attention_backward", "attention_decoding")
def _attention(call: Call) -> Cost:
    (batch, rows, heads, width), (_, keys, _, value_width) = call.operands[0].shape, call.operands[2].shape
    # The backward pass makes the scores again, then the gradients of the weights, queries, keys and values.
    widths = 3 * width + 2 * value_width if call.op == "attention_backward" else width + value_width
    return products_cost(call, batch * heads * _visible_pairs(call, rows, keys) * widths)
