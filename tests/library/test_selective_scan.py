"""Mamba's and Mamba-2's scans give the values and gradients of a plain float64 loop."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_table import FULL, assert_matches

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for, current_device

pytestmark = pytest.mark.usefixtures("natively")


def selective_loop(x, delta, a, b, c, state):
    ys = []
    for t in range(x.shape[1]):
        state = np.exp(delta[:, t, :, None] * a) * state + (delta[:, t] * x[:, t])[..., None] * b[:, t, None]
        ys.append(np.einsum("bcn,bn->bc", state, c[:, t]))
    return np.stack(ys, 1), state


def mamba2_loop(x, dt, a, b, c, state):
    b, c, ys = *(m.repeat(x.shape[2] // m.shape[2], 2) for m in (b, c)), []
    for t in range(x.shape[1]):
        added = np.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], b[:, t])
        state = np.exp(dt[:, t] * a)[..., None, None] * state + added
        ys.append(np.einsum("bhpn,bhn->bhp", state, c[:, t]))
    return np.stack(ys, 1), state


LOOPS = {F.selective_scan: selective_loop, F.mamba2: mamba2_loop}


def draw(scan, batch, length, *sizes, steps=(0, 0.5), rates=(-2, -0.1), dtype=np.float32):
    """`sizes` are channels and states, or heads, width, groups and states."""
    if scan is F.selective_scan:
        x = delta = (batch, length, sizes[0])
        a, mixing, state = sizes, (batch, length, sizes[1]), (batch, *sizes)
    else:
        x, delta, a = (batch, length, *sizes[:2]), (batch, length, sizes[0]), sizes[:1]
        mixing, state = (batch, length, *sizes[2:]), (batch, *sizes[:2], sizes[3])
    rng, ranges = np.random.default_rng(0), [(-1, 1), steps, rates, *[(-1, 1)] * 3]
    shapes = [x, delta, a, mixing, mixing, state]
    return [rng.uniform(*within, shape).astype(dtype) for within, shape in zip(ranges, shapes, strict=True)]


def looped(scan, inputs):
    return LOOPS[scan](*(x.astype(np.float64) for x in inputs))


def assert_values(scan, inputs):
    for found, wanted in zip(scan(*map(pg.asarray, inputs)), looped(scan, inputs), strict=True):
        assert_matches(found, wanted, "accumulated")


def assert_gradients(scan, inputs):
    """Along a random direction for each input, against the loop's exact derivative by a complex step."""
    rng = np.random.default_rng(1)
    results, pull = pg.vjp(scan, *map(pg.asarray, inputs))
    weights = [rng.uniform(-1, 1, x.shape).astype(np.float32) for x in results]
    gradients = pull(tuple(map(pg.asarray, weights)))
    pg.eval(gradients)
    for number, gradient in enumerate(gradients):
        direction = rng.uniform(-1, 1, gradient.shape)
        moved = [x.astype(complex) + (1e-30j * direction if n == number else 0) for n, x in enumerate(inputs)]
        slope = sum((x.imag * w).sum() for x, w in zip(LOOPS[scan](*moved), weights, strict=True)) * 1e30
        terms = np.asarray(gradient) * direction
        assert terms.sum() == pytest.approx(slope, abs=1e-5 * np.linalg.norm(terms))


CASES = [
    (F.selective_scan, (2, 37, 70, 19)),
    (F.selective_scan, (2, 1, 6, 4)),
    (F.mamba2, (2, 131, 4, 3, 2, 5)),
    (F.mamba2, (2, 1, 4, 3, 2, 5)),
]
if FULL:
    CASES += [(F.selective_scan, (1, n, 64, 16)) for n in (2, 16, 17, 32, 33, 64)]
    CASES += [(F.mamba2, (1, n, 2, 8, 1, 16)) for n in (2, 64, 65, 128)]
SMALL = [(F.selective_scan, (3, 2)), (F.mamba2, (2, 2, 2, 2))]


@pytest.mark.parametrize(("scan", "sizes"), CASES)
def test_values_and_gradients_match_a_loop(scan, sizes):
    assert_values(scan, draw(scan, *sizes))
    assert_gradients(scan, draw(scan, *sizes))


