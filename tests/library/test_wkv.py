"""RWKV-7's channel mix and recurrence, with all their gradients, against plain float64 loops."""

import numpy as np
import pytest
from op_table import FULL, assert_matches

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.library.wkv import lowering


def scaled_error(actual, expected):
    return np.abs(np.asarray(actual, np.float64) - expected).max() / (np.abs(expected).max() + 1e-30)


def with_gradients(f, inputs, cotangent):
    out, pullback = pg.vjp(f, *map(pg.asarray, inputs))
    results = [*(out if isinstance(out, tuple) else [out]), *pullback(cotangent)]
    pg.eval(results)
    return results


def mix_inputs(batch, length, width, hidden, dtype=np.float32):
    uniform = np.random.default_rng(0).uniform
    shapes = (batch, length, width), (batch, width), width, (width, hidden), (hidden, width), (batch, length, width)
    bounds = 1, 1, 0.5, 0.3, 0.3, 1
    return [uniform(-bound, bound, shape).astype(dtype) for shape, bound in zip(shapes, bounds, strict=True)]


def mix_by_formula(*inputs):
    x, first, mix, key, value, g = (x.astype(np.float64) for x in inputs)
    gap = np.concatenate([first[:, None], x[:, :-1]], 1) - x
    z = x + mix * gap
    k = np.maximum(z @ key, 0)
    dk = 2 * k * (g @ value.T)
    dz = dk @ key.T
    dx = (1 - mix) * dz
    dx[:, :-1] += mix * dz[:, 1:]
    both = (0, 1)
    weights = np.tensordot(z, dk, (both, both)), np.tensordot(k**2, g, (both, both))
    return k**2 @ value, dx, mix * dz[:, 0], (dz * gap).sum(both), *weights


@pytest.mark.parametrize("sizes", [(1, 5, 8, 32), (3, 1, 5, 7), (2, 16, 128, 512), (4, 32, 768, 3072)], ids=str)
def test_channel_mix_gives_all_six_outputs(sizes, natively):
    *inputs, g = mix_inputs(*sizes)
    actual = with_gradients(F.channel_mix, inputs, pg.asarray(g))
    for found, expected in zip(actual, mix_by_formula(*inputs, g), strict=True):
        assert found.shape == expected.shape
        assert scaled_error(found, expected) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
def test_channel_mix_in_bfloat16(autocast, natively):
    *inputs, g = mix_inputs(2, 9, 16, 64, np.float32 if autocast else pg.bfloat16)
    with pg.autocast("bfloat16" if autocast else "float32"):
        actual = with_gradients(F.channel_mix, inputs, pg.asarray(g, pg.bfloat16))
    assert [x.dtype for x in actual] == [pg.bfloat16, *[g.dtype] * 5]
    for found, expected in zip(actual, mix_by_formula(*inputs, g), strict=True):
        assert scaled_error(found, expected) < 2e-2  # Three roundings to 8 bits lie on each path.


def wkv_inputs(shape, dtype=np.float32, decays=(-0.6, 0)):
    """The seven inputs, and the two cotangents. As in the model, `a` and `b` erase along a unit vector."""
    generator = np.random.default_rng(0)
    r, k, v, unit, for_y = generator.standard_normal((5, *shape))
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    w, b = generator.uniform(*decays, shape), unit * generator.uniform(0, 1, shape)
    state, for_state = generator.standard_normal((2, shape[0], *shape[2:], shape[3])).astype(np.float32)
    return [*(x.astype(dtype) for x in (r, w, k, v, -unit, b)), state], (for_y.astype(dtype), for_state)


def wkv_by_loop(inputs, cotangents):
    """One transition matrix a step: y, the last state, and the seven gradients."""
    r, w, k, v, a, b, first, for_y, for_last = (x.astype(np.float64) for x in (*inputs, *cotangents))
    y, dr, dw, dk, dv, da, db = np.zeros((7, *r.shape))
    last, for_first = np.zeros((2, *first.shape))
    for n, head in np.ndindex(first.shape[:2]):
        steps = [(n, time, head) for time in range(r.shape[1])]
        moves, states = [np.diag(np.exp(w[t])) + np.outer(a[t], b[t]) for t in steps], [first[n, head]]
        for t, move in zip(steps, moves, strict=True):
            states.append(states[-1] @ move + np.outer(v[t], k[t]))
            y[t], dr[t] = states[-1] @ r[t], for_y[t] @ states[-1]
        last[n, head], grad = states.pop(), for_last[n, head]
        for t in reversed(steps):
            grad = grad + np.outer(for_y[t], r[t])
            for_move = states.pop().T @ grad
            dw[t], da[t], db[t] = np.diag(for_move) * np.exp(w[t]), for_move @ b[t], a[t] @ for_move
            dk[t], dv[t], grad = v[t] @ grad, grad @ k[t], grad @ moves.pop().T
        for_first[n, head] = grad
    return y, last, dr, dw, dk, dv, da, db, for_first


