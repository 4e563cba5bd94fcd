"""`cond` and `while_loop`, against Python's `if` and `while` in float64, and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planning import through_a_file
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad import nn

pytestmark = pytest.mark.usefixtures("natively")
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])

W = np.array([[0.9, 0.5], [-0.3, 1.1]], np.float32)
XS = np.array([[0.3, 0.2], [-1.5, -0.4], [9.0, 1.0], [2.0, -0.7]], np.float32)


class Python:
    """NumPy, with the control flow of Python."""

    sqrt, tanh, sin = np.sqrt, np.tanh, np.sin

    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)

    def while_loop(condition, body, carry, max_steps=np.inf):
        steps = 0
        while steps < max_steps and condition(carry):
            carry, steps = body(carry), steps + 1
        return carry

    def scan(f, carry, length):
        for _ in range(length):
            carry = f(carry, None)[0]
        return carry, None


def branching(xp, w, x):
    """The side that is not taken gives NaN, from its operand and from what it closes over."""
    return xp.cond(x[0] > 0, lambda y: w @ (w[0] * xp.sqrt(y[0])), lambda y: w @ (y * xp.sqrt(-x[0])), x).sum()


def growing(xp, w, x, max_steps=12):
    """A step after the last would give NaN."""

    def body(carry):
        y = carry["y"]
        return {"y": y * 1.5, "total": carry["total"] + (w @ (y * xp.sqrt(20 - (y * y).sum()))).sum()}

    return xp.while_loop(lambda c: (c["y"] ** 2).sum() < 20, body, {"y": x, "total": 0}, max_steps=max_steps)["total"]


def cut_short(xp, w, x):
    return growing(xp, w, x, max_steps=2)


def nested(xp, w, x):
    def inner(y):
        return xp.while_loop(lambda y: (y * y).sum() > 1, lambda y: 0.5 * (w @ y), y, max_steps=6)

    def body(carry):
        return carry[0] + 1, xp.cond(carry[1][0] > 0, inner, lambda y: xp.sin(w @ y) + 1, carry[1])

    def step(y, _):
        return 2 * xp.while_loop(lambda c: c[0] < 2, body, (0, y), max_steps=3)[1], None

    return xp.scan(step, x, length=2)[0].sum()


programs = pytest.mark.parametrize("program", [branching, growing, cut_short, nested])


def expected(program, w, xs):
    return np.array([program(Python, w.astype(float), x.astype(float)) for x in xs])


def slopes(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    return np.array([(f(x + step) - f(x - step)) / 2e-6 for step in steps]).reshape(x.shape)


def expected_gradients(program, xs):
    return slopes(lambda w: expected(program, w, xs).sum(), W), slopes(lambda x: expected(program, W, x).sum(), xs)


def close(found, wanted):
    assert_allclose(np.asarray(found), wanted, rtol=2e-4, atol=2e-5, equal_nan=False)


@programs
@both_ways
def test_values_and_gradients_are_those_of_python(program, wrap):
    f = wrap(pg.value_and_grad(lambda w, x: program(pg, w, x), argnums=(0, 1)))
    for x in XS[:, None]:
        value, (of_w, of_x) = f(pg.asarray(W), pg.asarray(x[0]))
        close(value, expected(program, W, x)[0])
        for found, wanted in zip((of_w, of_x[None]), expected_gradients(program, x), strict=True):
            close(found, wanted)


@programs
def test_each_example_takes_its_own_path(program):
    w, xs = pg.asarray(W), pg.asarray(XS)
    mapped = pg.vmap(lambda w, x: program(pg, w, x), (None, 0))
    close(mapped(w, xs), expected(program, W, XS))
    outside = pg.compile(pg.grad(lambda w, xs: mapped(w, xs).sum(), (0, 1)))(w, xs)
    inside = pg.vmap(pg.grad(lambda w, x: program(pg, w, x), (0, 1)), (None, 0))(w, xs)
    for of_w, of_x in (outside, (inside[0].sum(0), inside[1])):
        for found, wanted in zip((of_w, of_x), expected_gradients(program, XS), strict=True):
            close(found, wanted)


@pytest.mark.parametrize("program", [branching, growing])
def test_vmap_with_a_shared_predicate_twice_over_and_of_no_examples(program):
    ws, xs = pg.asarray(np.stack([W, 2 * W.T])), pg.asarray(XS)
    over_w = pg.vmap(lambda w, x: program(pg, w, x), (0, None))
    wanted = np.stack([expected(program, w, XS) for w in (W, 2 * W.T)], 1)
    close(over_w(ws, xs[0]), wanted[0])
    close(pg.vmap(over_w, (None, 0))(ws, xs), wanted)
    assert over_w(ws[:0], xs[0]).tolist() == []


def test_a_condition_that_comes_to_differ_between_examples_is_followed():
    def count(step):
        return pg.while_loop(lambda c: c[0] < 6, lambda c: (c[0] + c[1], step, c[2] + 1), (0, 0, 0))[2]

    assert pg.vmap(count)(pg.asarray([1, 2, 6])).tolist() == [7, 4, 2]


@programs
def test_forward_derivatives(program):
    for x in XS[:2]:
        found = pg.jacfwd(lambda w, x: program(pg, w, x), (0, 1))(pg.asarray(W), pg.asarray(x))
        for one, wanted in zip(found, expected_gradients(program, x[None]), strict=True):
            close(one, wanted.reshape(one.shape))


def test_only_the_reverse_derivative_needs_max_steps():
    def power(x, max_steps=None):
        return pg.while_loop(lambda y: y < 10, lambda y: y * x, x, max_steps=max_steps)

    x = pg.asarray(2.0)
    assert [value.item() for value in pg.jvp(power, (x,), (pg.ones(()),))] == [16, 32]
    assert pg.hessian(power)(x, 5).item() == pg.grad(pg.grad(power))(x, 5).item() == 48
    assert (power(x, 0).item(), power(x, 1).item(), pg.grad(power)(x, 1).item()) == (2, 4, 4)
    with pytest.raises(pg.TraceError, match=r"test_control_flow.py.*Give it max_steps"):
        pg.grad(power)(x)


@both_ways
def test_a_bad_index_counts_only_where_it_runs(wrap):
    table = pg.asarray([5, 6, 7])

    def written(i):
        copy = table * 1
        copy[i] = 0
        return copy.sum()

    def lookups(i):
        return (
            pg.cond(i < 3, lambda: table[i], lambda: -1)
            + pg.cond(i < 3, lambda: written(i), lambda: 0)
            + pg.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + table[c[0]] + table[i]), (i, 0))[1]
        )

    assert [wrap(lookups)(pg.asarray(i)).item() for i in (1, 9)] == [43, -1]
    assert wrap(pg.vmap(lookups))(pg.asarray([9, 1, 2])).tolist() == [-1, 43, 32]
    with pytest.raises(pg.IndexingError, match="index 9 is out of range"):
        wrap(lambda i: pg.cond(i > 3, lambda: table[i], lambda: 0))(pg.asarray(9)).item()
    with pytest.raises(pg.IndexingError, match="index 3 is out of range"):
        wrap(lambda i: pg.while_loop(lambda i: table[i] > 0, lambda i: i + 1, i))(pg.asarray(0)).item()


@both_ways
def test_the_condition_is_not_tested_after_max_steps(wrap):
    def first_zero(x):
        return pg.while_loop(lambda i: x[i] != 0, lambda i: i + 1, 0, max_steps=len(x))

    rows = pg.asarray([[1, 1, 1], [1, 0, 1], [0, 1, 1]])
    assert [wrap(first_zero)(row).item() for row in rows] == wrap(pg.vmap(first_zero))(rows).tolist() == [3, 1, 0]

    def product(x):
        return pg.while_loop(lambda c: x[c[0]] > 0, lambda c: (c[0] + 1, c[1] * x[c[0]]), (0, 1.0), max_steps=2)[1]

    assert wrap(pg.grad(product))(pg.asarray([2.0, 3.0])).tolist() == [3, 2]
    with pytest.raises(IndexError):
        wrap(lambda x: pg.while_loop(lambda i: x[i] != 0, lambda i: i + 1, 0, max_steps=4))(rows[0]).item()


@both_ways
def test_the_nan_of_an_unused_result_reaches_no_gradient(wrap):
    def step(carry):
        y, _ = carry
        return y * 2, pg.log(-y) @ (pg.asarray(W) * y)

    def branch(carry):
        return pg.cond(carry[0][0] > 0, step, lambda carry: carry, carry)

    for f, slope in [
        (branch, 2),
        (lambda init: pg.while_loop(lambda carry: carry[0].sum() < 9, branch, init, max_steps=4), 4),
        (lambda init: pg.scan(lambda carry, _: (step(carry), None), init, length=3)[0], 8),
    ]:
        gradient = wrap(pg.grad(lambda x, f=f: f((x, x))[0].sum()))
        assert gradient(pg.asarray([1.0, 2.0])).tolist() == [slope, slope]


@both_ways
def test_a_result_that_does_not_move_has_no_tangent_to_meet_an_infinity(wrap):
    def step(carry):
        return carry[0] * 2, carry[1] + 1

    def branch(carry):
        return pg.cond(carry[0] > 0, step, lambda carry: carry, carry)

    def total(f, x):
        y, still = f((x, pg.ones(2)))
        return y + pg.tanh(still @ pg.asarray([[np.inf, 1], [1, 1]])).sum()

    for f, slope in [
        (branch, 2),
        (lambda init: pg.while_loop(lambda carry: carry[0] < 3, branch, init), 4),
        (lambda init: pg.scan(lambda carry, _: (step(carry), None), init, length=3)[0], 8),
    ]:
        assert wrap(pg.jacfwd(lambda x, f=f: total(f, x)))(pg.asarray(1.0)).item() == slope


def test_derivatives_follow_carries_that_feed_each_other():
    def last(x):
        def step(c):
            return c[1], c[2], c[2] * x, c[3] + 1

        return pg.while_loop(lambda c: c[3] < 4, step, (0.0, 0.0, x, 0), max_steps=6)[0]

    assert [y.item() for y in pg.value_and_grad(last)(pg.asarray(2.0))] == [8, 12]
    assert pg.jacfwd(last)(pg.asarray(2.0)).item() == 12


def test_an_endless_loop_in_the_other_branch_does_not_run():
    def down(n):
        return pg.cond(n >= 0, lambda: pg.while_loop(lambda k: k != 0, lambda k: k - 1, n), lambda: n)

    assert (down(pg.asarray(-1)).item(), pg.vmap(down)(pg.asarray([3, -1])).tolist()) == (-1, [0, -1])


@both_ways
def test_modules_get_gradients_only_from_the_branch_that_ran(wrap):
    layers, x = [nn.Linear(2, 2), nn.Linear(2, 2)], pg.asarray(XS)
    f = wrap(pg.grad(lambda layers, p: pg.cond(p, lambda m: m(x), lambda _: layers[1](x), layers[0]).sum()))
    for taken in (0, 1):
        grads = f(layers, pg.asarray(taken == 0))
        close(grads[taken]["weight"], np.tile(XS.sum(0), (2, 1)))
        assert not grads[1 - taken]["weight"].numpy().any()


def test_custom_rules_checkpoints_and_scans_keep_their_derivatives_inside():
    rounded = pg.custom_vjp(lambda x: pg.round(x))
    rounded.defvjp(lambda x: (rounded(x), None), lambda _, cotangent: (3 * cotangent,))

    def f(x):
        doubled = pg.while_loop(lambda y: abs(y) < 20, lambda y: 2 * rounded(y), x, max_steps=9)
        cubed = lambda: pg.scan(lambda y, _: (y * x, None), x, length=2)[0]  # noqa: E731
        return doubled + pg.cond(x > 0, cubed, lambda: pg.checkpoint(pg.sin)(x))

    close(pg.vmap(pg.grad(f))(pg.asarray([6.0, -11.0])), [36 + 108, 6 + np.cos(11)])


def test_python_numbers_may_change_between_compiled_calls():
    f = pg.compile(lambda x, k: pg.while_loop(lambda y: y < 3 * k, lambda y: y + pg.cond(k % 2, abs, pg.square, x), k))
    assert [f(pg.asarray(3), k).item() for k in range(1, 7)] == [4, 11, 9, 13, 17, 24]


def test_a_compiled_function_may_assign_the_results_to_its_state():
    state = pg.zeros(3)

    @pg.compile
    def step(p):
        state[...] = pg.cond(p, lambda: state + 1, lambda: state)
        state[...] = pg.while_loop(lambda x: x.sum() % 2 == 1, lambda x: x + 1, state)

    for p in (True, False, True):
        step(pg.asarray(p))
    assert state.tolist() == [4, 4, 4]


def test_carries_may_be_swapped_unchanged_empty_complex_or_none():
    init = 0, pg.asarray(1), pg.asarray(True), pg.zeros((0, 2)), pg.asarray(1j), None
    a, b, same, empty, z, none = pg.while_loop(
        lambda c: c[1] < 20, lambda c: (c[1], c[0] + c[1], c[2], c[3] + 1, c[4] * 1j, None), init
    )
    assert (a.item(), b.item(), same.item(), empty.shape, z.item(), none) == (13, 21, True, (0, 2), 1, None)
    assert pg.while_loop(lambda x: x < 0, lambda x: x, pg.asarray(2)).item() == 2
    half = pg.cond(False, lambda: 0, lambda: pg.ones((), pg.float16))
    assert (half.dtype, half.item(), pg.cond(True, lambda: None, lambda: None)) == (pg.float16, 1, None)


@both_ways
def test_each_step_draws_its_own_numbers(wrap):
    def draws():
        step = lambda c: (c[0] + 1, pg.where(pg.arange(5) == c[0], pg.random.uniform(), c[1]))  # noqa: E731
        return pg.while_loop(lambda c: c[0] < 5, step, (0, pg.zeros(5)))[1]

    f = wrap(draws)
    assert len({*f().tolist(), *f().tolist()}) == 10


@programs
def test_a_saved_graph_holds_them(program, tmp_path):
    def f(w, xs):
        return [pg.vmap(lambda x: program(pg, w, x) + growing(pg, w, x, None))(xs)]

    (found,) = through_a_file(f, [pg.asarray(W), pg.asarray(XS)], tmp_path)()
    close(found, expected(program, W, XS) + expected(growing, W, XS))


@pytest.mark.parametrize("program", [branching, growing, nested])
def test_the_checker_follows_them(program):
    report = pg.check(lambda w, x: program(pg, w, x), pg.asarray(W), pg.asarray(XS[3]), grad=program is not nested)
    assert report.ok, report


def test_explain_and_profile_show_them(capsys):
    def f(n):
        return pg.while_loop(lambda x: x < n, lambda x: x + pg.cond(x > 99, pg.sinh, pg.cosh, x * 0), 0.0)

    pg.explain(f, pg.asarray(7.0), code=False)
    text = capsys.readouterr().out
    assert (text.count("while its condition holds"), text.count("if its condition holds")) == (1, 2)
    with pg.profile() as profile:
        assert f(pg.asarray(7.0)).item() == 7
    calls = {op: kernel.calls for kernel in profile.kernels for op in kernel.ops}
    assert (calls["cosh"], calls.get("sinh", 0)) == (7, 0)


def test_on_the_simulated_gpu(device):
    if device != "cpu":
        pytest.skip("the simulated GPU runs once, beside the cpu")
    with simulated_cuda():
        f = pg.compile(lambda w, x: nested(pg, w, x) + growing(pg, w, x, None))
        found = [f(pg.asarray(W), pg.asarray(x)).item() for x in XS]
    close(found, expected(nested, W, XS) + expected(growing, W, XS))


@both_ways
def test_outside_state_cannot_be_changed(wrap):
    total, norm = pg.zeros(2), nn.BatchNorm1d(2)
    optimizer = pg.optim.SGD({"total": total}, lr=1.0)
    for change in (
        lambda: total.__setitem__(..., 1),
        lambda: norm(pg.asarray(XS)).sum(),
        lambda: optimizer.step({"total": pg.ones(2)}),
    ):
        with pytest.raises(pg.TraceError, match="Return the new value"):
            wrap(lambda p, change=change: pg.cond(p, change, change))(pg.asarray(False))
    assert (total.tolist(), optimizer.step_count) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pg.cond(x > 0, abs, abs, x), pg.ShapeError, r"predicate has shape \(2,\)"),
        (lambda x: pg.cond(x[0], abs, abs, x), pg.DTypeError, "predicate is float32"),
        (lambda x: pg.cond(True, x, abs, x), pg.DTypeError, "`if_true` must be a function"),
        (lambda x: pg.cond(True, abs, pg.sum, x), pg.ShapeError, r"float32\[2\] where `if_false` returns float32\[\]"),
        (lambda x: pg.cond(True, abs, pg.isnan, x), pg.DTypeError, "same shape and dtype"),
        (lambda x: pg.cond(True, lambda: (x, x), lambda: x), pg.ShapeError, "same tuples"),
        (lambda x: pg.cond(True, lambda: x, lambda: (x, x)), pg.ShapeError, "same tuples"),
        (lambda x: pg.cond(True, pg.Array.tolist, abs, x), pg.TraceError, "Under cond or while_loop"),
        (lambda x: pg.cond(True, pg.debug_print, pg.debug_print, x), pg.TraceError, "print it afterwards"),
        (lambda x: pg.while_loop(lambda x: None, abs, x), pg.DTypeError, "result is a NoneType"),
        (lambda x: pg.while_loop(pg.any, pg.sum, x), pg.ShapeError, r"while_loop: a carry enters as float32\[2\]"),
        (lambda x: pg.while_loop(pg.any, pg.isnan, x), pg.DTypeError, "leaves as bool"),
        (lambda x: pg.while_loop(pg.any, lambda x: [x], x), pg.ShapeError, "same tuples"),
        (lambda x: pg.while_loop(pg.any, abs, x, max_steps=-1), pg.ArgumentError, "max_steps must be"),
    ],
)
def test_bad_calls_say_why(call, error, message):
    with pytest.raises(error, match=message):
        call(pg.ones(2))


def test_collectives_are_refused_inside():
    x = pg.ones(())
    with pytest.raises(pg.TraceError, match="all_reduce cannot run under"):
        pg.cond(x > 0, pg.distributed.all_reduce, lambda x: x, x)
    with pytest.raises(pg.TraceError, match="all_reduce cannot run under"):
        pg.while_loop(lambda x: pg.distributed.all_reduce(x) < 0, lambda x: x + 1, x)


@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "scan"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["lazy", "compiled"])
def test_a_custom_derivative_of_an_example_that_skips_a_branch_reaches_no_shared_weight(wrap, is_compiled, device):
    signs = pg.custom_vjp(lambda y: y)
    signs.defvjp(lambda y: (y, None), lambda _, g: (g / pg.abs(g),))  # NaN for a cotangent of zero.

    def branch(x, w):
        return 3 * signs(x * w)

    def scanned(x, w):
        return pg.scan(lambda total, _: (total + branch(x, w), None), pg.zeros(()), pg.zeros(1))[0]

    taken = {"plain": branch, "checkpoint": pg.checkpoint(branch), "scan": scanned}[wrap]

    def loss(w, xs):
        return pg.vmap(lambda x: pg.cond(x > 0, lambda x: taken(x, w), lambda x: x * w * 5, x))(xs).sum()

    gradient = pg.compile(pg.grad(loss)) if is_compiled else pg.grad(loss)
    assert gradient(pg.asarray(2.0), pg.asarray([1.0, -2.0, 4.0])).item() == 1 - 2 * 5 + 4
