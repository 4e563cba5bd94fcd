"""The processor's convolution that reads its images in place, against float64 and against the packed GEMM's bits."""

import numpy as np
import pytest
from convolutions import check_convolution, draw, looped
from op_table import assert_matches
from run_time_sizes import Sized

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends.cpu.target import make_target
from parigrad.compiler.lower import lower
from parigrad.core.host import InstructionSet
from parigrad.tracing.to_graph import trace_to_graph

CASES = [
    ((1, 6, 7, 7), (13, 6, 3, 3), {"padding": 1}),  # One tile, with a folded tail.
    ((2, 5, 10, 10), (9, 5, 1, 1), {}),
    ((1, 3, 9, 15), (17, 3, 3, 3), {"padding": 2, "dilation": 2}),
    ((1, 3, 2, 1), (8, 3, 3, 3), {"padding": 1}),
    ((3, 4, 12, 22), (20, 2, 7, 7), {"stride": 2, "padding": 3, "groups": 2}),
    ((1, 6, 8, 34), (8, 6, 1, 1), {"stride": 2}),
    ((1, 2, 6, 10), (8, 2, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 160, 15, 16), (40, 160, 3, 3), {"padding": 1}),  # Several blocks each way.
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with pg.default_device("cpu"):
        yield


def block(x, weight, scale, skip):
    return F.relu(F.conv2d(x, weight, padding=1) * scale[:, None, None] + skip)


def ops_with_avx512(f, *shapes):
    target = make_target(InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v4", "", lanes=16, registers=32), threads=2)
    graph = trace_to_graph(f, *map(pg.ones, shapes)).closed()
    return [getattr(step.spec, "op", "fused") for step in lower(graph, target).steps]


@pytest.mark.parametrize(("image", "kernel", "options"), CASES)
def test_it_matches_a_loop(image, kernel, options):
    assert ops_with_avx512(lambda x, weight: F.conv2d(x, weight, **options), image, kernel).count("shifted_matmul") == 1
    x, weight = draw(image, kernel)
    out = F.conv2d(pg.asarray(x), pg.asarray(weight), **options)
    assert_matches(out, looped(x, weight, **options)[0], "accumulated")


@pytest.mark.parametrize("stride", [1, 2])
def test_gradients_match_a_loop(stride):
    check_convolution((2, 8, 14, 16), (9, 8, 3, 3), {"padding": 1, "stride": stride})


def test_a_block_is_one_kernel_that_the_checker_passes():
    shapes = (1, 4, 9, 11), (10, 4, 3, 3), (10,), (1, 10, 9, 11)
    assert ops_with_avx512(block, *shapes) == ["shifted_matmul"]
    x, weight, scale, skip = arrays = draw(*shapes)
    expected = np.maximum(looped(x, weight, padding=1)[0] * scale[:, None, None] + skip, 0)
    assert_matches(block(*map(pg.asarray, arrays)), expected, "accumulated")

    def halved(*arrays):
        pair = pg.concat([block(*arrays), arrays[3]]).repeat(2, 2).repeat(2, 3)
        return F.conv2d(pair, pg.asarray(second), stride=2, padding=1)

    (second,) = draw((8, 10, 3, 3))
    assert pg.check(halved, *map(pg.asarray, arrays)).ok


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, weight = draw((1, 2, 7, 7), (8, 2, 3, 3))
    x[0, 0, 6, 6] = x[0, 1, 3, 0] = np.nan
    out = F.conv2d(pg.asarray(x), pg.asarray(weight), padding=1)
    np.testing.assert_array_equal(np.isnan(out.numpy()), np.isnan(looped(x, weight, padding=1)[0]))


def test_run_time_sizes_keep_the_bits():
    Sized(block, lambda h, w: [(1, 4, h, w), (10, 4, 3, 3), (10,), (1, 10, h, w)]).check((7, 7), (9, 22))
    batches = Sized(block, lambda n: [(n, 4, 8, 9), (10, 4, 3, 3), (10,), (n, 10, 8, 9)]).check((2,), (5,))
    assert batches.plans == 1


def test_sums_of_its_result_do_not_show_which_kernel_made_it():
    def summed(x, weight):
        made = F.conv2d(x, weight, padding=1)
        return made.sum(), F.batch_norm(made, None, None, training=True)

    Sized(summed, lambda h, w: [(3, 4, h, w), (10, 4, 3, 3)]).check((9, 22), (20, 30))
