"""Reads from a function's bytecode which variables it uses, and how far into each it reaches."""

import bisect
import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

Scope: TypeAlias = Literal["global", "local", "import"]


class Accessor(NamedTuple):
    """`.key` or `[key]`."""

    is_attribute: bool
    key: Any


class AccessPath(NamedTuple):
    """A variable and the steps taken from it, as in `config.rates["beta"]`. Anything may happen to what it ends at."""

    scope: Scope  # A local name may be a parameter or a closure's cell. A relative import's name starts with dots.
    name: str
    steps: tuple[Accessor, ...] = ()


_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_USES_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_USES_ITEM = ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR")
_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")


class _Bytecode(NamedTuple):
    name: str
    value: Any


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> tuple[list[_Bytecode], list[int]]:
    """Also gives the offset of each in the code."""
    placed = list(_placed_instructions(code))
    return [each for _, each in placed], [offset for offset, _ in placed]


def _placed_instructions(code: CodeType) -> Iterator[tuple[int, _Bytecode]]:
    """In one form for every release of Python. The later ones have fused instructions, and variants of each."""
    for each in dis.get_instructions(code):
        name = each.opname
        if "_FAST" in name:
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            first = name.partition("_")[0] + "_FAST"
            second = "STORE_FAST" if name.endswith("_STORE_FAST") else "LOAD_FAST"
            yield from ((each.offset, x) for x in map(_Bytecode, (first, second), names))
        elif name == "BINARY_OP" and each.argrepr == "[]":
            yield each.offset, _Bytecode("BINARY_SUBSCR", None)
        elif name != "EXTENDED_ARG":
            yield each.offset, _Bytecode(name, each.argval)


def _start(code: CodeType, instructions: Sequence[_Bytecode], at: int) -> AccessPath | None:
    name, value = instructions[at]
    if name in _LOADS_GLOBAL or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return AccessPath("global", value)
    if name in _LOADS_CELL or (name in ("STORE_DEREF", "DELETE_DEREF") and value in code.co_freevars):
        return AccessPath("local", value)
    if name == "LOAD_FAST" and value not in code.co_cellvars + code.co_freevars:  # Else it only passes the cell on.
        return AccessPath("local", value)
    if name == "IMPORT_NAME":
        level, names = instructions[at - 2].value, instructions[at - 1].value
        return AccessPath("import", "." * level + value if names else value.partition(".")[0])
    if name == "IMPORT_FROM":  # The module stays on the stack for each name.
        module = next(n for n in reversed(range(at)) if instructions[n].name == "IMPORT_NAME")
        path = _start(code, instructions, module)
        assert path is not None
        return path._replace(
            steps=tuple(_imported(instructions[module : at + 1], bool(instructions[module - 1].value)))
        )
    return None


def _imported(statement: Sequence[_Bytecode], has_from: bool) -> Iterator[Accessor]:
    """`from a import b, c` takes one step for each name, and `import a.b.c as d` takes them all."""
    for name, value in statement[-1:] if has_from else statement:
        if name == "IMPORT_FROM":
            yield Accessor(True, value)


def _steps(instructions: Sequence[_Bytecode], at: int) -> tuple[list[Accessor], _Bytecode]:
    """The steps from `at` on, and the instruction that takes their result."""
    steps = []
    while True:
        name, value = instructions[at]
        if name in _USES_ATTRIBUTE:
            steps.append(Accessor(True, value))
        elif name in _LOADS_CONSTANT and instructions[at + 1].name in _USES_ITEM and type(value) in (int, str):
            steps.append(Accessor(False, value))
            at += 1
        else:
            return steps, instructions[at]
        if instructions[at].name.startswith(("STORE_", "DELETE_")):
            return steps, instructions[at]
        at += 1


def _looked_up(instructions: Sequence[_Bytecode], at: int, user: _Bytecode) -> str | None:
    """The name in `hasattr(path, "name")` or `getattr(path, "name", default)`, for the path that starts at `at`."""
    before = [each for each in instructions[max(at - 2, 0) : at] if each.name != "PUSH_NULL"][-1:]
    if before not in ([("LOAD_GLOBAL", "getattr")], [("LOAD_GLOBAL", "hasattr")]) or type(user.value) is not str:
        return None
    end = next(place for place in range(at, len(instructions)) if instructions[place] is user)
    after = [each.name for each in instructions[end + 1 : end + 3]]
    after = after[1:] if after[0] in (*_LOADS_CONSTANT, "LOAD_FAST") else after
    return user.value if user.name == "LOAD_CONST" and after[0] in ("PRECALL", "CALL") else None


def _written_paths(code: CodeType) -> Iterator[tuple[AccessPath, str | None]]:
    """Each path, with the local name that it is assigned to, if any. Nested functions count as part of this one."""
    instructions = _instructions(code)[0]
    for at, (name, _) in enumerate(instructions):
        if (path := _start(code, instructions, at)) is None:
            continue
        if name.startswith(("STORE_", "DELETE_")):
            yield path, None
            continue
        steps, user = _steps(instructions, at + 1)
        if user.name == "LOAD_SUPER_ATTR":  # The method that it finds gets `self`, and is followed in its turn.
            continue
        if (attribute := _looked_up(instructions, at, user)) is not None:
            steps.append(Accessor(True, attribute))
        if not (name.startswith("IMPORT_") and user.name in ("IMPORT_FROM", "SWAP")):
            is_named = user.name in ("STORE_FAST", "STORE_DEREF") and user.value not in code.co_freevars
            yield path._replace(steps=(*path.steps, *steps)), user.value if is_named else None
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from ((x, None) for x in paths_in(nested) if x.scope != "local" or x.name in nested.co_freevars)


@functools.lru_cache(4096)
def paths_in(code: CodeType) -> tuple[AccessPath, ...]:
    """After `settings = self.settings`, the use `settings.rate` counts as `self.settings.rate`."""
    written = list(_written_paths(code))
    aliases = {alias for _, alias in written}
    sources: dict[str, list[AccessPath]] = {}
    uses = []
    for path, alias in written:
        if alias is None or (path.scope == "local" and path.name in aliases):  # `node = node.next` has no end.
            uses.append(path)
        else:
            sources.setdefault(alias, []).append(path)
    aliased = [
        source._replace(steps=source.steps + use.steps)
        for use in uses
        if use.scope == "local"
        for source in sources.get(use.name, ())
    ]
    return tuple(dict.fromkeys(uses + aliased))


def steps_from(code: CodeType, offset: int, name: str) -> list[tuple[Accessor, ...]]:
    """Where the code goes on from the attribute that the instruction at `offset` loads. No steps means anywhere."""
    instructions, offsets = _instructions(code)
    at = bisect.bisect_right(offsets, offset) - 1  # In code that runs often, it may lie in the instruction's cache.
    if instructions[at] not in (("LOAD_ATTR", name), ("LOAD_METHOD", name)):
        return [()]
    steps, user = _steps(instructions, at + 1)
    if user.name not in ("STORE_FAST", "STORE_DEREF") or user.value in code.co_freevars:
        return [tuple(steps)]
    return [(*steps, *use.steps) for use in paths_in(code) if use[:2] == ("local", user.value)]
