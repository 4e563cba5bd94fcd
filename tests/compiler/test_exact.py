"""Exact mode gives the same bits on every machine, in the documented order."""

import math
import random
import threading
from functools import partial

import exact_mode
import numpy as np
import pytest
from devices import is_webgpu
from exact_mode import assert_same_bits, bits, exactly, same_everywhere
from layouts import LAYOUTS
from op_table import FULL, assert_matches, cases
from planning import plan_of
from random_programs import seeds
from random_programs.smooth import SmoothProgram
from tiny_models import VOCABULARY, tiny_model

import parigrad as pg
from parigrad.core import portable
from parigrad.core.dtypes import is_inexact
from parigrad.core.trees import flatten
from parigrad.graph import node
from parigrad.library.attention import query_blocks
from parigrad.library.factorizations.op import FACTORIZATIONS
from parigrad.nn import functional as F

ON_HOST = {op.name for op in FACTORIZATIONS}


def draw(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def with_gradients(function, *inputs):
    """A function of nothing that gives the results, and the gradients for the floating inputs."""

    def run():
        arrays = [pg.asarray(values) for values in inputs]
        varied = [n for n, x in enumerate(arrays) if is_inexact(x.dtype)]

        def apply(*given):
            return function(*(given[varied.index(n)] if n in varied else x for n, x in enumerate(arrays)))

        results, pullback = pg.vjp(apply, *(arrays[n] for n in varied))
        return results, pullback(results)

    return run


@pytest.fixture
def any_device(natively, monkeypatch):
    """Sums need no fused multiply-add, so webgpu can vouch for the order in the templates that it shares with cuda."""
    monkeypatch.setattr(node, "check_exact_device", lambda device: None)
    return natively


SPACES = [(5, 3), (9, 37), (2, 4096), (2, 5000), (2, 128, 3), (2, 300, 1), (1, 1000, 36), (1, 8300, 2)]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_sums_keep_the_documented_order_in_any_layout(space, any_device):
    values = draw(*space)
    layouts = LAYOUTS.values() if FULL else [LAYOUTS["contiguous"], LAYOUTS["transposed"]]
    results = exactly(lambda: [layout(values).sum(1) for layout in layouts])
    assert_same_bits(results, [exact_mode.reduced(values)] * len(layouts))


@pytest.mark.parametrize("space", [(40, 7), (40, 50), (2, 200, 20)], ids=str)
def test_products_and_the_sign_of_an_extreme_zero_keep_the_documented_order(space, any_device):
    zeros, factors = np.copysign(np.float32(0), draw(*space)), 1 + draw(*space) / 16
    expected = [
        exact_mode.reduced(zeros, lambda a, b: np.where(a > b, a, b), -np.inf),
        exact_mode.reduced(factors, np.multiply, 1),
    ]
    assert_same_bits(exactly(lambda: [pg.asarray(zeros).max(1), pg.asarray(factors).prod(1)]), expected)


@pytest.mark.parametrize("space", [(3, 21), (2, 1000), (2, 600, 1), (2, 600, 8), *[(1, 70001)] * FULL], ids=str)
def test_running_sums_keep_the_documented_order(space, any_device):
    values = draw(*space)
    results = exactly(lambda: [pg.cumsum(LAYOUTS[name](values), 1) for name in ("contiguous", "transposed")])
    assert_same_bits(results, [exact_mode.running_sum(values)] * 2)


@pytest.mark.parametrize("length", [40, 700, 5000])
@pytest.mark.parametrize("reduce", [pg.sum, pg.cumsum, F.softmax], ids=lambda f: f.__name__)
def test_a_row_or_a_column_has_the_same_bits_alone_as_among_others(reduce, length, any_device):
    rows, columns = draw(70, length), draw(length, 70)
    among = exactly(lambda: [reduce(pg.asarray(rows), 1)[:1], reduce(pg.asarray(columns), 0)[..., :1]])
    assert_same_bits(exactly(lambda: [reduce(pg.asarray(rows[:1]), 1), reduce(pg.asarray(columns[:, :1]), 0)]), among)


def test_the_last_axis_makes_a_row_even_with_one_element(any_device):
    values = draw(300, 5, 1)
    assert_same_bits(exactly(lambda: pg.asarray(values).sum((0, 2))), [exact_mode.reduced(values[..., 0].T)])


@pytest.mark.parametrize(("architecture", "length"), [("gpt2", 1), ("gpt2", 19), ("llama", 19)])
def test_a_transformer_gives_a_sequence_the_same_bits_in_any_batch(architecture, length, device):
    if is_webgpu(device):
        pytest.skip("webgpu has no exact mode")
    wide = {"n_inner" if architecture == "gpt2" else "intermediate_size": 2100}  # A product is then cut into chunks.
    model = tiny_model(architecture, device, **wide)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(33, length))
    alone = np.concatenate([exactly(lambda row=row: model(pg.asarray(row[None])))[0] for row in tokens])
    assert len(np.unique(alone[:, -1, 0])) > 1
    for batch in (2, 7, 33):
        for forward in (model, pg.compile(lambda x: model(x))):
            assert_same_bits(exactly(partial(forward, pg.asarray(tokens[:batch]))), [alone[:batch]], f"among {batch}")


