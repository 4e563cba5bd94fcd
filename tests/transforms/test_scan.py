"""`scan`, against Python loops."""

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.backends.cuda import target as cuda
from parigrad.compiler.lower import lower
from parigrad.tracing.to_graph import trace_to_graph

pytestmark = pytest.mark.usefixtures("natively")


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def looped(f, init, xs, reverse=False):
    ys = {}
    for step in range(len(xs))[:: -1 if reverse else 1]:
        init, ys[step] = f(init, xs[step])
    return init, pg.stack([ys[step] for step in range(len(xs))])


def recurrence(scan, reverse=False):
    def loss(w, h, xs):
        def step(h, x):
            h = pg.tanh(h @ w.T + x)
            return h, (h * x).sum(-1)

        last, ys = scan(step, h, xs, reverse=reverse)
        return (last * last).sum() + pg.sin(ys).sum()

    return loss


def assert_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 7, 300])
def test_carries_and_stacks_as_a_loop_does(length, reverse):
    w, h, xs = drawn((5, 5), (3, 5), (length, 3, 5))
    weights = pg.asarray(w)
    last, ys = pg.scan(lambda h, x: (pg.tanh(h @ weights * 0.3 + x), h), h, xs, reverse=reverse)
    state, expected = h.astype(np.float64), np.zeros(xs.shape)
    for step in range(length)[:: -1 if reverse else 1]:
        expected[step], state = state, np.tanh(state @ w * 0.3 + xs[step])
    assert_close([last, ys], [state, expected])


def test_carries_can_swap_be_trees_and_have_any_dtype():
    def step(carry, _):
        a, b = carry["pair"]
        turned = carry["turn"] * 1j
        ys = a.astype(pg.uint8), a % 2 == 0, turned, pg.zeros(0)
        return {"turn": turned, "pair": (b, a + b), "none": None, "empty": carry["empty"]}, ys

    init = {"pair": (0, 1), "none": None, "turn": pg.asarray([1 + 0j]), "empty": pg.zeros((0, 2))}
    last, (numbers, even, turns, nothing) = pg.scan(step, init, length=6)
    assert [x.item() for x in last["pair"]] == [8, 13]
    assert (numbers.tolist(), even.tolist()) == ([0, 1, 1, 2, 3, 5], [True, False, False] * 2)
    assert turns.reshape(-1).tolist() == [1j, -1, -1j, 1, 1j, -1]
    assert (last["none"], last["empty"].numpy().shape, nothing.numpy().shape) == (None, (0, 2), (6, 0))


def test_a_python_number_takes_the_dtype_of_the_steps():
    total, _ = pg.scan(lambda total, x: (total + x, None), 0, pg.asarray([0.5, 0.25]))
    assert (total.item(), total.dtype) == (0.75, pg.float32)


def test_no_steps_give_the_first_carry():
    last, ys = pg.scan(lambda c, x: (c + x, c), pg.ones(2), pg.zeros((0, 2)))
    assert (last.tolist(), ys.shape) == ([1, 1], (0, 2))


