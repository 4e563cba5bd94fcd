"""The activations and losses, each with its arguments, its inputs and its formula in float64 NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    layer: str  # Its name in `nn`, here and in PyTorch.
    settings: dict
    inputs: tuple
    formula: Callable
    fixed: tuple = ()  # Arguments after the inputs, which have no gradient.

    def __str__(self):
        return "-".join([self.layer, *self.settings])


_rng = np.random.default_rng(0)
X, Y, Z = _rng.normal(0, 3, (3, 6, 4))
P, Q = _rng.uniform(0.05, 0.95, (2, 6, 4))
WEIGHT = np.array([0.5, 2.0, 1.0, 3.0])
LABELS, SIGNS = np.array([0, 3, 1, 2, 3, 1]), np.array([1.0, -1, -1, 1, -1, -1])
IMAGE_LABELS = np.array([[0, 3, -100], [1, 1, 2]])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def cosine(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def huber(error, delta):
    return np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2))


def weighted_nll(logs, labels, ignored):
    shares = WEIGHT[labels] * (labels != ignored)
    return -(logs[np.arange(len(labels)), labels] * shares).sum() / shares.sum()


def triplet(a, b, c, margin, p, swap):
    near, far, other = (np.linalg.norm(u - v + 1e-6, p, axis=1) for u, v in ((a, b), (a, c), (b, c)))
    return np.maximum(near - (np.minimum(far, other) if swap else far) + margin, 0).mean()


def _unary(layer, formula, **settings):
    return Case(layer, settings, (X,), formula)


ELEMENTWISE = [
    _unary("ReLU", lambda x: np.maximum(x, 0)),
    _unary("ReLU6", lambda x: np.clip(x, 0, 6)),
    _unary("LeakyReLU", lambda x: np.maximum(x, 0.2 * x), negative_slope=0.2),
    _unary("ELU", lambda x: np.maximum(x, 0) + 0.7 * np.expm1(np.minimum(x, 0)), alpha=0.7),
    _unary("CELU", lambda x: np.maximum(x, 0) + 2 * np.expm1(np.minimum(x, 0) / 2), alpha=2),
    _unary("SELU", lambda x: 1.05070098736 * (np.maximum(x, 0) + 1.67326324235 * np.expm1(np.minimum(x, 0)))),
    _unary("Hardtanh", lambda x: np.clip(x, -1, 3), min_val=-1, max_val=3),
    _unary("Hardsigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    _unary("Hardswish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    _unary("Softplus", lambda x: np.logaddexp(0, x)),
    _unary("Softplus", lambda x: np.where(2 * x > 6, x, np.logaddexp(0, 2 * x) / 2), beta=2, threshold=6),
    _unary("LogSigmoid", lambda x: -np.logaddexp(0, -x)),
    _unary("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
    _unary("Softsign", lambda x: x / (1 + abs(x))),
    _unary("PReLU", lambda x: np.maximum(x, x / 4)),
]
CASES = [
    *ELEMENTWISE,
    Case("PReLU", {"num_parameters": 4, "init": 0.5}, (X.reshape(2, 4, 3),), lambda x: np.maximum(x, x / 2)),
    _unary("GLU", lambda x: x[:3] * sigmoid(x[3:]), dim=0),
    _unary("Softmax", lambda x: np.exp(log_softmax(x, 0)), dim=0),
    _unary("LogSoftmax", lambda x: log_softmax(x, 1), dim=1),
    _unary("Flatten", np.ravel, start_dim=0),
    _unary("Unflatten", lambda x: x.reshape(2, 3, 4), dim=0, unflattened_size=(2, -1)),
    Case("CosineSimilarity", {}, (X, Y[:1]), cosine),
    Case("MSELoss", {"reduction": "sum"}, (X, Y), lambda a, b: ((a - b) ** 2).sum()),
    Case("L1Loss", {}, (X, Y), lambda a, b: abs(a - b).mean()),
    Case("SmoothL1Loss", {"beta": 2}, (X, Y), lambda a, b: huber(a - b, 2).mean() / 2),
    Case("SmoothL1Loss", {"beta": 0, "reduction": "none"}, (X, Y), lambda a, b: abs(a - b)),
    Case("HuberLoss", {"delta": 2}, (X, Y), lambda a, b: huber(a - b, 2).mean()),
    Case("NLLLoss", {"weight": WEIGHT, "ignore_index": 1}, (X,), lambda x, y: weighted_nll(x, y, 1), (LABELS,)),
    Case(
        "NLLLoss",
        {"reduction": "none"},
        (X.reshape(2, 4, 3),),
        lambda x, y: -np.take_along_axis(x, y.clip(0)[:, None], 1)[:, 0] * (y >= 0),
        (IMAGE_LABELS,),
    ),
    Case(
        "CrossEntropyLoss",
        {"weight": WEIGHT, "ignore_index": 3},
        (X,),
        lambda x, y: weighted_nll(log_softmax(x, 1), y, 3),
        (LABELS,),
    ),
    Case(
        "BCELoss", {"weight": WEIGHT}, (P, Q), lambda p, y: -(WEIGHT * (y * np.log(p) + (1 - y) * np.log1p(-p))).mean()
    ),
    Case(
        "BCEWithLogitsLoss",
        {"weight": P, "pos_weight": WEIGHT, "reduction": "none"},
        (X, Q),
        lambda x, y: P * (WEIGHT * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)),
    ),
    Case("KLDivLoss", {"reduction": "batchmean"}, (X, Q), lambda x, y: (y * (np.log(y) - x)).sum() / 6),
    Case("KLDivLoss", {"reduction": "sum", "log_target": True}, (X, -Q), lambda x, y: (np.exp(y) * (y - x)).sum()),
    Case(
        "MarginRankingLoss",
        {"margin": 0.5},
        (X[:, 0], Y[:, 0]),
        lambda a, b, y: np.maximum(0.5 - y * (a - b), 0).mean(),
        (SIGNS,),
    ),
    Case(
        "CosineEmbeddingLoss",
        {"margin": -0.2, "reduction": "none"},
        (X, Y),
        lambda a, b, y: np.where(y > 0, 1 - cosine(a, b), np.maximum(cosine(a, b) + 0.2, 0)),
        (SIGNS.astype(np.int64),),
    ),
    Case("TripletMarginLoss", {}, (X, Y, Z), lambda *rows: triplet(*rows, 1, 2, False)),
    Case("TripletMarginLoss", {"margin": 2, "p": 1, "swap": True}, (X, Y, Z), lambda *rows: triplet(*rows, 2, 1, True)),
]
