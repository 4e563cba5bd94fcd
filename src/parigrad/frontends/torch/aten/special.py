"""Rules for special functions and orthogonal polynomials."""

from typing import Any

from parigrad.arrays import Array
from parigrad.core.dtypes import widened
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.elementwise import promoting
from parigrad.frontends.torch.aten.table import Rule, cast, promoted, result_type, rule
from parigrad.nn import functional as F

_FUNCTIONS: dict[str, Rule] = {
    "lgamma": pg.lgamma, "digamma": pg.digamma, "special_zeta": pg.zeta, "erfc": pg.erfc, "erfinv": pg.erfinv,
    "special_erfcx": pg.erfcx, "special_ndtr": pg.ndtr, "special_ndtri": pg.ndtri, "special_i0e": pg.i0e,
    "special_i1e": pg.i1e, "i0 special_modified_bessel_i0": pg.i0, "special_i1 special_modified_bessel_i1": pg.i1,
}  # fmt: skip
for _names, _function in _FUNCTIONS.items():
    rule(_names)(promoting(_function, floating=True))
rule("polygamma")(lambda n, x: pg.polygamma(n, *promoted(x, floating=True)))


def _polynomials(first: Rule, following: Rule, is_shifted: bool = False) -> Rule:
    """A family that starts with 1 and `first(x)`. `following(x, k, p, q)` has those of degrees k - 1 and k."""

    def evaluate(x: Any, degree: Any) -> Array:
        dtype = widened(result_type(*promoted(x, degree, floating=True)))
        x, degree = pg.broadcast_arrays(*(pg.stop_gradient(pg.asarray(each, dtype)) for each in (x, degree)))
        degree = pg.where(pg.isfinite(degree), pg.trunc(degree), -1)  # Or the loop would never end.
        x = x + x - 1 if is_shifted else x

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            k, p, q = state
            return k + 1, q, pg.where(k < degree, following(x, k, p, q), q)

        start = pg.ones((), pg.int32), pg.ones_like(x), first(x)
        last = pg.while_loop(lambda state: pg.any(state[0] < degree), step, start)[2]
        return pg.where(degree > 0, last, cast(degree == 0, x.dtype))

    return evaluate


def _chebyshev(x: Array, k: Array, p: Array, q: Array) -> Array:
    return (x + x) * q - p


_FAMILIES: dict[str, tuple[Rule, Rule]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: x + x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: x + x, lambda x, k, p, q: (x + x) * q - 2 * k * p),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)),
}
for _name, _family in _FAMILIES.items():
    rule(f"special_{_name}")(_polynomials(*_family))
    if _family[1] is _chebyshev:
        rule(f"special_shifted_{_name}")(_polynomials(*_family, is_shifted=True))


@rule("binary_cross_entropy")
def binary_cross_entropy(p: Array, target: Array, weight: Array | None = None, reduction: int = 1) -> Array:
    """The slope of PyTorch's decomposition is not that of its op at 0 and 1."""
    return F.binary_cross_entropy(p, target, weight, reduction=("none", "mean", "sum")[reduction])
