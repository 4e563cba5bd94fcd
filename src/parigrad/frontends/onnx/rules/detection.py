"""The ops of object detectors."""

import math
from typing import Literal

from parigrad.arrays.array import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.frontends.onnx.values import as_scalar


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: Flag = 0,
) -> Array:
    """Each round picks the best box that is left in each class of each image, and drops those that overlap it."""
    count = scores.shape[2]
    if most is None or scores.size == 0:
        return pg.zeros((0, 3), pg.int64)
    first, second = (pg.stop_gradient(boxes)[..., part] for part in (slice(2), slice(2, 4)))
    if center_point_box:
        starts, ends = first - second / 2, first + second / 2
    else:
        starts, ends = pg.minimum(first, second), pg.maximum(first, second)
    edges = [each[:, None, :, axis] for each in (starts, ends) for axis in (0, 1)]
    scores, limit = pg.stop_gradient(scores), 0 if iou_threshold is None else iou_threshold.reshape(())

    def area(top: Array, left: Array, bottom: Array, right: Array) -> Array:
        return pg.maximum(bottom - top, 0) * pg.maximum(right - left, 0)

    def pick(state: tuple[Array, ...]) -> tuple[Array, ...]:
        number, left, rounds = state
        highest = pg.max(pg.where(left, scores, -math.inf), 2, keepdims=True)
        best = pg.argmax(left & (scores == highest), 2, keepdims=True)
        chosen = [pg.take_along_axis(edge, best, 2) for edge in edges]
        shared = area(*map(pg.maximum, edges[:2], chosen[:2]), *map(pg.minimum, edges[2:], chosen[2:]))
        overlaps, is_best = shared / (area(*edges) + area(*chosen) - shared) > limit, pg.arange(count) == best
        return number + 1, left & ~overlaps & ~is_best, pg.where(left & is_best, number, rounds)

    candidates = scores == scores if score_threshold is None else scores > score_threshold.reshape(())
    start = pg.zeros((), pg.int32), candidates, pg.full(scores.shape, count, pg.int32)
    rounds = pg.while_loop(lambda state: (state[0] < most.reshape(())) & pg.any(state[1]), pick, start)[2]
    order = pg.argsort(rounds, 2)
    images, classes, ranks = pg.nonzero(pg.take_along_axis(rounds, order, 2) < count)
    return pg.stack([images, classes, order[images, classes, ranks]], 1)


def _roi_taps(start: Array, length: Array, bins: int, samples: int, extent: int) -> tuple[Array, Array, Array]:
    """Places and weights along one axis, as [regions, bins, samples, 2], and how many samples a region's bins have."""
    start, size = start[:, None, None, None], length[:, None, None, None] / bins
    counts = pg.full_like(size, samples) if samples > 0 else pg.maximum(pg.ceil(size), 0)
    if samples <= 0:
        samples = max(as_scalar(pg.max(counts).astype(pg.int64)), 1)
    steps = pg.arange(samples)[:, None]
    points = start + pg.arange(bins)[:, None, None] * size + (steps + 0.5) * size / pg.maximum(counts, 1)
    inside, points = (points >= -1) & (points <= extent) & (steps < counts), pg.clip(points, 0, extent - 1)
    low, sides = pg.floor(points), pg.arange(2)
    weights = pg.where(inside, pg.where(sides == 1, points - low, 1 - (points - low)), 0)
    return pg.clip(low.astype(pg.int64) + sides, 0, extent - 1), weights, counts


@rule("RoiAlign")
def roi_align(
    x: Array,
    regions: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int,
) -> Array:
    """As in ONNX's tests and ONNX Runtime, `max` takes the largest weighted pixel, and not the largest sample."""
    if regions.shape[0] == 0:
        return pg.zeros((0, x.shape[1], output_height, output_width), x.dtype)
    is_centered = version >= 16 and coordinate_transformation_mode != "output_half_pixel"
    corners = regions.astype(widened(x.dtype)) * spatial_scale - (0.5 if is_centered else 0)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if is_centered else pg.maximum(lengths, 1)
    down = _roi_taps(corners[:, 1], lengths[:, 1], output_height, sampling_ratio, x.shape[2])
    across = _roi_taps(corners[:, 0], lengths[:, 0], output_width, sampling_ratio, x.shape[3])
    # [regions, rows of bins, samples, 2, columns of bins, samples, 2]
    rows, row_weights, row_counts = (each[..., None, None, None] for each in down)
    columns, column_weights, column_counts = (each[:, None, None, None] for each in across)
    pixels = pg.moveaxis(x, 1, -1)[images.reshape((-1, *[1] * 6)), rows, columns]
    terms, axes = pixels * (row_weights * column_weights)[..., None], (2, 3, 5, 6)
    if mode == "avg":
        pooled = pg.sum(terms, axes) / pg.maximum(row_counts * column_counts, 1).reshape((-1, 1, 1, 1))
    else:
        is_sample = pg.arange(rows.shape[2]).reshape((-1, 1, 1, 1, 1)) < pg.maximum(row_counts, 1)
        is_sample = is_sample & (pg.arange(columns.shape[5])[:, None] < pg.maximum(column_counts, 1))
        pooled = pg.max(pg.where(is_sample[..., None], terms, -math.inf), axes)
    return pg.moveaxis(pooled, -1, 1).astype(x.dtype)