@pytest.mark.parametrize("count", [300, 5000])
def test_scatter_add_adds_in_the_order_of_the_indices(count, any_device):
    base, updates, index = draw(3), draw(count), np.random.default_rng(0).integers(3, size=count)
    results = exactly(lambda: pg.scatter_add(*map(pg.asarray, (base, index, updates))))
    np.add.at(base, index, updates)
    assert_same_bits(results, [base])


PRODUCTS = [(1, 70, 1), (1, 300, 40), (40, 100, 3), (37, 45, 70), (5, 2100, 6), *[(1, 3000, 1), (130, 1536, 9)] * FULL]


@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_matmul_is_chains_of_fused_multiply_adds_in_any_layout(m, k, n):
    a, b, bias = draw(m, k), draw(k, n, seed=1), draw(n)

    def run():
        with pg.matmul_precision("tf32"):
            plain = [pg.asarray(a) @ pg.asarray(b), LAYOUTS["transposed"](a) @ LAYOUTS["flipped"](b)]
        return *plain, F.linear(*map(pg.asarray, (a, b.T.copy(), bias)))

    expected = exact_mode.product(a, b)
    assert_same_bits(same_everywhere(run), [expected, expected, expected + bias])


def test_a_product_that_underflows_keeps_its_sign():
    tiny = np.full((3, 3), 1e-30, np.float32)
    (product,) = same_everywhere(lambda: pg.asarray(tiny) @ pg.asarray(-tiny))
    assert (bits(product) == 1 << 31).all()


def test_the_sign_of_a_nan_shows_nowhere():
    def run():
        nans = pg.concat([pg.zeros(1) / pg.zeros(1), pg.asarray([np.nan, -np.nan])])
        return pg.signbit(nans), pg.copysign(pg.ones(3), nans)

    assert [x.tolist() for x in same_everywhere(run)] == [[False] * 3, [1.0] * 3]


def is_chosen(case):
    if case.op.name in ON_HOST or not is_inexact(case.dtype):
        return False
    is_ordered = case.accuracy == "accumulated"
    if is_ordered and case.number == 0 and case.dtype is case.op.dtypes[0]:
        return True
    return random.Random(str(case)).random() < (0.12 if is_ordered else 0.03) * (1 if FULL else 0.5)


@pytest.mark.parametrize("case", cases(is_chosen), ids=str)
def test_op_is_right_and_the_same_everywhere_with_its_derivative(case):
    inputs = case.inputs()
    has_derivative = case.op.vjp or case.op.decomposition
    run = with_gradients(case.apply, *inputs) if has_derivative else lambda: case.apply(*map(pg.asarray, inputs))
    with pg.default_device("cpu"):
        for actual, expected in zip(same_everywhere(run), case.reference(*inputs), strict=False):
            assert_matches(actual, expected, case.accuracy, condition=case.condition(*inputs))


def wkv_inputs(length, width):
    r, w, k, v, a, b = (draw(2, length, 2, width, seed=seed) / 8 for seed in range(6))
    return r, -np.abs(w), k, v, a, b, draw(2, 2, width, width)


def quantized_linear(x):
    return F.linear(x, pg.quantize(pg.asarray(draw(40, 64)), "q4_0"))


