"""Recurrent layers load PyTorch's state dicts, and give its outputs and gradients."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import parigrad as pg
from parigrad import nn

pytestmark = pytest.mark.usefixtures("natively")

DEEP = {"num_layers": 2, "bidirectional": True}
CASES = [
    ("RNN", DEEP, (6, 3, 4), [(4, 3, 5)]),
    ("RNN", {"nonlinearity": "relu", "bias": False}, (6, 4), []),
    ("GRU", DEEP | {"batch_first": True}, (3, 6, 4), [(4, 3, 5)]),
    ("GRU", {"bias": False, "batch_first": True}, (6, 4), [(1, 5)]),
    ("LSTM", DEEP, (6, 3, 4), [(4, 3, 5)] * 2),
    ("LSTM", DEEP | {"proj_size": 2}, (6, 3, 4), [(4, 3, 2), (4, 3, 5)]),
    ("LSTM", {"num_layers": 2, "dropout": 1.0}, (1, 3, 4), []),
    ("RNNCell", {"nonlinearity": "relu"}, (3, 4), [(3, 5)]),
    ("GRUCell", {}, (4,), [(5,)]),
    ("LSTMCell", {}, (3, 4), [(3, 5)] * 2),
]


def leaves(tree):
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple) else [tree]


def applied(layer, x, states):
    return leaves(layer(x, tuple(states) if len(states) == 2 else states[0] if states else None))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "options", "shape", "state_shapes"), CASES, ids=str)
def test_outputs_and_gradients_match(name, options, shape, state_shapes):
    torch.manual_seed(0)
    theirs, ours = getattr(torch.nn, name)(4, 5, **options), getattr(nn, name)(4, 5, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    tensors = [torch.randn(each, requires_grad=True) for each in (shape, *state_shapes)]
    expected = applied(theirs, tensors[0], tensors[1:])
    weights = [torch.randn(x.shape) for x in expected]
    total = sum((x * w).sum() for x, w in zip(expected, weights, strict=True))
    expected += torch.autograd.grad(total, [*theirs.parameters(), *tensors])

    def loss(layer, arrays):
        outputs = applied(layer, arrays[0], arrays[1:])
        return sum((x * pg.asarray(w.numpy())).sum() for x, w in zip(outputs, weights, strict=True))

    arrays = [pg.asarray(x.detach().numpy()) for x in tensors]
    of_layer, of_arrays = pg.grad(loss, argnums=(0, 1))(ours, arrays)
    actual = [*applied(ours, arrays[0], arrays[1:]), *(of_layer[key] for key in ours.parameters()), *of_arrays]
    pg.eval(actual)
    for found, wanted in zip(actual, expected, strict=True):
        assert found.shape == tuple(wanted.shape)
        assert_allclose(np.asarray(found), wanted.detach().numpy(), rtol=2e-5, atol=2e-5)
