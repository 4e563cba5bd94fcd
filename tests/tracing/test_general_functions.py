"""The public functions, layers and transforms, and their gradients, need one trace for all batch sizes and lengths."""

import functools

import numpy as np
import pytest

import parigrad as pg
from parigrad import models, nn
from parigrad.tracing.arguments import call_of
from parigrad.tracing.cache_miss import trace_only
from parigrad.tracing.history import CallHistory

# `x` is [B, T, 8], `m` and `ids` are [B, T], `v` is [T], and `labels` is [B].
CALLS = """
pg.exp(x) * x + 1
x * x.shape[0] + x / x.shape[1]
x + x[0] + x[:, :1]
x + w[0]
x.mean(); x.mean(1); x.sum((0, 1)); x.max(1); x.min(); x.prod(1)
x.var(1); x.std(1, ddof=1); x.var(ddof=1)
pg.logsumexp(x, 1); pg.ptp(x, 1); pg.average(x, 1, weights=v)
pg.nanmean(x, 1); pg.nanvar(x, 1); pg.nanmax(x, 1); pg.nansum(x, 1)
x.argmax(1); x.argmin(); (x > 0).any(1); (x > 0).all(); pg.count_nonzero(x, 1)
pg.quantile(x, 0.3, -1); pg.median(x, -1)
x.cumsum(1); pg.cumprod(x, 1); pg.cummax(x, 1); pg.cumsum(x, 1, reverse=True, exclusive=True)
pg.cumulative_sum(x, axis=1, include_initial=True)
pg.diff(x, axis=1); pg.trapezoid(x, axis=1)
pg.gradient(x, axis=1)
pg.sort(x, 1); pg.argsort(x, 1); pg.topk(x, 2, 1); pg.topk(x, 2)
pg.partition(x, 1, 1); pg.lexsort((m, m * 2))
pg.searchsorted(v, m); pg.digitize(m, w[0])
pg.isin(ids, labels); pg.interp(m, v, v)
x[0]; x[-1]; x[:, 0]; x[:, -1]; x[..., 3]; x[None]; x[:, None, :, 1:]
x[1:]; x[:, 1:]; x[:, :-1]; x[:, 1:-1]; x[:, ::-1]; x[:, -2:]; x[:, :2]
x[:, : T // 2]; x[:, T // 2 :]
x[:, T - 1]; x[:B]; x[:, :T]
table[:T] + x
table[ids]; x[pg.arange(B), labels]; x[:, pg.arange(T)]; x[labels % 2]
x[:, [0, 1]]; x[np.array([1, 0])]
x[pg.arange(B), T - 1]; x[pg.arange(B), -1]
x[pg.arange(B)[:, None], pg.arange(T), ids]
x.at[0].set(1.0); x.at[:, -1].set(x[:, 0]); x.at[:, 1:].add(x[:, :-1])
x.at[x > 0].set(0); x.at[m > 0].set(0)
x.at[pg.arange(B), labels % 2].set(1); x.at[labels % 2].add(x)
table.at[:T].set(x[0])
pg.take(x, labels % 2, 1); pg.take_along_axis(x, ids[..., None], -1); pg.take_along_axis(m, ids % 2, 1)
pg.put_along_axis(x, ids[..., None], 1.0, -1); pg.scatter_add(table, ids, x)
pg.scatter_add_along_axis(m, ids % 2, m, 1)
pg.dynamic_slice(x, labels[0] % 2, 2, 1); pg.dynamic_slice(table, labels[0], T); pg.dynamic_slice(x, T - 2, 2, 1)
pg.dynamic_update_slice(table, x[0], labels[0])
x.reshape(-1, 8); x.reshape(B, -1); x.reshape(B, T, 2, -1).transpose(0, 2, 1, 3); x.ravel(); x.reshape(-1, T)
x.T; x.mT; x.swapaxes(0, 1); pg.moveaxis(x, 0, -1); pg.expand_dims(x, 1); x[:, None].squeeze(); x[:, None].squeeze(1)
pg.flip(x, 1); pg.rot90(m); pg.flipud(m)
pg.roll(x, 1, 1); pg.roll(x, -1, 0)
pg.concat([x, x], 1); pg.concat([x, x[:, :1]], 1); pg.stack([x, x], 1); pg.append(v, m); pg.hstack([m, m])
pg.vstack([m, v]); pg.column_stack([v, v])
pg.split(x, 2, -1); pg.split(x, [1], 1); pg.unstack(x, -1); pg.split(pg.concat([x, x]), 2); pg.array_split(x, 3, -1)
pg.array_split(x, 2, 1)
pg.broadcast_to(v, (B, T)); pg.broadcast_arrays(m, v); pg.meshgrid(v, labels); pg.atleast_3d(m)
pg.tile(x, (1, 2, 1)); pg.tile(w, (B, 1, 1)); pg.repeat(x, 2, 1); pg.repeat(w[None], B, 0); pg.repeat(v, B)
pg.pad(x, 1); pg.pad(x, ((0, 0), (2, 0), (0, 0)), constant_values=1.0); pg.pad(w, ((0, T), (0, 0)))
pg.pad(m, 1, "reflect")
pg.pad(m, 2, "edge")
pg.pad(m, 1, "wrap"); pg.pad(m, 1, "symmetric")
pg.arange(T); pg.arange(1, T + 1); pg.arange(B, B + T); pg.arange(0, 2 * T, 2); pg.arange(T - 1, -1, -1)
pg.arange(T, dtype=pg.float32); pg.arange(T, dtype=pg.int32)
pg.zeros((B, T)); pg.ones_like(x); pg.full((T,), B); pg.full((B, T), 1 / T); pg.empty(x.shape)
pg.asarray(T); pg.asarray(T, pg.float32)
pg.eye(T); pg.eye(B, T, 1); pg.identity(T); pg.tri(T); pg.tril(pg.ones((T, T))); pg.triu(m, 1)
pg.diag(v); pg.diagonal(pg.outer(v, v)); pg.trace(pg.outer(v, v)); pg.diag(pg.outer(v, v), 1)
pg.indices((B, T)); pg.diag_indices(T); pg.ix_(labels, ids[0])
pg.unravel_index(labels, (B, T)); pg.ravel_multi_index((labels % 2, labels % 2), (B, T))
pg.where(m > 0, m, v); pg.clip(x, 0, T); pg.minimum(ids, T - 1); ids % T; ids // T; ids == T; ids < B
pg.select([m > 0], [m], 0); pg.isclose(m, v); pg.round(x, 1); pg.nan_to_num(x); x**2; pg.polyval(w[0], m)
x.astype(pg.bfloat16) / T; x.astype(pg.float16).mean(1); x.astype(pg.bfloat16) * T**-0.5
x @ w; x @ x.mT; m @ v; v @ x; x.mT @ x; pg.addmm(w[0], x[0], w); pg.dot(v, v); pg.outer(v, v); pg.vecdot(x, x)
pg.inner(m, m); pg.vdot(m, m)
pg.tensordot(x, m, ((0, 1), (0, 1))); pg.kron(m, w); pg.cross(x[..., :3], x[..., 1:4])
pg.einsum("btd,bsd->bts", x, x); pg.einsum("btd,de->bte", x, w); pg.einsum("bt->t", m)
pg.einsum("ii->i", pg.outer(v, v))
F.grouped_matmul(x[0], pg.stack([w, w]), ids[0] % 2)
pg.cov(x[0].T); pg.corrcoef(m)
pg.convolve(v, w[0, :2]); pg.correlate(v, w[0, :2])
pg.linalg.norm(x); pg.linalg.vector_norm(x, axis=1, ord=1); pg.linalg.matrix_norm(x)
pg.linalg.solve(w + x[:, :1, :1], x[:, 0, :, None]); pg.linalg.inv(w + x[:, :1, :1]); pg.linalg.det(w + x[:, :1, :1])
pg.fft.rfft(x); pg.fft.irfft(pg.fft.rfft(x)); pg.fft.fftshift(x, 1)
pg.histogram(m, 4, (0, 1))[0]
pg.random.normal(x.shape); pg.random.uniform((B, T)); pg.random.bernoulli(m.shape); pg.random.randint((B,), 0, 5)
pg.random.categorical(x)
pg.random.randint((B,), 0, T)
pg.random.permutation(T); pg.random.permutation(x, 1)
pg.random.split(key, B); pg.random.normal((T,), key=pg.random.fold_in(key, T))
F.softmax(x, 1); F.log_softmax(m); F.gelu(x); F.glu(x); F.prelu(x.mT, w[0]); F.normalize(x); F.cosine_similarity(x, x)
F.pairwise_distance(m, m)
F.dropout(x); F.dropout1d(x.mT); F.dropout2d(image)
F.layer_norm(x, w[0], w[1]); F.rms_norm(x, w[0]); F.add_layer_norm(x, x, w[0]); F.add_rms_norm(x, x, w[0])
F.layer_norm_2d(image)
F.layer_norm(m); F.rms_norm(m)
F.group_norm(x.mT, 2, w[0], w[1]); F.instance_norm(x.mT)
batch_norm(x.mT); batch_norm(x[:, 0])
F.linear(x, w, w[0]); F.linear_act(x, w, w[0], "gelu"); F.swiglu(x, w, w, w); F.embedding(ids, table, 0)
F.one_hot(ids, 8); F.one_hot(labels % 2, T)
F.cross_entropy(x[:, 0], labels); F.cross_entropy(x.reshape(-1, 8), ids.reshape(-1), label_smoothing=0.1)
F.cross_entropy(x.mT, ids, w[0])
F.cross_entropy(m, labels % 2, label_smoothing=0.1); F.cross_entropy(m, F.softmax(m))
F.cross_entropy(m @ m.T, pg.arange(B))
F.nll_loss(x.mT, ids); F.kl_div(m, m, reduction="batchmean"); F.mse_loss(x, x * 2); F.l1_loss(m, m * 2)
F.huber_loss(m, m * 2); F.smooth_l1_loss(m, m * 2)
F.binary_cross_entropy(F.sigmoid(m), m); F.binary_cross_entropy_with_logits(m, m, pos_weight=v)
F.margin_ranking_loss(v, v, v); F.triplet_margin_loss(m, m * 2, m * 3)
F.attention(heads, heads, heads, causal=True); F.attention(heads[:, :1], heads, heads)
F.attention(heads, heads, heads, mask=(m > 0)[:, None, None]); F.attention(heads, heads, heads, window=3, causal=True)
F.scaled_dot_product_attention(x, x, x, is_causal=True); F.scaled_dot_product_attention(x, x, x, pg.tri(T) > 0, 0.1)
F.scaled_dot_product_attention(x[:, :2], x, x, is_causal=True)
F.rope(heads, table[:T, :2], table[:T, 2:4]); F.rope(heads, table[:T, :2], table[:T, 2:4], interleaved=True)
F.conv1d(x.mT, w[..., None] * pg.ones(3), padding=1); F.conv1d(x.mT, w[..., None] * pg.ones(2), stride=2)
F.conv1d(x.mT, w[..., None] * pg.ones(3), padding="same")
F.conv2d(image, pg.ones((4, 8, 3, 3)), padding=1); F.conv_transpose2d(image, pg.ones((8, 4, 2, 2)), stride=2)
F.conv_transpose1d(x.mT, pg.ones((8, 4, 3)))
F.max_pool1d(x.mT, 2); F.avg_pool1d(x.mT, 2); F.max_pool2d(image, 3, 2, 1); F.avg_pool2d(image, 2)
F.max_pool1d(x.mT, 2, return_indices=True); F.max_pool1d(x.mT, 2, ceil_mode=True)
F.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False)
F.adaptive_avg_pool1d(x.mT, 1); F.adaptive_max_pool1d(x.mT, 1); F.adaptive_avg_pool2d(image, 1)
F.adaptive_avg_pool1d(x, 3); F.adaptive_max_pool1d(x, 3)
F.interpolate(image, scale_factor=2)
F.interpolate(x, size=5, mode="linear"); F.interpolate(x, size=5)
F.pixel_shuffle(image, 2); F.unfold(image, 2); F.pad(x, (0, 0, 1, 2)); F.pad(x.mT, (1, 1), "reflect")
F.pad(x.mT, (1, 1), "replicate")
F.sample(x[:, 0], top_k=3, top_p=0.9); F.sample(m)
F.wkv7(heads, heads, heads, heads, heads, heads); F.channel_mix(x, x[:, 0], w[0], w, w)
F.selective_scan(x, x, w, x, x)
lstm(x); gru(x.swapaxes(0, 1))
attention(x, x, x); attention(x, x, x, key_padding_mask=m > 0, attn_mask=pg.tri(T) == 0, need_weights=False)
attention(x[:, :3], x, x, average_attn_weights=False)
encoder(x, src_key_padding_mask=m > 1); encoder(x, pg.tri(T) == 0, is_causal=True)
decoder(x, x[:, 1:], pg.tri(T) == 0)
experts(x)
nn.Flatten()(x); nn.Unflatten(-1, (2, 4))(x)
gpt(ids)
rwkv(ids)
pg.vmap(lambda r: pg.tanh(r @ w).mean(0))(x); pg.vmap(lambda r, i: r[i], (0, 0), 0)(x, labels % 2)
pg.vmap(lambda r: r * T, 1, 1)(x)
pg.vmap(lambda r: F.dropout(r))(x); pg.vmap(pg.grad(lambda w, r: (r @ w).var()), (None, 0))(w, x)
pg.jvp(lambda x: F.softmax(x @ w, 1).mean(1), (x,), (x,))
pg.jacrev(lambda v: v * v)(v); pg.jacfwd(lambda v: v * v)(v); pg.hessian(lambda v: (v**3).sum())(v)
pg.scan(lambda c, r: (pg.tanh(c @ w + r) / B, c), x[:, 0], x.swapaxes(0, 1))
pg.scan(lambda c, _: (c * 0.5, c), v, length=B, reverse=True)
pg.scan(lambda c, r: (c + r, c), x[:, 0], x.swapaxes(0, 1), unroll=2)
pg.cond(m.sum() > 0, lambda x: x.mean(1), lambda x: x.sum(1) * T, x)
pg.while_loop(lambda s: s[0] < T, lambda s: (s[0] + 1, s[1] * 0.5), (pg.asarray(0), m), max_steps=100)
pg.while_loop(lambda s: s.sum() > 1, lambda s: s * 0.5, m, max_steps=T)
pg.checkpoint(lambda x: F.dropout(x @ w).mean(1))(x)
clipped(x, T)
""".strip().splitlines()


