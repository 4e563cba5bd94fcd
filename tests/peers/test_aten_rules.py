"""The table of ATen's ops against eager PyTorch, in values and gradients."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import parigrad as pg
from parigrad.frontends.torch.aten import RULES, decompositions
from parigrad.frontends.torch.backend import FallbackWarning, compile_graph
from parigrad.frontends.torch.conversion import from_tensor, to_tensor
from parigrad.frontends.torch.interpreter import run_graph

pytestmark = pytest.mark.usefixtures("on_cpu")
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}
table = functools.cache(decompositions)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def on_our_ops(f, *inputs):
    graph = make_fx(torch.func.functionalize(f), table(), tracing_mode="fake")(*inputs)
    graph.graph.eliminate_dead_code()
    return [to_tensor(x) for x in run_graph(graph, [from_tensor(x) for x in inputs])]


def assert_alike(f, *inputs, differentiated=1):
    """The result, and what PyTorch's backward ops give for the first inputs."""

    def both(*inputs):
        if not differentiated:
            return list(torch.utils._pytree.tree_leaves(f(*inputs)))
        out, pullback = torch.func.vjp(lambda *varied: f(*varied, *inputs[differentiated:]), *inputs[:differentiated])
        return [out, *pullback(torch.arange(out.numel()).sin().reshape(out.shape))]

    assert_close(on_our_ops(both, *inputs), both(*inputs), **CLOSE)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "axes"), [*itertools.product(["bilinear", "nearest"], [2, 3]), ("bicubic", 2)])
def test_grid_sample(mode, axes, padding):
    x, grid = normal(2, 3, *(1, 5, 4)[-axes:]), normal(2, *(2, 3, 7)[-axes:], axes) * 2
    grid.view(-1)[:12] = torch.tensor([-1, -1, 1, 1, 0, 0, 0.25, 0.5, -1, 1, 3, -3])  # On pixels and borders.
    for corners in (False, True):
        f = functools.partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
        assert_alike(f, x, grid, differentiated=2)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 5)])
def test_affine_grid(size, corners):
    theta = normal(2, len(size) - 2, len(size) - 1)
    expected, pullback = torch.func.vjp(lambda theta: F.affine_grid(theta, size, corners), theta)
    assert_close(on_our_ops(lambda theta: F.affine_grid(theta, size, corners), theta), [expected], **CLOSE)
    slopes = pg.grad(lambda theta: (pg.nn.functional.affine_grid(theta, size, corners) ** 2).sum())(from_tensor(theta))
    assert_close(to_tensor(slopes), pullback(2 * expected)[0], **CLOSE)


def shares(x):
    return x.detach().sigmoid()


OF_VOLUMES = {
    "max_pool3d": lambda x: F.max_pool3d(x, (2, 3, 2), 2, 1, ceil_mode=True),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 3, (1, 2, 2), 1, count_include_pad=False),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, (3, 2, 4)),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x, (3, 2, 4)),
    "fractional 3d": lambda x: F.fractional_max_pool3d(x, 2, (2, 3, 4), _random_samples=shares(x[:, :, 0, 0, :3])),
    "fractional 2d": lambda x: F.fractional_max_pool2d(x[0], 2, (3, 4), _random_samples=shares(x[0, :, :, 0, :2])),
    "antialiased": lambda x: F.interpolate(x[0], (2, 9), mode="bilinear", antialias=True),
    "antialiased by a factor": lambda x: F.interpolate(x[0], scale_factor=0.6, mode="bicubic", antialias=True),
    "antialiased by corners": lambda x: F.interpolate(x[0], (3, 2), mode="bicubic", antialias=True, align_corners=True),
    "cdist": lambda x: torch.cdist(x[0, 0], x[0, :, :1], 3) + torch.cdist(x[0, 0], x[0, 0]),
    "pdist": lambda x: F.pdist(x[0, 0, 0], 1.5),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * x),
    "gamma": lambda x: (x.abs() + 0.1).lgamma() + (x.abs() + 1).digamma() + (x * x + 1).polygamma(2),
    "erf": lambda x: x.erfc() + (x.tanh() / 2).erfinv() + torch.special.log_ndtr(x),
    "bessel": lambda x: x.i0() + torch.special.i1e(x),
    "rrelu": lambda x: F.rrelu(x, 0.1, 0.4),
}  # fmt: skip


@pytest.mark.parametrize("name", OF_VOLUMES)
def test_values_and_gradients(name):
    assert_alike(OF_VOLUMES[name], normal(2, 3, 4, 6, 7))


