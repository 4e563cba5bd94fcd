"""A convolutional network under `torch.compile` saves its activations channels last, on a simulated GPU."""

import contextlib

import pytest
import torch
from simulated_gpu.backend import simulated_cuda
from torch import nn

from parigrad.frontends.torch.backend import FallbackWarning, compile_graph
from parigrad.library.convolution import common


@torch.library.custom_op("parigrad_tests::flat_product", mutates_args=())
def flat_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It counts on the strides that tracing saw."""
    return (a.view(-1) * b.view(-1)).view(a.shape)


flat_product.register_fake(lambda a, b: torch.empty_like(a))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * flat_product(grad, *context.saved_tensors)


@pytest.mark.parametrize("falls_back", [False, True])
def test_what_only_the_backward_pass_reads_is_saved_channels_last(falls_back, monkeypatch):
    monkeypatch.setattr(common, "_MIN_PRODUCTS", 0)
    monkeypatch.setattr(common, "_MIN_TOTAL_PRODUCTS", 0)
    torch._dynamo.reset()
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16)
    model, x, saved = nn.Sequential(*layers).bfloat16(), torch.randn(2, 8, 9, 10).bfloat16(), []
    grad = torch.randn(2, 16, 5, 6).bfloat16()

    def network(x):
        return Square.apply(model(x)) if falls_back else model(x)

    with simulated_cuda(has_cudnn=True), pytest.warns(FallbackWarning) if falls_back else contextlib.nullcontext():
        out = torch.compile(network, backend=compile_graph, options={"device": "cuda"})(x)
        saved = [each for each in out.grad_fn.saved_tensors if each.shape[:2] == (2, 16)]
        actual = out, *torch.autograd.grad(out, list(model.parameters()), grad)
    assert out.is_contiguous()
    assert saved and all(each.is_contiguous(memory_format=torch.channels_last) for each in saved)
    model.double()
    expected = (out := network(x.double())), *torch.autograd.grad(out, list(model.parameters()), grad.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
