"""Where a mask is true. The count is read from the device, since a shape depends on it; the rest stays there."""

from parigrad.core.dtypes import int64
from parigrad.core.errors import TraceError
from parigrad.graph.op import Node
from parigrad.library.sort.op import ARGSORT
from parigrad.ops.elementwise import FLOOR_DIVIDE, REMAINDER
from parigrad.runtime.evaluate import read


def read_extent(name: str, extent: Node) -> int:
    """The value of a scalar on which the shape of the result of `name` depends."""
    try:
        return int(read(extent))
    except TraceError as error:
        raise TraceError(
            f"{name}: the shape of the result depends on the values, which are not known under compile, vmap, scan "
            "or Graph. Keep the shape fixed, for example with pg.where or pg.topk, or make this call outside."
        ) from error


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
