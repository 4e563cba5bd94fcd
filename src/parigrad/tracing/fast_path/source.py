"""Builds a Python function line by line."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

MISS: Any = object()  # What a fast call gives, having changed nothing, if it does not apply.
_FILE = os.path.join(os.path.dirname(__file__), "<generated>")  # In the package, so that no error blames its lines.


@functools.lru_cache(64)
def _compiled(text: str) -> CodeType:
    return compile(text, _FILE, "exec")


class FunctionSource:
    """No value is ever spelled out in the text. Each is a global, so variants of one form share their code."""

    def __init__(self, parameters: str) -> None:
        self._lines, self._depth = [f"def fast_call({parameters}):"], 1
        self._globals: dict[str, Any] = {"MISS": MISS, "__name__": __name__}
        self._names: dict[int, str] = {}
        self._locals = 0

    def constant(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self._names)}"
            self._globals[name] = value
        return self._names[id(value)]

    def new_local(self) -> str:
        self._locals += 1
        return f"v{self._locals}"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def assign(self, expression: str) -> str:
        self.line(f"{(name := self.new_local())} = {expression}")
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def miss_if(self, *conditions: str) -> None:
        if conditions:
            self.line(f"if {' or '.join(conditions)}: return MISS")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self) -> Callable[..., Any]:
        exec(_compiled("\n".join(self._lines)), self._globals)
        return self._globals.pop("fast_call")  # Left there, it would form a cycle that keeps an executable alive.
