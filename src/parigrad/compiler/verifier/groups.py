"""The rules of fusion: each node is computed once, after its operands, and in step with the kernel that holds it."""

from parigrad.compiler.passes.fuse import ALIGNED, FusionGroup
from parigrad.compiler.pipeline import Draft
from parigrad.compiler.verifier.base import require
from parigrad.graph.op import Node
from parigrad.library.lowered import PARTIAL_COLUMN_SUM, REDUCE, VIEW, is_free
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import RESULT
from parigrad.ops.views import CONCAT


def verify_groups(draft: Draft) -> None:
    made = set(draft.graph.inputs)

    def is_made(node: Node) -> bool:
        return (node.inputs[0] if node.op is RESULT else node) in made

    for group in draft.groups or ():
        for node in group.reads:
            require(is_made(node), node, "is read before a kernel has made it")
        _verify_members(group)
        for node in group.members:
            require(node not in made, node, "is in two kernels")
            made.add(node)
    for node in draft.graph.outputs:
        require(is_made(node), node, "is an output that no kernel makes")


def _verify_members(group: FusionGroup) -> None:
    # For each value, whether it exists only at the kernel's own position, as a row's total or an overwritten input.
    is_local = {node: access == ALIGNED for node, access in group.reads.items()}

    def visit(node: Node) -> None:
        for operand in node.inputs:
            if operand not in is_local:
                require(is_free(operand), node, f"needs {operand!r}, which its kernel neither computes nor reads")
                visit(operand)
        takes_local = any(is_local[operand] for operand in node.inputs)
        require(not (takes_local and _moves_elements(node, group)), node, "reads a value out of step with its kernel")
        is_local[node] = takes_local or node.op is REDUCE or node is group.call

    for node in group.members:
        if node.op is REDUCE or node.op is PARTIAL_COLUMN_SUM:
            require(node.attrs["space"] == group.space, node, f"is in a kernel that walks {group.space}")
        require((node.op.kind in ("composite", "opaque")) == (node is group.call), node, "is not its kernel's one call")
        visit(node)


def _moves_elements(node: Node, group: FusionGroup) -> bool:
    if node.op is VIEW:
        return not node.attrs["layout"].is_aligned(node.inputs[0].size)
    return node.op is TAKE or node.op is CONCAT or node is group.call or (node.op is REDUCE and not group.has_rows)