LAYERS = {
    "wkv7": (F.wkv7, *wkv_inputs(37, 40)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), draw(3, 6, 21, 21), draw(10, 6, 3, 3)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, weight=w, bias=b), draw(300, 120), draw(120), draw(120, seed=1)),
}
if FULL:
    LAYERS |= {
        "wide wkv7": (F.wkv7, *wkv_inputs(3, 128)),
        "narrow convolution": (F.conv2d, draw(2, 8, 9, 9, dtype=pg.bfloat16), draw(16, 8, 3, 3, dtype=pg.bfloat16)),
        "depthwise convolution": (lambda x, w: F.conv2d(x, w, groups=2), draw(2, 2, 20, 20), draw(2, 1, 9, 9)),
        "pooling": (lambda x: (F.avg_pool2d(x, 3, 1), F.max_pool2d(x, 3, 1)), draw(2, 3, 12, 12)),
        "quantized": (quantized_linear, draw(2, 64)),
        "large matmul": (pg.matmul, draw(1300, 70), draw(70, 1300)),
        "experts": (
            lambda a, b, picks: pg.gather_mm(a, b, rhs_indices=picks),
            *(draw(40, 1, 16), draw(3, 16, 20), np.arange(40) % 3),
        ),
    }


@pytest.mark.parametrize("name", LAYERS)
def test_layer_and_its_gradients_are_the_same_everywhere_and_near_normal_mode(name, on_cpu):
    run = with_gradients(*LAYERS[name])
    for actual, expected in zip(same_everywhere(run), flatten(run())[0], strict=True):
        assert_matches(actual, np.asarray(expected).astype(np.float64), "accumulated")


