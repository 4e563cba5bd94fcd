"""What the compiler fuses, how much memory it plans, and that neither changes a result."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends import backend_for
from parigrad.backends.allocator import Buffer
from parigrad.compiler.passes.simplify import REWRITES, Rewrite
from parigrad.core.devices import CPU
from parigrad.graph.samples import edges
from parigrad.ops.elementwise import CHAIN, COPY, DIVIDE
from parigrad.runtime import plan_cache


def repeated(apply, x, times):
    for _ in range(times):
        x = apply(x)
    return x


def quarters(*shape, seed=0):
    return (np.random.default_rng(seed).integers(-8, 9, shape) / 4).astype(np.float32)


ONE_KERNEL = {
    "softmax": lambda x, y: F.softmax(x, axis=-1),
    "written-out softmax": lambda x, y: (e := pg.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "add and layer norm": lambda x, y: (F.layer_norm(total := x + y, y[0], y[1]), total),
    "elementwise chain": lambda x, y: pg.tanh(x * y + 1)[:, ::-1].astype(pg.bfloat16) * 2,
    "sibling column sums": lambda x, y: ((x * y).sum(0), x.sum(0)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fuses_into_one_kernel_with_no_temporaries(name, device):
    plan = plan_of(ONE_KERNEL[name], pg.ones((64, 256)), pg.ones((64, 256)))
    assert (len(plan.steps), plan.arena_bytes) == (1, 0)


def test_chain_of_matmuls_fuses_its_epilogues_and_reuses_two_buffers():
    x = pg.ones((64, 64), device="cpu")
    plan = plan_of(lambda x, w: repeated(lambda h: pg.tanh(h @ w + 1), x, 10), x, x.copy())
    assert (len(plan.steps), len({step.spec for step in plan.steps}), plan.arena_bytes) == (10, 1, 2 * x.nbytes)


def test_elementwise_updates_of_equal_state_are_one_launch_in_place(device):
    def decay(state):
        for x in state:
            x *= 0.5

    plan = plan_of(decay, [pg.ones(100) for _ in range(8)])
    assert (len(plan.steps), plan.arena_bytes, plan.outputs) == (1, 0, ())


def swap(a, b):
    a[...], b[...] = b.copy(), a.copy()


def transpose_in_place(a, b):
    a[...] = a.T.copy()


def return_the_old_value(a, b):
    old = a.copy()
    a += b
    return old


def read_after_the_update(a, b):
    old = a.copy()
    a *= 2
    b[...] = a.T - old


def multiply_in_place(a, b):
    a[...] = a @ b + a
    b -= b.max(0)


def give_both_one_value(a, b):
    a -= a.max(1, keepdims=True)
    b[...] = a
    return a.copy()


@pytest.mark.parametrize(
    "update",
    [swap, transpose_in_place, return_the_old_value, read_after_the_update, multiply_in_place, give_both_one_value],
)
def test_compiled_state_update_matches_numpy(update, device):
    expected = [quarters(200, 200, seed=seed) for seed in (0, 1)]
    state, step = [pg.asarray(x) for x in expected], pg.compile(update)
    results = [(step(*state), update(*expected)) for _ in range(2)]
    for ours, theirs in (*zip(state, expected, strict=True), *results):
        assert_array_equal(ours if ours is None else np.asarray(ours), theirs)


@pytest.mark.parametrize("size", [16383, 16384, 16385, 16399, 16400, 32771])
def test_map_writes_nothing_beyond_its_array(size):
    def spacious(nbytes):
        blocks.append((nbytes, np.full(nbytes + 2**17, 0xAB, np.uint8)))
        return Buffer(None, blocks[-1][1].ctypes.data, nbytes, blocks[-1][1])

    blocks, values = [], quarters(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend_for(CPU), "allocate", spacious)
        assert_array_equal(np.asarray(-pg.asarray(values, device="cpu")), -values)
    assert [(block[nbytes:] == 0xAB).all() for nbytes, block in blocks] == [True, True]


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(2, 2, 2), (5, 15, 63), (6, 16, 64), (7, 17, 65), (12, 511, 16), (13, 512, 17), (25, 513, 15), (97, 1025, 321)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_with_an_epilogue_is_exact_around_block_edges(m, k, n, transposed, device):
    def layer(xp, a, b, bias, residual):
        product = (a.T @ b.T if transposed else a @ b) + bias
        return product, xp.maximum(product, 0) * residual[::-1]

    a, b = quarters(m, k), quarters(k, n, seed=1)
    operands = [a.T.copy() if transposed else a, b.T.copy() if transposed else b, quarters(n), quarters(m, n)]
    pg.eval(results := layer(pg, *map(pg.asarray, operands)))
    assert_array_equal([np.asarray(result) for result in results], layer(np, *operands))


REWRITTEN = {
    "copy": (COPY, lambda x: x * 2),
    "stop_gradient": (lambda x: pg.stop_gradient(pg.Array(x))._value, lambda x: x * 2),
    "negative": (lambda x: -x, lambda x: -x),
    "cast": (lambda x: x.wide(), lambda x: x.astype(pg.bfloat16)),
    "permute": (lambda x: x.permute(1, 0, 2), lambda x: x.permute(0, 2, 1)),
    "chain": (lambda x: x * 2, lambda x: CHAIN(-3, x)),
}


@pytest.mark.parametrize("op", [op for op, rewrite in REWRITES.items() if rewrite.exact], ids=str)
def test_exact_rewrite_keeps_the_bits(op, device, monkeypatch):
    first, second = REWRITTEN[op.name]
    x = pg.asarray(np.resize(edges(pg.bfloat16), (2, 3, 5)))

    def bits_of_result():
        monkeypatch.setattr(plan_cache, "_caches", {})
        values = np.asarray(pg.compile(lambda x: pg.Array(second(first(x._value))))(x))
        return np.where(np.isnan(values), 0xFFFF, values.view(np.uint16))  # Any NaN matches any NaN.

    def watched(*nodes):
        replacements.append(rewrite.apply(*nodes))
        return replacements[-1]

    rewrite, replacements = REWRITES[op], []
    monkeypatch.setitem(REWRITES, op, rewrite._replace(apply=watched))
    rewritten = bits_of_result()
    monkeypatch.delitem(REWRITES, op)
    assert any(replacements)
    assert_array_equal(rewritten, bits_of_result())


DEEP = {
    "additions": (lambda x: x + 1, 20_000),
    "views that strides cannot merge": (lambda x: x.T.reshape(6, 35), 2000),
    "such views between additions": (lambda x: x.reshape(2, 3, 5, 7).transpose(3, 1, 0, 2).reshape(6, 35) + 1, 100),
    "casts between reshapes": (
        lambda x: x.astype(pg.float16).reshape(-1).astype(pg.float32).reshape(x.shape[::-1]),
        300,
    ),
    "row reductions": (lambda x: x - x.min(1, keepdims=True) + 1, 60),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_graph_needs_no_deep_recursion(name, device):
    apply, times = DEEP[name]
    values = quarters(6, 35)
    assert_array_equal(np.asarray(repeated(apply, pg.asarray(values), times)), repeated(apply, values, times))


def test_exact_mode_gets_no_rewrite_that_changes_bits(on_cpu, monkeypatch):
    monkeypatch.setitem(REWRITES, DIVIDE, Rewrite(lambda node, a, b: a * b.scalar(1 / 3), exact=False))
    monkeypatch.setattr(plan_cache, "_caches", {})
    values = np.arange(1, 100, dtype=np.float32)
    assert (np.asarray(pg.asarray(values) / 3) != values / 3).any()
    with pg.exact():
        assert_array_equal(pg.asarray(values) / 3, values / 3)
