"""Complex division and the complex elementary functions, as formulas on the parts of `x + iy`.

Each formula keeps the sign of a zero, which chooses the side of a branch cut, and gives the Array API standard's
results for infinities and NaN. Those patches would spoil a derivative, so `HOLOMORPHIC` has derivatives of its own.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from parigrad.core.dtypes import COMPLEXES
from parigrad.graph.op import OPS, Node, Op, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import check_dtype, check_same_dtype, one_of
from parigrad.ops.complex import complex_of, imag, real
from parigrad.ops.elementwise import ABS, CHAIN, STOP_GRADIENT, WHERE

Parts: TypeAlias = tuple[Node, Node]

_LOG_2 = math.log(2)
_SATURATED = 20  # Beyond it, exp(-2x) is lost beside 1 even in float64.
_LIFT = 2.0**64  # Brings any subnormal among the normal numbers.


def _named(name: str) -> Callable[..., Node]:
    return lambda *operands: OPS[name](*operands)


sqrt, exp, expm1, log, log1p = map(_named, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, sinh, cosh, asinh = map(_named, ("sin", "cos", "tan", "sinh", "cosh", "asinh"))
atan2, hypot, copysign = map(_named, ("atan2", "hypot", "copysign"))


def _is_infinite(x: Node) -> Node:
    return ABS(x).equals(math.inf)


def _is_finite(x: Node) -> Node:
    return ABS(x) < math.inf


def _exceeds(x: Node, y: Node, bound: float) -> Node:
    return (ABS(x) > bound) | (ABS(y) > bound)


def _by_range(x: Node, y: Node, huge: float, tiny: float, otherwise: float = 1) -> Node:
    """A number for each value: for those near overflow, for those near the subnormals, and for the rest."""
    info = np.finfo(x.dtype)
    is_tiny = ~_exceeds(x, y, float(info.smallest_normal / info.eps))
    return WHERE(_exceeds(x, y, float(info.max) / 4), huge, WHERE(is_tiny, tiny, x.scalar(otherwise)))


def _divide(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """Smith's method, on operands scaled so that neither its sums overflow nor its products vanish."""
    above, below = _by_range(a, b, 0.25, _LIFT), _by_range(c, d, 0.25, _LIFT)
    a, b, c, d = a * above, b * above, c * below, d * below
    turns = ABS(c) < ABS(d)  # Then both are multiplied by -i.
    a, b, c, d = WHERE(turns, b, a), WHERE(turns, -a, b), WHERE(turns, d, c), WHERE(turns, -c, d)
    ratio, is_real = d / c, d.equals(0)
    size = WHERE(is_real, c, c + d * ratio)
    re, im = WHERE(is_real, a, a + b * ratio), WHERE(is_real, b, b - a * ratio)
    return re / size * (below / above), im / size * (below / above)


def _sqrt(x: Node, y: Node) -> Parts:
    scale = _by_range(x, y, 0.25, _LIFT)
    larger = sqrt((ABS(x) * scale + hypot(x * scale, y * scale)) * 0.5) * _by_range(x, y, 2, _LIFT**-0.5)
    smaller = WHERE(larger.equals(0), 0, ABS(y) / (2 * larger))
    re, im = WHERE(x < 0, smaller, larger), copysign(WHERE(x < 0, larger, smaller), y)
    return WHERE(_is_infinite(y), math.inf, re), WHERE(_is_infinite(y), y, im)


def _exp(x: Node, y: Node) -> Parts:
    is_large = x > _SATURATED  # In two factors, since exp(x) may overflow where its product with a sine does not.
    first = exp(WHERE(is_large, x * 0.5, x))
    second = WHERE(is_large, first, 1)
    re, im = first * cos(y) * second, first * sin(y) * second
    has_no_angle = _is_infinite(x) & ~_is_finite(y)
    return WHERE(has_no_angle, first, re), WHERE(y.equals(0), y, WHERE(has_no_angle & (x < 0), copysign(0, y), im))


def _expm1(x: Node, y: Node) -> Parts:
    re, im = _exp(x, y)
    half_sine = sin(y * 0.5)
    return WHERE(ABS(x) < 1, expm1(x + 0) * cos(y) - 2 * half_sine * half_sine, re - 1), im


def _log_size(x: Node, y: Node) -> Node:
    scale, larger, smaller = _by_range(x, y, 0.25, _LIFT), ABS(x).maximum(ABS(y)), ABS(x).minimum(ABS(y))
    size = hypot(x * scale, y * scale)
    far = log(size) - _by_range(x, y, math.log(0.25), math.log(_LIFT), 0)
    near = 0.5 * log1p((larger - 1) * (larger + 1) + smaller * smaller)
    return WHERE((larger > 0.5) & (larger < 2), near, far)


