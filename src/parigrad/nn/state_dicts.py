"""What every `state_dict` and `load_state_dict` does, so that a write to an entry is either used or reported."""

from collections.abc import Mapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.writes import view_of
from parigrad.core.trees import check_state_dict


def snapshot(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: view_of(array.copy(), array) for name, array in arrays.items()}


def received(state: Any) -> dict[str, Any]:
    """Reads every array, so that one which is changed and then left out of the load is no lost write."""
    check_state_dict(state)
    return {name: x.copy() if isinstance(x, Array) else x for name, x in state.items()}
