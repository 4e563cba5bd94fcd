"""The training step in float64 NumPy, with its derivative written out."""

import itertools
import math

import numpy as np

from benchmarks.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _gelu(x):
    bent = np.tanh(_SCALE * x * (1 + _CUBIC * x * x))

    def back(grad):
        return grad * (1 + bent + x * (1 - bent * bent) * _SCALE * (1 + 3 * _CUBIC * x * x)) / 2

    return x * (1 + bent) / 2, back


class _Layers:
    """Each gives its result, and the function from that result's gradient to its input's."""

    def __init__(self, weights, workload):
        self.weights, self.workload, self.grads = weights, workload, {}

    def linear(self, name, x):
        weight = self.weights[f"{name}.weight"]

        def back(grad):
            self.grads |= {f"{name}.weight": grad.T @ x, f"{name}.bias": grad.sum(0)}
            return grad @ weight

        return x @ weight.T + self.weights[f"{name}.bias"], back

    def norm(self, name, x):
        weight, centered = self.weights[f"{name}.weight"], x - x.mean(-1, keepdims=True)
        scale = 1 / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        unit = centered * scale

        def back(grad):
            self.grads |= {f"{name}.weight": (grad * unit).sum(0), f"{name}.bias": grad.sum(0)}
            grad = grad * weight
            return (grad - grad.mean(-1, keepdims=True) - unit * (grad * unit).mean(-1, keepdims=True)) * scale

        return unit * weight + self.weights[f"{name}.bias"], back

    def attention(self, x):
        batch, length, heads = self.workload.batch, self.workload.context, self.workload.heads
        q, k, v = x.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scale = q.shape[-1] ** -0.5
        shares = _softmax(np.where(np.tri(length, dtype=bool), q @ k.mT * scale, -np.inf))

        def back(grad):
            grad = grad.reshape(batch, length, heads, -1).swapaxes(1, 2)
            pulled = grad @ v.mT
            slopes = shares * (pulled - (pulled * shares).sum(-1, keepdims=True)) * scale
            return np.stack([slopes @ k, slopes.mT @ q, shares.mT @ grad]).transpose(1, 3, 0, 2, 4).reshape(x.shape)

        return (shares @ v).swapaxes(1, 2).reshape(len(x), -1), back


def loss_and_grads(weights, workload, tokens, targets):
    layers, table, branches = _Layers(weights, workload), weights["wte.weight"], []
    x = (table[tokens] + weights["wpe.weight"]).reshape(tokens.size, -1)
    for block in (f"h.{number}" for number in range(workload.layers)):
        for norm, first, mix, last in (
            ("ln_1", "attn.c_attn", layers.attention, "attn.c_proj"),
            ("ln_2", "mlp.c_fc", _gelu, "mlp.c_proj"),
        ):
            y, of_norm = layers.norm(f"{block}.{norm}", x)
            y, of_first = layers.linear(f"{block}.{first}", y)
            y, of_mix = mix(y)
            y, of_last = layers.linear(f"{block}.{last}", y)
            x = x + y
            branches.append((of_last, of_mix, of_first, of_norm))
    x, of_norm = layers.norm("ln_f", x)
    shares, chosen = _softmax(x @ table.T), (np.arange(tokens.size), targets.ravel())
    loss = -np.log(shares[chosen]).mean()
    shares[chosen] -= 1
    shares /= tokens.size
    for_table, grad = shares.T @ x, of_norm(shares @ table)
    for of_last, of_mix, of_first, of_norm in reversed(branches):
        grad = grad + of_norm(of_first(of_mix(of_last(grad))))
    np.add.at(for_table, tokens.ravel(), grad)
    return loss, layers.grads | {"wte.weight": for_table, "wpe.weight": grad.reshape(*tokens.shape, -1).sum(0)}


class Training:
    def __init__(self, workload, weights, batches):
        self.workload, self.batches, self.count = workload, itertools.cycle(batches), 0
        self.weights = {name: x.astype(np.float64) for name, x in weights.items()}
        self.means, self.squares = ({name: np.zeros(x.shape) for name, x in weights.items()} for _ in range(2))

    def step(self):
        loss, grads = loss_and_grads(self.weights, self.workload, *next(self.batches))
        factor = min(1, MAX_NORM / (math.sqrt(sum(np.vdot(grad, grad) for grad in grads.values())) + 1e-6))
        (first, second), self.count = BETAS, self.count + 1
        for name, weight in self.weights.items():
            grad, mean, square = grads[name] * factor, self.means[name], self.squares[name]
            mean += (1 - first) * (grad - mean)
            square += (1 - second) * (grad * grad - square)
            weight *= 1 - LR * WEIGHT_DECAY
            weight -= LR * mean / (1 - first**self.count) / (np.sqrt(square / (1 - second**self.count)) + EPS)
        return loss

    def wait(self):
        """Nothing is ever in flight."""