def test_traces_once_and_compiles_a_few_kernels_whatever_the_length():
    calls, before = [], pg.stats().kernels_compiled

    def step(total, x):
        calls.append(x)
        return total + x * 3, total

    for _ in range(3):
        total, ys = pg.scan(step, pg.zeros((), pg.int32), pg.arange(3000, dtype=pg.int32))
        assert (total.item(), ys[-1].item()) == (3 * 2999 * 1500, 3 * 2998 * 2999 // 2)
    assert len(calls) == 3
    assert pg.stats().kernels_compiled - before < 15


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_match_those_of_the_unrolled_loop(reverse, wrap):
    inputs = [*map(pg.asarray, drawn((5, 5), (3, 5), (4, 3, 5)))]
    gradient = wrap(pg.grad(recurrence(pg.scan, reverse), (0, 1, 2)))
    expected = pg.grad(recurrence(looped, reverse), (0, 1, 2))(*inputs)
    for _ in range(3):
        assert_close(gradient(*[x + 0 for x in inputs]), expected)


TRANSFORMS = {
    "jvp": lambda f: lambda w, h, xs: pg.jvp(f, (w, h, xs), (w * w, h, xs))[1],
    "grad": lambda f: lambda w, h, xs: (pg.grad(f)(w, h, xs) * w).sum(),
    "vmap of weights": lambda f: lambda w, h, xs: pg.vmap(f, (0, None, None))(pg.stack([w, w.T]), h, xs).sum(),
    "vmap of slices": lambda f: lambda w, h, xs: pg.vmap(f, (None, None, 1))(w, h, pg.stack([xs, xs * xs], 1)).sum(),
    "checkpoint": pg.checkpoint,
}


@pytest.mark.parametrize("outer", TRANSFORMS)
@pytest.mark.parametrize("inner", ["jvp", "grad", "vmap of slices"])
def test_nests_with_other_transforms(inner, outer):
    inputs = [*map(pg.asarray, drawn((4, 4), (4,), (3, 4)))]
    actual = TRANSFORMS[outer](TRANSFORMS[inner](recurrence(pg.scan)))(*inputs)
    with pg.default_device("cpu"):
        expected = TRANSFORMS[outer](TRANSFORMS[inner](recurrence(looped)))(*[x.to("cpu") for x in inputs])
    assert_close([actual], [expected])


def test_loops_and_transforms_work_inside_a_step():
    @pg.custom_vjp
    def damped(x):
        return x

    damped.defvjp(lambda x: (x, None), lambda _, grad: (grad * 0.5,))

    def loss(scan, w, xs):
        def outer(total, row):
            slope = pg.vmap(pg.grad(lambda x: pg.sin(x * w[0])))(row)
            inner, ys = scan(lambda c, x: (pg.checkpoint(pg.tanh)(damped(c) * w[1] + x), c), total, slope)
            return inner, ys.sum()

        last, ys = scan(outer, w[2], xs)
        return last + ys.sum()

    inputs = [*map(pg.asarray, drawn((3,), (3, 2)))]
    actual, expected = (pg.grad(loss, (1, 2))(scan, *inputs) for scan in (pg.scan, looped))
    assert_close(actual, expected)


def test_a_module_in_the_step_gets_its_gradients():
    layer, xs = nn.Linear(4, 4), pg.asarray(*drawn((5, 4)))

    def loss(layer, scan):
        return scan(lambda h, x: (pg.tanh(layer(h) + x), h), pg.zeros(4), xs)[0].sum()

    assert_close(*(pg.grad(loss)(layer, scan).values() for scan in (pg.scan, looped)))


def test_each_step_draws_its_own_random_numbers():
    _, masks = pg.scan(lambda c, _: (c, F.dropout(pg.ones(64), 0.5)), None, length=3)
    assert len({tuple(row) for row in masks.tolist()}) == 3


def test_a_bad_index_in_any_step_is_reported():
    table = pg.arange(5)
    assert pg.scan(lambda total, i: (total + table[i], None), 0, pg.asarray([1, 4, -2]))[0].item() == 8
    with pytest.raises(IndexError, match="index 7 .* size 5"):
        pg.scan(lambda total, i: (total + table[i], None), 0, pg.asarray([1, 7, 2]))[0].item()


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["lazy", "compiled"])
def test_debug_print_prints_at_each_step(wrap, capsys):
    def step(total, x):
        pg.debug_print("{}", total)
        return total + x, None

    wrap(lambda xs: pg.scan(step, 0, xs, reverse=True)[0])(pg.asarray([1, 2, 3]))
    assert capsys.readouterr().out.split() == ["0", "3", "5"]


@pytest.mark.parametrize(
    ("step", "xs", "complaint"),
    [
        (lambda c, x: (c + pg.ones(2), None), [1.0], "enters as float32.. and leaves as float32.2."),
        (lambda c, x: c, [1.0], "return a pair"),
        (lambda c, x: ((c, c), None), [1.0], "same tuples"),
        (lambda c, x: (c + x.item(), None), [1.0], "stands for every step"),
        (lambda c, x: (c, None), None, "needs arrays"),
        (lambda c, x: (c, "text"), [1.0], "holds a str"),
    ],
)
def test_misuse_is_named(step, xs, complaint):
    with pytest.raises(pg.Error, match=complaint):
        pg.scan(step, pg.zeros(()), xs and pg.asarray(xs))


