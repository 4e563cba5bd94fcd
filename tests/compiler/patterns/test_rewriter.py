"""Where the patterns apply, which plans they give, and what they must leave alone."""

import math
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from planning import plan_for
from written_layers import (
    FORMS,
    LONG,
    fused_ops,
    llama_rms_norm,
    mean,
    nanogpt_attention,
    ops_after_rewriting,
    repeat_kv,
    rotate_half,
    softmax,
    textbook_layer_norm,
    written_softmax,
)

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.compiler import pipeline
from parigrad.compiler.patterns import fused_ops_in, rewriter
from parigrad.ir.specs import Call
from parigrad.parity.interpreting import applied
from parigrad.runtime import plan_cache
from parigrad.tracing.to_graph import trace_to_graph

pytestmark = pytest.mark.usefixtures("on_cpu")


def normal(*shapes, dtype=pg.float32):
    generator = np.random.default_rng(0)
    return [pg.asarray(generator.normal(size=shape), dtype) for shape in shapes]


def in_float64(function, *arrays):
    return function(np, *(np.asarray(x).astype(np.float64) for x in arrays))


def both_ways(function, *arrays, count=None):
    out, pullback = pg.vjp(lambda *x: function(*x, *arrays[len(x) :]), *arrays[:count])
    return out, pullback(out)


def kernels(plan):
    return [step.spec.op if isinstance(step.spec, Call) else step.spec.space for step in plan.steps]


@pytest.mark.parametrize(("machine", "dtype"), [("cpu", pg.float32), ("sm_90", pg.bfloat16)], ids=["cpu", "sm_90"])
@pytest.mark.parametrize("is_trained", [False, True], ids=["forward", "both ways"])
@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.library])
def test_a_written_layer_gets_the_library_s_kernels(name, is_trained, machine, dtype):
    form = FORMS[name]
    arrays = normal(*form.shapes, dtype=dtype)
    run = partial(both_ways, count=1 if form.op == "rope" else None) if is_trained else lambda f, *x: f(*x)
    written, library = (plan_for(machine, partial(run, f, *arrays)) for f in (partial(form.function, pg), form.library))
    assert kernels(written) == kernels(library)
    assert written.arena_bytes <= library.arena_bytes


@pytest.mark.parametrize("machine", ["cpu", "sm_90"])
@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("long")])
def test_training_a_long_attention_stores_no_scores_and_skips_keys(name, machine):
    form, length = FORMS[name], 512
    arrays = [pg.zeros(tuple({130: length, 2: 4}.get(n, n) for n in shape)) for shape in form.shapes]
    plan = plan_for(machine, lambda: both_ways(partial(form.function, pg), *arrays, count=3))
    assert plan.arena_bytes < 4 * 4 * length * length * 4 / 4
    calls = [step.spec for step in plan.steps if isinstance(step.spec, Call)]
    assert [call.op for call in calls] == ["attention", "attention_backward"]
    assert all(call.attr("causal") == ("stored" not in name) for call in calls)


@pytest.mark.parametrize("name", ["long causal attention", "long additive attention"])
def test_on_the_cpu_a_long_causal_attention_needs_no_further_kernel(name):
    arrays, functions = normal(*LONG), (partial(FORMS[name].function, pg), partial(F.attention, causal=True))
    written, library = (plan_for("cpu", partial(both_ways, function, *arrays)) for function in functions)
    assert (kernels(written), written.arena_bytes) == (kernels(library), library.arena_bytes)


def block(xp, x, w, b, projection):
    qkv = (textbook_layer_norm(xp, x, w, b) @ projection).reshape(*x.shape[:2], 3, 2, -1)
    return x + nanogpt_attention(xp, *(qkv[:, :, n] for n in range(3))).reshape(x.shape)


BLOCK = (2, 9, 16), (16,), (16,), (16, 48)


