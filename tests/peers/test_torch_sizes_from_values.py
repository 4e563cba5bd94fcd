"""Converted PyTorch models whose shapes depend on values, under `compile` and `Trainer`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import parigrad as pg


class MaskedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, labels):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        logits = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            logits.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        return F.cross_entropy(logits, labels) + F.nll_loss(logits, labels)


class Detections(nn.Module):
    def forward(self, boxes, scores):
        kept = scores > 0.5
        count = kept.sum().item()
        torch._check(count >= 0)
        return boxes[kept] * 2, scores.masked_select(kept), kept.nonzero(), torch.arange(count)


def ours(*tensors):
    return [pg.asarray(tensor.numpy()) for tensor in tensors]


def test_experts_and_a_masked_loss_train_as_in_pytorch(on_cpu):
    torch.manual_seed(0)
    original, batches = MaskedExperts(), [(torch.randn(n, 6), torch.randint(-2, 6, (n,))) for n in (24, 24, 30, 27, 24)]
    model, optimizer = pg.from_torch(original, *batches[0]), torch.optim.SGD(original.parameters(), 0.5)
    settings = {"optimizer": pg.optim.SGD(model.parameters(), 0.5), "max_grad_norm": None}
    trainer = pg.Trainer(model, lambda model, *batch: model(*batch), **settings)
    for batch in batches:
        optimizer.zero_grad()
        (loss := original(*batch)).backward()
        optimizer.step()
        assert trainer.step(*ours(*batch)).loss == pytest.approx(loss.item(), rel=1e-4)
    for name, tensor in original.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name].numpy(), tensor.numpy(), rtol=1e-4, atol=1e-5)


def test_a_threshold_keeps_any_number_of_boxes(device):
    torch.manual_seed(0)
    compiled = pg.compile(pg.from_torch(Detections(), torch.rand(8, 4), torch.rand(8)))
    for count in (3, 5, 0, 1, 8, 2, 0):
        inputs = torch.rand(8, 4), (torch.randperm(8) < count) * 0.5 + torch.rand(8) * 0.4 + 0.05
        for actual, expected in zip(compiled(*ours(*inputs)), Detections()(*inputs), strict=True):
            np.testing.assert_array_equal(actual.numpy(), expected.numpy(), strict=True)
