"""An integer that is a formula of variables, and arithmetic that serves such sizes and plain integers alike."""

import functools
import math
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.core.sizes import polynomials
from parigrad.core.sizes.assumptions import Assumptions, current
from parigrad.core.sizes.named import owner_of, unfinished
from parigrad.core.sizes.polynomials import Polynomial, constant, is_nonnegative, is_positive, of_atom, subtract
from parigrad.core.symbols import ValueNeeded, scalars_among

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# No code in these gives an op another meaning because two sizes happen to be equal.
_INNER_LAYERS = tuple(
    _PACKAGE + name + os.sep
    for name in ["core", "graph", "ops", "autodiff", "ir", "library", "compiler", "runtime", "tracing"]
) + (os.path.join(_PACKAGE, "arrays", "elementwise", "shortcuts.py"),)
_REFLECTED = {
    "add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "floor_divide": "__rfloordiv__",
    "remainder": "__rmod__", "divmod": "__rdivmod__", "less": "__gt__", "less_equal": "__ge__", "greater": "__lt__",
    "greater_equal": "__le__",
}  # fmt: skip
_STAND_INS = 1 << 30  # Numbers for variables that no graph has.


def _assumptions(size: "Size") -> Assumptions:
    if (assumptions := current.assumptions or owner_of(size.polynomial)) is None:
        raise AssertionError(f"the size {size.text} is used where it has no value")
    return assumptions


def _is_traced_outside(size: "Size", folders: str | tuple[str, ...]) -> bool:
    """Whether the code that called a method of `Size` is being traced, and lies elsewhere."""
    assumptions = current.assumptions or (owner_of(size.polynomial) if unfinished else None)
    if assumptions is None or assumptions.as_number is None:
        return False
    return not sys._getframe(2).f_code.co_filename.startswith(folders)


def _pinned(size: "Size") -> int:
    return _assumptions(size).pin(size.polynomial)


def polynomial_of(value: Any) -> Polynomial:
    return value.polynomial if type(value) is Size else constant(int(value))


def from_polynomial(p: Polynomial) -> Any:
    return Size(p) if (number := polynomials.as_constant(p)) is None else number


def _is_integer(value: Any) -> bool:
    return type(value) in (int, Size, bool) or issubclass(type(value), np.integer)


def _as_large(p: Polynomial) -> Polynomial | None:
    """With a variable of 2 or more in place of each oblivious size, if it has any."""
    if not (found := sorted({atom for monomial, _ in p for atom in monomial if atom[0] == "oblivious"})):
        return None
    new = {atom: ("var", _STAND_INS + number, 2) for number, atom in enumerate(found)}
    return tuple(sorted((tuple(sorted(new.get(atom, atom) for atom in monomial)), n) for monomial, n in p))


def _is_small(value: Any) -> bool:
    return type(value) is not Size and 0 <= value <= 2


def _is_at_least(size: "Size", p: Polynomial, other: Any) -> bool:
    """Whether `p`, which compares the size with the other, is 0 or more."""
    for form in (_is_small(other) and _as_large(p), p):
        if isinstance(form, tuple):
            if is_nonnegative(form):
                return True
            if is_positive(polynomials.scaled(form, -1)):
                return False
    return _assumptions(size).is_nonnegative(p)


def _equals(size: "Size", other: Any, is_strict: bool) -> Any:
    """Unless it `is_strict`, False means only that they are not known to be equal, and then takes no guard."""
    if not _is_integer(other):
        return _with_number(operator.eq, size, other)
    if not (p := subtract(size.polynomial, polynomial_of(other))):
        return True
    if (assumptions := current.assumptions or owner_of(p)) is None or _as_large(p) is not None:
        return False
    is_strict = is_strict or (type(other) is not Size and 0 <= other <= 1)  # Those sizes broadcast, or are empty.
    if not is_strict and polynomials.value_of(p, assumptions.values):
        return False
    if not is_strict and assumptions.ignores_chance and all(x[0] == "var" for monomial, _ in p for x in monomial):
        return False
    return not (is_positive(p) or is_positive(polynomials.scaled(p, -1))) and assumptions.is_zero(p)


def _floor_divide(a: Polynomial, b: Polynomial) -> Polynomial:
    if not from_polynomial(b) > 0:
        if not from_polynomial(b) < 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        a, b = polynomials.scaled(a, -1), polynomials.scaled(b, -1)
    return polynomials.floor_divide(a, b)


def _remainder(a: Polynomial, b: Polynomial) -> Polynomial:
    return subtract(a, polynomials.multiply(_floor_divide(a, b), b))


