"""Attention with dropout through `torch.compile(backend="parigrad")`, whose two passes must drop the same weights."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parigrad as pg
from parigrad.frontends.torch.backend import compile_graph

pytestmark = pytest.mark.filterwarnings("error::parigrad.frontends.torch.backend.FallbackWarning")
RATE = 0.25


def checkpointed(*inputs):
    return checkpoint(attend, *inputs, use_reentrant=False)


def attend(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias, RATE)


@pytest.mark.parametrize(
    "function", [attend, lambda *x: checkpoint(attend, *x, use_reentrant=False)], ids=["", "again"]
)
def test_gradients_are_pytorchs_for_the_weights_that_the_output_shows(function, device):
    if device == "webgpu" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"this PyTorch cannot use {device}")
    torch._dynamo.reset()
    torch.manual_seed(0)
    q, k, bias, cotangent = (torch.randn(*shape, 40, 40, device=device) for shape in ((2, 3), (2, 3), (3,), (2, 3)))
    v = torch.eye(40, device=device).repeat(2, 3, 1, 1)  # The output is then the weights.
    inputs, ours = [x.requires_grad_() for x in (q, k, v, bias)], torch.compile(function, backend=compile_graph)
    with pg.profile() as profile:
        torch.manual_seed(1)
        found = torch.autograd.grad(out := ours(*inputs), inputs, cotangent)
    assert "attention_backward" in profile.table(None) and "matmul" not in profile.table(None)
    assert (out == 0).float().mean().item() == pytest.approx(RATE, abs=0.02)
    expected = (torch.softmax(q @ k.mT / 40**0.5 + bias, -1) * (out != 0) / (1 - RATE)) @ v
    assert_close((out, found), (expected, torch.autograd.grad(expected, inputs, cotangent)), rtol=1e-4, atol=1e-4)
    assert not torch.equal(ours(*inputs), out)
    torch.manual_seed(1)
    assert torch.equal(ours(*inputs), out)
