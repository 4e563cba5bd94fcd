"""Moves that add elementwise steps with exactly known results."""

import parigrad as pg
from parigrad.core.dtypes import is_complex, is_float, widened
from random_programs.builder import INTEGERS, number


def _nonzero(xp, x):
    """Neither a divisor of 0 nor the sign of a zero or a NaN, which other ops leave open, decides a result."""
    return xp.where(abs(x) > number(xp, 0, x), x, number(xp, 1, x))


_SIGNED_UNARY = {"negative": lambda xp, x: -x, "add 3": lambda xp, x: x + number(xp, 3, x)}
_REAL_UNARY = _SIGNED_UNARY | {
    "abs": lambda xp, x: abs(x),
    "square": lambda xp, x: x * x,
    "sign": lambda xp, x: xp.sign(x),
    "relu": lambda xp, x: xp.maximum(x, number(xp, 0, x)),
}
_UNARY = {
    "bool": {"not": lambda xp, x: ~x},
    "integer": _REAL_UNARY | {"invert": lambda xp, x: ~x, "cube": lambda xp, x: x**3, "third": lambda xp, x: x // 3},
    "float": _REAL_UNARY
    | {
        "scale": lambda xp, x: x * 0.3 if xp is pg else (x.astype(widened(x.dtype)) * 0.3).astype(x.dtype),
        "root": lambda xp, x: xp.sqrt(abs(x)),
        "floor": lambda xp, x: xp.floor(x),
        "ceil": lambda xp, x: xp.ceil(x),
        "trunc": lambda xp, x: xp.trunc(x),
        "rint": lambda xp, x: xp.rint(x),
    },
    "complex": _SIGNED_UNARY | {"conj": lambda xp, x: xp.conj(x), "turn": lambda xp, x: x * 1j},
}

_SUMS = {"add": lambda xp, x, y: x + y, "subtract": lambda xp, x, y: x - y}
_ORDERED = {
    "minimum": lambda xp, x, y: xp.minimum(x, y),
    "maximum": lambda xp, x, y: xp.maximum(x, y),
    "compare": lambda xp, x, y: (x <= y).astype(x.dtype),
}
_BITWISE = {"and": lambda xp, x, y: x & y, "or": lambda xp, x, y: x | y, "xor": lambda xp, x, y: x ^ y}
_REAL_BINARY = {
    **_SUMS,
    **_ORDERED,
    "multiply": lambda xp, x, y: x * y,
    "choose": lambda xp, x, y: xp.where(x > y, x, -y),
}
_BINARY = {
    "bool": _ORDERED | _BITWISE,
    "integer": {
        **_REAL_BINARY,
        **_BITWISE,
        "remainder": lambda xp, x, y: x % y,
        "floor divide": lambda xp, x, y: x // y,
        "fmod": lambda xp, x, y: xp.fmod(x, y),
        "shift left": lambda xp, x, y: x << (y & 71),
        "shift right": lambda xp, x, y: x >> (y & 71),
    },
    "float": _REAL_BINARY
    | {
        "divide": lambda xp, x, y: x / (abs(y) + number(xp, 1, y)),
        "remainder": lambda xp, x, y: x % _nonzero(xp, y),
        "floor divide": lambda xp, x, y: x // _nonzero(xp, y),
        "fmod": lambda xp, x, y: xp.fmod(x, _nonzero(xp, y)),
        "copysign": lambda xp, x, y: xp.copysign(x, _nonzero(xp, y)),
    },
    "complex": _SUMS | {"unless equal": lambda xp, x, y: xp.where(x == y, -x, y)},
}


def _kind(dtype):
    return (
        "complex" if is_complex(dtype) else "float" if is_float(dtype) else "integer" if dtype in INTEGERS else "bool"
    )


def draw_binary(p, dtype):
    return p.random.choice(list(_BINARY[_kind(dtype)].items()))


def unary(p, x):
    p.add(*p.random.choice(list(_UNARY[_kind(p.values[x].dtype)].items())), x)


def binary(p, x):
    dtype = p.values[x].dtype
    operands = p.random.sample([x, p.partner(p.values[x].shape, dtype)], 2)
    if is_complex(dtype) and p.chance(0.4):  # NumPy may fuse the roundings of a complex product.
        p.add("multiply", _REAL_BINARY["multiply"], *map(p.summable, operands))
    else:
        p.add(*draw_binary(p, dtype), *operands)


def select(p, x):
    shape, dtype = p.values[x].shape, p.values[x].dtype
    p.add("where", lambda xp, *operands: xp.where(*operands), p.mask(shape), x, p.partner(shape, dtype))


def cast(p, x):
    p.converted(x, p.random.choice(p.dtypes))


def on_host(p, x):
    def halved(xp, x):
        return xp.linalg.solve(xp.full((1, 1), 2, dtype=x.dtype), x.reshape(1, x.size)).reshape(x.shape)

    if (x := p.converted(x, pg.float32)) in p.usable:
        p.add("solve", halved, x)