def check_wkv(inputs, cotangents):
    actual = with_gradients(F.wkv7, inputs, tuple(map(pg.asarray, cotangents)))
    assert [x.dtype for x in actual] == [x.dtype for x in (*cotangents, *inputs)]
    for found, expected in zip(actual, wkv_by_loop(inputs, cotangents), strict=True):
        assert found.shape == expected.shape
        assert scaled_error(found, expected) < (3e-6 if found.dtype == pg.float32 else 2**-8)


SHAPES = [((2, 1, 2, 8), "float32"), ((2, 37, 2, 64), "bfloat16"), ((1, 17, 1, 40), "float32")]
SHAPES += [((1, length, 2, 32), "float32") for length in (3, 15, 16, 31, 32, 33, 200)] * FULL
SHAPES += [((1, 19, 2, width), "float16") for width in (1, 24, 96, 100, 256, 260)] * FULL


@pytest.mark.parametrize(("shape", "dtype"), SHAPES, ids=str)
def test_wkv7_and_its_gradients_match_a_loop(shape, dtype, natively):
    check_wkv(*wkv_inputs(shape, getattr(pg, dtype)))


@pytest.mark.parametrize("decays", [(-30, -20), (-200, 0), (0, 0)], ids=str)
def test_wkv7_stays_accurate_at_any_decay(decays, natively):
    """The gradient of `w` is as small as the decay, and is judged on its own scale."""
    check_wkv(*wkv_inputs((1, 17, 1, 40), decays=decays))


def test_wkv7_joins_the_launches_of_a_long_sequence(natively, monkeypatch):
    monkeypatch.setattr(lowering, "_LONGEST_ON_GPU", 2)
    check_wkv(*wkv_inputs((2, 4, 1, 16)))


@pytest.mark.skipif(not FULL, reason="slow")
def test_wkv7_outlasts_a_software_drivers_loops(natively):
    check_wkv(*wkv_inputs((1, 70_000, 1, 4)))


def test_wkv7_starts_from_zeros_and_goes_on_from_its_state(natively):
    inputs, cotangents = wkv_inputs((1, 6, 2, 16))
    expected = wkv_by_loop([*inputs[:6], 0 * inputs[6]], cotangents)
    state, ys = None, []
    for part in (slice(0, 0), slice(0, 3), slice(3, 6)):
        y, state = F.wkv7(*(pg.asarray(x[:, part]) for x in inputs[:6]), state)
        ys.append(y)
    assert_matches(pg.concat(ys, axis=1), expected[0], "accumulated")
    assert_matches(state, expected[1], "accumulated")


def test_a_saved_graph_holds_both_layers(tmp_path):
    (inputs, cotangents), (*mixed, g) = wkv_inputs((1, 3, 2, 4)), mix_inputs(1, 3, 4, 8)
    graph, arrays = pg.Graph("rwkv"), {f"x{n}": x for n, x in enumerate([*inputs, *mixed])}
    with pg.default_device("cpu"):
        given = [graph.input(name, x.shape) for name, x in arrays.items()]
        graph.set_outputs(F.wkv7(*given[:7])[0], F.channel_mix(*given[7:]))
    graph.save(tmp_path / "rwkv.graph")
    y, out = pg.Session("cpu").compile(pg.Graph.load(tmp_path / "rwkv.graph")).run(**arrays)
    assert_matches(y, wkv_by_loop(inputs, cotangents)[0], "accumulated")
    assert_matches(out, mix_by_formula(*mixed, g)[0], "accumulated")


def test_shapes_that_do_not_fit_are_named():
    x = pg.zeros((2, 3, 4, 5))
    with pytest.raises(pg.Error, match=r"one shape.*\(2, 3, 20\)"):
        F.wkv7(x, x, x, x, x, x.reshape(2, 3, 20))
    with pytest.raises(pg.Error, match=r"here \(2, 4, 5, 5\), not \(2, 3, 4, 5\)"):
        F.wkv7(x, x, x, x, x, x, x)
    with pytest.raises(pg.Error, match="transpose weights"):
        F.channel_mix(x[0], x[0, :, 0], x[0, 0, 0], pg.zeros((7, 5)), pg.zeros((5, 7)))
