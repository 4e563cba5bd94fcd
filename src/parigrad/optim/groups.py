"""Parameter groups and their settings, which a compiled step reads anew at each call and may itself set."""

import math
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import host_effect
from parigrad.core.errors import ArgumentError, DTypeError, TraceError
from parigrad.core.symbols import later
from parigrad.core.trees import Stateful
from parigrad.optim.schedules import Decay
from parigrad.tracing.context import Tracer, context, depend_on
from parigrad.tracing.tracked import MISSING

_NUMBERS = frozenset([float, int, bool])

# What each open trace has set so far, by the id of the dict. The dicts themselves change only when it runs.
_pending: weakref.WeakKeyDictionary[Tracer, dict[int, dict[str, Any]]] = weakref.WeakKeyDictionary()


def as_groups(parameters: Any) -> list[dict[str, Any]]:
    is_grouped = isinstance(parameters, list | tuple) and all(
        isinstance(x, Mapping) and "params" in x for x in parameters
    )
    groups = [dict(group) for group in parameters] if is_grouped else [{"params": parameters}]
    for group in groups:
        if not isinstance(group["params"], Mapping):
            try:
                group["params"] = dict(pair if isinstance(pair, tuple) else () for pair in group["params"])
            except (TypeError, ValueError):
                raise DTypeError(
                    "an optimizer needs named arrays, because gradients come by name. Pass model.parameters(), a dict, "
                    "or groups such as [{'params': a_dict, 'lr': 0.1}]."
                ) from None
    return groups


class Defaults(dict[str, Any]):
    """The optimizer's settings, for the groups that have none of their own."""

    replaced_schedule = False  # Whether one, here or in a group, gave way, or a function of the user's came in.


def is_varying(value: Any) -> bool:
    """Whether the setting is a schedule, or an array that the program may change in place."""
    return callable(value) or isinstance(value, Array)


def is_own_function(value: Any) -> bool:
    """Whether it is a schedule that cannot be stored."""
    return callable(value) and not isinstance(value, Decay)


def plain(value: Any) -> Any:
    """A setting in Python's own types, so that it gives the same bits before and after it is saved."""
    if type(value) in _NUMBERS or value is None or isinstance(value, str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if hasattr(value, "tolist"):
        values = np.asarray(value)
        return values.item() if values.size == 1 else tuple(values.tolist())
    return float(value)


def is_constant(value: Any) -> bool:
    """Whether it is one of Python's numbers, or a tuple of them."""
    return _NUMBERS.issuperset(map(type, value if type(value) is tuple else (value,)))


def is_below(value: Any, limit: float) -> bool:
    """Whether it is one number, from 0 up to and not at `limit`."""
    if type(value) in _NUMBERS:  # Each step checks every setting.
        return 0 <= value < limit
    if isinstance(value, Array):
        return value.size == 1 and 0 <= float(value) < limit
    if isinstance(value, int | float):  # With no conversion, which a symbol could not follow.
        return 0 <= value < limit
    try:
        return not isinstance(value, str | bytes) and 0 <= float(value) < limit
    except (TypeError, ValueError):
        return False


def _are_three_numbers(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 3 and all(isinstance(x, numbers.Real) for x in value)


_CHOICES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "adjust_lr_fn": (lambda x: x in (None, "original", "match_rms_adamw"), "None, 'original' or 'match_rms_adamw'"),
    "ns_coefficients": (_are_three_numbers, "three numbers"),
    "ns_steps": (lambda x: isinstance(x, numbers.Integral) and x in range(100), "an integer from 0 to 99"),
}


def check_setting(name: str, value: Any) -> None:
    if context.tracer is not None and isinstance(value, Array):
        raise TraceError(
            f"a compiled function cannot set an optimizer's {name} to an array. Set it before the call, which "
            "compiles nothing."
        )
    if name == "betas":
        try:
            first, second = value
        except (TypeError, ValueError):
            first = second = None
        if not (is_below(first, 1) and is_below(second, 1)):
            raise ArgumentError(
                f"betas must be two numbers from 0 up to, and not at, 1, such as (0.9, 0.999), not {value!r}."
            )
    elif name in _CHOICES:
        is_valid, wanted = _CHOICES[name]
        if not is_valid(value):
            raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")
    elif not (name == "lr" and callable(value)) and not is_below(value, math.inf):
        schedule = ", or a function of the step" if name == "lr" else ""
        raise ArgumentError(f"{name} must be a finite number of 0 or more{schedule}, not {value!r}.")


def present(entries: dict[str, Any]) -> dict[str, Any]:
    """With what this thread's trace has set."""
    if context.tracer is None:
        return entries
    merged = entries | _pending.get(context.tracer, {}).get(id(entries), {})
    return {name: value for name, value in merged.items() if value is not MISSING}


def store(entries: dict[str, Any], name: str, value: Any, defaults: Defaults) -> None:
    """Sets an entry, or drops it if the value is `MISSING`, in time for a step later in the same compiled call."""
    if context.tracer is not None:
        _pending.setdefault(context.tracer, {}).setdefault(id(entries), {})[name] = value

    current = later(value)

    def change() -> None:
        old, value = entries.get(name), current()
        is_same = old is value or (isinstance(old, Decay) and old == value)
        if name in defaults and not is_same and (is_varying(old) or is_own_function(value)):
            defaults.replaced_schedule = True
        if value is MISSING:
            entries.pop(name, None)
        else:
            entries[name] = value

    host_effect(change)


class ParameterGroup(Stateful, MutableMapping[str, Any]):
    """Shows every setting: the group's own if it has set one, and else the optimizer's."""

    def __init__(self, own: dict[str, Any], defaults: Defaults) -> None:
        self.own, self._defaults = own, defaults

    def _all(self) -> dict[str, Any]:
        own = present(self.own)
        return own | {name: value for name, value in present(self._defaults).items() if name not in own}

    def __getitem__(self, name: str) -> Any:
        depend_on(lambda: self._all().get(name))
        return self._all()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in present(self._defaults):
            check_setting(name, value)
        store(self.own, name, value, self._defaults)

    def __delitem__(self, name: str) -> None:
        if name not in self._all():
            raise KeyError(name)
        store(self.own, name, MISSING, self._defaults)

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __repr__(self) -> str:
        return repr(self._all())
