"""The verifier's error, and the rules that graphs and kernels share."""

from parigrad.core.sources import source_text
from parigrad.graph.op import Node


class MalformedError(AssertionError):
    """A pass broke a rule at this node."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason, self.pass_name = node, reason, ""

    def __str__(self) -> str:
        place = source_text(self.node.source)
        return f"in the pass {self.pass_name!r}, {self.node!r} from {place} {self.reason}"


def require(holds: object, node: Node, reason: str) -> None:
    if not holds:
        raise MalformedError(node, reason)
