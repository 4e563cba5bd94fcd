"""Prints `ops/special_series.py`: the Chebyshev series behind the special functions. It needs mpmath.

python scripts/special_series.py > src/parigrad/ops/special_series.py
"""

import textwrap

import mpmath as mp

POINTS = 64
PIVOT = 4  # t = (x - PIVOT) / (x + PIVOT) maps the positive numbers to (-1, 1).


def of_positive(function):
    return lambda t: function(PIVOT * (1 + t) / (1 - t))


SERIES = {
    "LGAMMA": ("lgamma(2 + r) / r, in t = 2r", lambda t: mp.loggamma(2 + t / 2) / (t / 2)),
    "ERFCX": ("erfcx(x) (x + 1/2)", of_positive(lambda x: mp.erfc(x) * mp.exp(x * x) * (x + 0.5))),
    "I0E": ("i0e(x) sqrt(x + PIVOT)", of_positive(lambda x: mp.besseli(0, x) * mp.exp(-x) * mp.sqrt(x + PIVOT))),
    "I1E": (
        "i1e(x) sqrt(x + PIVOT) (x + 1) / x",
        of_positive(lambda x: mp.besseli(1, x) * mp.exp(-x) * mp.sqrt(x + PIVOT) * (x + 1) / x),
    ),
}


def chebyshev_series(function):
    angles = [mp.pi * (n + 0.5) / POINTS for n in range(POINTS)]
    values = [function(mp.cos(angle)) for angle in angles]
    series = [2 * mp.fdot(values, [mp.cos(k * angle) for angle in angles]) / POINTS for k in range(POINTS)]
    series[0] /= 2
    while abs(series[-1]) < 2**-56:
        series.pop()
    return [float(term) for term in series]


if __name__ == "__main__":
    mp.mp.dps = 40
    print('"""Chebyshev series, lowest degree first, as scripts/special_series.py prints them."""\n')
    print(f"PIVOT = {PIVOT}  # A series over the positive numbers is in t = (x - PIVOT) / (x + PIVOT).")
    for name, (meaning, function) in SERIES.items():
        terms = textwrap.fill(" ".join(f"{term!r}," for term in chebyshev_series(function)), 116)
        print(f"# {meaning}.\n{name} = (\n{textwrap.indent(terms, '    ')}\n)  # fmt: skip")
