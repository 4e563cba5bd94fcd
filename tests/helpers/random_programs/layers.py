"""Layers in float64 NumPy. Each gives its result, and a function from that result's cotangent to its operands'."""

import math
from contextvars import ContextVar

import numpy as np

# While it is set, to a generator and the size of one rounding, values err as rounding might make them.
noise = ContextVar("noise", default=None)


def shaken(x, roundings=1):
    if noise.get() is None:
        return x
    generator, unit = noise.get()
    return x * (1 + roundings * unit * generator.choice((-1, 1), np.shape(x)))


def damping(terms):
    """A power of two that keeps a sum of so many near the size of each, or later layers would amplify its rounding."""
    return 2.0 ** -(terms.bit_length() // 2)


def summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def _added_at(shape, key, values):
    np.add.at(total := np.zeros(shape), key, values)
    return total


def picked(pick, *arrays):
    """For a `pick` that only moves and repeats elements."""
    ends = np.cumsum([x.size for x in arrays])
    places = pick(*(np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(arrays, ends, strict=True)))

    def back(g):
        totals = np.split(np.bincount(places.ravel(), g.ravel(), ends[-1]), ends[:-1])
        return [total.reshape(x.shape) for total, x in zip(totals, arrays, strict=True)]

    return pick(*arrays), back


def affine(x, scale, shift):
    return x * scale + shift, lambda g: [g * scale, summed_to(g * x, scale.shape), summed_to(g, shift.shape)]


def sin(x):
    return np.sin(x), lambda g: [g * np.cos(x)]


def gelu(x):
    gate = np.exp(-np.logaddexp(0, -(c := 2 * math.sqrt(2 / math.pi)) * (x + 0.044715 * x * x * x)))
    return x * gate, lambda g: [g * gate * (1 + x * (1 - gate) * c * (1 + 3 * 0.044715 * x * x))]


def total(x, axes, scale):
    return x.sum(axes) * scale, lambda g: [np.broadcast_to(np.expand_dims(g * scale, axes), x.shape)]


def extreme(x, axes):
    is_top = x == x.max(axes, keepdims=True)
    return x.max(axes), lambda g: [is_top * np.expand_dims(g / is_top.sum(axes), axes)]


def share(x, axes):
    """x / (1 + the sum of its squares)."""
    below = 1 + (x * x).sum(axes, keepdims=True)
    return x / below, lambda g: [g / below - 2 * x * shaken((g * x).sum(axes, keepdims=True)) / below**2]


def cumsum(x, axis):
    def running(x):  # In float32, a long chain of like terms rounds the same way at each.
        is_low_precision = noise.get() is not None and noise.get()[1] > 1e-6
        return shaken(x.cumsum(axis), 1 if is_low_precision else 1 + min(x.shape[axis], 4096) / 256) * damping(
            x.shape[axis]
        )

    return running(x), lambda g: [np.flip(running(np.flip(g, axis)), axis)]


def softmax(x, axis=-1):
    y = np.exp(x - x.max(axis, keepdims=True))
    y /= y.sum(axis, keepdims=True)
    return y, lambda g: [y * (g - shaken((g * y).sum(axis, keepdims=True)))]


def cross_entropy(logits, labels):
    y, at = softmax(logits)[0], (np.arange(len(labels)), labels)
    return -np.log(y[at]), lambda g: [y * g[:, None] - _added_at(y.shape, at, g)]


def norm(x, weight, bias, axes, center):
    centered = x - x.mean(axes, keepdims=True) * center
    scale = ((centered * centered).mean(axes, keepdims=True) + 1e-2) ** -0.5
    y, through_affine = affine(unit := centered * scale, weight, bias)

    def back(g):
        pulled, *rest = through_affine(g)
        along, mean = (shaken(x.mean(axes, keepdims=True)) for x in (pulled * unit, pulled))
        return [(pulled - mean * center - unit * along) * scale, *rest]

    return y, back


def matmul(a, b):
    def back(g):
        if b.ndim == 2:
            return [g @ b.T, a.reshape(-1, len(b)).T @ g.reshape(-1, b.shape[1])]
        return [g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g]

    return a @ b, back


def linear(x, weight, bias):
    y, through = matmul(x, weight.T)
    return y + bias, lambda g: [(both := through(g))[0], both[1].T, summed_to(g, bias.shape)]


def grouped_matmul(x, weights, experts):
    def each(rows, matrices):
        y = np.zeros((len(rows), matrices.shape[2]))
        for expert, matrix in enumerate(matrices):
            y[experts == expert] = rows[experts == expert] @ matrix
        return y

    def back(g):
        for_weights = np.stack([x[experts == n].T @ g[experts == n] for n in range(len(weights))])
        return [each(g, weights.swapaxes(1, 2)), for_weights]

    return each(x, weights), back


def scatter_add(x, updates, index, axis):
    return x + _added_at(x.shape, (slice(None),) * axis + (index,), updates), lambda g: [g, g.take(index, axis)]


def hartley(x, axis):
    """The real part of the Fourier transform less the imaginary, which is its own transpose."""

    def transformed(x):
        return (z := np.fft.fft(x, axis=axis, norm="ortho")).real - z.imag

    return transformed(x), lambda g: [transformed(g)]


def attention(q, k, v, is_seen):
    """With heads before positions. Every query sees some key."""
    sharing, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5
    keys, values = k.repeat(sharing, 1), v.repeat(sharing, 1)
    weights, through_softmax = softmax(np.where(is_seen, q @ keys.swapaxes(2, 3) * scale, -np.inf))

    def back(g):
        (for_scores,) = through_softmax(g @ values.swapaxes(2, 3))
        shares = for_scores.swapaxes(2, 3) @ q * scale, weights.swapaxes(2, 3) @ g
        return [for_scores @ keys * scale, *(x.reshape(*k.shape[:2], sharing, *x.shape[2:]).sum(2) for x in shares)]

    return weights @ values, back


def rope(x, cos, sin):
    def turned(x, sin):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]], -1)

    return turned(x, sin), lambda g: [turned(g, -sin)]


