"""Attention and transformer layers give PyTorch's outputs and gradients, from its state dicts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

pytestmark = pytest.mark.usefixtures("natively")

PADDING = np.array([[False] * 5, [False] * 3 + [True] * 2])
FUTURE = ~np.tri(5, dtype=bool)


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_close(ours, theirs):
    assert ours.shape == tuple(theirs.shape)
    assert_allclose(np.asarray(ours), theirs.detach().numpy(), rtol=2e-5, atol=2e-5)  # Short float32 sums, reordered.


def compare(build, shapes, call=lambda module, *x, **options: module(*x, **options), **options):
    """`build` takes either library's `nn`."""
    ours, theirs = build(nn), build(torch.nn)
    state = {name: draw(*x.shape, seed=n) / 3 for n, (name, x) in enumerate(theirs.state_dict().items())}
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    ours.load_state_dict(theirs.state_dict())
    inputs = [draw(*shape, seed=n) for n, shape in enumerate(shapes)]

    def loss(module, arrays, convert):
        given = {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
        made = call(module, *arrays, **given)
        outs = [x for x in (made if isinstance(made, tuple) else [made]) if x is not None]
        return sum((x * convert(draw(*x.shape))).sum() for x in outs), outs

    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    total, expected = loss(theirs, tensors, torch.tensor)
    total.backward()
    gradient = pg.grad(lambda module, arrays: loss(module, arrays, pg.asarray), argnums=(0, 1), has_aux=True)
    (for_module, for_inputs), outs = gradient(ours, [pg.asarray(x) for x in inputs])
    pg.eval(for_module, for_inputs, outs)
    for found, wanted in zip([*outs, *for_inputs], [*expected, *(x.grad for x in tensors)], strict=True):
        assert_close(found, wanted)
    assert list(for_module) == [name for name, _ in theirs.named_parameters()]
    for name, parameter in theirs.named_parameters():
        assert_close(for_module[name], parameter.grad)


def test_self_attention_with_padding():
    compare(
        lambda nn: nn.MultiheadAttention(8, 2, batch_first=True),
        [(2, 5, 8)],
        lambda module, x, **options: module(x, x, x, **options),
        key_padding_mask=PADDING,
        attn_mask=FUTURE,
        is_causal=True,
    )


def test_cross_attention_with_other_widths_and_added_keys():
    compare(
        lambda nn: nn.MultiheadAttention(8, 2, kdim=3, vdim=6, add_bias_kv=True, add_zero_attn=True),
        [(4, 2, 8), (5, 2, 3), (5, 2, 6)],
        attn_mask=draw(4, 4, 5),
        average_attn_weights=False,
    )


def test_attention_without_a_batch_or_biases():
    compare(lambda nn: nn.MultiheadAttention(8, 2, bias=False), [(4, 8), (5, 8), (5, 8)], key_padding_mask=PADDING[1])


def test_encoder():
    def build(nn):
        layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)

    compare(build, [(2, 5, 8)], mask=FUTURE, src_key_padding_mask=PADDING, is_causal=True)


def test_decoder():
    compare(
        lambda nn: nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12, 0.0, batch_first=True), 2),
        [(2, 5, 8), (2, 5, 8)],
        tgt_mask=FUTURE,
        tgt_key_padding_mask=PADDING,
        memory_key_padding_mask=PADDING,
        tgt_is_causal=True,
    )


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4)], {"is_causal": True, "enable_gqa": True}),
        ([(2, 5, 8)] * 3, {"is_causal": True, "scale": 0.3}),
        ([(5, 8)] * 3, {"attn_mask": ~FUTURE}),
        ([(2, 3, 2, 3, 8), (3, 1, 5, 8), (3, 1, 5, 8)], {"attn_mask": draw(3, 1, 3, 5)}),
    ],
)
def test_scaled_dot_product_attention(shapes, options):
    arrays = [draw(*shape, seed=n) for n, shape in enumerate(shapes)]
    given = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    expected = T.scaled_dot_product_attention(*map(torch.tensor, arrays), **given)
    assert_close(F.scaled_dot_product_attention(*map(pg.asarray, arrays), **options), expected)
