"""Writes out, for one variant, what a call's signature and `Guards.resolve` check."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import device_among
from parigrad.arrays.scopes import active
from parigrad.core.modes import modes
from parigrad.core.trees import parts_of
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.fast_path.source import FunctionSource
from parigrad.tracing.foreign_arrays import converted
from parigrad.tracing.guards import ANYTHING, Guards
from parigrad.tracing.state.values import INLINE_CHECKS, is_foreign_array
from parigrad.tracing.tracked import attribute_changes

_MAX_PAIRWISE = 4


def has_plain_arguments(call: CallArguments) -> bool:
    """Whether `unpack_arguments` can take them apart: only built-in containers, and no arrays but ours and NumPy's."""
    pending: list[Any] = [call.tree]
    for structure in pending:
        if structure is not None:
            if structure[0] not in (tuple, list, dict):
                return False
            pending += structure[2]
    foreign = [id(leaf) for leaf in call.given if is_foreign_array(type(leaf))]
    return len(set(foreign)) == len(foreign) and all(
        (type(leaf) is np.ndarray and value is not leaf) or not (is_foreign_array(type(leaf)) or parts_of(leaf))
        for leaf, value in zip(call.given, call.values[1:], strict=True)
    )


def unpack_arguments(source: FunctionSource, call: CallArguments) -> list[str]:
    """From `args` and `kwargs`. Gives the names of the call's values."""
    leaves: list[str] = []

    def unpack(name: str, structure: Any, has_its_type: bool = False) -> None:
        if structure is None:
            leaves.append(name)
            return
        kind, keys, children = structure
        if not has_its_type:
            source.miss_if(f"type({name}) is not {source.constant(kind)}")
        if not children:
            source.miss_if(name)
            return
        source.miss_if(f"tuple({name}) != {source.constant(keys)}" if keys else f"len({name}) != {len(children)}")
        names = [source.new_local() for _ in children]
        source.line(f"{', '.join(names)}, = {name}{'.values()' if keys else ''}")
        for each in zip(names, children, strict=True):
            unpack(*each)

    for name, structure in zip(("args", "kwargs"), call.tree[2], strict=True):  # type: ignore[index]
        unpack(name, structure, has_its_type=True)
    _check_types(source, leaves, call.given)
    source.miss_if(f"{source.constant(active)}.scope is not None")
    _convert(source, leaves, call)
    return [source.constant(call.values[0]), *leaves]


def _convert(source: FunctionSource, leaves: list[str], call: CallArguments) -> None:
    foreign = {name: x for name, x in zip(leaves, call.given, strict=True) if type(x) is np.ndarray}
    if foreign:
        source.miss_if(*(f"{name}.shape != {source.constant(x.shape)}" for name, x in foreign.items()))
        _check_distinct(source, list(foreign))
        device = source.assign(source.call(device_among, *leaves))
        for name in foreign:
            source.line(f"{name} = {source.call(converted, name, device)}")
            source.miss_if(f"type({name}) is not {source.constant(Array)}")


def unpack_call(source: FunctionSource, call: CallArguments) -> list[str]:
    """From `call`, for any other arguments. Gives the names of its values."""
    source.miss_if(f"call.tree != {source.constant(call.tree)}")
    names = [source.new_local() for _ in call.values]
    source.line(f"{', '.join(names)}, = call.values")
    _check_types(source, names[1:], call.values[1:])
    return names


def _check_types(source: FunctionSource, names: Sequence[str], leaves: Sequence[Any]) -> None:
    """Guards check the rest of a leaf that is no array."""
    source.miss_if(*(f"type({x}) is not {source.constant(type(y))}" for x, y in zip(names, leaves, strict=True)))


def check_modes(source: FunctionSource) -> None:
    names = "device", "autocast", "matmul_precision", "exact"
    for name, _ in zip(names, modes.signature(), strict=True):
        differs = "!=" if type(value := getattr(modes, name)) is str else "is not"
        source.miss_if(f"{source.constant(modes)}.{name} {differs} {source.constant(value)}")


