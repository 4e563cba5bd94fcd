"""Functions, layers, optimizers and a whole training run give PyTorch's values and gradients."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import EAGER, make_training
from benchmarks.results import OURS
from benchmarks.workloads import SMALL
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")

LABELS, WEIGHTS = np.array([0, 6, -100, 3, 3]), np.linspace(0.5, 2, 7, dtype=np.float32)
TOKENS, KEEP = np.array([[0, 2, 2], [4, 1, 2]]), np.arange(35).reshape(5, 7) % 3 > 0
QKV = [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def assert_close(ours, theirs):
    assert ours.shape == tuple(theirs.shape)
    assert_allclose(np.asarray(ours), theirs.detach().numpy(), rtol=2e-5, atol=2e-5)  # Short float32 sums, reordered.


def alike(name, shapes, **options):
    ours, theirs = getattr(F, name), getattr(T, name)
    return lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), shapes


def cross_entropy(shape, target, weight=None, **options):
    return (
        lambda x: F.cross_entropy(x, target, weight, **options),
        lambda x: T.cross_entropy(
            x, torch.tensor(target), weight if weight is None else torch.tensor(weight), **options
        ),
        [shape],
    )


def sdpa(*arrays, **options):
    return T.scaled_dot_product_attention(*arrays, enable_gqa=True, **options)


FUNCTIONS = {
    **{name: alike(name, [(5, 7)]) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
    "tanh gelu": alike("gelu", [(5, 7)], approximate="tanh"),
    "idle dropout": alike("dropout", [(5, 7)], training=False),
    "linear": alike("linear", [(2, 5, 7), (3, 7), (3,)]),
    "linear of a vector": alike("linear", [(7,), (3, 7)]),
    **{f"mse {r}": alike("mse_loss", [(5, 7)] * 2, reduction=r) for r in ("mean", "sum", "none")},
    "softmax": (lambda x: F.softmax(x, 1), lambda x: T.softmax(x, 1), [(2, 5, 7)]),
    "log_softmax": (F.log_softmax, lambda x: T.log_softmax(x, -1), [(2, 5, 7)]),
    "layer_norm": (F.layer_norm, lambda x, *affine: T.layer_norm(x, (7,), *affine), [(2, 5, 7), (7,), (7,)]),
    "rms_norm": (F.rms_norm, lambda x, weight: T.rms_norm(x, (7,), weight, 1e-5), [(2, 5, 7), (7,)]),
    "embedding": (lambda w: F.embedding(TOKENS, w, -3), lambda w: T.embedding(torch.tensor(TOKENS), w, -3), [(5, 7)]),
    **{f"cross_entropy {r}": cross_entropy((5, 7), LABELS, reduction=r) for r in ("mean", "sum", "none")},
    "cross_entropy weighted and smoothed": cross_entropy((5, 7), LABELS, WEIGHTS, label_smoothing=0.2),
    "cross_entropy of probabilities": cross_entropy((5, 7), KEEP / np.float32(5), WEIGHTS, label_smoothing=0.2),
    "cross_entropy of images": cross_entropy((2, 7, 3), TOKENS, reduction="none"),
    "cross_entropy of one row": cross_entropy((7,), np.array(3)),
    "attention": (lambda *x: F.attention(*x, scale=0.5, layout="bhsd"), lambda *x: sdpa(*x, scale=0.5), QKV),
    "attention with a bool mask": (
        lambda *x: F.attention(*x, mask=KEEP, layout="bhsd"),
        lambda *x: sdpa(*x, torch.tensor(KEEP)),
        QKV,
    ),
    "attention with a learnt mask": (
        lambda q, k, v, mask: F.attention(q, k, v, mask=mask, layout="bhsd"),
        sdpa,
        [*QKV, (4, 5, 7)],
    ),
    "causal attention": (
        lambda *x: F.attention(*x, causal=True),
        lambda *x: sdpa(*(part.transpose(1, 2) for part in x), is_causal=True).transpose(1, 2),
        [(2, 37, 3, 16)] * 3,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches(name):
    ours, theirs, shapes = FUNCTIONS[name]
    tensors = [torch.tensor(x, requires_grad=True) for x in draw(*shapes)]
    out, pullback = pg.vjp(ours, *map(pg.asarray, draw(*shapes)))
    assert_close(out, expected := theirs(*tensors))
    (cotangent,) = draw(out.shape, seed=1)
    expected.backward(torch.tensor(cotangent))
    for grad, tensor in zip(pullback(cotangent), tensors, strict=True):
        assert_close(grad, tensor.grad)


LAYERS = {
    "Linear": lambda nn: nn.Linear(7, 3, bias=False),
    "Embedding": lambda nn: nn.Embedding(5, 7, padding_idx=2),
    "LayerNorm": lambda nn: nn.LayerNorm((5, 7), eps=0.1),
    "bare LayerNorm": lambda nn: nn.LayerNorm(7, bias=False),
    "RMSNorm": lambda nn: nn.RMSNorm(7),
    "Sequential": lambda nn: nn.Sequential(
        nn.Linear(7, 4), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Dropout(), nn.ReLU(), nn.Sigmoid(), nn.Identity()
    ).eval(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_loads_pytorch_state_and_matches(name):
    ours, theirs = LAYERS[name](nn), LAYERS[name](torch.nn)
    theirs.load_state_dict({key: torch.tensor(draw(x.shape, seed=2)[0]) for key, x in theirs.state_dict().items()})
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    x = TOKENS if name == "Embedding" else draw((2, 5, 7))[0]
    out, pullback = pg.vjp(lambda m: m(pg.asarray(x)), ours)
    assert_close(out, expected := theirs(torch.tensor(x)))
    (cotangent,) = draw(out.shape, seed=1)
    expected.backward(torch.tensor(cotangent))
    (grads,) = pullback(cotangent)
    assert list(grads) == [key for key, _ in theirs.named_parameters()]
    for key, parameter in theirs.named_parameters():
        assert_close(grads[key], parameter.grad)


@pytest.mark.parametrize("transform", [lambda f: f, pg.compile], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-2}),
        ("AdamW", {}),
    ],
)
def test_optimizer_matches_with_groups_clipping_and_absent_gradients(name, settings, transform):
    start = dict(zip("ab", draw((3, 5), (7,)), strict=True))
    arrays = {key: pg.asarray(x) for key, x in start.items()}
    tensors = {key: torch.tensor(x, requires_grad=True) for key, x in start.items()}
    groups = [{"params": {"a": arrays["a"]}}, {"params": {"b": arrays["b"]}, "lr": 0.3}]
    ours = getattr(optim, name)(groups, lr=0.1, **settings)
    groups = [{"params": [tensors["a"]]}, {"params": [tensors["b"]], "lr": 0.3}]
    theirs = getattr(torch.optim, name)(groups, lr=0.1, **settings)
    step = transform(lambda grads: ours.step(optim.clip_grad_norm(grads, 4.0)[0]))
    for number in range(8):
        a, b = draw((3, 5), (7,), seed=number + 1)
        grads = {"a": a, "b": b if number % 3 else None}
        step({key: x if x is None else pg.asarray(x) for key, x in grads.items()})
        for key, x in grads.items():
            tensors[key].grad = x if x is None else torch.tensor(x)
        torch.nn.utils.clip_grad_norm_(tensors.values(), 4.0)
        theirs.step()
    for key in start:
        assert_close(arrays[key], tensors[key])


@pytest.mark.sampled(0)
def test_fifty_steps_of_the_small_gpt_give_the_same_losses(device):
    weights, batches = SMALL.weights(), SMALL.batches(50)
    trainings = (
        make_training(OURS, replace(SMALL, device=device), weights, batches),
        make_training(EAGER, SMALL, weights, batches),
    )
    ours, theirs = ([float(training.step()) for _ in batches] for training in trainings)
    assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    assert ours[-1] < ours[0] - 1