@functools.cache
def _names():
    clipped = pg.custom_vjp(lambda x, n: x * n, (1,))
    clipped.defvjp(lambda x, n: (x * n, x.shape[0]), lambda n, batch, grad: (grad / n / batch,))
    return {
        "pg": pg, "np": np, "nn": nn, "F": nn.functional, "clipped": clipped, "key": pg.random.key(0),
        "w": pg.ones((8, 8)), "table": pg.ones((40, 8)),
        "batch_norm": nn.BatchNorm1d(8),
        "lstm": nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True),
        "gru": nn.GRU(8, 4),
        "attention": nn.MultiheadAttention(8, 2, batch_first=True),
        "encoder": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        "decoder": nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
        "experts": nn.MixtureOfExperts(8, 16, 4),
        "gpt": models.GPT(models.GPTConfig(1, 8, 2, 40, 16)),
        "rwkv": models.RWKV7(models.RWKV7Config(1, 16, 1, 40, 16)),
    }  # fmt: skip


@pytest.mark.parametrize("calls", CALLS, ids=lambda calls: calls[:40])
def test_one_trace_serves_other_sizes(calls, on_cpu):
    body = eval(f"lambda x, m, v, ids, labels, heads, image, B, T: ({calls.replace(';', ',')},)", _names())

    def loss(x, m, *rest):
        heads, image = x.reshape(*m.shape, 2, 4), x.mT[..., None] * pg.ones(6)
        results = [y for y in pg.tree.leaves(body(x, m, *rest, heads, image, *m.shape)) if isinstance(y, pg.Array)]
        return sum((y * y).real.sum().astype(pg.float32) for y in results if y.dtype.kind in "fc") + x.sum(), results

    def call(batch, length):
        floats = [pg.ones(shape) for shape in ((batch, length, 8), (batch, length), (length,))]
        return call_of(f, (*floats, pg.ones((batch, length), pg.int64), pg.ones(batch, pg.int64)), {})

    f, history = pg.grad(loss, (0, 1, 2), has_aux=True), CallHistory(dynamic=None)
    trace_only(call(5, 10), history)
    guards = trace_only(call(7, 13), history).guards
    assert guards.sizes is not None, history.size_notes
    for sizes in [(9, 21), (12, 12), (8, 8), (33, 18), (6, 32)]:
        assert guards.resolve(call(*sizes).values) is not None, (sizes, history.size_notes)
