"""Counter-based random bits (Threefry-2x32 with 20 rounds), and the map from uniform to normal values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.core.dtypes import DType, float32, uint32
from parigrad.core.shapes import Shape
from parigrad.graph.op import Node, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import SIZE, check_dtype, check_type, integer
from parigrad.ops.elementwise import LOG, SQRT, WHERE
from parigrad.ops.sources import iota

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: Sequence[Any], x: Any, y: Any, wrap: Callable[[Any], Any] = lambda word: word) -> tuple[Any, Any]:
    """Encrypts the counter (x, y). `wrap` cuts words to 32 bits, for integers that do not wrap by themselves."""
    schedule = [key[0], key[1], key[0] ^ key[1] ^ _PARITY]
    x, y = wrap(x + schedule[0]), wrap(y + schedule[1])
    for stage in range(1, 6):
        for rotation in _ROTATIONS[(stage - 1) % 2]:
            x = wrap(x + y)
            y = wrap((y << rotation) | (y >> (32 - rotation))) ^ x
        x, y = wrap(x + schedule[stage % 3]), wrap(y + schedule[(stage + 1) % 3] + stage)
    return x, y


def _random_words(key: Node, count: int) -> Node:
    # Word i of the first half and word i of the second come from one counter; an odd middle word pairs with 0.
    half = (count + 1) // 2
    position = iota(count, key.device, uint32)
    in_first = position < half
    low = WHERE(in_first, position, position - half)
    high = WHERE(low < count - half, low + half, 0)
    words = [key.slice(0, index, 1) for index in (0, 1)]
    return WHERE(in_first, THREEFRY(*words, low, high, word=0), THREEFRY(*words, low, high, word=1))


def _random_words_reference(key: np.ndarray, count: int) -> np.ndarray:
    counters = np.concatenate([np.arange(count), np.zeros(count % 2)]).astype(uint32).reshape(2, -1)
    return np.concatenate(threefry([key[:1], key[1:]], *counters))[:count]


def _check_words(*words: Node, word: int) -> None:
    for each in words:
        check_dtype("threefry", each.dtype, (uint32,))


def _random_words_type(key: Node, count: int) -> tuple[Shape, DType]:
    check_type("random_words", "key", key, (2,), uint32)
    return (count,), uint32


def _exact_erfinv(u: float) -> float:
    from statistics import NormalDist

    return NormalDist(sigma=0.5**0.5).inv_cdf((u + 1) / 2)


def _erfinv_type(u: Node) -> tuple[Shape, DType]:
    check_dtype("erfinv", u.dtype, (float32,))
    return u.shape, float32


THREEFRY = define_op(
    "threefry",
    "elementwise",
    lambda key_low, key_high, x, y, word: x.type,
    operands="key_low key_high x y",
    attrs={"word": integer(0, 1)},
    check=_check_words,
    reference=lambda key_low, key_high, x, y, word: threefry([key_low, key_high], x, y)[word],
    dtypes=(uint32,),
    samples=[sample(*[values(37)] * 4, word=word) for word in (0, 1)],
)
RANDOM_WORDS = define_op(
    "random_words",
    "composite",
    _random_words_type,
    operands="key",
    attrs={"count": SIZE},
    reference=_random_words_reference,
    decomposition=_random_words,
    dtypes=(uint32,),
    samples=[sample(values(2), count=count) for count in (0, 1, 6, 1001)],
)

# erfinv(u) / u as minimax polynomials in w - 2.5 and in sqrt(w) - 3, where w = -log(1 - u²). Lowest power first.
_CENTRE = (
    1.5014094, 0.24664071, -0.0041776947, -0.0012536938, 0.00021859742,
    -4.40057e-06, -3.528225e-06, 3.4404385e-07, 2.8509175e-08,
)  # fmt: skip
_TAIL = (
    2.832977, 1.0016754, 0.009437672, -0.0076324083, 0.005748843,
    -0.00364765, 0.0013217023, 7.9116995e-05, -0.0001756023,
)  # fmt: skip


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = x.filled(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _erfinv(u: Node) -> Node:
    w = -LOG((1 - u) * (1 + u))
    return u * WHERE(w < 5, _polynomial(w - 2.5, _CENTRE), _polynomial(SQRT(w) - 3, _TAIL))


# For float32 values strictly between -1 and 1.
ERFINV = define_op(
    "erfinv",
    "composite",
    _erfinv_type,
    operands="u",
    reference=np.vectorize(_exact_erfinv, otypes=[float]),
    decomposition=_erfinv,
    dtypes=(float32,),
    samples=[sample(values(200, low=low, high=0.9999999), smooth=False) for low in (-0.99, 0.999)],
    accuracy="accumulated",
)