def test_patterns_apply_in_a_loop_and_in_its_derivative():
    def stack(x, *weights):
        return pg.scan(lambda x, layer: (block(pg, x, *layer), None), x, weights)[0]

    def unrolled(xp, x, *weights):
        for layer in zip(*weights, strict=True):
            x = block(xp, x, *layer)
        return x

    arrays = [x * 0.3 for x in normal(BLOCK[0], *((2, *shape) for shape in BLOCK[1:]))]
    assert fused_ops(stack, *arrays) == ["attention", "norm"]
    assert {"attention_backward", "norm_backward"} < set(ops_after_rewriting(partial(both_ways, stack), *arrays))
    out, gradients = both_ways(stack, *arrays)
    assert_allclose(out, in_float64(unrolled, *arrays), atol=1e-5)
    with pg.exact():
        for found, written in zip(gradients, both_ways(partial(unrolled, pg), *arrays)[1], strict=True):
            assert_allclose(found, written, atol=1e-4)


TRANSFORMED = {
    "checkpoint": lambda f: partial(both_ways, pg.checkpoint(f)),
    "grad of vmap": lambda f: partial(both_ways, pg.vmap(lambda x, *rest: f(x[None], *rest), (0, None, None, None))),
    "vmap of grad": lambda f: pg.vmap(lambda x, *rest: both_ways(f, x[None], *rest), (0, None, None, None)),
    "grad of grad": lambda f: pg.grad(lambda *x: (both_ways(f, *x)[1][0] ** 2).sum()),
    "jvp": lambda f: lambda *x: pg.jvp(f, x, x),
    "jvp of a pullback": lambda f: lambda *x: pg.jvp(pg.vjp(f, *x)[1], x[:1], x[:1]),
    "a value read midway": lambda f: partial(both_ways, lambda x, *rest: f(x * (x.max().item() > 0), *rest)),
    "a result read inside": lambda f: partial(both_ways, lambda *x: (y := f(*x)) * (y.max().item() > 0)),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms_of_a_written_block_give_what_its_ops_give(name):
    function, arrays = TRANSFORMED[name](partial(block, pg)), [x * 0.3 for x in normal(*BLOCK)]
    found = function(*arrays)
    with pg.exact():
        pg.testing.assert_close(found, function(*arrays), rtol=1e-4, atol=1e-4)
    if name in ("checkpoint", "grad of vmap"):
        assert "attention_backward" in ops_after_rewriting(function, *arrays)


def test_each_argument_that_holds_the_same_array_gets_its_own_gradient():
    def ratio(x, y):
        return (x * pg.rsqrt(mean(y * y) + 1e-3)).sum()

    (x,) = normal((4, 8))
    values = np.asarray(x)
    assert_allclose(pg.grad(ratio, (0, 1))(x, x)[0], np.ones((4, 8)) / np.sqrt(mean(values**2) + 1e-3), rtol=1e-5)


@pytest.mark.parametrize("outer", [False, True], ids=["added", "stopped and added"])
@pytest.mark.parametrize("inner", [False, True], ids=["subtracted", "stopped and subtracted"])
def test_a_maximum_that_is_stopped_in_one_of_its_uses_keeps_its_gradient(inner, outer):
    def loss(x):
        subtracted, added = ((pg.stop_gradient(x) if stops else x).max(-1, keepdims=True) for stops in (inner, outer))
        return (x - (added + pg.log(pg.exp(x - subtracted).sum(-1, keepdims=True)))).sum()

    (x,) = normal((4, 8))
    values = np.asarray(x)
    through_maximum = (outer - inner) * 8 * (values == values.max(-1, keepdims=True))
    assert_allclose(pg.grad(loss)(x), 1 - 8 * written_softmax(np, values) + through_maximum, atol=1e-5)
    assert ("log_softmax" in [node.op.name for node in trace_to_graph(pg.grad(loss), x).closed().nodes()]) == (
        inner == outer
    )


def test_another_thread_may_read_a_layer_s_result_while_its_derivative_is_taken(monkeypatch):
    def loss(x):
        y = textbook_layer_norm(pg, x, w, b)
        readers.append(threading.Thread(target=lambda: seen.append(y.numpy())))
        return pg.sin(y).sum()

    def redefine_and_read(*arguments):
        made = redefine(*arguments)
        readers[-1].start()
        readers[-1].join(0.5)
        return made

    (x, w, b), readers, seen, redefine = normal((4, 8), (8,), (8,)), [], [], rewriter._redefine
    with pg.exact():
        written = pg.grad(loss)(x)
    monkeypatch.setattr(rewriter, "_redefine", redefine_and_read)
    found = pg.grad(loss)(x)
    readers[-1].join()
    assert_allclose(found, written, atol=1e-5)
    assert_allclose(seen[0], in_float64(textbook_layer_norm, x, w, b), atol=1e-5)


def weights_and_output(q, k, v):
    weights = F.softmax(q @ k.mT)
    return weights @ v, weights


def with_scores(q, k, v):
    scores = q @ k.mT
    return F.softmax(scores) @ v, scores.max()


def with_variance(x, y, z):
    variance = mean(x * x)
    return x * pg.rsqrt(variance + 1e-6), variance


def turned_beside(x, rest, tables):
    a, b, cos, sin = x[..., :2], x[..., 2:4], tables[0, :, :2], tables[1, :, :2]
    return pg.concat([a * cos - b * sin, b * cos + a * sin, rest], -1)


LEFT_ALONE = {
    "weights that are returned": weights_and_output,
    "scores that are read again": with_scores,
    "weights that are only scaled": lambda q, k, v: (F.softmax(q @ k.mT) * 2) @ v,
    "a factor for each weight": lambda q, k, v: (F.softmax(q @ k.mT) * v) @ v,
    "weights that are replaced by ones": lambda q, k, v: pg.where(v > 0, F.softmax(q @ k.mT), 1) @ v,
    "two dropouts": lambda q, k, v: pg.where(q > 0, pg.where(v > 0, F.softmax(q @ k.mT), 0), 0) @ v,
    "a softmax over the queries": lambda q, k, v: F.softmax(q @ k.mT, 1) @ v,
    "a factor for each key": lambda q, k, v: F.softmax(q @ k.mT * v[0, 0]) @ v,
    "a bias on both sides of a fill": lambda q, k, v: F.softmax(pg.where(v > 0, q @ k.mT + q, -9.0) + k) @ v,
    "two fills": lambda q, k, v: F.softmax(pg.where(q > 0, pg.where(v > 0, q @ k.mT, -9.0), -5.0)) @ v,
    "float16 scores": lambda q, k, v: F.softmax(q.astype(pg.float16) @ k.astype(pg.float16).mT).astype(v.dtype) @ v,
    "a variance that is returned": with_variance,
    "an unbiased variance": lambda x, y, z: (x - mean(x)) / pg.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5),
    "eps outside the root": lambda x, y, z: x / (pg.sqrt(mean(x * x)) + 1e-5),
    "another array's deviation": lambda x, y, z: x / pg.sqrt(mean(y * y) + 1e-5),
    "a variance without centring": lambda x, y, z: x / pg.sqrt(x.var(-1, keepdims=True) + 1e-5),
    "a deviation along the wrong axis": lambda x, y, z: x / pg.sqrt((x * x).mean(-1)[:, None] + 1e-5),
    "a variance that may cancel": lambda x, y, z: (x - mean(x)) * pg.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-5),
    "a batch norm": lambda x, y, z: (x - mean(x, 0)) / pg.sqrt(x.var(0, keepdims=True) + 1e-5),
    "a softmax without the maximum": lambda x, y, z: pg.exp(x) / pg.exp(x).sum(-1, keepdims=True),
    "another axis's maximum": lambda x, y, z: (e := pg.exp(x - x.max(1, keepdims=True))) / e.sum(2, keepdims=True),
    "a rough constant": lambda x, y, z: 0.5 * x * (1 + pg.erf(x / 1.414)),
    "another cubic": lambda x, y, z: 0.5 * x * (1 + pg.tanh(0.7978845608 * (x + 0.045 * x**3))),
    "halves that are only swapped": lambda x, y, z: x * y[0] + pg.concat([x[..., 4:], x[..., :4]], -1) * z[0],
    "a variance with a floor": lambda x, y, z: x * pg.rsqrt(pg.maximum(mean(x * x), 0.5) + 1e-5),
    "halves beside another array's features": lambda x, y, z: turned_beside(x, y[..., 4:], z),
    "halves beside the wrong features": lambda x, y, z: turned_beside(x, x[..., :4], z),
    "another array's halves": lambda x, y, z: x * z[0] + pg.concat([-y[..., 4:], y[..., :4]], -1) * z[1],
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_near_miss_or_a_rewrite_that_would_not_pay_leaves_the_graph_as_it_is(name):
    graph = trace_to_graph(LEFT_ALONE[name], *normal(*[(8, 8, 8)] * 3)).closed()
    before = applied(pipeline.Draft(graph, {}, None), pipeline.UP_TO_PATTERNS[:-1])
    assert pipeline.UP_TO_PATTERNS[-1].apply(before) is before