def _with_number(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """For an operation whose result is no polynomial. Arrays, nodes and values of the IR do it themselves."""
    size, other = (a, b) if type(a) is Size else (b, a)
    if not isinstance(other, int | float | complex | np.number | np.ndarray):
        return NotImplemented
    number = _assumptions(size).as_number
    if number is None or isinstance(other, complex | np.ndarray):
        number = _pinned
    return function(*[number(x) if type(x) is Size else x for x in (a, b)])


def _arithmetic(function: Callable[[Any, Any], Any], on_polynomials: Callable[..., Polynomial] | None) -> Any:
    def apply(a: Any, b: Any) -> Any:
        if on_polynomials is not None and _is_integer(a) and _is_integer(b):
            return from_polynomial(on_polynomials(polynomial_of(a), polynomial_of(b)))
        return _with_number(function, a, b)

    return apply, lambda self, other: apply(other, self)


def _comparison(function: Callable[[Any, Any], Any], sign: int, margin: int) -> Callable[[Any, Any], Any]:
    def compare(self: "Size", other: Any) -> Any:
        if not _is_integer(other):
            return _with_number(function, self, other)
        p = polynomials.scaled(subtract(self.polynomial, polynomial_of(other)), sign)
        return _is_at_least(self, subtract(p, constant(margin)), other)

    return compare


def _by_value(function: Callable[[Any, Any], Any]) -> Any:
    def apply(a: Any, b: Any) -> Any:
        return function(operator.index(a), operator.index(b)) if _is_integer(a) and _is_integer(b) else NotImplemented

    return apply, lambda self, other: apply(other, self)


class Size:
    """Passes for an int with `isinstance`. Arithmetic gives another size, or an int if the variables cancel.

    A comparison answers for the present values, and adds a guard unless it can be proved. Whatever needs the very
    value, such as `range` or NumPy, pins it by a guard. So code that knows nothing of sizes stays right.
    """

    __slots__ = ("polynomial", "_hash", "__weakref__")

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial, self._hash = polynomial, hash(polynomial)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @property
    def text(self) -> str:
        return (owner_of(self.polynomial) or polynomials).text_of(self.polynomial)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return from_polynomial, (self.polynomial,)

    def __hash__(self) -> int:
        if _is_traced_outside(self, _PACKAGE):  # It would be kept as a key, or be sought among plain ones.
            _pinned(self)
            raise ValueNeeded
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or _equals(self, other, _is_traced_outside(self, _INNER_LAYERS))

    def __ne__(self, other: object) -> bool:
        equals = self is other or _equals(self, other, _is_traced_outside(self, _INNER_LAYERS))
        return equals if equals is NotImplemented else not equals

    def __bool__(self) -> bool:
        _assumptions(self)
        return not _equals(self, 0, True)

    __lt__, __le__ = _comparison(operator.lt, -1, 1), _comparison(operator.le, -1, 0)
    __gt__, __ge__ = _comparison(operator.gt, 1, 1), _comparison(operator.ge, 1, 0)
    __add__, __radd__ = _arithmetic(operator.add, polynomials.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, subtract)
    __mul__, __rmul__ = _arithmetic(operator.mul, polynomials.multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, _remainder)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, None)
    _power, __rpow__ = _arithmetic(operator.pow, None)
    _and, __rand__ = _by_value(operator.and_)
    __or__, __ror__ = _by_value(operator.or_)
    __xor__, __rxor__ = _by_value(operator.xor)
    __rlshift__, __rrshift__ = _by_value(operator.lshift)[1], _by_value(operator.rshift)[1]

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if type(exponent) is int and 0 <= exponent <= 4 else self._power(exponent)

    def __and__(self, mask: Any) -> Any:
        if type(mask) is int and mask < 0 and -mask & (-mask - 1) == 0:
            return self - self % -mask
        return self % (mask + 1) if type(mask) is int and mask >= 0 and mask & (mask + 1) == 0 else self._and(mask)

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count) if _is_integer(count) else NotImplemented

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count) if _is_integer(count) else NotImplemented

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -self - 1

    def __abs__(self: Any) -> Any:
        return maximum(self, -self)

    def __pos__(self) -> "Size":
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None or digits >= 0 else round(_pinned(self), digits)

    def __index__(self) -> int:
        return _pinned(self)

    def __float__(self) -> float:
        return float(_pinned(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy's scalars do their arithmetic with it this way too."""
        operands, name = scalars_among(operands), ufunc.__name__
        is_simple = (
            method == "__call__" and not options and all(isinstance(x, int | float | np.number) for x in operands)
        )
        if is_simple and operands[-1] is self and _is_integer(operands[0]):
            if name in _REFLECTED:
                return getattr(self, _REFLECTED[name])(operands[0])
            if name in ("equal", "not_equal"):
                return _equals(self, operands[0], _is_traced_outside(self, _INNER_LAYERS)) == (name == "equal")
        number = (is_simple and _assumptions(self).as_number) or _pinned
        return getattr(ufunc, method)(*[number(x) if type(x) is Size else x for x in operands], **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_pinned(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(_pinned(self), name)

    def __format__(self, spec: str) -> str:
        return self.text if current.assumptions is None else format(_pinned(self), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return str(_pinned(self)) if current.assumptions and _is_traced_outside(self, _INNER_LAYERS) else self.text


def variable(number: int, least: int = 2) -> int:
    """Whoever gives it values must see to it that they are `least` or more."""
    return from_polynomial(of_atom("var", number, least))


def is_sized(*numbers: Any) -> bool:
    """Whether any of them is known only at run time."""
    return Size in map(type, numbers)


def hint(size: int) -> int:
    """The present value, with no guard. It may decide only what is right for all values, and changes no bits."""
    return polynomials.value_of(size.polynomial, _assumptions(size).values) if type(size) is Size else size


def as_number(value: Any) -> Any:
    """For arithmetic that is no formula of sizes: the symbol that follows a size in a trace, or else its value."""
    return (_assumptions(value).as_number or _pinned)(value) if type(value) is Size else value


def expect_at_least(size: int, bound: int) -> None:
    """Says which answer to this comparison a `Graph` should be built for, whose named sizes have no values yet."""
    if unfinished and is_sized(size, bound):
        p = subtract(polynomial_of(size), polynomial_of(bound))
        if (owner := owner_of(p)) is not None:
            owner.prefer(p, lambda value: value >= 0)


def is_same(a: int, b: int) -> bool:
    """Whether they are equal for all values. This and the next two take no guard, and are False if in doubt."""
    return polynomial_of(a) == polynomial_of(b) if is_sized(a, b) else a == b


def is_at_least(a: int, b: int) -> bool:
    return is_nonnegative(subtract(polynomial_of(a), polynomial_of(b))) if is_sized(a, b) else a >= b


def divides(divisor: int, size: int) -> bool:
    if not is_sized(divisor, size):
        return size % divisor == 0
    return not polynomials.long_division(polynomial_of(size), polynomial_of(divisor))[1]


def split_off(size: int, unit: int) -> tuple[int, int]:
    """As `count * unit + rest`, taking out the terms that are plainly multiples. It is `divmod` for ints."""
    if not is_sized(size, unit):
        return divmod(size, unit)
    count, rest = map(from_polynomial, polynomials.long_division(polynomial_of(size), polynomial_of(unit)))
    return (count, rest) if is_sized(rest, unit) else (count + rest // unit, rest % unit)


def common_divisor(*sizes: int) -> int:
    """`math.gcd` for ints. With sizes, the greatest that can be seen to divide them for all values."""
    if not is_sized(*sizes):
        return math.gcd(*sizes)
    for size in sizes:
        if is_at_least(size, 1) and all(divides(size, other) for other in sizes):
            return size
    return from_polynomial(polynomials.content(*map(polynomial_of, sizes)))


def constant_factor(*sizes: int) -> int:
    """The greatest plain int that divides them for all values."""
    if not is_sized(*sizes):
        return math.gcd(*sizes)
    return math.gcd(*[factor for size in sizes for _, factor in polynomial_of(size)])


def _extreme(kind: str, a: int, b: int) -> int:
    for high, low in ((a, b), (b, a)):
        if is_at_least(high, low):
            return high if kind == "max" else low
    return from_polynomial(of_atom(kind, *sorted(map(polynomial_of, (a, b)))))


def minimum(*sizes: int) -> int:
    """As `min`, but chosen at run time, with no guard."""
    return functools.reduce(functools.partial(_extreme, "min"), _outer(sizes, -1)) if is_sized(*sizes) else min(sizes)


def maximum(*sizes: int) -> int:
    return functools.reduce(functools.partial(_extreme, "max"), _outer(sizes, 1)) if is_sized(*sizes) else max(sizes)


def _outer(sizes: tuple[int, ...], sign: int) -> list[int]:
    """Without those that are known never to be the extreme, which keeps the formula short."""
    kept: list[int] = []
    for size in sizes:
        if not any(is_at_least(other * sign, size * sign) for other in kept):
            kept = [*(other for other in kept if not is_at_least(size * sign, other * sign)), size]
    return kept


def if_at_least(size: int, bound: int, chosen: int, otherwise: int) -> int:
    """`chosen if size >= bound else otherwise`, chosen at run time."""
    if is_at_least(size, bound) or is_same(chosen, otherwise):
        return chosen
    if is_at_least(bound, size + 1):
        return otherwise
    return from_polynomial(of_atom("if", *map(polynomial_of, (size - bound, chosen, otherwise))))


def by_bit_length(count: int, most: int, of_bits: Callable[[int], int] = int) -> int:
    """`of_bits(count.bit_length())`, with no guard, for a count of at most `most` bits."""
    if not is_sized(count):
        return of_bits(count.bit_length())
    result = of_bits(0)
    for bit in range(most):
        result = if_at_least(count, 1 << bit, of_bits(bit + 1), result)
    return result


def oblivious(size: int) -> int:
    """A positive size that the compiler treats as if it were never 1, nor equal to any other, and so needs no guard.

    It suits a count of chunks: the general kernel is right for one chunk too, and only a shortcut is lost.
    """
    if type(size) is not Size:
        return size
    return from_polynomial(of_atom("oblivious", polynomial_of(maximum(size, 1))))
