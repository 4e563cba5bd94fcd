"""Spells a kernel's spec, or a recorded graph, as Python."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node
from parigrad.ir.specs import Term
from parigrad.library.loop.op import Body
from parigrad.ops.custom import CustomRule

_WIDTH, _INDENT = 110, "    "


def literal(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.dtype):
        return f"pg.{value.name}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and value.isascii():
        return json.dumps(value)
    assert value is None or isinstance(value, int | float | str | bytes), value
    return ascii(value)


class Listing:
    """Keeps track of the classes that its expressions name."""

    def __init__(self, *classes: Any) -> None:
        self._imported: dict[str, set[str]] = defaultdict(set)
        for kind in classes:
            self._name(kind)

    def imports(self) -> list[str]:
        return [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(self._imported.items())]

    def _name(self, kind: Any) -> str:
        self._imported[kind.__module__].add(kind.__name__)
        return kind.__name__

    def expression(self, value: Any) -> str:
        """`value` is made of tuples, named or not, and literals."""
        if not isinstance(value, tuple):
            return literal(value)
        name = "" if type(value) is tuple else self._name(type(value))
        items = self._fields(value) if name else [self.expression(item) for item in value]
        line = f"{name}({', '.join(items)}{',' * (not name and len(items) == 1)})"
        are_terms = bool(value) and isinstance(value[0], Term)
        if len(line) <= _WIDTH and "\n" not in line and not are_terms:
            return line
        rows = [f"{item},{f'  # {number}' * are_terms}" for number, item in enumerate(items)]
        return "\n".join([f"{name}(", *rows]).replace("\n", "\n" + _INDENT) + "\n)"

    def graph(self, graph: ClosedGraph) -> list[str]:
        """Statements that build it on `DEVICE`, and leave it in `GRAPH`."""
        lines: list[str] = []
        self._imported[Node.__module__].add("OPS")
        inputs, outputs = self._nodes(graph, {}, lines)
        return [*lines, f"GRAPH = {self._name(ClosedGraph)}({inputs}, {outputs})"]

    def _nodes(self, graph: ClosedGraph | Body, names: dict[Node, str], lines: list[str]) -> tuple[str, str]:
        def attribute(value: Any) -> str:
            if isinstance(value, Body):
                inputs, outputs = self._nodes(value, names, lines)
                return f"{self._name(Body)}({inputs}, {outputs}, {value.carries}, {value.slices})"
            # Only a derivative calls a rule.
            return "None" if isinstance(value, CustomRule) else self.expression(value)

        for node in (*graph.inputs, *ClosedGraph((), graph.outputs).nodes()):
            if node in names:
                continue
            op, attrs = f"OPS[{literal(node.op.name)}]", {name: attribute(x) for name, x in node.attrs.items()}
            if node.inputs:
                made = f"{op}({', '.join([*map(names.__getitem__, node.inputs), *map('='.join, attrs.items())])})"
            else:
                table = ", ".join(f"{literal(name)}: {value}" for name, value in attrs.items())
                made = f"{self._name(Node)}({op}, (), {{{table}}}, {node.shape}, {literal(node.dtype)}, DEVICE)"
            names[node] = f"v{len(names)}"
            lines.append(f"with pg.exact():\n{_INDENT}" * node.exact + f"{names[node]} = {made}")
        inputs, outputs = (f"[{', '.join(map(names.__getitem__, x))}]" for x in (graph.inputs, graph.outputs))
        return inputs, outputs

    def _fields(self, record: Any) -> list[str]:
        if isinstance(record, Term):
            items = [self.expression(item) for item in (record[:-1] if record.attr is None else record)]
            return [*items[:-1], _bits(record)] if record.op == "constant" else items
        defaults = record._field_defaults
        return [
            f"{name}={self.expression(item)}"
            for name, item in record._asdict().items()
            if name not in defaults or item != defaults[name]
        ]


def _bits(constant: Term) -> str:
    """As a number, unless only the bytes say all, as of some NaNs."""
    value = np.frombuffer(constant.attr, constant.dtype)[0].item()
    if value != value or np.array(value, constant.dtype).tobytes() != constant.attr:
        return literal(constant.attr)
    return f"np.array({literal(value)}, {literal(constant.dtype)}).tobytes()"