def test_weights_in_aux_keep_the_written_derivative():
    def loss(*x):
        out, weights = weights_and_output(*x)
        return out.sum(), weights

    assert fused_ops(pg.grad(loss, has_aux=True), *normal(*[(8, 8, 8)] * 3)) == ["softmax"]


TRIANGLES = {
    "tril": (lambda xp: xp.tril(xp.ones((8, 8))) > 0, True),
    "not triu": (lambda xp: ~(xp.triu(xp.ones((8, 8)), 1) > 0), True),
    "transposed triu": (lambda xp: xp.triu(xp.ones((8, 8))).T == 1, True),
    "a difference": (lambda xp: xp.arange(8)[:, None] - xp.arange(8) > -1, True),
    "a window of a larger one": (lambda xp: xp.tri(20)[5:13, 5:13] != 0, True),
    "a window off the diagonal": (lambda xp: xp.tri(20)[6:14, 5:13] != 0, False),
    "one more diagonal": (lambda xp: xp.tri(8, k=1) > 0, False),
    "triu": (lambda xp: xp.triu(xp.ones((8, 8))) > 0, False),
    "every other row": (lambda xp: xp.tri(16)[::2, :8] > 0, False),
    "a band": (lambda xp: (xp.tri(8) > 0) & (xp.tri(8, k=-3) == 0), False),
    "along the batch": (lambda xp: (xp.tri(8) > 0)[:, None], False),
}