@pytest.mark.parametrize("name", ["MaxPool3d", "AvgPool3d", "AdaptiveMaxPool3d", "AdaptiveAvgPool3d"])
def test_modules_that_pool_volumes(name):
    x = normal(3, 4, 6, 7)
    assert_close(to_tensor(getattr(pg.nn, name)(3)(from_tensor(x))), getattr(torch.nn, name)(3)(x), **CLOSE)


def test_exponents_are_exact_over_the_whole_range():
    x = torch.tensor([0, 1, -0.5, 0.99999994, 1e-44, 3e38, -torch.inf, 7])
    assert_close(on_our_ops(lambda x: list(x.frexp()), x), list(x.frexp()), rtol=0, atol=0)
    assert_close(on_our_ops(lambda x: [torch.ldexp(*x.frexp())], x), [x], rtol=0, atol=0)


def test_mode_and_polynomials():
    assert_alike(lambda x: x.mode(1), normal(5, 9).round(), differentiated=0)
    names = [name for name in dir(torch.special) if "polynomial" in name]
    degrees = torch.arange(-1, 9)
    assert_alike(lambda x, n: [getattr(torch.special, f)(x, n) for f in names], normal(6, 1), degrees, differentiated=0)


def test_draws_follow_their_distributions():
    def draws(weights):
        rows = weights.expand(4000, 4)
        return [weights.multinomial(4000, True), rows.multinomial(2), torch.normal(rows, 3), rows.clone().log_normal_()]

    weights = torch.tensor([1.0, 0, 3, 4])
    again, once, around, positive = on_our_ops(draws, weights)
    for picks in (again, once[:, 0]):
        assert_close(picks.bincount() / 4000, weights / 8, rtol=0, atol=0.04)
    assert (once[:, 0] != once[:, 1]).all() and (once != 1).all()
    assert_close(torch.std_mean(around, 0), (torch.full([4], 3.0), weights), rtol=0, atol=0.25)
    assert_close(torch.std_mean(positive.log()), (torch.tensor(2.0), torch.tensor(1.0)), rtol=0, atol=0.1)
    with pytest.raises(pg.IndexingError):
        on_our_ops(draws, weights - 1)


def test_from_torch_takes_factorizations():
    class Factorizations(torch.nn.Module):
        def forward(self, x):
            square = x @ x.mT + torch.eye(3)
            u, s, vh = torch.linalg.svd(x.detach(), full_matrices=False)
            solved = torch.linalg.solve(square, x[..., 0]).sum() + torch.linalg.solve(square, x.mT, left=False).sum()
            factors = square.inverse() + torch.linalg.cholesky(square, upper=True) + (u @ vh)[..., :3]
            return (
                factors * solved + square.det().sum() + square.slogdet()[1].sum() + (s * torch.linalg.svdvals(x)).sum()
            )

    x = normal(2, 3, 4).requires_grad_()
    model, expected = pg.from_torch(Factorizations(), x.detach()), Factorizations()(x)
    assert_close(to_tensor(model(from_tensor(x))), expected, **CLOSE)
    actual = pg.grad(lambda x: model(x).sum())(from_tensor(x))
    assert_close(to_tensor(actual), torch.autograd.grad(expected.sum(), x)[0], **CLOSE)


def test_core_aten_is_covered():
    """Functionalization replaces the ops that write. An offset into memory means nothing for our arrays."""
    names = [name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names()]
    ops = [getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in names if "::" not in name]
    core = [op for op in ops if torch.Tag.core in op.tags and not op._schema.is_mutable]
    missing = {str(op) for op in core if op not in RULES and op not in table()}
    assert len(core) > 150 and missing <= {"aten.sym_storage_offset.default"}


def in_both_routes(f, *inputs):
    """Through `from_torch`, and through the back end with nothing left to PyTorch. The first input is trained."""
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, *inputs: f(*inputs)})()
    first = inputs[0].clone().requires_grad_()
    expected = f(first, *inputs[1:])
    slopes = torch.autograd.grad(expected.sin().sum(), first)[0]
    converted, arrays = pg.from_torch(model, *inputs), [from_tensor(x) for x in inputs]
    ours = converted(*arrays), pg.grad(lambda *arrays: pg.sin(converted(*arrays)).sum())(*arrays)
    assert_close([to_tensor(x) for x in ours], [expected, slopes], **CLOSE)
    torch._dynamo.reset()
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        actual = torch.compile(f, backend=compile_graph, dynamic=True)(first, *inputs[1:])
        assert_close([actual, torch.autograd.grad(actual.sin().sum(), first)[0]], [expected, slopes], **CLOSE)


