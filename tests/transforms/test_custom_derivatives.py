"""`custom_vjp` and `checkpoint`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=[lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
def run(request):
    return lambda f, *args: request.param(f)(*args)


def with_rule(f, bwd, nondiff_argnums=()):
    custom = pg.custom_vjp(f, nondiff_argnums)
    custom.defvjp(lambda *args: (custom(*args), args), bwd)
    return custom


@functools.partial(pg.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(bound, x):
    return x


clip_gradient.defvjp(lambda bound, x: (x, None), lambda bound, _, g: (pg.minimum(g, bound),))


def test_the_rule_applies_to_each_example_inside_or_outside_vmap(run):
    scales = pg.asarray([1.0, 5.0, 9.0])

    def f(x, scale, bound):
        return clip_gradient(bound, x) * scale

    assert run(pg.vmap(pg.grad(f), (0, 0, None)), pg.ones(3), scales, 4.0).tolist() == [1, 4, 4]
    assert run(pg.grad(lambda x: pg.vmap(f)(x, scales, 7 - scales).sum()), pg.ones(3)).tolist() == [1, 2, -2]
    repeated = pg.grad(lambda x: pg.vmap(f, (0, 0, None))(pg.broadcast_to(x, (3,)), scales, 4.0).sum())
    assert run(repeated, pg.asarray(1.0)).item() == 9


def test_rules_take_trees_keywords_and_none(run):
    @pg.custom_vjp
    def f(tree, count, scale=2.0):
        return {"y": tree["a"] * tree["b"] * scale, "count": count + 1}

    f.defvjp(
        lambda tree, count, scale: (f(tree, count, scale), {"scale": scale, "count": count}),
        lambda kept, g: ({"b": None, "a": g["y"] * kept["scale"] * kept["count"]}, None, None),
    )
    tree = {"a": pg.asarray(1.0), "b": pg.asarray(5.0)}
    grads = run(pg.grad(lambda t: f(t, count=pg.asarray(3))["y"]), tree)
    assert (f(tree, 0)["y"].item(), grads["a"].item(), grads["b"].item()) == (10, 6, 0)


def test_higher_derivatives_use_the_rule_each_time(run):
    f = pg.custom_vjp(pg.exp)
    f.defvjp(lambda x: (f(x),) * 2, lambda y, g: (2 * y * g,))
    slope = lambda f: lambda x: pg.jvp(f, (x,), (1.0,))[1]  # noqa: E731
    for nested in pg.grad(pg.grad(pg.grad(f))), slope(pg.grad(slope(f))):
        assert run(nested, pg.asarray(0.0)).item() == 8


def test_rules_may_go_through_numpy():
    f = pg.custom_vjp(lambda x: pg.asarray(np.sinh(x.numpy())))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (np.cosh(x.numpy()) * g.numpy(),))
    assert pg.grad(lambda x: f(x * 2))(0.5).item() == pytest.approx(2 * np.cosh(1))
    with pytest.raises(pg.TraceError, match="reads its cotangent"):
        pg.jvp(f, (0.5,), (1.0,))


def test_the_rule_applies_on_another_thread():
    f = with_rule(pg.sin, lambda _, g: (g * 7,))
    with ThreadPoolExecutor(1) as pool:
        assert pg.grad(lambda x: pool.submit(f, x).result())(1.0).item() == 7


def test_a_closed_over_value_may_be_batched_but_not_differentiated():
    def scaled(w, x):
        return with_rule(lambda x: x * w, lambda _, g: (g * 7,))(x)

    assert pg.grad(lambda x: pg.vmap(scaled, (0, None))(pg.ones(2), x).sum())(1.0).item() == 14
    assert pg.grad(lambda x: scaled(pg.stop_gradient(x), x))(1.0).item() == 7
    for f in lambda w: scaled(w, pg.ones(())), lambda w: pg.vmap(scaled)(w[None], pg.ones(1)).sum():
        with pytest.raises(pg.TraceError, match="not among its arguments"):
            pg.grad(f)(1.0)


def test_plans_are_shared_between_calls_but_rules_are_not():
    def gradient(slope):
        return pg.value_and_grad(pg.checkpoint(with_rule(pg.sin, lambda _, g: (g * slope,))))(pg.asarray(0.5))

    pg.eval(gradient(2.0))
    compiled = pg.stats().kernels_compiled
    pg.eval(result := gradient(3.0))
    assert (result[1].item(), pg.stats().kernels_compiled) == (3, compiled)


def test_a_graph_records_custom_and_checkpointed_gradients(device, tmp_path):
    graph = pg.Graph("gradient")
    f = pg.checkpoint(lambda x: clip_gradient(4.0, x * x) * 9)
    graph.set_outputs(*pg.value_and_grad(lambda x: f(x).sum())(graph.input("x", (2,))))
    graph.save(tmp_path / "gradient.graph")
    value, gradient = (
        pg.Session(device).compile(pg.Graph.load(tmp_path / "gradient.graph")).run(x=pg.asarray([1.0, 2.0]))
    )
    assert (value.item(), gradient.tolist()) == (45, [8, 16])


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (pg.custom_vjp(pg.sin), pg.StateError, "defvjp"),
        (with_rule(pg.sin, lambda _, g: g), pg.ShapeError, "tuple"),
        (with_rule(pg.sin, lambda _, g: (g, g)), pg.ShapeError, "one entry for each"),
        (with_rule(pg.sin, lambda _, g: (g[None],)), pg.ShapeError, r"shape \(1,\)"),
        (with_rule(pg.sin, lambda _, g: ("g",)), pg.DTypeError, "str"),
        (with_rule(pg.sin, lambda _, g: (g,), (1,)), pg.ArgumentError, "nondiff_argnums"),
    ],
)
def test_a_wrong_rule_is_explained(f, error, message):
    with pytest.raises(error, match=message):
        pg.grad(f)(1.0)


class Block(nn.Module):
    def __init__(self, width):
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        self.register_buffer("calls", pg.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + self.down(F.dropout(F.gelu(self.up(F.layer_norm(x))), 0.25))


def stack_gradient(wrap):
    def loss(blocks, x):
        for block in blocks:
            x = wrap(block)(x)
        return (x * x).mean()

    return pg.value_and_grad(loss)


def test_a_checkpoint_keeps_gradients_dropout_masks_and_single_writes(run):
    blocks, x = [Block(4), Block(4)], pg.random.normal((5, 4))
    results = []
    for wrap in lambda f: f, pg.checkpoint, lambda f: pg.checkpoint(pg.checkpoint(f)):
        pg.random.seed(0)
        results.append(run(stack_gradient(wrap), blocks, x)[1])
    assert [block.calls.item() for block in blocks] == [3, 3]
    for grads in results[1:]:
        for found, expected in zip(grads, results[0], strict=True):
            for name in expected:
                assert_allclose(found[name], expected[name], atol=1e-6)


def test_values_read_inside_a_checkpoint_keep_their_gradients():
    def f(x):
        y = x * x
        return y * x if y.item() > 1 else y

    assert [pg.grad(pg.checkpoint(f))(x).item() for x in (0.5, 2.0)] == [1, 12]


def planned_bytes(f, *args):
    return plan_of(f, *args).arena_bytes


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "mapped"])
def test_checkpoints_lower_the_planned_memory(mapped):
    blocks, x = [Block(16) for _ in range(12)], pg.ones((4, 256, 16))
    outer = pg.vmap if mapped else lambda f: f
    plain = planned_bytes(stack_gradient(outer), blocks, x)
    assert planned_bytes(stack_gradient(lambda f: outer(pg.checkpoint(f))), blocks, x) < plain / 3


def test_recomputed_elementwise_work_waits_for_its_cotangent():
    def layer(x):
        for _ in range(6):
            x = pg.sin(x) + x.T
        return x

    def gradient(wrap):
        return pg.grad(lambda x: (functools.reduce(lambda x, _: wrap(layer)(x), range(8), x) ** 2).sum())

    x = pg.ones((64, 64))
    assert planned_bytes(gradient(pg.checkpoint), x) < planned_bytes(gradient(lambda f: f), x) / 2


def test_an_uncompiled_pullback_holds_only_what_enters_a_checkpoint():
    block, x = Block(16), pg.random.normal((256, 16))

    def held_bytes(wrap):
        pg.eval(block, x)
        before = pg.stats().live_bytes
        out, pullback = pg.vjp(lambda block, x: wrap(block)(wrap(block)(x)), block, x)
        pg.eval(out)
        return pg.stats().live_bytes - before

    assert held_bytes(pg.checkpoint) < held_bytes(lambda f: f) / 4
