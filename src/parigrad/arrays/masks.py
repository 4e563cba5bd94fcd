"""Sizes that depend on values, and where a mask is true. Only the count is read; the positions stay on the device."""

from typing import Any

import numpy as np

from parigrad.arrays.scopes import active
from parigrad.core.dtypes import int64, is_float
from parigrad.core.errors import TraceError
from parigrad.graph.op import Node
from parigrad.library.loop.guarded import recording
from parigrad.library.sort.op import ARGSORT
from parigrad.ops.elementwise import FLOOR_DIVIDE, REMAINDER
from parigrad.runtime.evaluate import read


def flat_numbers(values: np.ndarray) -> list[Any]:
    return (values.astype(np.float64) if is_float(values.dtype) else values).ravel().tolist()


def read_sizes(name: str, node: Node) -> list[Any]:
    """The values on which the shape of the result of `name` depends. Under `compile` the plan is split here."""
    try:
        if active.tracer is None or recording.is_guarded:  # A branch that is not taken must not run.
            return flat_numbers(read(node))
        return active.tracer.read_sizes(node)
    except TraceError as error:
        raise TraceError(
            f"{name}: the shape of the result depends on the values, which are not known under vmap, scan, cond, "
            "while_loop, capture or Graph. Keep the shape fixed, for example with pg.where or pg.topk, or make this "
            "call outside."
        ) from error


def read_extent(name: str, extent: Node) -> int:
    return read_sizes(name, extent)[0]


def true_positions(name: str, mask: Node) -> Node:
    """The flat positions at which a bool mask is true, in order."""
    flat = mask.reshape((mask.size,))
    count = read_extent(name, flat.astype(int64).sum())
    return ARGSORT(flat, axis=0, descending=True).slice(0, 0, count)


def true_coordinates(name: str, mask: Node) -> list[Node]:
    """The same places, as one index array for each axis."""
    rest, coordinates = true_positions(name, mask), []
    for extent in reversed(mask.shape[1:]):
        coordinates.append(REMAINDER(rest, extent))
        rest = FLOOR_DIVIDE(rest, extent)
    return [rest, *reversed(coordinates)]
