"""The table of rules. A rule is a function whose signature says what it supports, so the loader can refuse the rest.

Its positional parameters are the node's inputs: an `Array` is put on the device, `Numbers` and `Number` are read on the
host, and a `Value` comes as it is. Attributes are passed by name, also to an input that older opsets had as an
attribute, and a `Literal` lists an attribute's supported values. A parameter `outputs` gets the node's number of
outputs, and `version` the opset in which its op last changed.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from parigrad.arrays.array import Array
from parigrad.frontends.onnx.values import Value, as_array, as_numbers, as_scalar

Function = TypeVar("Function", bound=Callable[..., Any])
Flag = Literal[0, 1]


def required_type(annotation: Any) -> Any:
    """`X` of `X | None`."""
    options = typing.get_args(annotation)
    return options[0] if len(options) == 2 and options[1] is type(None) else annotation


def _converter(annotation: Any) -> Callable[[Value], Any] | None:
    kind = required_type(annotation)
    return as_array if kind is Array else getattr(kind, "__metadata__", [None])[0]


class OnnxRule:
    """`reads` lists the inputs, beside `Numbers` and `Number`, whose values the function needs on the host."""

    def __init__(self, name: str, function: Callable[..., Any], outputs: int | None, reads: Sequence[int]) -> None:
        self.name, self.function, self.outputs = name, function, outputs
        self.parameters = inspect.signature(function).parameters
        inputs = [x for x in self.parameters.values() if x.kind is not x.KEYWORD_ONLY]
        self.is_variadic = any(x.kind is x.VAR_POSITIONAL for x in inputs)
        self.converters = [_converter(x.annotation) for x in inputs]
        self.reads = [*reads, *(n for n, convert in enumerate(self.converters) if convert in (as_numbers, as_scalar))]

    def __call__(self, *inputs: Value, **attributes: Any) -> Any:
        converters = self.converters + self.converters[-1:] * (len(inputs) - len(self.converters))
        operands = [x if x is None or to is None else to(x) for x, to in zip(inputs, converters, strict=False)]
        return self.function(*operands, **attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rule_named, (self.name,)


RULES: dict[str, OnnxRule] = {}


def _rule_named(name: str) -> OnnxRule:
    return RULES[name]


def rule(name: str, outputs: int | None = 1, reads: Sequence[int] = ()) -> Callable[[Function], Function]:
    """`outputs` is the most that the function gives, or None for any number."""

    def register(function: Function) -> Function:
        RULES[name] = OnnxRule(name, function, outputs, reads)
        return function

    return register