def test_a_step_cannot_write_to_outside_state():
    outside = [pg.zeros(())]

    def step(carry, x):
        outside[0] += x
        return carry, None

    with pytest.raises(pg.TraceError, match="Put it in the carry"):
        pg.scan(step, None, pg.ones(3))
    assert outside[0].item() == 0


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile])
def test_prints_come_step_by_step_whether_or_not_they_vary(wrap, capsys):
    def step(total, x):
        pg.debug_print("step")
        pg.debug_print("{}", total)
        pg.debug_print("{}", x)
        return total + x, None

    wrap(pg.vmap(lambda xs: pg.scan(step, 0, xs)[0]))(pg.asarray([[1, 2], [3, 4]]))
    assert capsys.readouterr().out.split() == ["step", "0", "1", "step", "1", "2", "step", "0", "3", "step", "3", "4"]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile])
def test_a_reverse_rule_prints_at_each_step(wrap, capsys):
    shown = pg.custom_vjp(lambda x: x)
    shown.defvjp(lambda x: (x, None), lambda _, cotangent: (pg.debug_print("{}", cotangent) or cotangent,))
    slopes = wrap(pg.grad(lambda xs: pg.scan(lambda c, x: (shown(c * x), None), 1.0, xs)[0]))(pg.asarray([2.0, 3, 4]))
    assert slopes.tolist() == [12, 8, 6]
    assert capsys.readouterr().out.split() == ["1.0", "4.0", "12.0"]


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_of_outside_state_is_refused_though_it_does_not_vary(wrap, in_place):
    model = nn.Module()
    model.register_buffer("count", pg.zeros(()))

    def step(total, x):
        if in_place:
            model.count[...] += 1
        else:
            model.count = model.count + 1
        return total + model.count, None

    def restarted(xs):
        model.count = pg.zeros(())
        return pg.scan(step, 0.0, xs)

    for run in (lambda xs: pg.scan(step, 0.0, xs), restarted):
        with pytest.raises(pg.TraceError, match="once and not at each step"):
            wrap(run)(pg.ones(3))
        assert model.count.item() == 0


def test_a_step_may_fill_a_cache():
    model = nn.Module()

    def step(total, x):
        model.table = pg.arange(3)
        return total + model.table[x], None

    assert pg.scan(step, 0, pg.asarray([2, 1]), unroll=2)[0].item() == 3


def test_a_carry_that_never_changes_is_not_stored_for_each_step(capsys):
    def loss(scan):
        return lambda w, xs: scan(lambda c, x: ((c[0], pg.tanh(c[0] @ c[1] + x)), c[1]), (w, xs[0]), xs)[1].sum()

    w, xs = map(pg.asarray, drawn((4, 4), (3, 4)))
    np.testing.assert_allclose(pg.grad(loss(pg.scan))(w, xs), pg.grad(loss(looped))(w, xs), rtol=1e-4, atol=1e-5)
    pg.explain(pg.grad(loss(pg.scan)), w, xs, code=False)
    stored = [line for line in capsys.readouterr().out.splitlines() if "store_row" in line]
    assert stored and not any("(16 elements" in line for line in stored)


def test_the_kernel_that_makes_a_row_stores_it(device):
    def f(w, xs):
        def step(h, x):
            gate, value = pg.split(h @ w + x, 2, axis=1)
            h = pg.tanh(gate) * pg.tanh(value)
            return h, (h, h, h > 0, h.sum(1))

        return pg.scan(step, xs[0, :, :5], xs)[1]

    w, xs = drawn((5, 10), (4, 3, 10))
    h, hs = xs[0, :, :5].astype(np.float64), []
    for x in xs:
        hs.append(h := np.tanh(h @ w + x).reshape(3, 2, 5).prod(1))
    w, xs, hs = pg.asarray(w), pg.asarray(xs), np.stack(hs)
    for found, wanted in zip(pg.compile(f)(w, xs), (hs, hs, hs > 0, hs.sum(2)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    graph = trace_to_graph(f, w, xs).closed()
    (loop,) = (step for step in lower(graph, cuda.make_target("sm_90")).steps if step.body)
    assert len(loop.body) == 3  # The product, the cell and the counter.


@pytest.mark.parametrize("form", ["{} {}", "{name}", "{:.2f}", "{"])
def test_a_format_that_does_not_fit_is_named(form):
    with pytest.raises(pg.Error, match="does not fit its values"):
        pg.scan(lambda _, x: (pg.debug_print(form, x), None), None, pg.ones((2, 3)))
