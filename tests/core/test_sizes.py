import operator
import pickle
import random

import pytest

from parigrad.core.sizes import (
    Assumptions,
    at,
    common_divisor,
    divides,
    evaluator,
    if_at_least,
    inferred,
    is_at_least,
    is_same,
    maximum,
    minimum,
    oblivious,
    split_off,
    variable,
)
from parigrad.ir.indices import Atom, Index

LEAST = 2, 2, 0
A, B, C = (variable(number, least) for number, least in enumerate(LEAST))
OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, minimum, maximum] * 2,
    *[lambda a, b: a // maximum(b, 1), lambda a, b: a % maximum(b, 1), lambda a, b: a // 16, lambda a, b: a % 4] * 2,
    lambda a, b: if_at_least(a, 7, b, a + 1),
    lambda a, b: a & -8,
    lambda a, b: abs(a) >> 1,
]


def formula(rng, depth):
    """A function of three numbers, which takes ints and sizes alike."""
    if depth == 0:
        choice, number = rng.randrange(5), rng.choice([-3, 0, 1, 2, 3, 16, 48])
        return lambda *x: x[choice] if choice < 3 else number
    operation, left, right = rng.choice(OPERATIONS), formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    return lambda *x: operation(left(*x), right(*x))


def draws(rng, count=25):
    return [
        tuple(least + rng.choice([0, 1, rng.randrange(20), rng.randrange(300)]) for least in LEAST)
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_formulas_proofs_and_guards_agree_with_plain_integers(seed):
    rng = random.Random(seed)
    for _ in range(60):
        f, g, samples = formula(rng, 3), formula(rng, 2), draws(rng)
        with (assumptions := Assumptions(samples[0])).active():
            x, y = f(A, B, C), g(A, B, C)
            assert not assumptions.conditions
            compare = rng.choice([operator.lt, operator.ge, lambda x, y: bool(x - y)])
            answer = compare(x, y)
        evaluate = evaluator([x, y], assumptions.conditions)
        for values in samples:
            wanted = f(*values), g(*values)
            assert at((x, y), values) == wanted
            assert not is_at_least(x, y) or wanted[0] >= wanted[1]
            assert assumptions.conditions.hold(values) == (compare(*wanted) == answer)
            assert evaluate(values) == (wanted if compare(*wanted) == answer else None)


def test_common_identities_need_no_guard():
    assert is_same(A * B * 64 // (B * 16), A * 4) and is_same((B - 1) * A // (B - 1), A) and (A * 32) % 16 == 0
    assert is_at_least(A, A // 16 * 16) and is_at_least(15, A % 16) and is_at_least(A % B, 0)
    assert is_same(common_divisor(A * B * 6, B * 4), B * 2) and divides(B + 1, A * B + A) and not divides(2, A)
    assert split_off(A * 32 + 17, 16) == (A * 2 + 1, 1)


def test_a_long_sum_of_quotients_is_soon_seen_to_have_no_bound():
    a, b = variable(0), variable(1)
    total = sum((a + n) // (n + 2) * ((b + n) // (n + 3)) for n in range(30))
    assert not is_at_least(1 << 30, total) and is_at_least(total, 0)


def test_using_the_very_value_pins_it():
    with (assumptions := Assumptions((5, 7, 0))).active():
        assert isinstance(A, int) and len(range(B * 2)) == 14 and f"{B}" == "7"
    assert assumptions.conditions.pinned() == {1}
    assert assumptions.conditions.hold((9, 7, 1)) and not assumptions.conditions.hold((5, 8, 0))


def test_an_oblivious_size_is_never_taken_for_one():
    with (assumptions := Assumptions((5, 7, 0))).active():
        chunks = oblivious((A + 511) // 512)
        assert chunks != 1 and chunks > 1 and chunks * B != B
    assert not assumptions.conditions and at(chunks, (5,)) == 1 and not is_at_least(chunks, 2)


def test_a_size_survives_pickling():
    assert is_same(pickle.loads(pickle.dumps(A * B // 3)), A * B // 3)


def test_inference_finds_products_and_refuses_what_does_not_fit():
    found = inferred([(4, 9, 64, 36, 10, 72), (7, 11, 64, 77, 12, 154)])
    assert found.sizes == (A, B, 64, A * B, B + 1, A * B * 2)
    assert found.values_of((3, 5, 64, 15, 6, 30)) == (3, 5)
    for misfit in (3, 5, 32, 15, 6, 30), (3, 5, 64, 16, 6, 30), (1, 5, 64, 5, 6, 10):
        assert found.values_of(misfit) is None


def index_value(index, values, given):
    def of_atom(atom):
        if atom.kind == "value":
            return given[atom.operand]
        quotient, remainder = divmod(index_value(atom.operand, values, given), at(atom.divisor, values))
        return quotient if atom.kind == "div" else remainder

    for atom, _ in index.terms:
        assert 0 <= of_atom(atom) < at(atom.extent, values)
    return at(index.constant, values) + sum(of_atom(atom) * at(factor, values) for atom, factor in index.terms)


class Counter:
    lanes = 1


@pytest.mark.parametrize("seed", range(4))
def test_dividing_an_index_by_sizes_agrees_with_plain_integers(seed):
    rng, extents = random.Random(seed), [A, B, B - 1, A * B, 16, 3, A * 4, A + B, (B + 3) // 4]
    for _ in range(80):
        index, counters = Index(), []
        with Assumptions((5, 7, 0)).active():
            for extent in rng.choices(extents, k=3):
                counters.append((counter := Counter(), extent))
                place = Index([(Atom("value", extent, counter), 1)])
                index = index * extent + (place * -1 + (extent - 1) if rng.random() < 0.2 else place)
            index += rng.choice([0, 0, 1, B])
            first, second = rng.choice(extents) * rng.choice([1, 1, 4, B]), rng.choice(extents)
            quotient, remainder = index.divmod(first)
            parts = *quotient.divmod(second), remainder
        for values in draws(rng, 8):
            given = {x: rng.choice([0, (n := at(extent, values)) - 1, rng.randrange(n)]) for x, extent in counters}
            whole, left = divmod(index_value(index, values, given), at(first, values))
            assert [index_value(x, values, given) for x in parts] == [*divmod(whole, at(second, values)), left]
