"""`vmap`: its axes, what it keeps whole, random draws, and what it refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.tracing.to_graph import trace_to_graph

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=[lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
def run(request):
    return lambda f, *args, **kwargs: request.param(f)(*args, **kwargs)


def draw(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def test_axes_follow_the_trees_of_arguments_and_results(run):
    a, b, c, shift = draw(3, 4), draw(4, 3), draw(4), draw(3)

    def f(tree, power, nothing, shift):
        total = tree["a"] * tree["rest"][0] + tree["rest"][1] ** power + shift
        return total, {"same": tree["rest"][1] * 2, "one": 1.0, "none": nothing}

    mapped = pg.vmap(f, ({"rest": (-1, None), "a": 0}, None, 0), (-1, {"same": None, "one": 0, "none": 0}))
    total, rest = run(mapped, {"a": a, "rest": (pg.asarray(b), pg.asarray(c))}, 2, None, shift=pg.asarray(shift))
    assert_allclose(total, a.T * b + (c**2)[:, None] + shift, atol=1e-6)
    assert_array_equal(rest["same"], c * 2)
    assert (rest["one"].tolist(), rest["none"]) == ([1, 1, 1], None)


def test_nested_maps_see_each_others_examples(run):
    a, b = draw(3, 5), draw(4, 5)
    assert_allclose(run(pg.vmap(lambda x: pg.vmap(lambda y: x @ y)(b)), a), a @ b.T, atol=1e-6)
    assert_allclose(run(pg.vmap(pg.vmap(pg.matmul, (0, None)), (None, 0), 1), a, b), a @ b.T, atol=1e-6)


def test_no_examples_give_empty_results(run):
    def f(x, index):
        return F.softmax(x @ pg.ones((4, 5)))[index] + x.max()

    assert run(pg.vmap(pg.grad(f)), pg.zeros((0, 4)), pg.zeros(0, pg.int64)).shape == (0, 4)


def test_the_work_does_not_grow_with_the_batch():
    def launches(count):
        x = pg.asarray(draw(count, 4))
        before = pg.stats().kernels_launched
        pg.eval(pg.vmap(lambda row: pg.tanh(row).sum())(x))
        return pg.stats().kernels_launched - before

    assert launches(2) == launches(200)


def test_per_example_gradients_of_a_module(run):
    model = nn.Sequential(nn.Embedding(7, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 7))
    tokens = pg.asarray(np.random.default_rng(0).integers(0, 7, (3, 6)))
    gradient = pg.grad(lambda m, x: F.cross_entropy(m(x[:-1]), x[1:]))
    together = run(pg.vmap(gradient, (None, 0)), model, tokens)
    for number, example in enumerate(tokens):
        for name, expected in gradient(model, example).items():
            assert_allclose(together[name][number], expected, atol=1e-5)


def test_fused_layers_and_their_derivatives_stay_whole():
    def loss(x, target):
        mixed = F.attention(x, x, x, causal=True).reshape(4, 8)
        return F.cross_entropy(F.gelu(F.layer_norm(mixed)), target)

    x, targets = pg.asarray(draw(3, 1, 4, 1, 8)), pg.zeros((3, 4), pg.int64)
    for gradients in pg.vmap(pg.grad(loss)), pg.grad(lambda x, targets: pg.vmap(loss)(x, targets).sum()):
        names = {node.op.name for node in trace_to_graph(gradients, x, targets).closed().nodes()}
        assert names >= {"attention", "attention_backward", "norm", "gelu_backward", "cross_entropy_backward"}


def test_an_index_out_of_range_is_reported_though_another_example_lies_there(run):
    pick = pg.vmap(lambda row, index: row[index])
    assert run(pick, pg.arange(6).reshape(2, 3), pg.asarray([-1, 1])).tolist() == [2, 4]
    with pytest.raises(IndexError, match="index 3"):
        run(pick, pg.arange(6).reshape(2, 3), pg.asarray([3, 1])).tolist()


def test_examples_move_between_devices(device):
    moved = pg.vmap(lambda x: (x * 2).to_device("cpu") + 1)(pg.arange(3))
    assert (moved.tolist(), moved.device) == ([1, 3, 5], "cpu")


@pytest.mark.parametrize(
    "sample",
    [
        lambda key: pg.random.normal((3,), key=key),
        lambda key: pg.random.split(key),
        lambda key: pg.random.permutation(9, key=key),
        lambda key: pg.random.categorical(pg.zeros((4, 9)), key=key),
    ],
)
def test_batched_keys_give_what_each_key_gives(sample):
    keys = pg.random.split(pg.random.key(0), 3)
    assert pg.vmap(sample)(keys).tolist() == [sample(key).tolist() for key in keys]


def test_each_example_draws_its_own_numbers_from_the_global_stream(run):
    pg.random.seed(0)
    masks = np.asarray(run(pg.vmap(pg.vmap(F.dropout)), pg.ones((2, 3, 64))))
    assert len({mask.tobytes() for mask in masks.reshape(6, 64)}) == 6
    assert len(set(run(pg.vmap(pg.random.uniform, axis_size=4)).tolist())) == 4


def test_arrays_made_inside_can_be_changed_in_place(run):
    outside, x = pg.ones(2), pg.asarray([3.0, 4.0])

    def f(x):
        made, copied = pg.zeros(2), outside.copy()
        made[1] = x
        copied += x
        x *= 2
        return made + copied + x

    assert run(pg.vmap(f), x).tolist() == [[10, 13], [13, 17]]
    assert (outside.tolist(), x.tolist()) == ([1, 1], [3, 4])


def test_only_what_all_examples_share_can_be_written_outside(run):
    total, module = pg.zeros(()), nn.Linear(1, 1)
    run(pg.vmap(lambda x: x + total.__iadd__(1)), pg.ones(3))
    for write in total.__iadd__, lambda x: setattr(module, "last", [x]):
        with pytest.raises(pg.TraceError, match="outside the mapped function"):
            run(pg.vmap(write), pg.ones(3))
    assert total.item() == 1
    assert not hasattr(module, "last")


def test_an_example_has_no_value_inside_or_afterwards():
    leaked = []
    pg.vmap(lambda x: leaked.append(x * 2))(pg.ones(3))
    for use in (
        lambda: leaked[0].item(),
        lambda: pg.vmap(lambda x: x + leaked[0])(pg.ones(3)).tolist(),
        lambda: pg.vmap(lambda x: x if x > 0 else -x)(pg.ones(3)),
        lambda: pg.vmap(lambda x: x[x > 0])(pg.ones((3, 2))),
    ):
        with pytest.raises(pg.TraceError, match="vmap"):
            use()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pg.vmap(pg.add)(pg.ones(2), pg.ones(3)), pg.ShapeError, "sizes 2, 3"),
        (lambda: pg.vmap(pg.add, (0,))(pg.ones(2), pg.ones(2)), pg.ShapeError, "2 arguments"),
        (lambda: pg.vmap(pg.abs, 1)(pg.ones(2)), pg.ShapeError, "axis 1"),
        (lambda: pg.vmap(pg.abs, ((0, 0),))(pg.ones(2)), pg.ShapeError, "one array"),
        (lambda: pg.vmap(pg.abs, 0, 1)(pg.ones(2)), pg.ShapeError, "out_axes"),
        (lambda: pg.vmap(pg.abs, 0, None)(pg.ones(2)), pg.ShapeError, "differs between examples"),
        (lambda: pg.vmap(pg.abs, None)(pg.ones(2)), pg.ArgumentError, "nothing to map"),
        (lambda: pg.vmap(pg.abs, "rows"), pg.DTypeError, "integers"),
        (lambda: pg.vmap(lambda m, x: m(x))(nn.ReLU(), pg.ones(2)), pg.DTypeError, "None in in_axes"),
        (lambda: pg.vmap(lambda x: "text")(pg.ones(2)), pg.DTypeError, "str"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