def _log(x: Node, y: Node, base: float = math.e) -> Parts:
    re, im = _log_size(x, y), atan2(y, x)
    return (re, im) if base == math.e else (re / math.log(base), im / math.log(base))


def _log1p(x: Node, y: Node) -> Parts:
    re, im = _log(1 + x, y)
    return WHERE((ABS(x) < 0.5) & (ABS(y) < 0.5), 0.5 * log1p(x * (2 + x) + y * y), re), im


def _power(x: Node, y: Node, c: Node, d: Node) -> Parts:
    a, b = _log(x, y)
    return _exp(CHAIN(c, a) - CHAIN(d, b), CHAIN(d, a) + CHAIN(c, b))  # So that 0 ** 0 is 1, and 0 ** 2 is 0.


def _hyperbolic_products(x: Node, with_sinh: Node, with_cosh: Node) -> Parts:
    """`sinh(x) * with_sinh` and `cosh(x) * with_cosh`, which may be finite where the first factors are not."""
    is_large, root = ABS(x) > _SATURATED, exp(ABS(x) * 0.5)
    odd = WHERE(is_large, copysign(root, x) * 0.5 * with_sinh * root, sinh(x) * with_sinh)
    return odd, WHERE(is_large, root * 0.5 * with_cosh * root, cosh(x) * with_cosh)


def _sinh(x: Node, y: Node) -> Parts:
    re, im = _hyperbolic_products(x, cos(y), sin(y))
    return WHERE(~_is_finite(y) & (x.equals(0) | _is_infinite(x)), x, re), WHERE(y.equals(0), y, im)


def _cosh(x: Node, y: Node) -> Parts:
    im, re = _hyperbolic_products(x, sin(y), cos(y))
    im = WHERE(y.equals(0), y * copysign(1, x), WHERE(x.equals(0) & ~_is_finite(y), 0, im))
    return WHERE(_is_infinite(x) & ~_is_finite(y), math.inf, re), im


def _tanh(x: Node, y: Node) -> Parts:
    """Kahan's form, which has no difference to cancel near the poles."""
    tangent, sine, is_large = tan(y), sinh(x), ABS(x) > _SATURATED
    secant_squared = 1 + tangent * tangent
    below = 1 + secant_squared * sine * sine
    re = WHERE(is_large, copysign(1, x), secant_squared * sqrt(1 + sine * sine) * sine / below)
    im = WHERE(is_large, 4 * tangent / secant_squared * exp(-2 * ABS(x)), tangent / below)
    re = WHERE(x.equals(0), x, WHERE(_is_finite(x) & ~_is_finite(y), math.nan, re))
    return re, WHERE(y.equals(0) | _is_infinite(x), copysign(0, y), im)


def _dwarfs_one(x: Node, y: Node) -> Node:
    return _exceeds(x, y, 1 / float(np.finfo(x.dtype).eps))


def _inverse_sines(x: Node, y: Node) -> tuple[Node, Node, Node]:
    """The real parts of asin and of acos, and the imaginary part of asin. Kahan's form, from sqrt(1 -+ z)."""
    (a, b), (c, d), is_far = _sqrt(1 - x, -y), _sqrt(1 + x, y), _dwarfs_one(x, y)
    for_sine = atan2(x, WHERE(is_far, ABS(y), a * c - b * d))
    for_cosine = WHERE(is_far, atan2(ABS(y), x), 2 * atan2(a, c))
    im = copysign(WHERE(is_far, _log_size(x, y) + _LOG_2, asinh(a * d - b * c)), y)
    return WHERE(x.equals(0), x, for_sine), WHERE(x.equals(0), math.pi / 2, for_cosine), im


def _asin(x: Node, y: Node) -> Parts:
    re, _, im = _inverse_sines(x, y)
    return re, im


def _acos(x: Node, y: Node) -> Parts:
    _, re, im = _inverse_sines(x, y)
    return re, -im


def _acosh(x: Node, y: Node) -> Parts:
    _, angle, im = _inverse_sines(x, y)
    return ABS(im), copysign(angle, y)


