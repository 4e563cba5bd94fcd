"""Restates the nodes of a file of version 1 as version 2 has them. Only their form differs: every op is still there."""

from typing import Any

_FIELDS = ("op", "inputs", "dtype", "shape", "exact")
_IMPLIED = {"cast": "dtype", "bitcast": "dtype", "reshape": "shape", "broadcast": "shape"}
_REQUIRED_OPERANDS = {"attention": 3, "attention_backward": 6}


def upgraded(node: dict[str, Any], earlier_ranks: list[int | None]) -> dict[str, Any]:
    """The node may be anything that a damaged file holds, which the verifier then refuses."""
    op, inputs = node["op"], node.get("inputs")
    attrs = {name: value for name, value in node.items() if name not in _FIELDS}
    if op in _IMPLIED:
        attrs[_IMPLIED[op]] = node.get(_IMPLIED[op])
    elif op == "slice" and attrs.get("length") in (0, 1) and attrs.get("step"):
        attrs["step"] = 1  # It is never taken, and could be of any size.
    elif op in _REQUIRED_OPERANDS and type(inputs) is list and len(inputs) == _REQUIRED_OPERANDS[op] + 1:
        last = inputs[-1]  # A lone optional operand was the lengths if it had one axis, and otherwise the mask.
        if type(last) is int and earlier_ranks[last : last + 1] == [1]:
            attrs["absent"] = ["mask"]
    return {name: node[name] for name in _FIELDS if name in node} | {"attrs": attrs}
