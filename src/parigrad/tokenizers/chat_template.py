"""Renders a model's chat template, which is a stranger's code, in Jinja's sandbox."""

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.extras import require

# The sandbox keeps a template from Python's internals, but not from looping or growing without end.
_MAX_LINES, _MAX_LINES_A_MESSAGE = 1_000_000, 10_000
_MAX_PRODUCT, _MAX_POWER_BITS = 1 << 20, 1 << 12


def render(template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    if not isinstance(messages, list | tuple) or not all(isinstance(x, Mapping) and "role" in x for x in messages):
        raise DTypeError(f'a chat is a list such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')
    environment = _environment()
    try:
        compiled = environment.from_string(template)
        with _limited(_MAX_LINES + _MAX_LINES_A_MESSAGE * len(messages)):
            return compiled.render({"tools": None, "documents": None, **variables, "messages": messages})
    except Exception as error:  # A template can raise anything.
        raise ArgumentError(
            f"the model's chat template failed: {str(error).rstrip('.') or type(error).__name__}. "
            "Change the messages, or give plain text (--raw)."
        ) from None


@functools.cache
def _environment() -> Any:
    """With the settings and the helpers that templates on the hub are written for."""
    sandbox, extensions = require("jinja2.sandbox"), require("jinja2.ext")

    class GenerationTag(extensions.Extension):  # type: ignore[name-defined]
        """{% generation %} marks the assistant's text for training, and changes no output."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, extensions.loopcontrols]
    )
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table |= {"*": _multiply, "**": _power}
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _multiply(a: Any, b: Any) -> Any:
    for items, count in ((a, b), (b, a)):
        if isinstance(items, Sequence) and isinstance(count, int) and len(items) * count > _MAX_PRODUCT:
            _refuse("it makes too long a text")
    return a * b


def _power(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int) and a.bit_length() * b > _MAX_POWER_BITS:
        _refuse("it makes too large a number")
    return a**b


@contextmanager
def _limited(lines: int) -> Iterator[None]:
    """Stops the template's own code after so many lines."""

    def count(frame: Any, event: str, argument: Any) -> Callable[..., Any] | None:
        nonlocal lines
        if (lines := lines - 1) < 0:
            _refuse("it runs too long")
        return count if frame.f_code.co_filename == "<template>" else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)
