"""Rules for the ops that work on each element alone."""

import math
from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import is_float, is_inexact, widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import Rule, cast, held, promoted, result_type, rule
from parigrad.nn import functional as F


def promoting(function: Rule, floating: bool = False) -> Rule:
    return lambda *operands: function(*promoted(*operands, floating=floating))


def _comparison(function: Rule) -> Rule:
    return lambda a, b: function(*(held(x, result_type(a, b)) for x in promoted(a, b)))


def _factors(a: Any, b: Any, floating: bool = False) -> list[Any]:
    """A scale with no axes keeps its range and precision, where the other operand has fewer than 32 bits."""
    dtype, are_arrays = result_type(a, b), isinstance(a, Array) and isinstance(b, Array)
    if is_float(dtype) and are_arrays and any(not x.ndim and x.dtype is not dtype for x in (a, b)):
        return [cast(x, widened(dtype)) for x in (a, b)]
    return promoted(a, b, floating=floating)


def _logical(function: Rule) -> Rule:
    return lambda *operands: function(*(cast(x, pg.bool_) for x in operands))


def _rounding(function: Rule) -> Rule:
    return lambda x: function(x) if is_inexact(x.dtype) else x


_FLOATING = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh erf exp exp2 expm1 hypot log log10 log1p log2 logaddexp
    nextafter reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
"""
_SAME_NAME = """
    abs bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor floor_divide fmax fmin
    fmod isinf isnan maximum minimum remainder signbit
"""
_COMPARISONS: dict[str, Rule] = {
    "eq": pg.equal, "ne": pg.not_equal, "lt": pg.less, "le": pg.less_equal, "gt": pg.greater, "ge": pg.greater_equal,
}  # fmt: skip
_RENAMED: dict[str, Rule] = {
    "neg": pg.negative, "__lshift__": pg.left_shift, "__rshift__": pg.right_shift, "_conj": pg.conj,
    "_conj_physical": pg.conj, "_neg_view": pg.negative,
}  # fmt: skip
for _name in _FLOATING.split():
    rule(_name)(promoting(getattr(pg, _name), floating=True))
for _name, _function in ({name: getattr(pg, name) for name in _SAME_NAME.split()} | _RENAMED).items():
    rule(_name)(promoting(_function))
for _name, _function in _COMPARISONS.items():
    rule(_name)(_comparison(_function))
for _name in ("logical_and", "logical_not", "logical_or", "logical_xor"):
    rule(_name)(_logical(getattr(pg, _name)))
for _name in ("ceil", "floor", "round", "trunc"):
    rule(f"{_name}.default")(_rounding(getattr(pg, _name)))
for _name in ("hardsigmoid", "hardswish", "leaky_relu", "mish", "silu", "softplus", "gelu"):
    rule(_name)(getattr(F, _name))
rule("log_sigmoid")(F.logsigmoid)
rule("round.decimals")(pg.round)
rule("relu")(lambda x: F.relu(x) if is_inexact(x.dtype) else pg.maximum(x, 0))


@rule("add")
def add(a: Any, b: Any, alpha: Any = 1) -> Array:
    a, b = promoted(a, b)
    if result_type(a, b) is pg.bool_:
        return a | (b & bool(alpha))
    return a + (b if alpha == 1 else b * alpha)


@rule("sub")
def sub(a: Any, b: Any, alpha: Any = 1) -> Array:
    a, b = promoted(a, b)
    return a - (b if alpha == 1 else b * alpha)


@rule("mul")
def mul(a: Any, b: Any) -> Array:
    a, b = _factors(a, b)
    return a & b if result_type(a, b) is pg.bool_ else a * b


@rule("true_divide div")
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    a, b = _factors(a, b, floating=rounding_mode is None)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    return pg.trunc(a / b) if is_inexact(result_type(a, b)) else (a - pg.fmod(a, b)) // b


rule("pow")(promoting(pg.pow))


@rule("sign")
def sign(x: Array) -> Array:
    """NaN gives 0."""
    return x if x.dtype is pg.bool_ else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@rule("where.self")
def where(condition: Array, a: Any, b: Any) -> Array:
    a, b = promoted(a, b)
    return pg.where(cast(condition, pg.bool_), a, b)


@rule("clamp")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x, *bounds = promoted(x, *(bound for bound in (min, max) if bound is not None))
    return pg.clip(x, None if min is None else bounds[0], None if max is None else bounds[-1])


@rule("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return F.hardtanh(x, min_val, max_val) if is_inexact(x.dtype) else pg.clip(x, int(min_val), int(max_val))


@rule("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    if input_scale == 1:
        return F.elu(x, alpha) if scale == 1 else F.elu(x, alpha) * scale
    return pg.where(x > 0, x, alpha * pg.expm1(pg.where(x > 0, 0, x) * input_scale)) * scale


@rule("complex")
def complex_(real: Array, imag: Array) -> Array:
    return view_as_complex(pg.stack(pg.broadcast_arrays(real, imag), -1))


@rule("view_as_complex")
def view_as_complex(x: Array) -> Array:
    return x[..., 0] + x[..., 1] * 1j


rule("view_as_real")(lambda x: pg.stack([pg.real(x), pg.imag(x)], -1))
rule("polar")(lambda length, angle: complex_(length * pg.cos(angle), length * pg.sin(angle)))
rule("angle")(
    lambda x: pg.angle(x) if not is_float(x.dtype) else pg.where(pg.isnan(x), x, cast(x < 0, x.dtype) * math.pi)
)


@rule("ldexp.Tensor")
def ldexp(x: Array, exponent: Array) -> Array:
    """A whole exponent is applied in three parts, since its power may overflow where the product does not."""
    if is_inexact(exponent.dtype) or not is_float(x.dtype):
        return mul(x, pg.pow(2, *promoted(exponent, floating=True)))
    x = cast(x, widened(x.dtype))
    most = 3 * (1022 if x.dtype is pg.float64 else 126)
    whole = pg.clip(cast(exponent, x.dtype), -most, most)
    third = pg.trunc(whole / 3)
    return x * pg.exp2(third) * pg.exp2(third) * pg.exp2(whole - 2 * third)


@rule("frexp.Tensor")
def frexp(x: Array) -> tuple[Array, Array]:
    x = cast(x, widened(x.dtype))
    size = pg.where(pg.isfinite(x) & (x != 0), pg.abs(x), 0.5)
    guess = pg.round(pg.log2(size)).astype(pg.int32)
    exponent = guess + (ldexp(size, -guess) >= 1)
    return ldexp(x, -exponent), exponent
