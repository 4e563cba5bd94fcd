"""Parameter groups and their settings, which a compiled step reads anew at each call and may itself set."""

import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import MISSING, Tracer, active, depend_on, host_effect
from parigrad.core.errors import ArgumentError, DTypeError, TraceError
from parigrad.core.trees import Stateful

NAMING = (
    "Name parameters as the differentiated model does, as in "
    "{name: x for name, x in model.named_parameters() if name.startswith('head.')}."
)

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


def warn_of_short_names(parameters: Mapping[str, Any], grads: Mapping[str, Any]) -> None:
    """A submodule's `parameters()` lack the prefix that its gradients have, so they would quietly never train."""
    for name in parameters:
        if name not in grads:
            for longer in grads:
                if longer not in parameters and str(longer).endswith(f".{name}"):
                    warnings.warn(f"{name!r} has no gradient, though {longer!r} has one. {NAMING}", stacklevel=3)
                    return


def is_below(value: Any, limit: float) -> bool:
    """Whether it is one number, from 0 up to and not at `limit`."""
    if isinstance(value, Array):
        return value.size == 1 and 0 <= float(value) < limit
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
    if active.tracer is not None and isinstance(value, Array):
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
    if active.tracer is None:
        return entries
    merged = entries | _pending.get(active.tracer, {}).get(id(entries), {})
    return {name: value for name, value in merged.items() if value is not MISSING}


def store(entries: dict[str, Any], name: str, value: Any) -> None:
    """Sets an entry, or drops it if the value is `MISSING`, in time for a step later in the same compiled call."""
    if active.tracer is not None:
        _pending.setdefault(active.tracer, {}).setdefault(id(entries), {})[name] = value
    host_effect(lambda: entries.pop(name, None) if value is MISSING else entries.update({name: value}))


class Group(Stateful, MutableMapping[str, Any]):
    """Shows every setting: the group's own if it has set one, and else the optimizer's."""

    def __init__(self, own: dict[str, Any], defaults: dict[str, Any]) -> None:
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
        store(self.own, name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self._all():
            raise KeyError(name)
        store(self.own, name, MISSING)

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __repr__(self) -> str:
        return repr(self._all())
