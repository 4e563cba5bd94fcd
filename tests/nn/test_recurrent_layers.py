"""RNN, GRU and LSTM give the values and derivatives of a plain float64 loop, under every transform."""

import numpy as np
import pytest
from op_table import FULL, assert_matches

import parigrad as pg
from parigrad import nn
from parigrad.backends import current_device

LAYERS = {
    "tanh": lambda **options: nn.RNN(4, 5, **options),
    "relu": lambda **options: nn.RNN(4, 5, nonlinearity="relu", **options),
    "gru": lambda **options: nn.GRU(4, 5, **options),
    "lstm": lambda **options: nn.LSTM(4, 5, **options),
    "projected": lambda **options: nn.LSTM(4, 5, proj_size=2, **options),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def looped(kind, x, inward, recurrent, input_bias, hidden_bias, *projection):
    h, c, hs = np.zeros((len(x), recurrent.shape[1])), 0, []
    for step in x.swapaxes(0, 1):
        u, v = step @ inward.T + input_bias, h @ recurrent.T + hidden_bias
        if kind == "gru":
            reset, update = np.split(sigmoid(u + v)[:, :10], 2, 1)
            h = (1 - update) * np.tanh(u[:, 10:] + reset * v[:, 10:]) + update * h
        elif kind in ("tanh", "relu"):
            h = np.tanh(u + v) if kind == "tanh" else np.where((u + v).real > 0, u + v, 0)
        else:
            i, f, g, o = np.split(u + v, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            h = h @ projection[0].T if projection else h
        hs.append(h)
    return np.stack(hs, 1)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def made(kind):
    """A layer, and its weights in float64."""
    with pg.default_device("cpu"):  # Drawing weights costs a software GPU far more than the layer does.
        layer = LAYERS[kind](batch_first=True)
    weights = {name: draw(*x.shape, seed=n) for n, (name, x) in enumerate(layer.parameters().items())}
    layer.load_state_dict(weights)
    layer.to(str(current_device()))
    return layer, [x.astype(np.float64) for x in weights.values()]


def slope(kind, operands, directions):
    """The loop's exact derivative, by a complex step."""
    return looped(kind, *(x + 1e-30j * d for x, d in zip(operands, directions, strict=True))).imag * 1e30


@pytest.mark.parametrize("kind", LAYERS if FULL else ["tanh", "relu", "gru", "lstm"])
def test_values_and_gradients_match_a_loop(kind, natively):
    (layer, weights), x = made(kind), draw(1, 3, 4)
    expected, operands = looped(kind, x, *weights), [x, *weights]
    assert_matches(layer(pg.asarray(x))[0], expected, "accumulated")
    seed = draw(*expected.shape, seed=9)
    of_x, of_layer = pg.grad(lambda x, f: (f(x)[0] * pg.asarray(seed)).sum(), (0, 1))(pg.asarray(x), layer)
    pg.eval(of_x, of_layer)
    for number, gradient in enumerate([of_x, *of_layer.values()]):
        directions = [draw(*each.shape, seed=10).astype(float) * (n == number) for n, each in enumerate(operands)]
        wanted = (slope(kind, operands, directions) * seed).sum()
        assert (np.asarray(gradient) * directions[number]).sum() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("kind", LAYERS if FULL else ["projected"])
def test_first_forward_and_second_derivatives_match_a_loop(kind, on_cpu):
    (layer, weights), x, direction = made(kind), draw(1, 3, 4), draw(1, 3, 4, seed=1)

    def along(x):
        return slope(kind, [x, *weights], [direction.astype(float), *[0] * len(weights)])

    def steepness(x):
        return (pg.grad(lambda x: layer(x)[0].sum())(x) * pg.asarray(direction)).sum()

    assert_matches(pg.jvp(lambda x: layer(x)[0], [x], [direction])[1], along(x), "accumulated")
    step = 1e-6 * direction.astype(float)
    bend = (np.asarray(pg.grad(steepness)(pg.asarray(x))) * direction).sum()
    assert bend == pytest.approx((along(x + step) - along(x - step)).sum() / 2e-6, abs=1e-5)


def test_vmap_compile_and_a_graph_give_the_same_values(natively):
    (layer, weights), xs = made("lstm"), draw(2, 1, 3, 4)
    expected = np.stack([looped("lstm", x, *weights) for x in xs])
    assert_matches(pg.vmap(lambda x: layer(x)[0])(pg.asarray(xs)), expected, "accumulated")
    assert_matches(pg.compile(lambda x: layer(x)[0])(pg.asarray(xs[0])), expected[0], "accumulated")
    graph = pg.Graph()
    graph.set_outputs(layer(graph.input("x", xs[0].shape))[0])
    assert_matches(pg.Session(natively).compile(graph).run(x=xs[1])[0], expected[1], "accumulated")


def test_autocast_narrows_outputs_but_not_gradients(natively):
    (layer, weights), x = made("lstm"), draw(1, 3, 4)
    with pg.autocast(pg.bfloat16):
        y, gradients = layer(pg.asarray(x))[0], pg.grad(lambda f: f(pg.asarray(x))[0].sum())(layer)
    assert y.dtype == pg.bfloat16
    assert_matches(y, looped("lstm", x, *weights), "accumulated")
    assert {gradient.dtype for gradient in gradients.values()} == {pg.float32}


def test_a_sequence_splits_in_two_through_the_state(natively):
    (layer, weights), x = made("lstm"), draw(1, 6, 4)
    _, state = layer(pg.asarray(x[:, :3]))
    assert_matches(layer(pg.asarray(x[:, 3:]), state)[0], looped("lstm", x, *weights)[:, 3:], "accumulated")


def test_dropout_acts_between_layers_and_only_in_training(on_cpu):
    layer, x = nn.RNN(4, 4, num_layers=2, bias=False, dropout=0.5), pg.asarray(draw(1, 8, 4))
    (_, first), (_, second) = layer(x), layer(x)
    assert np.array_equal(first[0], second[0])
    assert not np.array_equal(first[1], second[1])
    layer.eval()
    assert np.array_equal(layer(x)[0], layer(x)[0])


@pytest.mark.parametrize("kind", ["tanh", "gru", "lstm"])
def test_a_step_is_one_product_each_way_at_any_length(kind, capsys, natively):
    def launches(length):
        pg.explain(pg.grad(lambda f, x: f(x)[0].sum()), made(kind)[0], pg.zeros((16, length, 4)), code=False)
        return capsys.readouterr().out.splitlines()

    short, long = launches(8), launches(16)
    assert len(short) == len(long)
    assert sum(line.startswith("    ") and "matmul" in line for line in long) == 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.RNN(4, 5, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda: nn.GRU(4, 5, proj_size=2), "only an LSTM"),
        (lambda: nn.LSTM(4, 5, proj_size=5), "proj_size"),
        (lambda: nn.LSTM(4, 5, 0), "num_layers"),
        (lambda: nn.LSTM(4, 5, dropout=2), "dropout"),
        (lambda: nn.GRUCell(4, 0), "hidden_size"),
        (lambda: nn.GRU(4, 5)(pg.zeros((3, 2, 5))), "input_size=4"),
        (lambda: nn.GRU(4, 5)(pg.zeros((0, 2, 4))), "no steps"),
        (lambda: nn.GRU(4, 5)(pg.zeros((3, 2, 4)), pg.zeros((2, 5))), r"\(1, 2, 5\)"),
        (lambda: nn.LSTMCell(4, 5)(pg.zeros((2, 4)), pg.zeros((2, 5))), "a pair"),
    ],
)
def test_bad_arguments_are_refused(attempt, message, on_cpu):
    with pytest.raises(pg.Error, match=message):
        attempt()
