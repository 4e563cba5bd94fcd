"""Turns a graph into Python functions that record it again."""

import cmath
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from parigrad.core.modes import using_mode
from parigrad.core.node import ancestors
from parigrad.core.text import printable
from parigrad.ops.loops import Body
from parigrad.ops.registry import Node
from parigrad.ops.sources import CONSTANT, IOTA, RESULT, constant_value, placeholder

_BY_NAME = "parigrad.parity.by_name"


def literal(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.dtype):
        return f"pg.{value.name}"
    if isinstance(value, float | complex) and not cmath.isfinite(value):
        return f'{type(value).__name__}("{value}")'
    if isinstance(value, complex):
        return f"complex({value.real}, {value.imag})"  # Its repr would lose the sign of a zero.
    if isinstance(value, str) and value.isascii():
        return json.dumps(value)
    if value is None or isinstance(value, int | float | str | bytes):
        return ascii(value)
    raise _NoLiteral(value)


class _NoLiteral(TypeError):
    """An attribute, such as a user's derivative rule, that a script cannot spell."""


class Listing:
    def __init__(self) -> None:
        self.functions: list[str] = []
        self._imported: dict[str, set[str]] = defaultdict(set)
        self._bodies: dict[Body, str] = {}

    def imports(self) -> list[str]:
        return [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(self._imported.items())]

    def function(self, name: str, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        names = {node: f"x{number}" for number, node in enumerate(inputs)}
        lines = [f"def {name}({', '.join(names.values())}):"]
        results = self._write(outputs, names, lines)
        self.functions.append("\n".join([*lines, f"    return [{', '.join(results)}]"]))

    def _write(self, outputs: Sequence[Node], names: dict[Node, str], lines: list[str]) -> list[str]:
        """Adds the lines that make `outputs`, and gives an expression for each."""
        nodes, needed = ancestors(outputs), set(outputs)
        for node in reversed(nodes):
            if node in needed and node not in names:
                needed.update(_operands(node))
        for node in nodes:
            if node in needed and node not in names:
                names[node] = self._expression(node, [names[x] for x in _operands(node)], lines)
        return [names[node] for node in outputs]

    def _expression(self, node: Node, operands: list[str], lines: list[str]) -> str:
        if node.op is CONSTANT:
            return self._call(_BY_NAME, "constant", literal(constant_value(node)), literal(node.dtype))
        if node.op is IOTA:
            return self._call(_BY_NAME, "iota", literal(node.size), literal(node.dtype))
        if node.op is RESULT:
            return f"{operands[0]}[{node.attrs['index']}]"
        try:
            attrs = [f"{name}={self._attribute(value)}" for name, value in node.attrs.items()]
            made = self._call(_BY_NAME, "op", literal(node.op.name), *operands, *attrs)
        except _NoLiteral:
            made = self._twin(node, operands, lines)
        name, (file, line) = f"v{len(lines) - 1}", node.source
        types = ", ".join(map(str, node.results or [node.type]))
        lines.append(f"    {name} = {made}  # {types}, from {printable(os.path.basename(file))}:{line}")
        return name

    def _twin(self, node: Node, operands: list[str], lines: list[str]) -> str:
        assert node.op.twin is not None
        with using_mode("source", node.source):
            stand_ins = [placeholder(x.type, x.device) for x in node.inputs]
            made = node.op.twin(*stand_ins, **node.attrs)
        results = self._write(made if node.results else [made], dict(zip(stand_ins, operands, strict=True)), lines)
        return f"[{', '.join(results)}]" if node.results else results[0]

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Body):
            return self._body(value)
        if not isinstance(value, tuple):
            return literal(value)
        items = [self._attribute(item) for item in value]
        if type(value) is not tuple:
            return self._call(type(value).__module__, type(value).__name__, *items)
        return f"({', '.join(items)}{',' * (len(items) == 1)})"

    def _body(self, body: Body) -> str:
        if body not in self._bodies:
            self._bodies[body] = f"step{len(self._bodies)}"
            self.function(self._bodies[body], body.inputs, body.outputs)
        types = self._attribute(tuple((x.shape, x.dtype) for x in body.inputs))
        return self._call(_BY_NAME, "body", self._bodies[body], types, f"carries={body.carries}, slices={body.slices}")

    def _call(self, module: str, function: str, *arguments: str) -> str:
        self._imported[module].add(function)
        return f"{function}({', '.join(arguments)})"


def _operands(node: Node) -> Sequence[Node]:
    """Without the broadcasts that an elementwise op makes again by itself."""
    if node.op.kind != "elementwise":
        return node.inputs
    plain = [x.inputs[0] if x.op.name == "broadcast" and x.inputs else x for x in node.inputs]
    return plain if np.broadcast_shapes(*(x.shape for x in plain)) == node.shape else node.inputs
