"""Warping images by a grid of points."""

from collections.abc import Sequence

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, wide_operands
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_integers
from parigrad.ops.grid_sample import GRID_SAMPLE, PADDINGS, TAPS
from parigrad.ops.sources import iota


def grid_sample(
    x: Array, grid: Array, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Array:
    """Samples [batch, channels, *pixels] at [batch, *points, axes]. A point is (x, y) or (x, y, z), from -1 to 1."""
    for name, given, known in (("mode", mode, TAPS), ("padding_mode", padding_mode, PADDINGS)):
        if given not in known:
            raise ArgumentError(f"grid_sample: the {name} {given!r} is unknown. Use one of: {', '.join(known)}.")
    (image, points), dtype = wide_operands(x, grid, floating=True)
    result = GRID_SAMPLE(image, points, mode=mode, padding=padding_mode, align_corners=bool(align_corners))
    return Array(result.astype(dtype))


def affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """The grid by which the matrices [batch, axes, axes + 1] warp images to the `size` [batch, channels, *pixels]."""
    node, shape = as_float(theta), as_integers(size, "affine_grid's size")
    rank = len(shape) - 2
    if rank < 1 or node.shape != (shape[0], rank, rank + 1) or any(n < 0 for n in shape):
        raise ShapeError(
            f"affine_grid: theta is {node.shape} and size is {shape}. Give [batch, 2, 3] and (batch, channels, height, "
            "width), or [batch, 3, 4] and a size with a depth too."
        )
    columns = [node.wide().slice(2, n, 1).reshape((shape[0], *[1] * rank, rank)) for n in range(rank + 1)]
    grid = columns[-1]
    for n, extent in enumerate(shape[:1:-1]):
        steps = (iota(extent, node.device) * 2 - (extent - 1)).astype(grid.dtype)
        places = steps / (extent - 1 if align_corners and extent != 1 else extent)
        grid = grid + columns[n] * places.reshape((extent, *[1] * (n + 1)))
    return Array(grid.astype(node.dtype))