@pytest.mark.parametrize(
    ("scan", "sizes", "steps"),
    [(F.selective_scan, (1, 4, 3, 2), (-0.1, 0.1)), (F.mamba2, (1, 3, 2, 2, 2, 2), (0, 0.1))],
)
def test_the_state_starts_from_zero(scan, sizes, steps):
    *inputs, state = draw(scan, *sizes, steps=steps, rates=(-0.6, -0.1))
    assert_matches(scan(*map(pg.asarray, inputs))[0], looped(scan, [*inputs, 0 * state])[0], "accumulated")


@pytest.mark.parametrize(("scan", "sizes"), SMALL)
def test_a_sequence_splits_in_two_through_the_state(scan, sizes):
    x, delta, a, b, c, state = inputs = draw(scan, 1, 8, *sizes)
    ys = []
    for half in (slice(4), slice(4, 8)):
        y, state = scan(*map(pg.asarray, (x[:, half], delta[:, half], a, b[:, half], c[:, half], state)))
        ys.append(np.asarray(y))
    for found, wanted in zip((np.concatenate(ys, 1), state), looped(scan, inputs), strict=True):
        assert_matches(found, wanted, "accumulated")


@pytest.mark.parametrize(("scan", "sizes"), [CASES[0], CASES[2]])
def test_one_huge_step_spoils_no_later_decay(scan, sizes):
    inputs = draw(scan, *sizes)
    inputs[0][:, 5], inputs[1][:, 5] = 0, 1e7
    assert_values(scan, inputs)


@pytest.mark.parametrize("operand", [0, 1, 3, 4], ids=["x", "dt", "b", "c"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("scan", "sizes"), [CASES[0], CASES[2]])
def test_a_value_that_is_not_finite_reaches_no_earlier_output(scan, sizes, value, operand):
    inputs = draw(scan, *sizes)
    inputs[operand][0, 20, 1] = value
    with np.errstate(invalid="ignore"):
        expected = looped(scan, inputs)
    for found, wanted in zip(map(np.asarray, scan(*map(pg.asarray, inputs))), expected, strict=True):
        assert_allclose(*(np.where(np.isfinite(x), x, np.nan) for x in (found, wanted)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("scan", "sizes"), SMALL)
def test_narrow_inputs_keep_a_float32_state(scan, sizes):
    inputs = draw(scan, 1, 40, *sizes, dtype=pg.bfloat16)
    assert [x.dtype for x in scan(*map(pg.asarray, inputs))] == [pg.bfloat16, pg.float32]
    assert_values(scan, inputs)


@pytest.mark.parametrize(("limit", "length"), [({"max_loop_trips": 80}, 80), ({"max_arguments": 12}, 131)], ids=str)
def test_a_limited_device_scans_in_pieces(limit, length, monkeypatch):
    backend = backend_for(current_device())
    monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, **limit))
    assert_gradients(F.selective_scan, draw(F.selective_scan, 1, length, 3, 2))


@pytest.mark.parametrize(("scan", "sizes"), SMALL)
def test_kernels_do_not_grow_with_the_length(scan, sizes, capsys):
    def steps(length):
        gradient = pg.grad(lambda *x: scan(*x)[0].sum(), argnums=range(6))
        pg.explain(gradient, *map(pg.asarray, draw(scan, 2, length, *sizes)), code=False)
        return int(capsys.readouterr().out.split()[0])

    assert steps(4096) == steps(8192)


@pytest.mark.parametrize(("scan", "sizes"), SMALL)
def test_no_steps_leave_the_state(scan, sizes):
    inputs = draw(scan, 2, 0, *sizes)
    y, state = scan(*map(pg.asarray, inputs))
    assert y.shape == inputs[0].shape
    assert_allclose(state, inputs[5], rtol=0)


@pytest.mark.parametrize(("scan", "sizes"), SMALL)
@pytest.mark.parametrize("number", range(6))
def test_operands_that_do_not_fit_are_refused(scan, sizes, number):
    inputs = [*map(pg.asarray, draw(scan, 2, 4, *sizes))]
    with pytest.raises(pg.ShapeError, match="do not fit"):
        scan(*inputs[:number], inputs[number][0], *inputs[number + 1 :])
    with pytest.raises(pg.DTypeError, match="int32"):
        scan(*inputs[:number], inputs[number].astype(pg.int32), *inputs[number + 1 :])