def _atanh(x: Node, y: Node) -> Parts:
    size, is_far, is_infinite = ABS(x), _dwarfs_one(x, y), _is_infinite(x) | _is_infinite(y)
    to_pole, half = hypot(1 - size, y), hypot(x * 0.5, y * 0.5)
    is_at_pole = to_pole < float(np.finfo(x.dtype).eps)
    re = WHERE(is_at_pole, 0.5 * (_LOG_2 - log(to_pole)), 0.25 * log1p(4 * size / (to_pole * to_pole)))
    re = WHERE(is_infinite | x.equals(0), 0, WHERE(is_far, size * 0.25 / half / half, re))
    is_right_angle = (is_far & x.equals(x) & y.equals(y)) | _is_infinite(y)
    im = WHERE(is_right_angle, math.pi / 2, 0.5 * atan2(2 * y, (1 - size) * (1 + size) - y * y))
    return copysign(re, x), copysign(im, y)


def _mirrored(odd: Callable[[Node, Node], Parts]) -> Callable[[Node, Node], Parts]:
    """Swapping the parts before and after an odd function turns it from circular to hyperbolic, or back."""
    return lambda x, y: odd(y, x)[::-1]


_FORMULAS: dict[str, Callable[..., Parts]] = {
    "divide": _divide,
    "power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda x, y: _log(x, y, 2),
    "log10": lambda x, y: _log(x, y, 10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _mirrored(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
FUNCTIONS = tuple(_FORMULAS)

# The derivative by each operand, from the result and the operands.
_SLOPES: dict[str, Callable[..., list[Node]]] = {
    "divide": lambda out, z, w: [1 / w, -out / w],
    "power": lambda out, z, w: [CHAIN(w, OPS["power"](z, w - 1)), CHAIN(out, log(z))],
    "sqrt": lambda out, z: [0.5 / out],
    "exp": lambda out, z: [out],
    "expm1": lambda out, z: [exp(z)],
    "log": lambda out, z: [1 / z],
    "log1p": lambda out, z: [1 / (1 + z)],
    "log2": lambda out, z: [(1 / _LOG_2) / z],
    "log10": lambda out, z: [(1 / math.log(10)) / z],
    "sinh": lambda out, z: [cosh(z)],
    "cosh": lambda out, z: [sinh(z)],
    "tanh": lambda out, z: [(1 - out) * (1 + out)],
    "sin": lambda out, z: [cos(z)],
    "cos": lambda out, z: [-sin(z)],
    "tan": lambda out, z: [1 + out * out],
    "asin": lambda out, z: [1 / _root_of_one_less_square(z)],
    "acos": lambda out, z: [-1 / _root_of_one_less_square(z)],
    "atan": lambda out, z: [1 / (1 + z * z)],
    "asinh": lambda out, z: [1 / _root_of_one_less_square(complex_of(-imag(z), real(z)))],
    "acosh": lambda out, z: [1 / (sqrt(_shifted(z, -1)) * sqrt(_shifted(z, 1)))],
    "atanh": lambda out, z: [1 / ((1 - z) * (1 + z))],
}


def _shifted(z: Node, by: float) -> Node:
    """Unlike `z + by`, it keeps an imaginary -0, and so the side of a cut."""
    return complex_of(real(z) + by, imag(z))


def _root_of_one_less_square(z: Node) -> Node:
    return sqrt(_shifted(-z, 1)) * sqrt(_shifted(z, 1))


def _decomposition(*operands: Node, function: str) -> Node:
    return complex_of(*_FORMULAS[function](*[part(z) for z in operands for part in (real, imag)]))


def _check(*operands: Node, function: str) -> None:
    OPS[function].operands.check(function, len(operands), ())
    check_dtype(function, operands[0].dtype, COMPLEXES)
    check_same_dtype(function, *operands)


HOLOMORPHIC: Op = define_op(
    "holomorphic",
    "elementwise",
    lambda z, w=None, *, function: z.type,
    operands="z w?",
    attrs={"function": one_of(*FUNCTIONS)},
    check=_check,
    reference=lambda *operands, function: getattr(np, function)(*operands),
    vjp=lambda grad, out, *operands, function: [CHAIN(grad, slope) for slope in _SLOPES[function](out, *operands)],
    decomposition=_decomposition,
    dtypes=COMPLEXES,
    samples=[sample(values(3, 37), function="sqrt"), sample(values(5), values(5), function="divide")],
    accuracy="elementary",
)


def sign(z: Node) -> Node:
    """`z / abs(z)`, and 0 at 0."""
    larger = STOP_GRADIENT(ABS(real(z)).maximum(ABS(imag(z))))  # Dividing by it first keeps abs in range.
    is_zero = larger.equals(0)
    x, y = (part(z) / WHERE(is_zero, 1, larger) for part in (real, imag))
    size = OPS["hypot"](WHERE(is_zero, 1, x), y)
    return WHERE(is_zero, 0, complex_of(x / size, y / size))
