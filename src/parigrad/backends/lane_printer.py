"""What the GPU printers share: C's statements and braces, with a name for each lane of a vector."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from parigrad.ir.kernel import Value


class LanePrinter(ABC):
    """A method `print_OP` prints that op, and gives the names of its lanes. Other ops go to `lane_by_lane`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, list[str]] = {}
        self.depth = 1
        self.count = 0

    @abstractmethod
    def lane_by_lane(self, item: Value) -> list[str]: ...

    def line(self, text: str) -> None:
        self.lines.append(f"{'  ' * self.depth}{text}\n")

    def new_name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def scalar(self, value: Value) -> str:
        (name,) = self.names[value]
        return name

    def items(self, items: Iterable[Value]) -> None:
        for item in items:
            self.names[item] = getattr(self, f"print_{item.op}", self.lane_by_lane)(item)

    def nested(self, head: str, item: Value) -> None:
        self.line(head + " {")
        self.depth += 1
        self.items(item.body.items)
        self.depth -= 1
        self.line("}")

    def print_if(self, item: Value) -> None:
        self.nested(f"if ({self.scalar(item.args[0])})", item)

    def print_pack(self, item: Value) -> list[str]:
        return [name for arg in item.args for name in self.names[arg]]

    def print_shuffle(self, item: Value) -> list[str]:
        names = self.print_pack(item)
        return [names[pick] for pick in item.attr]

    def print_set(self, item: Value) -> None:
        self.line(" ".join(f"{a} = {b};" for a, b in zip(*(self.names[arg] for arg in item.args), strict=True)))
