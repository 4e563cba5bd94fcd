"""Fits the polynomials of the elementary functions, and writes ir/elementary/coefficients.py."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parent.parent / "src/parigrad/kernels/elementary/coefficients.py"
HEAD = '''"""Polynomials through Chebyshev points, lowest power first. scripts/fit_coefficients.py writes this file."""

from fractions import Fraction

from parigrad.core.dtypes import float32, float64
'''
DIGITS = {"float32": 24, "float64": 53}
BOTH, FLOAT64 = ("float32", "float64"), ("float64",)
mp.mp.prec = 1400


def odd_tail(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """P, where function(x) = x + x**3 P(x**2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def scaled_erfc(t: Any) -> Any:
    x = (1 + 3 * t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x)


# Name, meaning, function, interval, the most that an error in it weighs in the result, and dtypes.
FITS = [
    ("EXP", "exp(x) = 1 + x + x**2 P(x)", lambda x: (mp.expm1(x) - x) / x**2, (-0.348, 0.349), 0.3, BOTH),
    ("SINH", "sinh(x) = x + x**3 P(x**2)", odd_tail(mp.sinh), (0, 1), 1, BOTH),
    ("TANH", "tanh(x) = x + x**3 P(x**2)", odd_tail(mp.tanh), (0, 0.391), 0.4, FLOAT64),
    ("ERF", "erf(x) = x + x P(x**2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, (0, 1), 1, FLOAT64),
    ("ERFC", "erfc(x) = exp(-x**2) P((x - 1) / (x + 3))", scaled_erfc, (0, 0.556), 0.4, FLOAT64),
    ("ATANH", "atanh(x) = x + x**3 P(x**2)", odd_tail(mp.atanh), (0, 0.0295), 0.03, BOTH),
    (
        "FINE_ATANH",
        "atanh(x) = x + x**3 / 3 + x**5 P(x**2)",
        lambda z: (odd_tail(mp.atanh)(z) - mp.mpf(1) / 3) / z,
        (0, 0.0295),
        0.5,
        BOTH,
    ),
    ("SIN", "sin(x) = x + x**3 P(x**2)", odd_tail(mp.sin), (0, 0.63), 0.7, BOTH),
    ("COS", "cos(x) = 1 + x**2 P(x**2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, (0, 0.63), 0.7, BOTH),
    ("TAN", "tan(x) = x + x**3 P(x**2)", odd_tail(mp.tan), (0, 0.63), 0.5, BOTH),
    ("ASIN", "asin(x) = x + x**3 P(x**2)", odd_tail(mp.asin), (0, 0.25), 0.5, BOTH),
    ("ATAN", "atan(x) = x + x**3 P(x**2)", odd_tail(mp.atan), (0, 0.25), 0.25, BOTH),
]


def fit(function: Callable[[Any], Any], interval: tuple[float, float], weight: float, dtype: str) -> list[str]:
    """The shortest that costs the result a quarter of a rounding error at most."""
    with mp.workprec(200):
        for count in range(2, 40):
            # Nudged, since most of the functions are quotients that have no value at 0 itself.
            terms, error = mp.chebyfit(lambda x: function(x or mp.mpf(1e-20)), interval, count, error=True)
            if error * weight < 2.0 ** -(DIGITS[dtype] + 2):
                return [str(np.dtype(dtype).type(float(term))) for term in reversed(terms)]
    raise ValueError("no polynomial of a useful length fits")


def wrapped(items: list[str], indent: int) -> str:
    return textwrap.fill(", ".join(items) + ",", 120, initial_indent=" " * indent, subsequent_indent=" " * indent)


def main() -> None:
    lines = [HEAD, "# fmt: off"]
    for name, meaning, function, interval, weight, dtypes in FITS:
        lines.append(f"{name} = {{  # {meaning}")
        for dtype in dtypes:
            lines += [f"    {dtype}: (", wrapped(fit(function, interval, weight, dtype), 8), "    ),"]
        lines.append("}")
    limbs = [f"0x{int(mp.ldexp(2 / mp.pi, 24 * n)) % 2**24:06X}" for n in range(1, 51)]
    lines += ["TWO_OVER_PI = (  # Its bits after the point, 24 at a time.", wrapped(limbs, 4), ")", "# fmt: on", ""]
    for name, value in {"PI": mp.pi, "LN2": mp.ln2, "LN10": mp.ln10}.items():
        lines.append(f'{name} = Fraction("{mp.nstr(value, 60)}")')
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
