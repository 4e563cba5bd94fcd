"""Rules for the ops that make arrays, random ones among them."""

from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import cast, filled, refuse, result_type, rule


def _or(dtype: Any, default: Any = pg.float32) -> Any:
    return default if dtype is None else dtype


def _unseeded(generator: Any) -> None:
    if generator is not None:
        raise refuse("a torch.Generator")


rule("full")(filled)
rule("full_like")(lambda x, value, dtype=None: filled(x.shape, value, _or(dtype, x.dtype)))
rule("scalar_tensor")(lambda value, dtype=None: filled((), value, _or(dtype)))
rule("empty.memory_format")(lambda size, dtype=None: filled(size, 0, _or(dtype)))
rule("empty_strided empty_permuted")(lambda size, order, dtype=None: filled(size, 0, _or(dtype)))
rule("fill.Scalar")(lambda x, value: filled(x.shape, value, x.dtype))
rule("_to_copy prims::convert_element_type")(lambda x, dtype=None: cast(x, dtype))
rule("copy fill.Tensor")(lambda x, source, non_blocking=False: pg.broadcast_to(cast(source, x.dtype), x.shape))


@rule("arange.start arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None) -> Array:
    inferred = result_type(start, end, step)
    if inferred is pg.int64:
        return cast(pg.arange(start, end, step, pg.int64), dtype)
    if dtype is pg.int64:
        return pg.arange(int(start), int(end), int(step), dtype)
    return pg.arange(start, end, step, _or(dtype))


rule("arange.default")(lambda end, dtype=None: arange(0, end, dtype=dtype))
rule("prims::iota")(lambda count, *, start, step, dtype, **_: cast(pg.arange(count) * step + start, dtype))
rule("rand.default")(lambda size, dtype=None: pg.random.uniform(tuple(size), dtype=_or(dtype)))
rule("randn.default")(lambda size, dtype=None: pg.random.normal(tuple(size), dtype=_or(dtype)))
rule("rand_like.default")(lambda x, dtype=None: pg.random.uniform(x.shape, dtype=_or(dtype, x.dtype)))
rule("randn_like.default")(lambda x, dtype=None: pg.random.normal(x.shape, dtype=_or(dtype, x.dtype)))
rule("randperm.default")(lambda n, dtype=None: cast(pg.random.permutation(n), dtype))
rule("randint.default")(lambda high, size, dtype=None: cast(pg.random.randint(tuple(size), 0, high), dtype))
rule("randint.low")(lambda low, high, size, dtype=None: cast(pg.random.randint(tuple(size), low, high), dtype))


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
    kept = pg.random.bernoulli(x.shape, 1 - p)
    return x * kept.astype(x.dtype) * (0 if p == 1 else 1 / (1 - p)), kept
