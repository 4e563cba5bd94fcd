"""A cpu model whose work `torch.compile` runs on another device, by `options={"device": ...}`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import parigrad as pg
from parigrad.frontends.torch.backend import compile_graph, launching


def test_weights_stay_on_the_device_until_they_change(device, monkeypatch):
    if device == "cpu":
        pytest.skip("the model is there already")
    sent, upload = [], launching.upload_buffer
    monkeypatch.setattr(launching, "upload_buffer", lambda x, to: sent.append(x.nbytes // 4) or upload(x, to))
    torch._dynamo.reset()
    model, x = nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 3)), torch.randn(2, 7)
    ours = torch.compile(model, backend=compile_graph, options={"device": device})

    def sizes_of_weights_sent():
        sent.clear()
        before = pg.stats(device).kernels_launched
        actual, expected = ((y := f(x), torch.autograd.grad(y.sum(), list(model.parameters()))) for f in (ours, model))
        assert_close(actual, expected)
        assert pg.stats(device).kernels_launched > before
        return [size for size in sent if size in (77, 33)]

    assert sizes_of_weights_sent() == [77, 33]
    assert sizes_of_weights_sent() == []
    model[2].weight.data.mul_(2)
    assert sizes_of_weights_sent() == [33]


def test_an_unknown_device_is_refused():
    with pytest.raises(Exception, match="tpu"):
        torch.compile(torch.sin, backend=compile_graph, options={"device": "tpu"})(torch.ones(2))
