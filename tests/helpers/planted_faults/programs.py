"""Small programs to plant faults in. Their shapes are ragged, so that kernels have tails, guards and masks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import parigrad as pg
from parigrad.nn import functional as F


class Program(NamedTuple):
    function: Callable
    shapes: tuple
    dtype: np.dtype = pg.float32
    grad: bool = False

    def __str__(self):
        return f"{self.function.__name__}-{self.dtype}{'-grad' * self.grad}"

    def arguments(self, seed):
        rng = np.random.default_rng(seed)
        return [pg.asarray(rng.standard_normal(shape, np.float32).astype(self.dtype)) for shape in self.shapes]


def adam_update(weights, grads, first, second):
    first = first + 0.1 * (grads - first)
    second = 0.99 * second * second + 0.01 * grads * grads
    step = first / (pg.sqrt(second) + 1e-3)
    return weights - 0.1 * step, first, second


def gated_unit(x, gate):
    gate = F.silu(gate)
    x = pg.where(x > 0, x, 0.1 * x)
    return x * gate - pg.tanh(x)


def row_statistics(x):
    mean = x.mean(-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(-1)
    return mean, variance, x.max(-1)


def column_statistics(x, y):
    total = (x * y).sum(0)
    least = x.min(0)
    return total / 300, least


def squared_error(x, y):
    error = x - y
    return (error * error).mean()


def softmax(x):
    x = x / 0.7
    return F.softmax(x, -1)


def layer_norm(x, weight, bias, target):
    y = F.layer_norm(x, weight, bias)
    return (y * target).sum()


def residual_rms_norm(x, skip, weight):
    x = x + skip
    return F.rms_norm(x, weight)


def classifier(x, weights, bias):
    hidden = F.relu(x @ weights + bias)
    labels = pg.arange(x.shape[0]) % weights.shape[1]
    return F.cross_entropy(hidden / 8, labels)


def two_products(x, up, down):
    hidden = F.gelu(x @ up / 8)
    return hidden @ down


def attention(q, k, v):
    mixed = F.attention(q, k, v, causal=True)
    return mixed - q


def attention_loss(q, k, v, target):
    mixed = F.attention(q, k, v)
    return (mixed * target).sum()


def running_sums(x, y):
    along = pg.cumsum(x, axis=1)
    down = pg.cumsum(y, axis=0)
    return along / 2, down


def recurrence(state, inputs, decay):
    def step(state, x):
        state = pg.tanh(state * decay - x)
        return state, state.sum(-1)

    return pg.scan(step, state, inputs)


def transposed_difference(x, y):
    return x.T - y


PROGRAMS = [
    Program(adam_update, ((37, 501),) * 4),
    Program(gated_unit, ((13, 203),) * 2, pg.bfloat16),
    Program(row_statistics, ((70, 1500),)),
    Program(column_statistics, ((300, 70),) * 2),
    Program(column_statistics, ((300, 200),) * 2, pg.float16),
    Program(squared_error, ((20011,),) * 2, grad=True),
    Program(softmax, ((67, 1001),)),
    Program(layer_norm, ((70, 600), (600,), (600,), (70, 600)), grad=True),
    Program(residual_rms_norm, ((66, 2100), (66, 2100), (2100,)), pg.bfloat16),
    Program(classifier, ((45, 70), (70, 21), (21,)), grad=True),
    Program(two_products, ((33, 50), (50, 40), (40, 19)), pg.bfloat16),
    Program(attention, ((1, 100, 2, 16),) * 3, pg.bfloat16),
    Program(attention_loss, ((1, 70, 2, 16),) * 4, grad=True),
    Program(running_sums, ((20, 2500), (45, 37))),
    Program(recurrence, ((5, 37), (3, 5, 37), (37,))),
    Program(transposed_difference, ((45, 150), (150, 45)), pg.float16),
]
