"""Attention's options, alone and combined, against a plain float64 loop at sizes that cross the edges of tiles."""

import itertools
import random

import numpy as np
import pytest
from devices import DEVICES, is_webgpu
from op_table import FULL, assert_matches
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.core.dtypes import widened


def by_loop(q, k, v, cotangent, mask=None, causal=False, window=None, softcap=None, kv_length=None):
    """The output, and the gradients of q, k, v and the mask."""
    q, k, v, cotangent = (x.astype(np.float64) for x in (q, k, v, cotangent))
    (batch, queries, heads, width), (_, keys, groups, _) = q.shape, k.shape
    out, for_q, for_k, for_v = map(np.zeros_like, (cotangent, q, k, v))
    for_mask = np.zeros((batch, heads, queries, keys))
    lengths = np.broadcast_to(keys if kv_length is None else kv_length, batch)
    mask = np.broadcast_to(True if mask is None else mask, for_mask.shape)
    for b, t, h in np.ndindex(batch, queries, heads):
        g, end = h // (heads // groups), lengths[b] - (queries - 1 - t) * causal
        seen = np.arange(max(end - (window or keys), 0), end)
        seen = seen[mask[b, h, t, seen]] if mask.dtype == bool else seen
        if not seen.size:
            continue
        scores = k[b, seen, g] @ q[b, t, h] / width**0.5
        slope = 1 / np.cosh(scores / softcap) ** 2 if softcap else 1
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = np.exp(scores if mask.dtype == bool else scores + mask[b, h, t, seen])
        weights /= weights.sum()
        out[b, t, h] = weights @ v[b, seen, g]
        for_mask[b, h, t, seen] = for_scores = weights * ((v[b, seen, g] - out[b, t, h]) @ cotangent[b, t, h])
        for_products = for_scores * slope / width**0.5
        for_q[b, t, h] = for_products @ k[b, seen, g]
        for_k[b, seen, g] += np.outer(for_products, q[b, t, h])
        for_v[b, seen, g] += np.outer(weights, cotangent[b, t, h])
    return out, for_q, for_k, for_v, for_mask


def check(queries, keys, heads, groups, dtype, mask=None, layout="bshd", widths=(8, 12), backward=True, **options):
    generator, lengths = np.random.default_rng(0), options.get("kv_length")
    batch = 2 if np.ndim(lengths) == 0 else len(lengths)
    shapes = (
        (queries, heads, widths[0]),
        (keys, groups, widths[0]),
        (keys, groups, widths[1]),
        (queries, heads, widths[1]),
    )
    arrays = [generator.uniform(-1, 1, (batch, *shape)).astype(dtype) for shape in shapes]
    for b, length in enumerate(np.broadcast_to(keys if lengths is None else lengths, batch)):
        arrays[1][b, length:] = arrays[2][b, length:] = np.nan
    entries = generator.uniform(-1, 1, (batch, heads, queries, keys)).astype(widened(dtype))
    mask = {None: None, "bool": entries < 0.5, "float": entries}[mask]
    expected = by_loop(*arrays, mask, **options)
    order = (0, 2, 1, 3) if layout == "bhsd" else (0, 1, 2, 3)
    *inputs, cotangent = (pg.asarray(x.transpose(order)) for x in arrays)
    if mask is entries:
        inputs.append(pg.asarray(mask))

    def apply(q, k, v, mask=mask):
        return F.attention(q, k, v, mask=mask, layout=layout, **options)

    out, pullback = pg.vjp(apply, *inputs)
    actual = [out, *pullback(cotangent)] if backward else [out]
    pg.eval(actual)
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=False)):
        assert_matches(found, wanted.transpose(order) if number < 4 else wanted, "accumulated", dtype)
    for gradient in actual[2:4]:
        assert not np.asarray(gradient).transpose(order)[np.isnan(arrays[1]).any(-1)].any()


def combinations(count, **choices):
    """Every one, or `count` among which each choice appears."""
    if FULL:
        return [dict(zip(choices, picks, strict=True)) for picks in itertools.product(*choices.values())]
    chosen = random.Random(0)
    columns = [chosen.sample((values * count)[:count], count) for values in choices.values()]
    return [dict(zip(choices, picks, strict=True)) for picks in zip(*columns, strict=True)]


def on_each_device(on_webgpu, every):
    """Parametrizes `options`. Mesa compiles attention slowly, so by default webgpu takes only the first few."""
    pairs = [
        (name, options) for name in DEVICES for options in every[: on_webgpu if is_webgpu(name) and not FULL else None]
    ]
    ids = ["-".join(str(value).replace(" ", "") for value in (name, *options.values())) for name, options in pairs]
    return pytest.mark.parametrize(("device", "options"), pairs, ids=ids, indirect=["device"])


ORDERS = [{}, {"causal": True}, {"causal": True, "window": 5}, {"causal": True, "window": 70}]
DTYPES = [pg.float32, pg.bfloat16]


EVERYTHING = {"causal": True, "window": 40, "softcap": 0.7, "kv_length": [192, 0, 65, 131]}


@on_each_device(
    1,
    [
        {"order": EVERYTHING, "mask": "float", "dtype": pg.float32},
        {"order": EVERYTHING, "mask": None, "dtype": pg.bfloat16},  # Without a mask, tensor cores work in powers of 2.
        *combinations(
            4,
            order=ORDERS,
            softcap=[None, 0.7],
            kv_length=[None, 128, [0, 37, 161]],
            mask=[None, "bool", "float"],
            dtype=DTYPES,
        ),
    ],
)
def test_combined_options_match_a_loop(options, natively):
    options = dict(options)
    check(75, 192, 4, 2, layout="bhsd" if options.get("softcap") else "bshd", **options.pop("order"), **options)


