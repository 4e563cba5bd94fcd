"""Writes docs/reference.md from the public names, with their signatures and docstrings."""

import inspect
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

import parigrad as pg

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
# Each namespace, and the page that explains it.
NAMESPACES = {
    "pg": "arrays.md",
    "pg.linalg": "arrays.md#linear-algebra",
    "pg.fft": "arrays.md#array-api-conformance",
    "pg.random": "arrays.md#random-numbers",
    "pg.tree": "transforms.md#pytrees",
    "pg.nn": "modules.md",
    "pg.nn.functional": "layers.md",
    "pg.nn.init": "modules.md",
    "pg.optim": "modules.md",
    "pg.models": "pretrained.md",
    "pg.distributed": "distributed.md",
    "pg.testing": "parity.md",
}
HEAD = """\
# API reference

Every public name, with `import parigrad as pg`. A function without a description does what its namesake does in the
Array API standard or NumPy, and a layer what it does in PyTorch. `help(name)` adds the types.

`python scripts/reference_page.py` generates this page from the source.
"""


def _default(value: Any) -> str:
    if isinstance(value, np.dtype):
        return value.name
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else repr(value)


class _Shown(str):
    __repr__ = str.__str__


def signature(function: Any) -> str:
    parameters = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else _Shown(_default(x.default)))
        for x in inspect.signature(function).parameters.values()
        if x.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("parigrad")


def entry(name: str, thing: Any, depth: int = 0) -> str:
    has_call = callable(thing) and not (inspect.isclass(thing) and issubclass(thing, Exception | pg.Array))
    described = has_call or isinstance(thing, property | type)
    words = " ".join((thing.__doc__ or "").split()) if described else ""
    words = "" if words.startswith((f"{name}(", "Alias for field")) else words  # Python made it up.
    return f"{'  ' * depth}- `{name}{signature(thing) if has_call else ''}`{f': {words}' if words else ''}"


def members(kind: type) -> Iterator[str]:
    """Without what a public base class already lists."""
    public = [getattr(space, name) for space in (pg, pg.nn, pg.optim) for name in space.__all__]
    bases = [base for base in kind.__mro__ if base is kind or (is_ours(base) and not any(base is x for x in public))]
    found = {name: x for base in reversed(bases) for name, x in vars(base).items() if not name.startswith("_")}
    for name, member in sorted(found.items()):
        member = getattr(member, "__func__", member)
        if inspect.isfunction(member) or isinstance(member, property):
            yield entry(name, member, depth=1)


def section(path: str, explanation: str) -> Iterator[str]:
    space = reduce(getattr, path.split(".")[1:], pg)
    things = {name: getattr(space, name) for name in sorted(space.__all__, key=lambda name: (name.lower(), name))}
    values = [name for name, x in things.items() if not callable(x) and not inspect.ismodule(x)]
    yield f"\n## `{path}`\n\nSee [the manual]({explanation}).\n"
    if values:
        yield f"- Values: {', '.join(f'`{name}`' for name in values)}"
    for name, thing in things.items():
        if callable(thing):
            yield entry(name, thing)
            yield from members(thing) if inspect.isclass(thing) else ()


def page() -> str:
    return HEAD + "\n".join(line for pair in NAMESPACES.items() for line in section(*pair)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