def check_node(source: FunctionSource, array: str, expected: tuple[Any, ...]) -> str:
    """Gives the name of the array's node."""
    node = source.assign(f"{array}._node")
    shape, dtype, device = map(source.constant, expected)
    source.miss_if(f"{node}.shape != {shape}", f"{node}.dtype is not {dtype}", f"{node}.device is not {device}")
    return node


def check_state(source: FunctionSource, guards: Guards, call: list[str]) -> list[str]:
    """The Python state that the function read. Gives the names of the values that the guards number."""
    values = [f"[{', '.join(call)}]", *map(source.constant, guards.roots)]
    aliases = {0}  # The call itself, whose items have names already.
    with source.block("try"):
        source.line("pass")
        for parent, get, expected, holds in guards.volatile:
            if parent == 0 and holds is ANYTHING.holds and get(probe := [None]) is probe:
                aliases.add(len(values))
                values.append(values[0])
                continue
            is_item = parent in aliases and type(get) is operator.itemgetter
            values.append(value := get(call) if is_item else source.assign(_got(source, get, values[parent])))
            if holds is not ANYTHING.holds:
                template = INLINE_CHECKS.get(holds, "{value} is {expected} or {holds}({value}, {expected})")
                test = template.format(value=value, expected=source.constant(expected), holds=source.constant(holds))
                source.miss_if(f"not ({test})")
    source.line("except Exception: return MISS")
    if guards.has_owners:
        name = source.constant(guards)
        source.miss_if(f"{name}.changes != {source.call(attribute_changes)} and not {name}.attributes_hold()")
    return values


def _got(source: FunctionSource, get: Callable[[Any], Any], parent: str) -> str:
    if type(get) is operator.itemgetter and len(keys := get.__reduce__()[1]) == 1:
        return f"{parent}[{source.constant(keys[0])}]"
    if type(get) is operator.attrgetter and len(keys := get.__reduce__()[1]) == 1 and keys[0].startswith("__"):
        return f"{parent}.{keys[0]}"
    if type(get) is functools.partial and not get.keywords:
        return source.call(get.func, *map(source.constant, get.args), parent)
    return source.call(get, parent)


def find_arrays(
    source: FunctionSource, guards: Guards, call: list[str], values: list[str], pinned: Container[int]
) -> dict[int, str]:
    """The names of the lifted arrays that are not pinned, by their numbers."""
    arrays, is_open = {}, set(guards.open)
    for number, reference in enumerate(guards.references):
        if number not in is_open and number not in pinned:
            arrays[number] = source.assign(source.call(reference))
            source.miss_if(f"{arrays[number]} is None")
    for names, places in ((call, guards.arguments), (values, guards.followed)):
        for number, place in places:
            if arrays.setdefault(number, names[place]) != names[place]:
                source.miss_if(f"{names[place]} is not {arrays[number]}")
    others = [arrays[number] for number in guards.open]
    _check_distinct(source, others)
    if guards.fixed_ids:
        source.miss_if(*(f"id({name}) in {source.constant(guards.fixed_ids)}" for name in others))
    return arrays


def _check_distinct(source: FunctionSource, names: list[str]) -> None:
    if len(names) <= _MAX_PAIRWISE:
        source.miss_if(*(f"{name} is {other}" for count, name in enumerate(names) for other in names[:count]))
    else:
        source.miss_if(f"len({{{', '.join(f'id({name})' for name in names)}}}) != {len(names)}")


def check_numbers(source: FunctionSource, guards: Guards, arrays: str, values: list[str]) -> None:
    """The last check, since one of run-time sizes counts the call."""
    if guards.sizes is not None:
        holds = source.call(guards.sizes_hold, source.constant(guards.sizes), arrays, f"[{', '.join(values)}]")
        source.miss_if(f"not {holds}")
    elif guards.formulas is not None:
        numbers = ", ".join(values[place] for place in guards.numbers)
        source.miss_if(f"not {source.call(guards.formulas.update, f'[{numbers}]')}")
