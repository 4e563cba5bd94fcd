"""What the patterns of a plan assume of the Python numbers among its inputs."""

from collections.abc import Mapping, Sequence

from parigrad.core.symbols import Formulas
from parigrad.graph.op import Node
from parigrad.ops.sources import number_bits


class NumberGuard:
    """Passes the inputs for which the patterns would decide as they did, whether they matched or not.

    `bits` has those of the inputs that they looked at, by their places, or `None` for an array. `formulas` takes such
    a mapping as its input.
    """

    def __init__(self, bits: Mapping[int, bytes | None], formulas: Formulas | None = None) -> None:
        self.places, self._latest, self._formulas = list(bits), list(bits.values()), formulas

    def accepts(self, inputs: Sequence[Node]) -> bool:
        return self.accepts_bits([number_bits(inputs[place]) for place in self.places])

    def accepts_bits(self, bits: list[bytes | None]) -> bool:
        if bits == self._latest:
            return True
        if self._formulas is None or [x is None for x in bits] != [x is None for x in self._latest]:
            return False
        if is_accepted := self._formulas.update([dict(zip(self.places, bits, strict=True))]):
            self._latest = bits
        return is_accepted