@pytest.mark.parametrize("name", TRIANGLES)
def test_only_a_mask_that_is_provably_causal_reaches_the_causal_kernel(name):
    def attention(xp, q, k, v):
        return softmax(xp.where(mask(xp), q @ k.mT, -math.inf)) @ v

    (mask, is_causal), arrays = TRIANGLES[name], normal(*[(8, 8, 8)] * 3)
    assert plan_for("cpu", lambda: attention(pg, *arrays)).steps[-1].spec.attr("causal") == is_causal
    assert_allclose(pg.compile(attention)(pg, *arrays), in_float64(attention, *arrays), atol=1e-5)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_the_checker_finds_no_fault_in_a_rewritten_layer(name, dtype):
    form = FORMS[name]
    assert pg.check(partial(form.function, pg), *normal(*form.shapes, dtype=dtype)).faults == []


@pytest.mark.parametrize("name", ["long attention with padding", "long additive attention", "Llama's rope"])
def test_the_checker_finds_no_fault_in_a_rewritten_derivative(name):
    form = FORMS[name]
    arrays = normal(*form.shapes)
    function = partial(both_ways, partial(form.function, pg), count=1 if form.op == "rope" else 3)
    assert pg.check(function, *arrays).faults == []


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made for uncompiled work."""
    made, load = [], plan_cache.CachedPlan.load
    monkeypatch.setattr(plan_cache, "_caches", {})
    monkeypatch.setattr(
        plan_cache.CachedPlan, "load", lambda self, replayed: made.append(self.plan) or load(self, replayed)
    )
    return made


def fused_in(plan):
    return fused_ops_in(applied(pipeline.Draft(*plan.recorded), pipeline.UP_TO_PATTERNS).graph.nodes())


@pytest.mark.parametrize("name", [name for name in FORMS if not name.startswith("long")])
def test_uncompiled_work_is_rewritten_as_compiled_work_is(name, plans):
    function, arrays = partial(FORMS[name].function, pg), normal(*FORMS[name].shapes)
    found = np.asarray(function(*arrays))
    assert fused_in(plans[0]) == [FORMS[name].op]
    assert_array_equal(found, pg.compile(function)(*arrays))


def test_an_uncompiled_loop_is_rewritten(plans):
    x, w = normal((3, 8), (4, 8))
    pg.eval(pg.scan(lambda x, w: (llama_rms_norm(pg, x, w), None), x, w))
    assert fused_in(plans[0]) == ["norm"]


def tempered(xp, q, k, v, scale, eps):
    q = q / xp.sqrt(mean(q * q) + eps)
    return softmax(q @ k.mT * scale) @ v


@pytest.mark.parametrize("changing", ["scale", "eps"])
def test_a_number_that_changes_costs_no_more_plans_and_is_never_stale(changing, plans):
    arrays = normal(*[(2100, 2, 2)] * 3)  # Smaller ones share recent constants, whose order is part of a plan's key.
    for number in (0.3, 0.7, 0.3, 0.9, 1.7):
        function = partial(tempered, **{"scale": 0.4, "eps": 0.01, changing: number})
        assert_allclose(function(pg, *arrays), in_float64(function, *arrays), atol=1e-5)
    assert [*map(fused_in, plans)] == [["norm", "attention"]]


def test_a_scale_that_changes_between_compiled_calls_is_fused_whenever_a_constant_would_be(plans):
    def attention(*x):
        return tempered(pg, *x, settings["scale"], 0.01)

    compiled, arrays, settings = pg.compile(attention), normal(*[(2, 6, 8)] * 3), {}
    for settings["scale"] in (0.3, 0.7, 0.8, -0.9, -0.2, 0.6):
        assert_allclose(compiled(*arrays), in_float64(partial(tempered, **settings, eps=0.01), *arrays), atol=1e-5)
    assert [*map(fused_in, plans)] == [["norm", "attention"]] * 2 + [["norm", "softmax"]]


def test_autocast_keeps_a_written_attention_in_low_precision():
    def attention(*x):
        with pg.autocast(pg.bfloat16):
            return nanogpt_attention(pg, *x)

    arrays = normal(*LONG)
    (call,) = [step.spec for step in plan_for("sm_90", lambda: attention(*arrays)).steps if "attention" in step.ops]
    assert [x.dtype for x in call.operands[:3]] == [pg.bfloat16] * 3


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
def test_a_written_llama_layer_under_autocast_is_all_fused_ops(dtype):
    def layer(x, w, cos, sin):
        with pg.autocast(pg.bfloat16):
            x = llama_rms_norm(pg, x, w)
            q, k = (y * cos + rotate_half(pg, y) * sin for y in (x, x[:, :2] * 2))
            return F.softmax(q @ repeat_kv(pg, k, 2).mT / 4) @ x

    arrays = *normal((2, 4, 12, 16), (16,), dtype=dtype), *normal((12, 16), (12, 16))
    assert fused_ops(layer, *arrays) == ["attention", "norm", "rope", "rope"]
    with pg.exact():
        written = layer(*arrays)
    pg.testing.assert_close(layer(*arrays), written, rtol=0, atol=0.15)


def test_explain_names_the_fused_ops(capsys):
    pg.explain(
        lambda x, w: written_softmax(pg, llama_rms_norm(pg, llama_rms_norm(pg, x, w), w)),
        *normal((4, 8), (8,)),
        code=False,
    )
    assert "fused ops, called or recognised: norm x2, softmax\n" in capsys.readouterr().out


def test_training_with_the_library_s_layers_does_not_load_the_rewriter():
    script = (
        "import sys, parigrad as pg\nfrom parigrad import nn, optim\n"
        "model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Tanh(), nn.Softmax(-1))\n"
        "grads = pg.grad(lambda model: (model(pg.ones((2, 4))) ** 2).mean())(model)\n"
        "optim.AdamW(model.parameters()).step(optim.clip_grad_norm(grads, 1.0)[0])\npg.eval(model)\n"
        "assert 'parigrad.compiler.patterns.rewriter' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
