"""`grad`, `value_and_grad`, `vjp` and `autocast`, and the values and gradients that other libraries got wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=[lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
def run(request):
    return lambda f, *args: request.param(f)(*args)


def test_gradients_have_the_shape_of_the_arguments_trees(run):
    tree = {"a": pg.asarray([1.0, 2.0]), "b": (pg.asarray(3.0), [pg.ones(2), None])}
    grads = run(pg.grad(lambda t: (t["a"] * t["b"][0]).sum()), tree)
    assert (grads["a"].tolist(), grads["b"][0].item(), grads["b"][1][0].tolist()) == ([3, 3], 3, [0, 0])
    assert grads["b"][1][1] is None


def test_argnums_and_aux(run):
    x = pg.asarray(2.0)
    f = pg.value_and_grad(lambda a, n, b: (a * b**n, {"sum": a + b}), argnums=(-1, 0), has_aux=True)
    (value, aux), grads = run(f, x, 2, x)
    assert (value.item(), aux["sum"].item(), [grad.item() for grad in grads]) == (8, 4, [8, 4])


def test_transforms_nest_in_any_order():
    x = pg.asarray(2.0)
    cube = pg.compile(lambda x: x * x * x)
    assert pg.grad(pg.compile(pg.grad(cube)))(x).item() == pg.compile(pg.grad(pg.grad(cube)))(x).item() == 12
    assert pg.grad(lambda a: a * pg.grad(lambda b: a + b)(a))(x).item() == 1


def test_second_derivatives_of_a_module(run):
    model = nn.Linear(1, 1, bias=False)
    model.load_state_dict({"weight": [[2.0]]})
    slope = pg.grad(lambda m: (m(pg.ones(1)) ** 3).sum())
    assert run(pg.grad(lambda m: slope(m)["weight"].sum()), model)["weight"].item() == pytest.approx(12)


def test_a_pullback_is_reusable_after_its_inputs_change_and_takes_keys_in_any_order():
    x = pg.asarray(3.0, pg.float64)
    out, pullback = pg.vjp(lambda x: {"square": x * x, "same": x}, x)
    pg.eval(out)
    x += 1
    assert [pullback({"same": c, "square": 0.0})[0].item() for c in (0.1, 1.0)] == [0.1, 1.0]
    assert pullback({"same": 0.0, "square": 1.0})[0].item() == 6


def test_reading_and_writing_under_grad():
    def f(x):
        y = x * x
        y[0] = 0
        return (y * x).sum() if y.sum().item() > 0 else x.sum()

    assert pg.grad(f)(pg.asarray([1.0, 2.0])).tolist() == [0, 12]


def test_buffers_are_written_once_and_get_no_gradient(run):
    class Counting(nn.Module):
        def __init__(self):
            self.w = pg.asarray(2.0)
            self.register_buffer("total", pg.asarray(0.0))

        def forward(self):
            self.total += self.w
            return self.w * self.w

    model = Counting()
    for _ in range(2):
        assert {name: x.item() for name, x in run(pg.grad(lambda m: m()), model).items()} == {"w": 4}
    assert model.total.item() == 4


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: pg.where(x > 0, pg.log(x), 0), [0, 0, 0.25]),
        (lambda x: pg.where(x > 0, pg.sqrt(x) / x, x), [1, 1, -0.0625]),
        (lambda x: x**0, [0, 0, 0]),
        (lambda x: x * pg.stop_gradient(x), [-1, 0, 4]),
        (lambda x: x[[1, 1, 1]], [0, 3, 0]),
    ],
)
def test_gradients_at_awkward_points(run, f, expected):
    assert run(pg.grad(lambda x: f(x).sum()), pg.asarray([-1.0, 0.0, 4.0])).tolist() == expected


def test_repeated_indices_all_add(run):
    assert run(pg.scatter_add, pg.zeros(2), pg.zeros(5000, pg.int64), pg.ones(5000)).tolist() == [5000, 0]


def test_gelu_and_tanh_do_not_overflow_inside(run):
    for f, x, values, slopes in (
        (lambda x: F.gelu(x, "tanh"), [-60, -14, 0.5, 12, 60], [0, 0, 0.345714, 12, 60], [0, 0, 0.867370, 1, 1]),
        (pg.tanh, [-100.0, 100.0], [-1, 1], [0, 0]),
    ):
        assert_allclose(run(f, pg.asarray(x)), values, atol=1e-6)
        assert_allclose(run(pg.grad(lambda x, f=f: f(x).sum()), pg.asarray(x)), slopes, atol=1e-6)


@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0.0, 0.0], [-np.inf, -np.inf]]])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(run, mask):
    def f(*qkv):
        out = F.attention(*qkv, mask=pg.asarray(mask))
        return (out * out).sum(), out

    grads, out = run(pg.grad(f, (0, 1, 2), has_aux=True), *(pg.random.normal((1, 2, 1, 8)) for _ in range(3)))
    assert out[0, 1, 0].tolist() == [0] * 8
    assert all(np.isfinite(np.asarray(grad)).all() for grad in grads)


def test_causal_attention_aligns_the_last_query_with_the_last_key(run):
    v = pg.asarray([2.0, 4.0, 9.0, 17.0]).reshape(1, 4, 1, 1)
    assert_allclose(run(lambda v: F.attention(pg.zeros((1, 2, 1, 1)), v, v, causal=True), v).flatten(), [5, 8], 1e-6)


def test_autocast_narrows_products_and_keeps_gradients_wide(run):
    def loss(w):
        with pg.autocast(pg.bfloat16):
            narrow = w @ w
            with pg.autocast(None):
                assert (narrow.dtype, (w @ w).dtype) == (pg.bfloat16, pg.float32)
            assert (w + w).dtype == pg.float32
        return narrow.astype(pg.float32).sum()

    value, grad = run(pg.value_and_grad(loss), pg.full((1, 1), 1 + 2**-10))
    assert (value.item(), grad.item(), grad.dtype) == (1, 2, pg.float32)


def test_a_derivative_keeps_the_modes_of_its_op():
    _, pullback = pg.vjp(lambda w: (w @ w).sum(), pg.full((1, 1), 1 + 2**-10))
    with pg.autocast(pg.bfloat16):
        assert pullback(1.0)[0].item() == 2 + 2**-9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pg.grad(lambda x: x)(pg.ones(2)), pg.ShapeError, "needs a scalar"),
        (lambda: pg.grad(lambda x: x * 1.0)(pg.asarray(1)), pg.DTypeError, "int64"),
        (lambda: pg.grad(lambda x: x.item())(1.0), pg.DTypeError, "no derivative"),
        (lambda: pg.grad(lambda x: (x, x))(1.0), pg.DTypeError, "has_aux"),
        (lambda: pg.grad(lambda x: x, has_aux=True)(1.0), pg.DTypeError, "pair"),
        (lambda: pg.grad(lambda x: x, argnums=1)(1.0), pg.ArgumentError, "argnums"),
        (lambda: pg.vjp(lambda x: x, pg.ones(2))[1](pg.ones(3)), pg.ShapeError, "cotangent"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
