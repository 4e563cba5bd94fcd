"""RWKV-7 against the `rwkv` package from the same weights, and its benchmark rows against PyTorch."""

import numpy as np
import pytest
import torch

import parigrad as pg
from benchmarks.contenders import EAGER
from benchmarks.rows import rwkv as rows
from parigrad.models import RWKV7, RWKV7Config


@pytest.fixture
def package(monkeypatch):
    monkeypatch.setenv("RWKV_V7_ON", "1")
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32  # Importing it turns both on.
    from rwkv.model import RWKV

    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
    return RWKV


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_the_logits_and_the_state_match(package, natively, tmp_path):
    model, generator = RWKV7(RWKV7Config(layers=2, width=64, heads=2, vocabulary=50)), np.random.default_rng(0)
    # Noise on the initial weights, many of which are zeros that would hide a mistake.
    weights = {
        name: x.numpy() + generator.normal(0, 0.2, x.shape).astype(x.dtype) for name, x in model.state_dict().items()
    }
    model.load_state_dict(weights)
    torch.save({name: torch.tensor(x) for name, x in weights.items()}, tmp_path / "model.pth")
    tokens = generator.integers(0, 50, 38)
    expected, memory = package(str(tmp_path / "model"), "cpu fp32").forward(tokens.tolist(), None, full_output=True)
    first, state = model.advance(pg.asarray(tokens[None, :19]))
    second, state = model.advance(pg.asarray(tokens[None, 19:]), state)
    np.testing.assert_allclose(pg.concat([first, second], axis=1)[0], expected, atol=1e-4)
    for ours, theirs in zip([x for block in state for x in block], memory, strict=True):
        np.testing.assert_allclose(ours[0], theirs, atol=1e-5 * theirs.abs().max().item())


def test_the_benchmark_rows_agree():
    brief = {"rounds": 1, "turn_seconds": 0.001}
    results = [
        *rows.channel_mix("cpu", True, (2, 5, 8, 32), names=(EAGER,), **brief),
        *rows.wkv7(False, (1, 3, 1, 8), "cpu", **brief),
    ]
    assert [(result.problems, len(result.figures)) for result in results] == [([], 2), ([], 1), ([], 1)]
