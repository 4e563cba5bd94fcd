"""`grid_sample` and `affine_grid`. The op table and the comparisons with PyTorch check their numbers."""

import numpy as np
import pytest
from run_time_sizes import Sized

import parigrad as pg
from parigrad.nn import functional as F


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_quarter_turn_moves_whole_pixels(mode, corners, device):
    x = np.random.default_rng(0).standard_normal((1, 2, 5, 5), np.float32)
    grid = F.affine_grid(pg.asarray([[[0.0, -1, 0], [1, 0, 0]]]), x.shape, corners)
    turned = F.grid_sample(pg.asarray(x), grid, mode, "border", corners)
    np.testing.assert_allclose(turned, np.rot90(x, 1, (2, 3)), atol=1e-5)


def test_points_far_outside_give_the_padding(device):
    x, grid = pg.asarray([[[[1.0, 2], [3, np.inf]]]]), pg.asarray([[[[-1e30, 0], [5, 5], [1e12, -1e12]]]])
    assert F.grid_sample(x, grid).tolist() == [[[[0, 0, 0]]]]
    assert F.grid_sample(x, grid[:, :, 1:], "nearest", "border").tolist() == [[[[np.inf, 2]]]]


def test_every_extent_may_be_a_run_time_size(on_cpu):
    def f(x, grid):
        out, pullback = pg.vjp(lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection"), x, grid)
        return out, *pullback(out)

    harness = Sized(f, lambda n, h, w, p: [(n, 8, h, w), (n, p, 3, 2)]).check((3, 20, 25, 30), (5, 23, 21, 34))
    assert harness.plans == 1 and not harness.pins, harness.report()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.grid_sample(x, pg.ones((2, 3, 3, 3))), "batch, \\*points, axes"),
        (lambda x: F.grid_sample(x, pg.ones((1, 3, 3, 2))), "batch, \\*points, axes"),
        (lambda x: F.grid_sample(x, pg.ones((2, 3, 3, 2)), "linear"), "Use one of: nearest"),
        (lambda x: F.affine_grid(pg.ones((2, 3, 3)), x.shape), "Give \\[batch, 2, 3\\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(pg.Error, match=message):
        call(pg.ones((2, 1, 4, 4)))