def test_the_composed_form_has_every_option():
    with pg.default_device("cpu"):
        check(30, 192, 4, 2, pg.float64, "float", **EVERYTHING)


@on_each_device(
    2,
    combinations(
        6,
        order=ORDERS,
        sizes=[(1, 640, 6, 2), (3, 301, 14, 2), (2, 40, 2, 2)],
        mask=[None, "bool", "float"],
        dtype=DTYPES,
    ),
)
def test_decoding_matches_a_loop(options, natively):
    keys = options["sizes"][1]
    lengths = None if options["mask"] == "bool" else [0, 1, 33, keys - 3, keys]
    check(*options["sizes"], options["dtype"], options["mask"], backward=False, kv_length=lengths, **options["order"])


@on_each_device(0, [{"dtype": dtype} for dtype in DTYPES])
def test_gradients_follow_from_the_statistics_of_split_keys(options, natively):
    check(2, 600, 4, 2, widths=(64, 64), causal=True, softcap=2.0, kv_length=[590, 1], **options)


def test_a_changing_length_compiles_once(natively):
    q, cache = pg.zeros((1, 1, 2, 4)), pg.broadcast_to(pg.arange(300.0).reshape(1, 300, 1, 1), (1, 300, 1, 4)) + 0
    pg.eval(q, cache)
    step = pg.compile(lambda length: F.attention(q, cache, cache, causal=True, kv_length=length))
    for run in (lambda n: step(pg.asarray(n)), lambda n: F.attention(q, cache, cache, kv_length=n)):
        counts = []
        for length in (2, 3, 1, 77, 300):
            np.testing.assert_allclose(np.asarray(run(length)), (length - 1) / 2, 1e-6)
            counts.append(pg.stats(natively).kernels_compiled)
        assert len(set(counts)) == 1


@pytest.mark.parametrize("length", [-1, 5, 1 << 40])
def test_a_length_out_of_range_raises(length, device):
    x = pg.ones((1, 4, 1, 4))
    for given in (length, pg.asarray([length])):
        with pytest.raises(IndexError, match="from 0 to 4"):
            np.asarray(F.attention(x, x, x, kv_length=given))


@on_each_device(0, [{"causal": True, "window": 3, "softcap": 0.5}])
def test_a_saved_graph_keeps_the_options(options, tmp_path, natively):
    graph, x = pg.Graph("options"), np.random.default_rng(0).normal(size=(2, 6, 1, 4)).astype(np.float32)
    with pg.default_device(natively):
        q, lengths = graph.input("x", x.shape), graph.input("lengths", (2,), pg.int64)
        out, pullback = pg.vjp(lambda v: F.attention(q, q, v, kv_length=lengths, **options), q)
        graph.set_outputs(out, *pullback(q))
    graph.save(tmp_path / "options.graph")
    found = pg.Session(natively).compile(pg.Graph.load(tmp_path / "options.graph")).run(x=x, lengths=np.array([6, 4]))
    expected = by_loop(x, x, x, x, kv_length=[6, 4], **options)
    assert_matches(found[0], expected[0], "accumulated")
    assert_matches(found[1], expected[3], "accumulated")


def test_memory_stays_linear_in_length(device):
    def planned_bytes(length):
        def loss(q, k, v):
            return F.attention(q, k, v, causal=True, window=500, softcap=30.0, kv_length=length - 1).sum()

        x = pg.zeros((1, length, 2, 32))
        return plan_of(pg.grad(loss, argnums=(0, 1, 2)), x, x + 1, x + 2).arena_bytes

    assert planned_bytes(16384) <= 16.5 * planned_bytes(1024)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"window": 2}, "causal=True"),
        ({"window": 0, "causal": True}, "1 or more"),
        ({"softcap": 0}, "positive"),
        ({"kv_length": 2.0}, "integers"),
        ({"kv_length": [1, 2, 3]}, "each batch entry"),
    ],
)
def test_bad_options_name_the_cure(options, complaint):
    x = pg.ones((2, 4, 1, 4), device="cpu")
    with pytest.raises(pg.Error, match=complaint):
        F.attention(x, x, x, **options)


def test_each_example_of_a_batch_has_its_own_length():
    x, lengths = np.random.default_rng(0).normal(size=(3, 2, 6, 1, 4)).astype(np.float32), np.array([6, 0, 4])

    def summed(v, x, length):
        return F.attention(x, x, v, causal=True, window=3, kv_length=length).sum()

    with pg.default_device("cpu"):
        found = pg.vmap(pg.grad(summed))(*map(pg.asarray, (x, x, lengths)))
    for one, example, length in zip(found, x, lengths, strict=True):
        expected = by_loop(example, example, example, np.ones_like(example), causal=True, window=3, kv_length=length)
        assert_matches(one, expected[3], "accumulated")


def test_second_derivatives_pass_through_the_cap_and_the_length():
    generator = np.random.default_rng(0)
    x, direction, cotangent = generator.normal(size=(3, 1, 5, 2, 3))
    x[:, 4:] = direction[:, 4:] = 0
    options, step = {"causal": True, "window": 2, "softcap": 0.8, "kv_length": 4}, 1e-5
    ahead, behind = (sum(by_loop(*[x + n * direction] * 3, cotangent, **options)[1:4]) for n in (step, -step))
    with pg.default_device("cpu"):
        gradient = pg.grad(lambda x: (F.attention(x, x, x, **options) * pg.asarray(cotangent)).sum())
        found = pg.jvp(gradient, (pg.asarray(x),), (pg.asarray(direction),))[1]
    np.testing.assert_allclose(np.asarray(found), (ahead - behind) / (2 * step), atol=1e-7)