def _windows(x, kernel, stride, padding, fill):
    """For each tap, the key that picks its pixels from the padded images."""
    padded = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)], constant_values=fill)
    reaches = [extent - taps + 1 for extent, taps in zip(padded.shape[2:], kernel, strict=True)]
    keys = [np.s_[..., i : i + reaches[0] : stride, j : j + reaches[1] : stride] for i, j in np.ndindex(kernel)]

    def back(parts):
        total = np.zeros(padded.shape)
        for key, part in zip(keys, parts, strict=True):
            total[key] += part
        return total[..., padding[0] : padding[0] + x.shape[2], padding[1] : padding[1] + x.shape[3]]

    return [padded[key] for key in keys], back


def convolution(x, weight, stride, padding, groups):
    taps, unfolded = _windows(x, weight.shape[2:], stride, padding, 0)
    matrices = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), 3, 0)

    def grouped(images):
        return images.reshape(len(x), groups, images.shape[1] // groups, -1)

    def back(g):
        for_weight = np.stack([(grouped(g) @ grouped(tap).swapaxes(2, 3)).sum(0) for tap in taps], 3)
        for_x = unfolded((matrix.swapaxes(1, 2) @ grouped(g)).reshape(taps[0].shape) for matrix in matrices)
        return [for_x, for_weight.reshape(weight.shape)]

    y = sum(matrix @ grouped(tap) for matrix, tap in zip(matrices, taps, strict=True))
    return y.reshape(len(x), -1, *taps[0].shape[2:]), back


def pool(x, how, kernel, stride, padding):
    taps, unfolded = _windows(x, kernel, stride, padding, -np.inf if how == "max" else 0)
    if how == "avg":
        return sum(taps) / len(taps), lambda g: [unfolded([g / len(taps)] * len(taps))]
    best, winner = taps[0], 0
    for number, tap in enumerate(taps):
        best, winner = np.maximum(best, tap), np.where(tap > best, number, winner)
    return best, lambda g: [unfolded(g * (winner == number) for number in range(len(taps)))]


def recurrence(step, state, sequences):
    """Along axis 1. `step(state, *slices)` gives the next state, a result, and their cotangents' way back."""
    ys, backs = [], []
    for slices in zip(*(x.swapaxes(0, 1) for x in sequences), strict=True):
        state, y, step_back = step(state, *slices)
        ys.append(y)
        backs.append(step_back)

    def back(g):
        of_state, rows = np.zeros(state.shape), []
        for step_back, of_y in zip(backs[::-1], g.swapaxes(0, 1)[::-1], strict=True):
            of_state, *row = step_back(of_state, of_y)
            rows.append(row)
        return [np.stack(column, 1) for column in zip(*rows[::-1], strict=True)]

    return np.stack(ys, 1), back


def leaky_sum(x):
    def step(state, row):
        new = np.tanh(state / 2 + row)
        return new, new, lambda of_new, of_y: [(inner := (of_new + of_y) * (1 - new * new)) / 2, inner]

    return recurrence(step, np.zeros(x[:, 0].shape), [x])


def wkv7(*sequences):
    def step(old, *slices):
        r, w, k, v, a, b = (x[..., None, :] for x in slices)
        recalled, v = (old * a).sum(-1, keepdims=True), v.swapaxes(-1, -2)
        new = old * np.exp(w) + recalled * b + v * k

        def back(of_new, of_y):
            of_new = of_new + of_y[..., None] * r
            of_recalled = (of_new * b).sum(-1, keepdims=True)
            terms = of_y[..., None] * new, of_new * old * np.exp(w), of_new * v, of_recalled * old, of_new * recalled
            of_r, of_w, of_k, of_a, of_b = (x.sum(-2) for x in terms)
            return [of_new * np.exp(w) + of_recalled * a, of_r, of_w, of_k, (of_new * k).sum(-1), of_a, of_b]

        return new, (new * r).sum(-1), back

    batch, _, heads, width = sequences[0].shape
    return recurrence(step, np.zeros((batch, heads, width, width)), sequences)


def selective_scan(x, delta, a, b, c):
    def step(old, x, delta, b, c):
        x, delta, b, c = x[..., None], delta[..., None], b[:, None], c[:, None]
        kept = np.exp(delta * a) * old
        new = kept + delta * x * b

        def back(of_new, of_y):
            of = of_new + of_y[..., None] * c
            by_channel = (of * delta * b).sum(2), (of * (kept * a + x * b)).sum(2)
            by_state = (of * delta * x).sum(1), (of_y[..., None] * new).sum(1)
            return [of * np.exp(delta * a), *by_channel, (of * kept * delta).sum(0)[None], *by_state]

        return new, (new * c).sum(2), back

    y, back = recurrence(step, np.zeros((len(x), *a.shape)), [x, delta, b, c])
    return y, lambda g: [x.sum((0, 1)) if number == 2 else x for number, x in enumerate(back(g))]
