"""Finds each parameter's gradient, when the gradients may be named by a larger model than the parameters were.

The answer must survive clipping, scaling, copying and compiled calls, so it rests on the dict's keys and not on its
arrays. They are read as the names of whichever module, of those that hold the parameters, accounts for most of them.
"""

from collections.abc import Mapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError
from parigrad.core.namings import namings_with

NAMING = (
    "Name parameters as the differentiated model does, as in "
    "{name: x for name, x in model.named_parameters() if name.startswith('head.')}."
)


def matched(parameters: dict[str, Array], grads: Mapping[str, Any]) -> Mapping[str, Any]:
    """The gradients under the parameters' names. Those of another model, such as a copy, go by name alone."""
    models = [naming.arrays() for naming in namings_with(parameters.values())]
    if not models:
        return grads
    strings = set(map(id, grads))

    def fit(model: Mapping[str, Any]) -> tuple[int, int]:
        """Among equals, it is the module whose own string objects the keys are."""
        return len(model.keys() & grads.keys()), len(strings.intersection(map(id, model)))

    fits = [(fit(model), model) for model in (parameters, *models)]
    best = max(found for found, _ in fits)
    readings = [(model, _keys_in(model, parameters, grads)) for found, model in fits if found == best]
    by_name = {name: name for name in parameters if name in grads}
    if any(keys == by_name for _, keys in readings):
        rivals = [model for model, keys in readings if keys and keys != by_name and _is_whole(model, grads)]
        if rivals and not _is_whole(parameters, grads):
            raise _mismatch(parameters, grads)
        if not best[1]:
            _refuse_longer_names(parameters, grads, [model for model, _ in readings])
        return grads
    # Like layers have like names, and a compiled call could not tell one part's gradients from its sibling's.
    model, keys = readings[0]
    holds_all = set(map(id, parameters.values())) <= set(map(id, model.values()))
    if not (keys and holds_all) or any(other != keys for _, other in readings):
        raise _mismatch(parameters, grads)
    return {name: grads[key] for name, key in keys.items()}


def _keys_in(model: Mapping[str, Any], parameters: dict[str, Array], grads: Mapping[str, Any]) -> dict[str, str]:
    """The key of each parameter's gradient, if the keys are this model's names."""
    names = {id(array): name for name, array in model.items()}
    keys = {name: names.get(id(array), None if name in model else name) for name, array in parameters.items()}
    return {name: key for name, key in keys.items() if key is not None and key in grads}


def _is_whole(model: Mapping[str, Any], grads: Mapping[str, Any]) -> bool:
    """Whether there is just one gradient for each of its arrays, of that array's shape."""
    return model.keys() == grads.keys() and all(
        not (isinstance(x, Array) and isinstance(grads[name], Array)) or x._node.shape == grads[name].shape
        for name, x in model.items()
    )


def _refuse_longer_names(parameters: dict[str, Array], grads: Mapping[str, Any], models: list[Any]) -> None:
    """A layer's parameters, given the gradients of a copy of the whole model, which says nothing of whose they are."""
    for key in set(grads).difference(*models):
        parts = str(key).split(".")
        for name in (".".join(parts[start:]) for start in range(1, len(parts))):
            if name in parameters and grads[key] is not None:
                raise ArgumentError(f"the gradient {key!r} may or may not be that of the parameter {name!r}. {NAMING}")


def _mismatch(parameters: dict[str, Array], grads: Mapping[str, Any]) -> ArgumentError:
    return ArgumentError(
        f"the gradients {list(grads)[:3]} come from another part of the model than the parameters "
        f"{list(parameters)[:3]}. Differentiate a module that holds all of those parameters, and pass an entry for "
        f"each of its own, or None. {NAMING}"
    )
