"""Rules for pooling, and for its backward ops."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.derivatives import derivative_of, pulled_back
from parigrad.frontends.torch.aten.table import Rule, cast, filled, for_each, rule
from parigrad.nn import functional as F


def _pooling(name: str, axes: int, **fixed: Any) -> Rule:
    function = getattr(F, f"{name}{axes}d")
    return lambda x, *options: function(x, *(for_each(axes, option) for option in options), **fixed)


def _adaptive_average_backward(axes: int) -> Rule:
    pool = _pooling("adaptive_avg_pool", axes)
    return lambda grad, x: pulled_back(lambda x: pool(x, grad.shape[-axes:]), grad, x)[0]


def _joined(x: Array, axes: int) -> Array:
    return x.reshape((*x.shape[:-axes], math.prod(x.shape[-axes:])))


def _to_winners(axes: int) -> Rule:
    def backward(grad: Array, x: Array, *others: Any) -> Array:
        """The last argument has each window's winner."""
        planes, winners = _joined(pg.zeros(x.shape, grad.dtype), axes), _joined(others[-1], axes)
        return pg.scatter_add_along_axis(planes, winners, _joined(grad, axes), -1).reshape(x.shape)

    return backward


def fractional_max_pool(x: Array, kernel: list[int], size: list[int], samples: Array) -> tuple[Array, Array]:
    """`samples` has a random number for each plane and axis, which says where the windows start."""
    axes = len(size)
    planes, ones = x.shape[:-axes], [1] * axes
    samples = samples.reshape((*planes, 1, axes))
    samples, places = samples[..., ::-1] if axes == 2 else samples, pg.zeros((), pg.int64)
    for axis, (extent, taps, count) in enumerate(zip(x.shape[-axes:], kernel, size, strict=True)):
        shift, windows = cast(samples[..., axis], widened(x.dtype)), pg.arange(count)
        step = filled((), extent - taps, shift.dtype) / max(count - 1, 1)
        starts = ((windows + shift) * step).astype(pg.int64) - (shift * step).astype(pg.int64)
        along = pg.where(windows == count - 1, extent - taps, starts)[..., None] + pg.arange(taps)
        places = places * extent + along.reshape((*planes, *ones[:axis], count, *ones[1:], taps, *ones[axis + 1 :]))
    places = _joined(places, axes)
    candidates = pg.take_along_axis(_joined(x, axes), _joined(places, axes + 1), -1).reshape(places.shape)
    best = pg.argmax(candidates, -1, keepdims=True)
    return pg.take_along_axis(candidates, best, -1)[..., 0], pg.take_along_axis(places, best, -1)[..., 0]


for _axes in (1, 2, 3):
    for _name in ("avg_pool", "max_pool", "adaptive_avg_pool"):
        rule(f"{_name}{_axes}d")(_pooling(_name, _axes))
for _axes in (2, 3):
    rule(f"_adaptive_avg_pool{_axes}d")(_pooling("adaptive_avg_pool", _axes))
    rule(f"max_pool{_axes}d_with_indices")(_pooling("max_pool", _axes, return_indices=True))
    rule(f"adaptive_max_pool{_axes}d")(_pooling("adaptive_max_pool", _axes, return_indices=True))
    rule(f"fractional_max_pool{_axes}d")(fractional_max_pool)
    rule(f"avg_pool{_axes}d_backward.default")(derivative_of(f"avg_pool{_axes}d"))
    rule(f"max_pool{_axes}d_with_indices_backward.default")(derivative_of(f"max_pool{_axes}d_with_indices", unused=1))
    rule(f"_adaptive_avg_pool{_axes}d_backward.default")(_adaptive_average_backward(_axes))
    for _name in ("adaptive", "fractional"):
        rule(f"{_name}_max_pool{_axes}d_backward.default")(_to_winners(_axes))
