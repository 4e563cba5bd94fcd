"""NumPy's functions on our arrays: they call their namesakes, and never drop a derivative."""

import io
import math
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
import parigrad.nn.functional as F

POINT = np.array([3.0, 4.0], np.float32)

NAMESAKES = {
    "norm": lambda x: np.linalg.norm(x),
    "stack": lambda x: np.stack([x, x * x])[1].sum(),
    "mixed": lambda x: np.concatenate((x, np.ones(2, np.float32))).prod(),
    "where": lambda x: np.where(x > 3.5, x * x, x).sum(),
    "fft": lambda x: abs(np.fft.fft(x, 4)).sum(),
    "solve": lambda x: np.linalg.solve(np.diag(x), np.ones(2, np.float32)).sum(),
    "einsum": lambda x: np.einsum("i,i", x, x),
    "keywords": lambda x: np.clip(a=x, a_min=0, a_max=3.5).sum() + np.tile(x, reps=2).sum(),
    "positions": lambda x: np.sum(x * x, 0, None, None, True)[0] + np.std(x, out=None, ddof=1),
}


def slopes(f):
    steps = 1e-6 * np.eye(2)
    return [(f(POINT + step) - f(POINT - step)) / 2e-6 for step in steps]


@pytest.mark.parametrize("name", NAMESAKES)
def test_namesakes_keep_the_gradient(device, name):
    f = lambda x: x.sum() + NAMESAKES[name](x)  # noqa: E731
    assert_allclose(pg.grad(f)(pg.asarray(POINT)).numpy(), slopes(f), rtol=1e-5)


