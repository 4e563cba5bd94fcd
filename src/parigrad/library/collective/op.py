"""The op by which ranks exchange arrays. What is exchanged, and over what, is the affair of `distributed/`."""

from collections.abc import Sequence
from typing import Any, Protocol

from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import Attr


class Collective(Protocol):
    """It is hashable. A place is a buffer and an offset in it."""

    @property
    def works_in_place(self) -> bool:
        """Whether each result may lie over its operand."""

    def result_type(self, operand: ArrayType) -> ArrayType: ...

    def pull_back(self, cotangents: Sequence[Node]) -> Sequence[Node]: ...

    def poll(self) -> "Collective":
        """The sum by which ranks tell each other of an index out of range."""

    def claim(self, backend: Any) -> None:
        """Called before a plan that holds it is submitted, so that all ranks' collectives keep one order."""

    def start(self, backend: Any, types: Sequence[ArrayType], operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Returns while the collective goes on."""

    def finish(self) -> None:
        """Makes later work on the device follow the oldest collective that is unfinished."""


def _vjp(grads: Sequence[Node | None], outs: Sequence[Node], *inputs: Node, collective: Collective) -> Sequence[Node]:
    return collective.pull_back(
        [out.filled(0) if grad is None else grad for grad, out in zip(grads, outs, strict=True)]
    )


# Has a result for each operand. Equal ones are never shared, since another rank's operands may differ.
COLLECTIVE = define_lowered_op(
    "collective",
    "opaque",
    lambda *arrays, collective: [collective.result_type(x.type) for x in arrays],
    operands="arrays*",
    attrs={"collective": Attr("a Collective", lambda x: hasattr(x, "result_type"), is_stored=False)},
    vjp=_vjp,
)
AWAIT = "await_collective"  # The name of the step that ends one.