ATTENTIONS = {
    "causal window": (70, lambda: {"causal": True, "window": 20, "softcap": 3.0}),
    "mask": (64, lambda: {"mask": pg.asarray(draw(2, 1, 1, 80) > -1)}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_blocks_of_queries_is_the_same_everywhere_and_near_normal_mode(name, on_cpu, monkeypatch):
    monkeypatch.setattr(query_blocks, "_MAX_SCORES", 1)
    queries, options = ATTENTIONS[name]
    inputs = draw(2, queries, 4, 8), draw(2, 80, 2, 8), draw(2, 80, 2, 8, seed=1)
    run = with_gradients(lambda *x: F.attention(*x, **options()), *inputs)
    for actual, expected in zip(same_everywhere(run), flatten(run())[0], strict=True):
        assert_matches(actual, np.asarray(expected).astype(np.float64), "accumulated")


def test_attention_needs_no_memory_for_all_its_scores(on_cpu):
    def run():
        x, mask = pg.zeros((1, 32768, 2, 8)), pg.asarray(np.ones((1, 1, 1, 32768), bool))
        with pg.exact():
            return pg.grad(lambda x: F.attention(x, x, x, mask=mask, causal=True).sum())(x)

    assert plan_of(run).arena_bytes < 2 * 32768**2 * 4 / 16


@pytest.mark.parametrize("seed", seeds(90_000, 4))
def test_random_program_is_the_same_everywhere_and_however_it_is_evaluated(seed, on_cpu):
    def run(**options):
        values = program.run([pg.asarray(program.values[place]) for place in program.inputs], **options)
        return [values[place] for place in program.outputs]

    program = SmoothProgram(seed)
    assert_same_bits(exactly(lambda: run(after_each=pg.eval)), same_everywhere(run))


class TestBinding:
    """The sum of a transposed array's columns shows the mode, since normal mode adds along memory."""

    values = draw(100, 30)
    expected = exact_mode.reduced(values[None])[0]

    def total(self, x=None):
        return (pg.asarray(self.values.T.copy()) if x is None else x).T.sum(0)

    def is_exact(self, total):
        return np.array_equal(total, self.expected)

    def test_it_binds_when_an_op_is_recorded(self, on_cpu):
        x = pg.asarray(self.values.T.copy())
        normal = self.total(x)
        with pg.exact():
            exact, other = self.total(x), self.total(x)
            pg.eval(normal, other)
        assert list(map(self.is_exact, (normal, other, exact, self.total(x)))) == [False, True, True, False]

    def test_it_is_per_thread(self, on_cpu):
        x, totals = pg.asarray(self.values.T.copy()), []
        with pg.exact():
            (thread := threading.Thread(target=lambda: totals.append(self.total(x)))).start()
            thread.join()
        assert not self.is_exact(totals[0])

    def test_it_is_part_of_a_compiled_signature(self, on_cpu):
        compiled, x = pg.compile(self.total), pg.asarray(self.values.T.copy())
        for _ in range(2):
            assert not self.is_exact(compiled(x))
            with pg.exact():
                assert self.is_exact(compiled(x))

    @pytest.mark.parametrize("wrap", [lambda f: f, pg.checkpoint, pg.compile])
    def test_derivatives_inherit_it(self, wrap, on_cpu):
        with pg.exact():
            _, pullback = pg.vjp(wrap(lambda bias: bias + pg.zeros((100, 30))), pg.zeros(30))
        assert self.is_exact(pullback(pg.asarray(self.values.T.copy()).T)[0])

    def test_batches_and_loops_inherit_it(self, on_cpu):
        xs, total = pg.asarray(np.stack([self.values.T] * 2).copy()), pg.exact()(self.total)
        assert self.is_exact(pg.vmap(total)(xs)[1])
        sums = [pg.scan(lambda carry, x, f=f: (carry, f(x)), pg.zeros(()), xs)[1][1] for f in (self.total, total)]
        assert list(map(self.is_exact, sums)) == [False, True]

    def test_a_saved_graph_keeps_it_and_any_graph_can_run_in_it(self, on_cpu, tmp_path):
        graph = pg.Graph("sums")
        x = graph.input("x", (30, 100), pg.float32)
        graph.set_outputs(self.total(x), pg.exact()(self.total)(x))
        graph.save(tmp_path / "sums.pgraph")
        executable = pg.Session().compile(pg.Graph.load(tmp_path / "sums.pgraph"))
        assert list(map(self.is_exact, executable.run(x=self.values.T.copy()))) == [False, True]
        with pg.exact():
            assert all(map(self.is_exact, executable.run(x=self.values.T.copy())))


@pytest.mark.parametrize("name", ["inv", "det", "cholesky", "qr", "svd", "eigh", "eig", "pinv"])
@pytest.mark.parametrize("dtype", [pg.float32, pg.complex64])
def test_factorizations_are_refused(name, dtype, on_cpu):
    with pg.exact(), pytest.raises(pg.ArgumentError, match="exact mode: LAPACK"):
        getattr(pg.linalg, name)(pg.eye(3, dtype=dtype))


def test_only_webgpu_is_refused(device):
    x = pg.ones(3)
    with pg.exact():
        if is_webgpu(device):
            with pytest.raises(pg.DeviceError, match=r"fused multiply-add.*Use cpu or cuda"):
                x + x
            x = x.to_device("cpu")
        assert (x + x).tolist() == [2, 2, 2]


def test_host_functions_agree_with_the_c_library():
    generator = np.random.default_rng(0)
    for x in (*generator.uniform(0, math.pi, 200), 0, math.pi):
        assert abs(portable.cos(x) - math.cos(x)) <= math.ulp(math.cos(x))
        assert portable.erf(2 * x - 3) == pytest.approx(math.erf(2 * x - 3), rel=1e-15, abs=0)
    assert [portable.erf(x) for x in (0, -math.inf, 7)] == [0, -1, 1]
    for base, exponent in [(0.9, 1), (0.999, 12345), (0.9, 10**9), (0, 3), (0, 0), (48, -0.5), (-2, 3)]:
        assert portable.power(base, exponent) == pytest.approx(base**exponent, rel=3e-16, abs=0)
    bases = np.arange(769) / 768
    for exponent in (0.003, 0.7, 1, 1.9):
        np.testing.assert_allclose(portable.powers(bases, exponent), bases**exponent, rtol=1e-14)


def test_spaced_powers_and_fourier_scales_are_right(on_cpu):
    with pg.exact():
        assert pg.logspace(0, 3, 4, dtype=pg.int64).tolist() == [1, 10, 100, 1000]
        assert pg.fft.fft(pg.ones(4), norm="ortho").tolist() == [2, 0, 0, 0]