def test_as_strided_follows_pytorchs_strides():
    def overlapping_chunks(x):
        y = x.permute(2, 0, 1) * 2
        y[1:, 1][:, 2:] = x[0, 2:, 1:].T
        return y.as_strided((2, y.shape[0] - 1, 2), (y.stride(1), y.stride(0), y.stride(0))) + 1

    in_both_routes(overlapping_chunks, normal(3, 4, 5))
    x = normal(3, 4, 5)
    assert_alike(lambda x: (x.mT + 1)[1].as_strided((2, 3), (1, 7), 21), x, differentiated=0)
    assert_alike(lambda x: (x.permute(1, 2, 0) + 1).as_strided_scatter(x[0], (4, 5), (1, 7), 2), x, differentiated=0)
    for view in (lambda x: x[:, :, :2], lambda x: x[0, :1], lambda x: x[0, :1].expand(9, 5)):
        with pytest.raises(pg.ArgumentError, match="as_strided"):
            on_our_ops(lambda x: view(x).as_strided((3, 3), (3, 1)), x)  # noqa: B023


@pytest.mark.parametrize(
    ("mode", "padding", "has_end"), [("sum", None, False), ("mean", 2, True), ("max", 2, False), ("max", None, True)]
)
def test_embedding_bag(mode, padding, has_end):
    def f(table, indices, offsets):
        weights = table[indices, 0] if mode == "sum" else None
        options = {"include_last_offset": has_end, "padding_idx": padding, "per_sample_weights": weights}
        return F.embedding_bag(indices, table, offsets, mode=mode, **options)

    in_both_routes(f, normal(6, 3), torch.tensor([1, 2, 4, 4, 2, 0, 5, 3]), torch.tensor([0, 4, 4, 5, 8]))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "prod"])
def test_segment_reduce(reduce):
    def f(x, lengths):
        return [
            torch.segment_reduce(x, reduce, lengths=lengths, axis=1),
            torch.segment_reduce(x[0], reduce, offsets=lengths[0].cumsum(0), initial=0.5),
        ]

    assert_alike(f, normal(2, 6, 3), torch.tensor([[2, 0, 4], [1, 3, 2]]), differentiated=0)


class Calling(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.forward = f


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.std(-1),
        lambda x: sum(torch.std_mean(x, -1)),
        lambda x: torch.cdist(x.repeat(9, 1), x),
        lambda x: F.binary_cross_entropy(x, (x > 0).float()),
    ],
)
def test_a_converted_gradient_is_pytorchs_where_the_formula_has_no_slope(f):
    x = torch.tensor([[1, 1, 1], [0, 0.5, 1], [0, 0, 0]])
    converted = pg.from_torch(Calling(f), x)
    gradient = pg.grad(lambda x: converted(x).sum())(from_tensor(x))
    assert_close(to_tensor(gradient), torch.func.grad(lambda x: f(x).sum())(x), **CLOSE)


def test_a_converted_one_hot_reads_no_value():
    labels = torch.tensor([[0, 2], [1, 1]])
    converted = pg.from_torch(Calling(lambda x: F.one_hot(x, 3)), labels[0])
    assert_close(to_tensor(pg.vmap(converted)(from_tensor(labels))), F.one_hot(labels, 3))
    with pytest.raises(IndexError):
        converted(-labels[0]).tolist()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.filterwarnings("error::parigrad.frontends.torch.backend.FallbackWarning")
def test_a_factor_that_leaves_an_axis_as_it_is_copies_it_as_eager_pytorch_does(mode):
    torch._dynamo.reset()
    model = Calling(lambda x: F.interpolate(x, scale_factor=(1.1, 1.5), mode=mode))
    converted, compiled = pg.from_torch(model, normal(1, 2, 7, 4)), torch.compile(model, backend=compile_graph)
    for x in (normal(1, 2, 7, 4), normal(1, 2, 8, 4), normal(1, 2, 13, 4)):
        assert_close([to_tensor(converted(x)), compiled(x)], [model(x)] * 2, **CLOSE)


def test_ties_share_the_gradient_of_a_whole_arrays_median():
    x = torch.tensor([3.0, 1, 2, 2, 2, 0], requires_grad=True)
    grad = pg.grad(pg.from_torch(Calling(torch.median), x))(from_tensor(x))
    assert_close(to_tensor(grad), torch.autograd.grad(x.median(), x)[0])
