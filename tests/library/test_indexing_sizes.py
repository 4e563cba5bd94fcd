"""Scatters, loops, scans, sorts, convolutions and transforms whose sizes are known only at run time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad.core.trees import flatten
from parigrad.library.cumulative.op import cumulative
from parigrad.library.loop.op import LOOP
from parigrad.nn import functional as F
from parigrad.ops.indexing import SCATTER


class Case(NamedTuple):
    """So many `plans` serve all the `sizes`, and so many `kernels` each call of the op whose name starts so."""

    f: Callable
    shapes: Callable
    sizes: list[tuple[int, ...]]
    op: str = ""
    plans: int = 1
    kernels: int = 1

    def check(self, device):
        harness = Sized(self.f, self.shapes, device, bound=lambda first, *_: first).check(*self.sizes)
        variants = [each for _, graph in harness.graphs for each in graph.executable.variants.items()]
        counts = [len(found) for spec, found in variants if self.op and getattr(spec, "op", "").startswith(self.op)]
        assert harness.plans <= self.plans and max(counts, default=0) <= self.kernels, harness.report()
        assert not [pin for pin in harness.pins if not pin.startswith("kernel")], harness.report()


def scattered(x, index, updates):
    return pg.scatter_add(x, index, updates), pg.Array(SCATTER(x._value, index._value, updates._value, axis=0))


def scatter_shapes(rows, count, *row):
    return [(rows, *row), ((count,), pg.int64), (count, *row)]


def recurrence(xs, weight):
    return pg.scan(lambda h, x: (pg.tanh(h * weight + x), h * x), pg.zeros(xs.shape[1:]), xs)


def branches_and_loops(x):
    chosen = pg.grad(lambda x: pg.cond(x.max() > 2, lambda x: x * x, lambda x: -x, x).max())(x)
    return chosen, pg.vmap(lambda row: pg.while_loop(lambda row: row.max() < 4, lambda row: row + 1, row))(x)


def running_sums(axis):
    return lambda x: [pg.Array(cumulative(x._value, "sum", axis, flag, flag)) for flag in (False, True)]


def with_gradients(f):
    def both(*arrays):
        result, pull_back = pg.vjp(f, *arrays)
        return result, pull_back(result)

    return both


def as_given(*shape):
    return [shape]


def images(batch, height, width):
    return [(batch, 3, height, width)]


def convolution(weight, sizes, f=F.conv2d, plans=1, kernels=1, **options):
    def shapes(batch, *extents):
        return [(batch, weight[1] * options.get("groups", 1), *(extents or (6, 8))), weight]

    return Case(with_gradients(lambda x, w: f(x, w, **options)), shapes, sizes, "patch_matmul", plans, kernels)


IMAGES = [(5, 19, 20), (4, 7, 37), (2, 12, 6)]
CASES = {
    "scatter of numbers": Case(scattered, scatter_shapes, [(50, 200), (2, 3), (1500, 2049)], "scatter"),
    "scatter of rows": Case(scattered, scatter_shapes, [(50, 200, 19), (2, 3, 5), (300, 257, 48)], "scatter"),
    "scan and its derivative": Case(
        with_gradients(lambda xs, weight: recurrence(xs, weight)[1]),
        lambda length, batch: [(length, batch, 8), (8,)],
        [(5, 19), (11, 7), (2, 2)],
    ),
    "cond and while_loop": Case(branches_and_loops, as_given, [(5, 19), (2, 3), (40, 33)]),
    "running sums of rows": Case(running_sums(1), as_given, [(5, 19), (3, 32), (9, 130), (2, 512)], "running"),
    "running sums of long rows": Case(
        running_sums(1), as_given, [(2, 600), (2, 770), (3, 1025), (2, 1600), (2, 2052), (2, 5001)], "running", 1, 2
    ),
    "running sums of columns": Case(running_sums(0), as_given, [(5, 19), (40, 7), (64, 32)], "running"),
    "running sums in chunks": Case(running_sums(0), as_given, [(70, 1000), (300, 257), (128, 600)], "running"),
    "derivative of running products": Case(
        with_gradients(lambda x: pg.cumprod(x, 1)), as_given, [(5, 19), (2, 33), (3, 64)], "running"
    ),
    "sort of short rows": Case(lambda x: pg.sort(x, axis=1), as_given, [(5, 19), (40, 2), (3, 128)], "argsort"),
    "sort of long rows": Case(lambda x: pg.argsort(x, axis=1), as_given, [(2, 513), (3, 1100)], "argsort"),
    "top k": Case(lambda x: pg.topk(x, 5), as_given, [(2, 1280), (3, 1297), (2, 2003)]),
    "searchsorted": Case(
        lambda x, y: pg.searchsorted(pg.sort(x), y), lambda n, m: [(n,), (m,)], [(5, 19), (64, 300)], "searchsorted"
    ),
    "max pooling": Case(with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1)), images, IMAGES, "pool"),
    "average pooling": Case(with_gradients(lambda x: F.avg_pool2d(x, 2)), images, IMAGES, "fold"),
    "convolution of batches": convolution((8, 8, 3, 3), [(3,), (4,), (9,)], padding=1),
    "convolution of images": convolution((8, 4, 3, 3), [(3, 9, 20), (2, 7, 37), (5, 12, 6)], padding=1),
    "fft of rows": Case(lambda x: abs(pg.fft.rfft(x)), lambda n: [(n, 60)], [(17,), (32,), (41,)], "fft"),
    "fft of columns": Case(lambda x: abs(pg.fft.fft(x, axis=0)), lambda n: [(32, n)], [(5,), (7,), (33,)], "fft", 1, 2),
}
LARGE = {
    "strided convolution": convolution((8, 4, 3, 3), [(3, 20, 38), *IMAGES], stride=2, padding=1),
    "depthwise convolution": convolution((4, 1, 5, 5), [(3, 9, 20), (4, 7, 37), (6, 12, 8)], padding=2, groups=4),
    "convolution in parts": convolution((8, 8, 3, 3), [(200,), (256,), (171,)], padding=1),
    # Where cuDNN is installed, odd and even lengths differ in whether it could pad them.
    "convolution of sounds": convolution((8, 4, 4), [(3, 20_001), (2, 16_386), (5, 30_000)], F.conv1d, 2, stride=2),
    "sorted scatter": Case(scattered, lambda n, m: scatter_shapes(n, m, 3), [(300, 5000), (400, 5120)], "scatter"),
    "radix sort": Case(lambda x: pg.argsort(x), as_given, [(70_001,), (81_920,)], "distribute"),
}


@pytest.mark.sampled(1 / 6)
@pytest.mark.parametrize("name", CASES | LARGE)
def test_few_kernels_serve_many_sizes_with_the_bits_of_fixed_ones(name, device, natively):
    (CASES | LARGE)[name].check(device)


@pytest.mark.parametrize("name", CASES)
def test_few_kernels_serve_many_sizes_on_the_simulated_gpu(name):
    with simulated_cuda():
        CASES[name].check("cuda")


def test_a_loop_takes_the_sizes_of_another_with_its_skeleton(on_cpu):
    def body_for(batch):
        (node,) = recurrence(pg.ones((3, batch, 8)), normal(8))[0]._node.inputs
        assert node.op is LOOP
        return node.attrs["body"]

    small, large = body_for(4), body_for(9)
    assert small != large and small.skeleton == large.skeleton and small.resized(large.sizes) == large


UNCOMPILED = {
    "strided convolution": (lambda x: F.conv2d(x, normal(8, 4, 3, 3), stride=2, padding=1), lambda a, b: (3, 4, a, b)),
    "upsampling": (lambda x: F.conv_transpose2d(x, normal(4, 8, 3, 3), stride=2), lambda a, b: (3, 4, a, b)),
    "scan": (lambda xs: recurrence(xs, normal(8))[1], lambda length, batch: (length, batch, 8)),
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_uncompiled_work_soon_compiles_nothing_for_new_sizes(name, on_cpu):
    f, shape = UNCOMPILED[name]
    compiled = []
    for sizes in [(11, 23), (14, 19), (17, 28), (21, 13), (12, 26), (13, 18), (26, 31), (22, 14), (15, 27)]:
        pg.grad(lambda x: pg.sin(f(x)).sum())(normal(*shape(*sizes))).numpy()
        compiled.append(pg.stats("cpu").kernels_compiled)
    assert compiled[-4] == compiled[-1]


def normal(*shape):
    return pg.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


# Each function of a batch, and the batch's shape.
EXAMPLES = {
    "deep convolution": (lambda x: F.conv2d(x, normal(64, 128, 3, 3), padding=1), (240, 128, 12, 12)),
    "convolution to few channels": (lambda x: F.conv2d(x, normal(2, 16, 3, 3), padding=1), (20, 16, 4, 5)),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 3, 1), (20, 1, 9, 9)),
    "running sums, time first": (lambda x: pg.cumsum(x.T, 0).T, (20, 700)),
    "fft": (lambda x: abs(pg.fft.fft(x.T, axis=0)).T, (20, 34)),
    "scatter": (lambda x: pg.scatter_add(pg.zeros((len(x), 3)), np.arange(300) % 3, x, 1), (20, 300)),
    "scan": (lambda x: recurrence(x.transpose(1, 0, 2), normal(8))[0], (20, 5, 8)),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_exact_mode_gives_an_example_the_same_bits_in_any_batch(name, on_cpu):
    f, shape = EXAMPLES[name]
    x = normal(*shape)
    with pg.exact():
        alone, among = (flatten(with_gradients(f)(batch))[0] for batch in (x[:1], x))
        for first, many in zip(alone, among, strict=True):
            assert first.numpy().tobytes() == many[:1].numpy().tobytes()
