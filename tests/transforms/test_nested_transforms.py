"""Transforms inside each other in every order, forward derivatives, Jacobians, and printing under all of them."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_table import FULL

import parigrad as pg
from parigrad import nn

MATRIX = np.random.default_rng(0).uniform(-1, 1, (3, 3))
DIRECTION = np.array([0.5, -1.0, 0.25])
STEP = 1e-2  # The differences below are of fourth order, so three nested ones are still good to about 1e-6.


def base(xp):
    return lambda x: xp.tanh(x @ xp.asarray(MATRIX)) * x[::-1] + xp.exp(x * 0.5).sum()


def slope(f, x, direction):
    near, far = (f(x + step * direction) - f(x - step * direction) for step in (STEP, 2 * STEP))
    return (8 * near - far) / (12 * STEP)


def with_own_rule(f):
    custom = pg.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), x), lambda x, g: pg.vjp(f, x)[1](g))
    return custom


# Each takes a function from three numbers to three and gives another, once by a transform and once in NumPy.
TRANSFORMS = {
    "grad": (
        lambda f: pg.grad(lambda x: f(x) @ pg.asarray(DIRECTION)),
        lambda f: lambda x: np.array([slope(f, x, unit) @ DIRECTION for unit in np.eye(3)]),
    ),
    "jvp": (lambda f: lambda x: pg.jvp(f, (x,), (DIRECTION,))[1], lambda f: lambda x: slope(f, x, DIRECTION)),
    "vmap": (
        lambda f: lambda x: pg.vmap(f, 1)(pg.stack([x, x * 0.5], 1)).sum(0),
        lambda f: lambda x: f(x) + f(x * 0.5),
    ),
    "scan": (
        lambda f: lambda x: pg.scan(lambda carry, scale: (f(carry * scale), None), x, np.array([1.0, 0.05]))[0] * 0.1,
        lambda f: lambda x: f(f(x) * 0.05) * 0.1,
    ),
    "compile": (pg.compile, lambda f: f),
    "checkpoint": (pg.checkpoint, lambda f: f),
    "custom_vjp": (with_own_rule, lambda f: f),
}
TRIPLES = list(itertools.product(TRANSFORMS, repeat=3))
ORDERS = [*itertools.product(TRANSFORMS, repeat=2), *(TRIPLES if FULL else random.Random(0).sample(TRIPLES, 24))]


@pytest.mark.parametrize("order", ORDERS, ids="-of-".join)
def test_nested_transforms_match_finite_differences(order):
    f, reference, x = base(pg), base(np), np.array([0.3, -0.7, 0.9])
    for name in reversed(order):
        f, reference = TRANSFORMS[name][0](f), TRANSFORMS[name][1](reference)
    with pg.default_device("cpu"):
        assert_allclose(f(pg.asarray(x)), reference(x), rtol=1e-4, atol=1e-5)


@pytest.fixture(params=[lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
def run(request, device):
    return lambda f, *args: request.param(f)(*args)


def test_tangents_follow_trees_and_modules(run):
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": [[2.0]], "bias": [1.0]})

    def f(model, tree):
        return {"y": model(tree["x"]), "place": tree["x"].argmax()}, "aux"

    tangents = {"bias": [100.0], "weight": [[10.0]]}, {"none": None, "x": [1.0]}
    out, pushed, aux = run(lambda x: pg.jvp(f, (model, {"x": x, "none": None}), tangents, True), pg.asarray([3.0]))
    assert (out["y"].item(), pushed["y"].item(), pushed["place"].item(), aux) == (7, 132, 0, "aux")


def test_a_zero_tangent_stays_zero_at_an_infinite_slope(run):
    x, tangent = pg.asarray([0.0, 4.0]), pg.asarray([0.0, 1.0])
    assert run(lambda x: pg.jvp(lambda x: pg.sqrt(x) + pg.log(x) + 1 / x, (x,), (tangent,))[1], x).tolist() == [
        0,
        0.4375,
    ]


@pytest.mark.parametrize(
    "hessian", [pg.hessian, lambda f: pg.jacrev(pg.grad(f)), lambda f: pg.jacfwd(pg.jacfwd(f))], ids=["fr", "rr", "ff"]
)
def test_the_branch_not_taken_stays_out_of_second_derivatives(run, hessian):
    def f(x):
        return pg.where(x > 0, pg.sqrt(x) + pg.log(x) + x**1.5, x * x).sum()

    curvature = -1 / 32 - 1 / 16 + 3 / 8
    assert_allclose(run(hessian(f), pg.asarray([-1.0, 0.0, 4.0])), np.diag([2, 2, curvature]), rtol=1e-6)


def test_nested_tangents_are_not_confused(run):
    def slope_of(f, x):
        return pg.jvp(f, (x,), (1.0,))[1]

    assert run(lambda x: slope_of(lambda a: a * slope_of(lambda b: a + b, a), x), pg.asarray(2.0)).item() == 1


@pytest.mark.parametrize("jacobian", [pg.jacfwd, pg.jacrev])
def test_jacobians_have_the_outputs_axes_and_trees_first(run, jacobian):
    w, x = MATRIX[:2].astype(np.float32), DIRECTION.astype(np.float32)
    blocks, aux = run(jacobian(lambda w, x: ({"y": w @ x, "sum": x.sum()}, x * 2), (0, 1), True), w, x)
    assert_allclose(blocks["y"][0], np.einsum("ij,k->ijk", np.eye(2), x))
    assert_allclose(blocks["y"][1], w)
    assert ([block.tolist() for block in blocks["sum"]], aux.tolist()) == ([[[0] * 3] * 2, [1] * 3], [1, -2, 0.5])


def test_the_hessian_of_a_quadratic_form(run):
    matrix = MATRIX.astype(np.float32)
    assert_allclose(run(pg.hessian(lambda x: x @ matrix @ x), pg.ones(3)), matrix + matrix.T, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pg.jvp(pg.sin, pg.ones(2), pg.ones(2)), pg.DTypeError, "tuples"),
        (lambda: pg.jvp(pg.sin, (pg.ones(2),), (pg.ones(3),)), pg.ShapeError, r"shape \(3,\)"),
        (lambda: pg.jvp(pg.add, (1.0, 1.0), (1.0,)), pg.ShapeError, "same tuples"),
        (lambda: pg.jacrev(lambda x: x * 1j)(1.0), pg.DTypeError, "real outputs"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_printing_happens_once_for_each_call_and_example(run, capsys):
    def f(x, scale):
        pg.debug_print("{} times {scale}", x, scale=scale)
        return x * x * scale

    rows = pg.vmap(pg.vmap(pg.checkpoint(f), (0, None)))
    gradient = run(pg.grad(lambda x: rows(x, pg.asarray([5, 6])).sum()), pg.asarray([[1.0, 2.0], [3.0, 4.0]]))
    assert gradient.tolist() == [[10, 20], [36, 48]]
    assert capsys.readouterr().out.splitlines() == ["1.0 times 5", "2.0 times 5", "3.0 times 6", "4.0 times 6"]


def test_a_custom_rule_can_print_its_cotangents(run, capsys):
    shown = pg.custom_vjp(lambda x: x)
    shown.defvjp(lambda x: (x, None), lambda _, g: (pg.debug_print(cotangent=g) or g,))
    run(pg.grad(lambda x: (pg.vmap(shown)(x) ** 2).sum()), pg.asarray([1.0, 2.0]))
    assert capsys.readouterr().out.split() == ["cotangent=2.0", "cotangent=4.0"]
