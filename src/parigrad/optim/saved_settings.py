"""An optimizer's settings as an entry of its state dict, and which of them loading brings back."""

from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.core.errors import ArgumentError
from parigrad.optim.groups import Defaults, check_setting, is_own_function, is_varying, plain
from parigrad.optim.schedules import Decay

_FUNCTION = "function"  # Stands for a schedule of the user's own, which is code.


def as_json_array(value: Any) -> Array:
    import json

    return asarray(np.frombuffer(json.dumps(value).encode(), np.uint8), device="cpu")


def from_json_array(array: Any) -> Any:
    import json

    return json.loads(np.asarray(array).astype(np.uint8).tobytes())


def saved(defaults: Defaults, groups: list[dict[str, Any]]) -> Array:
    def encoded(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: _encoded(entries[name]) for name in defaults if name in entries}

    return as_json_array(
        {
            "defaults": encoded(defaults),
            "groups": [{"params": list(map(str, x["params"])), "settings": encoded(x)} for x in groups],
            "replaced_schedule": defaults.replaced_schedule,
        }
    )


def _encoded(value: Any) -> Any:
    return vars(value) if isinstance(value, Decay) else _FUNCTION if callable(value) else plain(value)


def restored(array: Any, defaults: Defaults, groups: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """The settings that the defaults and then each group are to have, and whether a schedule has been replaced."""
    try:
        record = from_json_array(array)
        sources: list[Any] = [record["defaults"], *_counterparts(record["groups"], groups)]
        if record["defaults"].keys() != defaults.keys():  # Another kind of optimizer's numbers mean other things.
            sources = [None] * len(sources)
        replaced = bool(record["replaced_schedule"])
        tables = [{name: x[name] for name in defaults if name in x} for x in (defaults, *groups)]
        merged = [
            x if source is None else _merged(x, source, replaced) for x, source in zip(tables, sources, strict=True)
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ArgumentError(
            f"load_state_dict: the entry 'settings' is damaged ({error}). Remove it to keep the present settings."
        ) from None
    for source, table in zip(sources, merged, strict=True):
        if replaced and source and source.get("lr") == _FUNCTION and not is_own_function((merged[0] | table)["lr"]):
            raise ArgumentError(
                "load_state_dict: the saved run had replaced its lr by a function, which is not stored. Set lr to that "
                "function before loading. To go on with another rate, set that after loading."
            )
    return merged, replaced


def _counterparts(saved_groups: list[Any], groups: list[dict[str, Any]]) -> list[dict[str, Any] | None]:
    """The settings of the saved group with the same parameters as each, apart from any that are now frozen."""
    names = [frozenset(map(str, group["params"])) for group in groups]
    everything = frozenset().union(*names)
    settings = {everything.intersection(group["params"]): group["settings"] for group in saved_groups}
    return [settings.get(own) if own else None for own in names]


def _merged(present: dict[str, Any], source: dict[str, Any], replaced: bool) -> dict[str, Any]:
    """A schedule belongs to the program that loads, unless the saved run had put something else in place of its own."""
    merged = {name: value for name, value in present.items() if is_varying(value) and not replaced}
    for name, value in source.items():
        if value != _FUNCTION:
            value = Decay(**value) if isinstance(value, dict) else plain(value)
            check_setting(name, value)
            merged.setdefault(name, value)
        elif name in present:
            merged[name] = present[name]
    return merged
