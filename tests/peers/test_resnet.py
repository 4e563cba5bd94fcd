"""The ResNet-18 of examples/ gives PyTorch's logits on the real weights, and trains as PyTorch's does."""

import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from benchmarks.contenders import EAGER, resnet_torch
from benchmarks.rows import vision
from examples import resnet18


@pytest.fixture(scope="module")
def weights_file():
    try:
        return resnet18.download()
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def test_logits_match_on_the_real_weights(weights_file, natively):
    theirs = resnet_torch.ResNet18().eval()
    theirs.load_state_dict(load_file(weights_file))
    image = resnet18.prepared(np.random.default_rng(0).integers(0, 256, (12, 16, 3)))
    with torch.no_grad():
        expected = theirs(torch.tensor(np.asarray(image))).numpy()
    assert expected.std() > 0.5
    assert_allclose(resnet18.pretrained(weights_file)(image), expected, rtol=0, atol=1e-4)


def test_the_training_steps_of_the_benchmark_agree():
    (result,) = vision.run(True, names=(EAGER,), batch=4, side=64, rounds=1, turn_seconds=0.01)
    assert not result.problems
    assert result.ratio > 0
