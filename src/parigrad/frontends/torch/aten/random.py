"""Rules for the ops that draw random numbers."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.creation import or_default
from parigrad.frontends.torch.aten.table import Rule, cast, refuse, rule
from parigrad.nn import functional as F
from parigrad.ops.dropout import survivor_mask


def _unseeded(generator: Any) -> None:
    if generator is not None:
        raise refuse("a torch.Generator")


def _open_unit(shape: tuple[int, ...]) -> Array:
    """Uniform numbers that are neither 0 nor 1."""
    return ((pg.random.bits(shape) >> 9).astype(pg.float32) + 0.5) / 2**23


rule("rand.default")(lambda size, dtype=None: pg.random.uniform(tuple(size), dtype=or_default(dtype)))
rule("randn.default")(lambda size, dtype=None: pg.random.normal(tuple(size), dtype=or_default(dtype)))
rule("rand_like.default")(lambda x, dtype=None: pg.random.uniform(x.shape, dtype=or_default(dtype, x.dtype)))
rule("randn_like.default")(lambda x, dtype=None: pg.random.normal(x.shape, dtype=or_default(dtype, x.dtype)))
rule("randperm.default")(lambda n, dtype=None: cast(pg.random.permutation(n), dtype))
rule("randint.default")(lambda high, size, dtype=None: cast(pg.random.randint(tuple(size), 0, high), dtype))
rule("randint.low")(lambda low, high, size, dtype=None: cast(pg.random.randint(tuple(size), low, high), dtype))
rule("randint_like.default")(lambda x, high, dtype=None: pg.random.randint(x.shape, 0, high))
rule("randint_like.low_dtype")(lambda x, low, high, dtype=None: pg.random.randint(x.shape, low, high))


@rule("bernoulli.default bernoulli.p bernoulli.Tensor")
def bernoulli(x: Array, p: Any = None, *, generator: Any = None) -> Array:
    _unseeded(generator)
    return (pg.random.uniform(x.shape) < (x if p is None else p)).astype(x.dtype)


@rule("uniform")
def uniform(x: Array, low: float = 0, high: float = 1, *, generator: Any = None) -> Array:
    _unseeded(generator)
    return pg.random.uniform(x.shape, low, high, dtype=x.dtype)


@rule("normal_functional")
def normal(x: Array, mean: float = 0, std: float = 1, *, generator: Any = None) -> Array:
    _unseeded(generator)
    return pg.random.normal(x.shape, mean, std, dtype=x.dtype)


@rule("native_dropout")
def native_dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False or p == 0:
        return x, pg.ones(x.shape, pg.bool_)
    kept = Array(survivor_mask(pg.random.key_to_draw_with(None, x.device), x.shape, p))
    return x * kept.astype(x.dtype) * (0 if p == 1 else 1 / (1 - p)), kept


def _drawn(transform: Rule) -> Rule:
    """By the inverse of the distribution function."""

    def draw(x: Array, *parameters: float, generator: Any = None) -> Array:
        _unseeded(generator)
        if x.dtype is pg.float64:
            raise refuse("this distribution in float64")
        return transform(_open_unit(x.shape), *parameters)

    return draw


rule("exponential.default")(_drawn(lambda u, rate=1: -pg.log(u) / rate))
rule("cauchy.default")(_drawn(lambda u, median=0, sigma=1: median + sigma * pg.tan(math.pi * (u - 0.5))))
rule("geometric.default")(_drawn(lambda u, p: pg.floor(pg.log(u) / math.log1p(-p)) + 1))


rule("log_normal.default")(lambda x, mean=1, std=2, generator=None: pg.exp(normal(x, mean, std, generator=generator)))


@rule("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal_around(mean: Any, std: Any = 1, size: Any = (), *, generator: Any = None, dtype: Any = None) -> Array:
    """As in PyTorch, the result has no gradient. A negative deviation, for which PyTorch raises, gives NaN."""
    mean, std = (pg.stop_gradient(x) if isinstance(x, Array) else x for x in (mean, std))
    like = pg.zeros(tuple(size), or_default(dtype)) + mean + std
    return normal(like, generator=generator) * pg.where(std < 0, math.nan, pg.zeros_like(like) + std) + mean


@rule("multinomial.default")
def multinomial(weights: Array, count: int, replacement: bool = False, *, generator: Any = None) -> Array:
    """Weights that are no distribution give an index out of range, which is the error that a kernel can report."""
    _unseeded(generator)
    weights, classes = cast(weights, widened(weights.dtype)), weights.shape[-1]
    if replacement:
        ends = pg.cumsum(weights, -1)[..., None, :]
        picks = pg.sum(ends < _open_unit((*weights.shape[:-1], count, 1)) * ends[..., -1:], -1)
    else:  # The first to arrive in a race of exponential times.
        picks = pg.topk(weights / -pg.log(_open_unit(weights.shape)), count, -1)[1]
    total = pg.sum(pg.where(weights < 0, math.nan, weights), -1, keepdims=True)
    return pg.take(pg.arange(classes), pg.where((total > 0) & (total < math.inf), picks, classes))


@rule("rrelu_with_noise_functional")
def rrelu(
    x: Array, noise: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> tuple[Array, Array]:
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2), noise
    slopes = pg.where(x <= 0, uniform(x, lower, upper, generator=generator), 1)
    return x * slopes, slopes


@rule("rrelu_with_noise_backward")
def rrelu_backward(grad: Array, x: Array, noise: Array, lower: float, upper: float, training: bool, _: bool) -> Array:
    return grad * noise if training else pg.where(x > 0, grad, grad * ((lower + upper) / 2))
