"""An array as equal flat shards, one for each rank. Zeros fill up the last."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.shapes import Shape, ceil_div
from parigrad.distributed import world
from parigrad.distributed.collectives import in_buckets
from parigrad.ops.views import concat


def shard_shape(whole: Shape) -> Shape:
    return (ceil_div(math.prod(whole), world.world_size()),)


def _local_span(size: int) -> tuple[int, int, int]:
    """Where this rank's shard starts, how many elements it takes, and how many zeros follow them."""
    (length,) = shard_shape((size,))
    start = min(world.rank() * length, size)
    taken = min(length, size - start)
    return start, taken, length - taken


def local_shard(x: Array) -> Array:
    flat, (start, taken, padding) = x._value.reshape((x.size,)), _local_span(x.size)
    if not taken:
        return Array(flat.filled(0, (padding,)))
    part = flat.slice(0, start, taken)
    return Array(concat([part, flat.filled(0, (padding,))], axis=0) if padding else part)


def local_shard_values(values: np.ndarray) -> np.ndarray:
    start, taken, padding = _local_span(values.size)
    return np.concatenate([values.reshape(-1)[start : start + taken], np.zeros(padding, values.dtype)])


def unsharded(purpose: str, parts: Mapping[str, Array], shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Array]]:
    for name, joined in in_buckets("all_gather", purpose, parts):
        yield name, Array(joined._value.slice(0, 0, math.prod(shapes[name])).reshape(shapes[name]))
    yield from ((name, part.reshape(shapes[name])) for name, part in parts.items() if not part.size)
