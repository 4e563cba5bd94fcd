"""A graph with run-time sizes is rewritten as the fixed graph is, at every size for which its guards hold."""

import math
from functools import partial

import numpy as np
import pytest
from run_time_sizes import Sized
from written_layers import FORMS, ROWS, softmax

import parigrad as pg
from parigrad.compiler.passes.simplify import simplify
from parigrad.compiler.patterns import FUSED_OPS, rewrite_patterns
from parigrad.core.sizes import Assumptions, at
from parigrad.runtime import plan_cache


def fused(graph):
    return [(x.op.name, x.shape, x.attrs) for x in graph.nodes() if x.op.name in FUSED_OPS]


def rewritings(f, shapes, *cases):
    """Rewrites anew only where a guard fails, and gives the names of the fused ops for each time that it did."""
    found = []
    for values in cases:
        if (known := next((each for each in found if each[0].hold(values)), None)) is None:
            conditions, graph = Sized(f, shapes).closed(values)
            with (assumptions := Assumptions(values)).active():
                assumptions.require(*conditions)
                ops = fused(rewrite_patterns(simplify(graph)))
            found.append(known := (assumptions.conditions, ops))
        _, fixed = Sized(f, lambda *_, values=values: shapes(*values)).closed(values)
        assert at(known[1], values) == fused(rewrite_patterns(simplify(fixed))), values
    return [[name for name, _, _ in ops] for _, ops in found]


def shapes_of(form, batch, length):
    """With the form's batch and length replaced. A bias of three axes starts with its heads."""
    if form.op not in ("attention", "rope") or form.shapes[0] == ROWS:
        return [tuple({3: batch, 5: length}.get(n, n) for n in x) for x in form.shapes]
    longest = max(map(max, form.shapes))
    shapes = [tuple(length if n == longest else n for n in x) for x in form.shapes]
    has_batch = [x[0] == 2 and (len(x) != 3 or form.op == "rope") for x in form.shapes]
    return [(batch, *x[1:]) if has else x for x, has in zip(shapes, has_batch, strict=True)]


@pytest.mark.parametrize("name", FORMS)
def test_a_written_layer_is_fused_once_for_any_batch_and_length(name):
    form = FORMS[name]
    cases = [(70, 131), (50, 256), (139, 139)] if name.startswith("long") else [(700, 19), (500, 64), (9000, 16)]
    assert rewritings(partial(form.function, pg), partial(shapes_of, form), *cases) == [[form.op]]


def test_written_attention_trains_with_the_bits_of_fixed_sizes(device):
    def gradients(*x):
        return pg.grad(lambda *x: (FORMS["Llama's attention"].function(pg, *x) ** 2).sum(), (0, 1, 2))(*x)

    harness = Sized(gradients, lambda n, t: [(n, t, 4, 16), (n, t, 2, 16), (n, t, 2, 16)], device)
    assert harness.check((5, 19), (7, 64)).plans == harness.most_kernels("attention") == 1


def rms_norm(count):
    return lambda x: x / pg.sqrt((x * x).sum(-1, keepdims=True) / count(x) + 1e-6)


@pytest.mark.parametrize("name", ["textbook layer norm", "Flax's layer norm", "Equinox's layer norm"])
def test_a_norm_may_have_any_width(name):
    cases = [(7, 19), (5, 64), (2, 1000)]
    assert rewritings(partial(FORMS[name].function, pg), lambda n, d: [(n, d), (d,), (d,)], *cases) == [["norm"]]


def test_a_divisor_is_the_length_only_where_they_are_equal():
    shapes, cases = (lambda n, d: [(n, d)]), [(7, 19), (9, 50), (5, 40), (9, 9), (12, 12)]
    assert rewritings(rms_norm(lambda x: 40), shapes, *cases) == [[], ["norm"]]
    assert rewritings(rms_norm(lambda x: x.shape[0]), shapes, *cases[:4]) == [[], ["norm"]]
    assert rewritings(rms_norm(lambda x: x.shape[1] - 1), shapes, *cases) == [[]]


def test_a_mask_is_causal_only_where_its_diagonal_ends_at_the_last_key():
    def attention(q, k):
        is_seen = pg.arange(q.shape[0])[:, None] >= pg.arange(k.shape[0])
        return softmax(pg.where(is_seen, q @ k.T, -math.inf)) @ k

    cases = (7, 19), (30, 11), (12, 12), (20, 20), (5, 6)
    assert len(rewritings(attention, lambda t, s: [(t, 8), (s, 8)], *cases)) == 2


def test_a_scale_that_is_a_size_stays_general():
    def attention(q, k):
        return softmax(q @ k.T / k.shape[0]) @ k

    assert rewritings(attention, lambda t, s: [(t, 8), (s, 8)], (7, 19), (9, 19), (7, 20)) == [["attention"]]


def test_means_and_other_quotients_beside_a_layer_pin_no_size():
    def pooled(x):
        hidden = FORMS["BERT's GELU"].function(pg, x.mean(1, keepdims=True)) / x.shape[0]
        return softmax(pg.tanh(2 * (hidden / x.shape[1])).mean(2, keepdims=True) * x).mean(1)[:, None] @ x.mT

    def attended(x):
        return softmax(x.mean(1, keepdims=True) @ x.mT) @ x

    shapes, cases = (lambda n, t: [(n, t, 8)]), [(7, 19), (5, 33), (9, 10)]
    assert rewritings(pooled, shapes, *cases) == [["gelu", "softmax"]]
    assert rewritings(attended, shapes, *cases) == [["attention"]]


def test_halves_are_turned_only_where_they_are_equal():
    def turned(x, table):
        half = x.shape[-1] // 2
        return x * table + pg.concat([-x[..., half:], x[..., :half]], axis=-1) * table

    assert rewritings(turned, lambda n, d: [(n, d), (n, d)], (5, 9), (5, 16), (7, 11), (3, 8)) == [[], ["rope"]]


BY_WIDTH = {
    "mean": lambda x: (x - x.mean(-1, keepdims=True)) / pg.sqrt(x.var(-1, keepdims=True) + 1e-5),
    "reciprocal": lambda x: x / pg.sqrt((x * x).sum(-1, keepdims=True) * (1 / x.shape[-1]) + 1e-5),
    "power": lambda x: softmax(x @ x.T * x.shape[-1] ** -0.5) @ x,
    "root": lambda x: softmax(x @ x.T / math.sqrt(x.shape[-1])) @ x,
}
WAYS = {
    "uncompiled": lambda f: f,
    "compiled": pg.compile,
    "derivative": lambda f: pg.compile(pg.grad(lambda x: (f(x) ** 3).sum())),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BY_WIDTH)
def test_a_number_that_follows_a_size_gives_the_bits_of_a_first_call(name, way, on_cpu, monkeypatch):
    def results(*shapes):
        monkeypatch.setattr(plan_cache, "_caches", {})
        f, drawn = WAYS[way](BY_WIDTH[name]), [np.random.default_rng(0).standard_normal(x, np.float32) for x in shapes]
        return [f(pg.asarray(x)).numpy().tobytes() for x in drawn]

    assert results((20, 6), (25, 7), (31, 10), (22, 13))[-1:] == results((22, 13))