DERIVATIVES = {
    "grad": pg.grad,
    "vjp": lambda f: lambda x: pg.vjp(f, x)[1](1.0)[0],
    "jvp": lambda f: lambda x: pg.stack([pg.jvp(f, (x,), (v,))[1] for v in pg.eye(2)]),
    "jacrev": pg.jacrev,
    "jacfwd": pg.jacfwd,
    "checkpoint": lambda f: pg.grad(pg.checkpoint(f)),
    "compile": lambda f: pg.compile(pg.grad(f)),
    "vmap": lambda f: lambda x: pg.vmap(pg.grad(f))(x[None])[0],
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_derivative_goes_through_a_namesake_and_refuses_the_rest(on_cpu, name):
    x = pg.asarray(POINT)
    assert_allclose(DERIVATIVES[name](lambda x: x.sum() + np.linalg.norm(x))(x).numpy(), [1.6, 1.8], rtol=1e-6)
    with pytest.raises(pg.TraceError, match="being differentiated"):
        DERIVATIVES[name](lambda x: x.sum() + np.asarray(x).sum())(x)


def added_in_place(x):
    total = np.zeros(2, np.float32)
    total += x
    return total


EXITS = {
    "asarray": np.asarray,
    "list": lambda x: np.array([x[0], x[1]]),
    "no namesake": np.nancumsum,
    "argument that we lack": lambda x: np.sum(x, initial=1),
    "value that we lack": lambda x: np.pad(x, 1, mode="mean"),
    "ufunc without a namesake": lambda x: np.float_power(x, 2),
    "ufunc's method": np.add.reduce,
    "ufunc's out": added_in_place,
    "dlpack": lambda x: np.from_dlpack(x, device="cpu"),
}


@pytest.mark.parametrize("name", EXITS)
def test_a_differentiated_value_leaves_only_when_told_to(device, name):
    leave, x = EXITS[name], pg.asarray(POINT)
    with pytest.raises(pg.TraceError, match=r"dispatch.py:\d+ hands an array .* pg.stop_gradient\(x\) or x.numpy\(\)"):
        pg.grad(lambda x: x.sum() + float(np.sum(leave(x * 2))))(x)

    def told(x):
        for constant in (pg.stop_gradient(x) * 1, x.numpy(), x.astype(pg.int32).astype(pg.float32)):
            assert_array_equal(leave(constant), leave(POINT))
        return x.sum()

    assert pg.grad(told)(x).tolist() == [1, 1]
    assert_array_equal(leave(x), leave(POINT))


def test_a_parameter_and_a_value_in_another_thread_cannot_leave(on_cpu):
    with pytest.raises(pg.TraceError, match="test_numpy_dispatch.py"):
        pg.grad(lambda model: model.bias.sum() * np.asarray(model.weight).sum())(pg.nn.Linear(2, 2))
    errors = []

    def leave(x):
        with pytest.raises(pg.TraceError) as caught:
            np.asarray(x)
        errors.append(caught)

    def handing_over(x):
        (thread := threading.Thread(target=leave, args=(x * 2,))).start()
        thread.join()
        return x.sum()

    pg.grad(handing_over)(pg.ones(2))
    assert len(errors) == 1


def test_values_leave_freely_once_the_derivative_is_taken_or_to_be_shown(on_cpu):
    def f(x):
        assert (str(x), x.tolist(), pickle.loads(pickle.dumps(x)).tolist()) == ("[3. 4.]", [3, 4], [3, 4])
        assert (np.shape(x), np.iscomplexobj(x), np.asarray(x > 3).tolist()) == ((2,), False, [False, True])
        return x.sum(), x * 2

    out, _, aux = pg.vjp(f, pg.asarray(POINT), has_aux=True)
    assert (np.asarray(out), np.asarray(aux).tolist()) == (7, [6, 8])


def through_a_local(x, root=math.sqrt):
    return root(x)


def through_an_import(x):
    from math import log

    return 2 * log(
        x * x,
        10,
    )


@pytest.mark.parametrize(
    "f", [lambda x: math.exp(x) * x, lambda x: math.hypot(1, x), through_a_local, through_an_import]
)
def test_math_does_not_drop_a_derivative(on_cpu, f):
    for _ in range(20):  # Python rewrites the calls that it runs often.
        with pytest.raises(pg.TraceError, match=r"test_numpy_dispatch.py:\d+ .* to math\.\w+, which"):
            pg.grad(lambda x: x + f(x))(4.0)


def test_math_takes_what_has_no_derivative_to_lose(on_cpu):
    def f(x):
        assert math.isfinite(x) and not math.isnan(x) and math.floor(x) == 4
        return x * math.sqrt(float(x)) * math.sqrt(x.item()) * math.sqrt(pg.stop_gradient(x))

    assert pg.grad(f)(4.0).item() == 8


def test_a_custom_rule_may_use_numpy_for_the_one_derivative_that_it_gives(on_cpu):
    f = pg.custom_vjp(lambda x: pg.asarray(np.sinh(np.asarray(x))))
    f.defvjp(lambda x: (f(x), pg.asarray(np.cosh(np.asarray(x)))), lambda slope, g: (slope * g,))
    assert pg.grad(f)(0.5).item() == pytest.approx(np.cosh(0.5))
    with pytest.raises(pg.TraceError, match="being differentiated"):
        pg.grad(pg.grad(f))(0.5)


CALLS = {
    "order": lambda x: np.reshape(x, (3, 2), order="F"),
    "where": lambda x: np.mean(x, where=np.array([True, False, True])),
    "axis": lambda x: np.unique(x, axis=0),
    "bins": lambda x: np.histogram(x, "auto")[0],
    "mode": lambda x: np.linalg.qr(x, "r"),
    "tol": lambda x: np.linalg.matrix_rank(x, 3.0),
    "strings": lambda x: np.where(x > 2, "high", "low"),
    "out": lambda x: np.concatenate([x, x], out=np.empty((4, 3), np.float32)),
    "masked": lambda x: np.append(np.ma.masked_less(np.arange(3.0), 1), x),
    "nested calls": lambda x: np.insert(x, 1, 7, axis=1) + np.apply_along_axis(np.sum, 1, x)[:, None],
    "like": lambda x: np.array([1, 2], like=x),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_stands_in_for_what_we_lack(device, name):
    values = np.array([[1, 2, 3], [4, 5, 7]], np.float32)
    assert_array_equal(np.asarray(CALLS[name](pg.asarray(values))), CALLS[name](values))


def test_functions_with_another_meaning_stay_numpys(device):
    x, target, file = pg.asarray([[1, 0]]), np.zeros((1, 2)), io.BytesIO()
    np.put_along_axis(target, x[:, :1], 5, 1)
    np.save(file, x)
    assert (target.tolist(), np.load(io.BytesIO(file.getvalue())).tolist()) == ([[0, 5]], [[1, 0]])
    assert np.array_equal(x, x.to("cpu")) and not np.array_equal(x, None)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: F.leaky_relu(x, s),
        lambda x, s: F.softplus(x, s),
        lambda x, s: F.attention(*[x.reshape(1, 2, 1, 1)] * 3, scale=s),
    ],
)
def test_a_learned_number_cannot_be_an_option_that_has_no_derivative(use, device):
    x, s = pg.asarray([-1.0, 2.0]), pg.asarray(0.5)
    with pytest.raises(pg.TraceError, match="test_numpy_dispatch.py.*plain number"):
        pg.grad(lambda s: use(x, s).sum())(s)
    assert pg.grad(lambda s: use(x, pg.stop_gradient(s)).sum())(s).item() == 0
